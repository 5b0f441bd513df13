"""Building ops in a setuptools build, so that a wheel carries them."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from opbuild import settings
from opbuild.errors import OpBuildError
from opbuild.jit import flags, pool, targets
from opbuild.jit.cache import reader, store
from opbuild.jit.native.compiler import NativeCompiler
from opbuild.jit.shipping import bundle, installed
from opbuild.jit.spec import BuildSpec

__all__ = ["BuildExtension"]


class _BuilderExtension(Extension):
    def __init__(self, name: str, builder: bundle.Buildable) -> None:
        super().__init__(name, [])
        self.builder = builder


class BundleExtension(_BuilderExtension):
    """Becomes a bundle folder that holds every variant of a builder."""


class ModuleExtension(_BuilderExtension):
    """Becomes an importable module, built as a builder describes."""


class BuildExtension(build_ext):
    """A `build_ext` on opbuild's engine and cache.

    It takes what `OpBuilder.extension()` returns, and torch's CppExtension and CUDAExtension.
    """

    @classmethod
    def with_options(cls, **options: object) -> type[BuildExtension]:
        """As in torch. Only `no_python_abi_suffix` has an effect: we always use ninja."""
        plain = bool(options.get("no_python_abi_suffix"))
        return type(cls.__name__, (cls,), {"_no_abi_suffix": plain})

    _no_abi_suffix = False

    def get_ext_filename(self, fullname: str) -> str:
        path = str(Path(*fullname.split(".")))
        bundles = [e.name for e in self.extensions or () if isinstance(e, BundleExtension)]
        if any(fullname in (name, name.rpartition(".")[2]) for name in bundles):
            return path
        usual: Callable[[str], str] = super().get_ext_filename
        return f"{path}.so" if self._no_abi_suffix else usual(fullname)

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **options: Any) -> Any:
        # An in-place or editable build copies each result into the source tree.
        if Path(infile).is_dir():
            shutil.rmtree(outfile, ignore_errors=True)
            return shutil.copytree(infile, outfile), True
        if (manifest := installed.manifest_of(Path(infile))).is_file():
            shutil.copyfile(manifest, installed.manifest_of(Path(outfile)))
        return super().copy_file(infile, outfile, *args, **options)

    def get_output_mapping(self) -> dict[str, str]:
        # A strict editable install links each of these. It cannot link a folder, and a link voids
        # an entry, so it goes without the bundle.
        files = {k: v for k, v in super().get_output_mapping().items() if not Path(v).is_dir()}
        for built, source in list(files.items()):
            if (manifest := installed.manifest_of(Path(source))).is_file():
                files[str(installed.manifest_of(Path(built)))] = str(manifest)
        return files

    def build_extensions(self) -> None:
        bundles: dict[Path, list[bundle.Buildable]] = {}
        modules = []
        for extension in self.extensions:
            if isinstance(extension, BundleExtension):
                folder = Path(self.get_ext_fullpath(extension.name))
                bundles.setdefault(folder, []).append(extension.builder)
            else:
                modules.append(extension)
        for folder, builders in bundles.items():
            # Start afresh, or a wheel would carry every earlier build too.
            shutil.rmtree(folder, ignore_errors=True)
            _built(bundle.units_of(builders), folder)
            shutil.rmtree(folder / "locks")
        if modules:
            store.prepare(settings.cache_dir())
            pool.run_all(self._build_module, modules)

    def _build_module(self, extension: Extension) -> None:
        try:
            self._install_module(extension)
        except OpBuildError as error:
            if not extension.optional:
                raise
            self.warn(f"the optional extension {extension.name} was not built: {error}")

    def _install_module(self, extension: Extension) -> None:
        if isinstance(extension, ModuleExtension):
            spec = extension.builder.spec()
        else:
            spec = _spec_of(extension)
        spec = dataclasses.replace(spec, module_name=extension.name.rpartition(".")[2])
        (artifact,) = _built([bundle.Unit(spec, NativeCompiler(), ())], None)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # A running process may have the old one mapped.
        shutil.copyfile(artifact, target)
        if isinstance(extension, ModuleExtension):
            shutil.copyfile(artifact.with_name(reader.MANIFEST), installed.manifest_of(target))


def _built(units: list[bundle.Unit], out: Path | None) -> list[Path]:
    outcomes = bundle.build_units(units, out)
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error
    return [outcome.artifact for outcome in outcomes if outcome.artifact]


def _spec_of(extension: Extension) -> BuildSpec:
    here = Path.cwd()
    extra: Any = extension.extra_compile_args
    by_tool = extra if isinstance(extra, Mapping) else {"cxx": extra, "nvcc": extra}
    macros = [f"-D{k}" if v is None else f"-D{k}={v}" for k, v in extension.define_macros]
    macros += [f"-U{name}" for name in extension.undef_macros]
    if extension.py_limited_api and not any("Py_LIMITED_API" in macro for macro in macros):
        macros.append("-DPy_LIMITED_API=0x030A0000")
    link = [*map(str, extension.extra_objects), *(f"-L{path}" for path in extension.library_dirs)]
    link += [f"-Wl,-rpath,{path}" for path in extension.runtime_library_dirs]
    link += [f"-l{name}" for name in extension.libraries]
    sources = tuple(here / source for source in extension.sources)
    nvcc_args = flags.anchored([*macros, *by_tool.get("nvcc", ())], here)
    cuda = "cudart" in extension.libraries or any(source.suffix == ".cu" for source in sources)
    return BuildSpec(
        name=extension.name,
        sources=sources,
        include_paths=tuple(here / path for path in extension.include_dirs),
        cxx_args=flags.anchored([*macros, *by_tool.get("cxx", ())], here),
        nvcc_args=nvcc_args if cuda else (),
        ldflags=flags.anchored([*link, *extension.extra_link_args], here),
        cuda_archs=(targets.named_in(nvcc_args) or targets.default_archs()) if cuda else (),
        links_torch=True,
    )
