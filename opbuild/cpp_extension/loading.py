"""`load` and `load_inline`, with torch's arguments and results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from opbuild import settings
from opbuild.authoring.source_text import store_text
from opbuild.errors import InputError, UnsupportedError
from opbuild.jit import engine, progress, torch_install
from opbuild.jit.native import NativeCompiler
from opbuild.jit.shipping import torch_spec
from opbuild.jit.spec import BuildSpec

StrPath = str | os.PathLike[str]

_importable: dict[str, ModuleType] = {}
"""What we have put into sys.modules."""


class _Compiler(NativeCompiler):
    def load(self, artifact: Path, spec: BuildSpec) -> tuple[Any, Path]:
        return super().load(artifact, spec), artifact


def load(
    name: str,
    sources: StrPath | Sequence[StrPath],
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Build an extension, unless the cache has it, and load it.

    Returns the module, which `import NAME` then gives too. With `is_python_module=False` it
    registers the library's ops and returns its path; with `is_standalone`, a program's path.
    """
    if not isinstance(name, str) or not name or "/" in name:
        raise InputError(f"The extension's name is {name!r}. Pass a name such as 'my_ops'.")
    if is_python_module and is_standalone:
        raise InputError("A standalone program is no module. Pass is_python_module=False.")
    if with_sycl:
        raise UnsupportedError(f"{name!r} asks for SYCL. Install an XPU build of torch.")
    files = _strings("sources", sources)
    cuda = any(file.endswith(".cu") for file in files) if with_cuda is None else with_cuda
    folder = _build_directory(name, build_directory)
    includes = [path.strip() for path in _strings("extra_include_paths", extra_include_paths)]
    link = torch_spec.shell_words(_strings("extra_ldflags", extra_ldflags))
    if cuda:
        includes += filter(None, [settings.text("CUDA_INC_PATH")])
        includes += torch_spec.cudnn_folders("include")
        link += [f"-L{path}" for path in torch_spec.cudnn_folders("lib64", "lib")]
    spec = torch_spec.spec_of(
        name,
        files,
        include_paths=includes,
        cxx_args=torch_spec.shell_words(_strings("extra_cflags", extra_cflags)),
        nvcc_args=torch_spec.shell_words(_strings("extra_cuda_cflags", extra_cuda_cflags)),
        ldflags=link,
        cuda=cuda,
        flags_start=folder if folder and build_directory else Path.cwd(),
    )
    with progress.verbosely() if verbose else contextlib.nullcontext():
        if is_standalone:
            return str(_program(spec, folder))
        loaded, library = engine.load(spec, _Compiler())
    if folder:
        _link(library, folder / f"{name}.so")
    return _module(spec, loaded) if is_python_module else str(library)


def _module(spec: BuildSpec, loaded: Any = None) -> ModuleType:
    """Make a build's module importable. Pickles call this, with nothing loaded yet."""
    name, loaded = spec.name, loaded or engine.load(spec, _Compiler())[0]
    if type(loaded) is not ModuleType:
        raise ImportError(
            f"{name!r} defines no Python module. Its ops are now in torch.ops: pass "
            "is_python_module=False, or add PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)."
        )
    # An earlier build gives way, and the package that is doing the loading does not.
    if sys.modules.get(name) in (None, loaded, _importable.get(name)):
        sys.modules[name] = _importable[name] = loaded
    return engine.pickles_as(loaded, _module, spec)


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str],
    cuda_sources: str | Sequence[str] | None = None,
    sycl_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
) -> Any:
    """`load`, from source text. `functions` are bound for you; a dict gives their docstrings."""
    arguments = dict(locals())
    cpp, cuda = _strings("cpp_sources", cpp_sources), _strings("cuda_sources", cuda_sources)
    if functions is not None:
        cpp += _bindings(functions, with_pytorch_error_handling)
    if not no_implicit_headers:
        cpp.insert(0, "#include <torch/extension.h>")
        headers = ("torch/types.h", "cuda.h", "cuda_runtime.h") if cuda else ()
        cuda[:0] = [f"#include <{header}>" for header in headers]
    texts = {"main.cpp": "\n".join(cpp)} | ({"cuda.cu": "\n".join(cuda)} if cuda else {})
    # torch writes the text into the build directory, so the headers there are in its sight.
    beside = [build_directory] if build_directory else []
    loaded = load(
        name,
        store_text(texts, beside={}),
        extra_cflags,
        extra_cuda_cflags,
        extra_sycl_cflags,
        extra_ldflags,
        [*beside, *_strings("extra_include_paths", extra_include_paths)],
        build_directory,
        verbose,
        with_cuda,
        with_sycl or bool(sycl_sources),
        is_python_module,
    )
    # The text's files are in this machine's cache, so a pickle carries the text.
    return engine.pickles_as(loaded, functools.partial(load_inline, **arguments))


def _bindings(functions: str | Sequence[str] | Mapping[str, str], wrapped: bool) -> list[str]:
    lines = []
    for function in _strings("functions", functions):
        doc = functions[function] if isinstance(functions, Mapping) else function
        target = f"torch::wrap_pybind_function({function})" if wrapped else function
        lines.append(f'm.def("{function}", {target}, {json.dumps(doc, ensure_ascii=False)});')
    return ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]


def _strings(argument: str, value: Any) -> list[str]:
    items = [value] if isinstance(value, str | os.PathLike) else value or ()
    try:
        return [os.fsdecode(item) for item in items]
    except TypeError:
        raise InputError(f"{argument} is {value!r}. Pass a list of strings.") from None


def _build_directory(name: str, given: StrPath | None) -> Path | None:
    if given:
        return Path(given).absolute()
    root = settings.text("TORCH_EXTENSIONS_DIR")
    return settings.absolute(root) / name if root else None


def _program(spec: BuildSpec, folder: Path | None) -> Path:
    link = ("-pie", *spec.ldflags, f"-Wl,-rpath,{torch_install.folder() / 'lib'}")
    built = engine.build(dataclasses.replace(spec, ldflags=link, module_name=""), NativeCompiler())
    if folder is None:
        root = importlib.import_module("torch.utils.cpp_extension").get_default_build_root()
        folder = Path(root, built.parent.name)

    def copy(draft: Path) -> None:
        draft.touch(0o777)
        draft.write_bytes(built.read_bytes())

    _replace(folder / spec.name, copy)
    return folder / spec.name


def _link(library: Path, target: Path) -> None:
    """Not a copy: opening that as well would register the library's ops twice, and abort."""

    def link(draft: Path) -> None:
        try:
            draft.hardlink_to(library)
        except OSError:  # Another file system.
            draft.symlink_to(library)

    if not (target.exists() and target.samefile(library)):
        _replace(target, link)


def _replace(target: Path, make: Callable[[Path], None]) -> None:
    """By rename, since every rank of a job does this at once."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        make(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
