"""Ops from strings, for notebooks."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opbuild.builder import OpBuilder, StrPath
from opbuild.errors import InputError
from opbuild.jit import cache, flags, key, settings, store, targets
from opbuild.jit.spec import BuildSpec

__all__ = ["load_inline"]

_LIGHT = re.compile(r"\bopbuild(::|/|;)|\bOPBUILD_")
_TORCH = re.compile(r"\b(torch|at|c10|py|pybind11)::|\b(torch|ATen|c10)/|\b(TORCH|PYBIND11)_[A-Z]")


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

    `functions` are exported for you. Text that uses torch's C++ API gets torch's headers and
    pybind11, as in `torch.utils.cpp_extension.load_inline`; other text gets the light binding.
    `links_torch` overrides that guess.
    """
    cpp, cuda = _joined(cpp_sources), _joined(cuda_sources)
    if not cpp and not cuda:
        raise InputError(f"{name!r} has no source text. Pass cpp_sources or cuda_sources.")
    names = [functions] if isinstance(functions, str) else list(dict.fromkeys(functions or ()))
    for function in names:
        if not function.isidentifier():
            raise InputError(f"{function!r} is not a function's name. List names in `functions`.")
    if links_torch is None:
        links_torch = bool(_TORCH.search(cpp + cuda)) and not _LIGHT.search(cpp + cuda)
    files = _torch_files(cpp, cuda, names) if links_torch else _light_files(cpp, cuda, names)
    here = Path.cwd()
    nvcc_args = flags.anchored(extra_cuda_cflags or (), here)
    threads = ["-fopenmp"] if "parallel_for" in cpp else []
    spec = BuildSpec(
        name=name,
        sources=_write(files),
        include_paths=tuple(here / path for path in extra_include_paths or ()),
        cxx_args=flags.anchored([*threads, *(extra_cflags or ())], here),
        nvcc_args=nvcc_args,
        ldflags=flags.anchored([*threads, *(extra_ldflags or ())], here),
        cuda_archs=(targets.named_in(nvcc_args) or targets.default_archs()) if cuda else (),
        links_torch=links_torch,
    )
    return _Described(spec).load(verbose)


class _Described(OpBuilder):
    def __init__(self, spec: BuildSpec) -> None:
        super().__init__(spec.name)
        self._spec = spec

    def spec(self, **variant: int | str) -> BuildSpec:
        return self._spec


def _joined(sources: str | Sequence[str] | None) -> str:
    return sources if isinstance(sources, str) else "\n".join(sources or ())


def _file(argument: str, headers: Sequence[str], text: str, ending: str = "") -> str:
    includes = "".join(f"#include <{header}>\n" for header in headers)
    # So that an error gives the line in the user's string.
    return f'{includes}#line 1 "{argument}"\n{text}\n{ending}'


def _light_files(cpp: str, cuda: str, names: Sequence[str]) -> dict[str, str]:
    in_cuda = [n for n in names if not cpp or (cuda and re.search(rf"\b{n}\s*\(", cpp) is None)]
    exports = {
        on_gpu: "".join(f"OPBUILD_EXPORT({n});\n" for n in names if (n in in_cuda) == on_gpu)
        for on_gpu in (False, True)
    }
    files = {}
    if cpp:
        headers = ["opbuild/parallel.h" if "parallel_for" in cpp else "opbuild/op.h"]
        files["inline.cpp"] = _file("cpp_sources", headers, cpp, exports[False])
    if cuda:
        files["inline.cu"] = _file("cuda_sources", ["opbuild/op.h"], cuda, exports[True])
    return files


def _torch_files(cpp: str, cuda: str, names: Sequence[str]) -> dict[str, str]:
    binds = "".join(f'  m.def("{n}", torch::wrap_pybind_function({n}));\n' for n in names)
    module = f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{\n{binds}}}\n" if names else ""
    files = {}
    if cpp:
        files["inline.cpp"] = _file("cpp_sources", ["torch/extension.h"], cpp, module)
    if cuda:
        headers = ["torch/types.h" if cpp else "torch/extension.h", "cuda.h", "cuda_runtime.h"]
        files["inline.cu"] = _file("cuda_sources", headers, cuda, "" if cpp else module)
    return files


def _write(files: Mapping[str, str]) -> tuple[Path, ...]:
    """Keep the text in the cache, under its digest. A read-only cache may have it already."""
    root = settings.cache_dir()
    folder = root / "sources" / key.digest(files)
    for name, text in files.items():
        path, content = folder / name, os.fsencode(text)
        if not path.is_file() or path.read_bytes() != content:
            store.prepare(root)
            with store.writing(root):
                store.write_file(root, store.make_dir(root, folder) / name, content)
    cache.mark_used(folder)
    return tuple(folder / name for name in files)
