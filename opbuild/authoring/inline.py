"""Ops from strings, for notebooks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opbuild import settings
from opbuild.authoring.builder import OpBuilder, StrPath
from opbuild.authoring.source_text import holds, listed, store_text
from opbuild.errors import InputError
from opbuild.jit import engine, flags, targets
from opbuild.jit.spec import BuildSpec

__all__ = ["load_inline"]

_LIGHT = re.compile(r"\bopbuild(::|/|;)|\bOPBUILD_")
_TORCH = re.compile(
    r"\b(torch|at|c10|py|pybind11)::|\bnamespace\s+(torch|at|c10)\b"
    r'|[<"](torch|ATen|c10|pybind11)/|\b(TORCH|PYBIND11)_[A-Z]'
)
_EXPORTED = re.compile(r"\bOPBUILD_EXPORT(?:_AS|_HOST)?\s*\(\s*(\w+)")
_CONTAINER = re.compile(r"\bstd::(array|string|string_view|tuple|vector)\b")
_NOT_CODE = re.compile(
    r"""(?P<include>\#\s*include\s*"[^"\n]*")|//[^\n]*|/\*.*?\*/|"(\\.|[^"\\\n])*"|'\\?.'""",
    re.DOTALL,
)


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str] | None = None,
    cuda_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    *,
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    links_torch: bool | None = None,
    verbose: bool = False,
) -> Any:
    """Build and load an op from source text. The same text is compiled once, ever.

    `functions` are exported for you; a mapping gives their docstrings too. Text that uses torch's
    C++ API gets torch's headers and pybind11, as in `torch.utils.cpp_extension.load_inline`; other
    text gets the light binding. `links_torch` overrides that guess.
    """
    cpp = "\n".join(listed("cpp_sources", cpp_sources, alone=True))
    cuda = "\n".join(listed("cuda_sources", cuda_sources, alone=True))
    if not cpp and not cuda:
        raise InputError(f"{name!r} has no source text. Pass cpp_sources or cuda_sources.")
    if not name or not isinstance(name, str):
        raise InputError(f"The op's name is {name!r}. Pass a string that is not empty.")
    names = list(dict.fromkeys(listed("functions", functions, alone=True)))
    for function in names:
        if not function.isidentifier():
            raise InputError(f"{function!r} is not a function's name. List names in `functions`.")
    code = _code(f"{cpp}\n{cuda}")
    if links_torch is None:
        links_torch = bool(_TORCH.search(code)) and not _LIGHT.search(code)
    docs = {n: str(functions[n]) if isinstance(functions, Mapping) else "" for n in names}
    if links_torch:
        files = _torch_files(cpp, cuda, docs)
    else:
        exported = _EXPORTED.findall(code)
        docs = {function: doc for function, doc in docs.items() if function not in exported}
        files = _light_files(cpp, cuda, docs, _bare_file)
        if not any(holds(bundle, files) for bundle in settings.prebuilt_dirs()):
            files = _light_files(cpp, cuda, docs, _light_file)
    here = Path.cwd()
    cflags = flags.anchored(listed("extra_cflags", extra_cflags), here)
    nvcc_args = flags.anchored(listed("extra_cuda_cflags", extra_cuda_cflags), here)
    ldflags = flags.anchored(listed("extra_ldflags", extra_ldflags), here)
    include_paths = tuple(here / p for p in listed("extra_include_paths", extra_include_paths))
    # Both our parallel_for and torch's run on one thread without it.
    threads = ["-fopenmp"] if "parallel_for" in _code(cpp) else []
    spec = BuildSpec(
        name=name,
        # A debugger looks for the files that `#line` names.
        sources=store_text(files, beside={"cpp_sources": cpp, "cuda_sources": cuda}),
        include_paths=include_paths,
        cxx_args=(*threads, *cflags),
        nvcc_args=nvcc_args,
        ldflags=(*threads, *ldflags),
        cuda_archs=(targets.named_in(nvcc_args) or targets.default_archs()) if cuda else (),
        links_torch=links_torch,
    )
    again = functools.partial(
        load_inline,
        extra_cflags=cflags,
        extra_cuda_cflags=nvcc_args,
        extra_ldflags=ldflags,
        extra_include_paths=include_paths,
        links_torch=links_torch,
    )
    return engine.pickles_as(_Described(spec).load(verbose), again, name, cpp, cuda, docs)


class _Described(OpBuilder):
    def __init__(self, spec: BuildSpec) -> None:
        super().__init__(spec.name)
        self._spec = spec

    def spec(self, **variant: int | str) -> BuildSpec:
        return self._spec


def _code(text: str) -> str:
    """The text, line for line, without its comments and strings, which may mention anything."""
    return _NOT_CODE.sub(lambda match: match["include"] or " " + "\n" * match[0].count("\n"), text)


def _file(argument: str, headers: Sequence[str], text: str, ending: str = "") -> str:
    includes = "".join(f"#include <{header}>\n" for header in headers)
    # So that an error gives the line in the user's string.
    return f'{includes}#line 1 "{argument}"\n{text}\n{ending}'


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


def _light_files(
    cpp: str, cuda: str, docs: Mapping[str, str], write: Callable[..., str]
) -> dict[str, str]:
    in_cuda = {n: doc for n, doc in docs.items() if not cpp or (cuda and not _line_of(n, cpp))}
    files = {}
    if cpp:
        in_cpp = {name: doc for name, doc in docs.items() if name not in in_cuda}
        header = "opbuild/parallel.h" if "parallel_for" in _code(cpp) else "opbuild/op.h"
        files["inline.cpp"] = write("cpp_sources", header, cpp, in_cpp)
    if cuda:
        files["inline.cu"] = write("cuda_sources", "opbuild/op.h", cuda, in_cuda)
    return files


def _bare_file(argument: str, header: str, text: str, names: Mapping[str, str]) -> str:
    """The file as opbuild 0.1 wrote it, which is how its bundles know it."""
    return _file(argument, [header], text, "".join(f"OPBUILD_EXPORT({n});\n" for n in names))


def _light_file(argument: str, header: str, text: str, docs: Mapping[str, str]) -> str:
    exports = ""
    for name, doc in docs.items():
        if line := _line_of(name, text):  # An error about its types then points at the function.
            exports += f'#line {line} "{argument}"\n'
        exports += f"OPBUILD_EXPORT({name}, nullptr, {_literal(doc)});\n"
    containers = sorted(set(_CONTAINER.findall(_code(text))))
    return _file(argument, [header, *containers], text, exports)


def _line_of(function: str, text: str) -> int | None:
    code = _code(text)
    match = re.search(rf"\b{function}\s*\(", code)
    return match and code.count("\n", 0, match.start()) + 1


def _torch_files(cpp: str, cuda: str, names: Mapping[str, str]) -> dict[str, str]:
    binds = ""
    for name, doc in names.items():
        binds += f'  m.def("{name}", torch::wrap_pybind_function({name}), {_literal(doc)});\n'
    module = f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{\n{binds}}}\n" if names else ""
    files = {}
    if cpp:
        files["inline.cpp"] = _file("cpp_sources", ["torch/extension.h"], cpp, module)
    if cuda:
        headers = ["torch/types.h" if cpp else "torch/extension.h", "cuda.h", "cuda_runtime.h"]
        files["inline.cu"] = _file("cuda_sources", headers, cuda, "" if cpp else module)
    return files
