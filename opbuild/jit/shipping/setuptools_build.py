"""torch's `BuildExtension`, on opbuild's engine and cache."""

from __future__ import annotations

import dataclasses
import functools
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from opbuild import settings
from opbuild.jit import pool, targets, torch_install
from opbuild.jit.cache import store
from opbuild.jit.native import NativeCompiler, tool_choice
from opbuild.jit.shipping import bundle, installed, torch_spec
from opbuild.jit.shipping.wheels import BuildBundles, BundleExtension, built
from opbuild.jit.spec import BuildSpec

__all__ = ["BuildExtension", "BundleExtension"]


class _BuildModules(build_ext):
    no_python_abi_suffix = False
    use_ninja = True

    def get_ext_filename(self, fullname: str) -> str:
        usual: Callable[[str], str] = super().get_ext_filename
        return f"{Path(*fullname.split('.'))}.so" if self.no_python_abi_suffix else usual(fullname)

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **options: Any) -> Any:
        # An in-place or editable build copies each result into the source tree.
        result = super().copy_file(infile, outfile, *args, **options)
        if (manifest := installed.manifest_of(Path(infile))).is_file():
            shutil.copyfile(manifest, installed.manifest_of(Path(outfile)))
        return result

    def get_output_mapping(self) -> dict[str, str]:
        files = super().get_output_mapping()
        for module, source in list(files.items()):
            if (manifest := installed.manifest_of(Path(source))).is_file():
                files[str(installed.manifest_of(Path(module)))] = str(manifest)
        return files

    def build_extensions(self) -> None:
        store.prepare(settings.cache_dir())
        # A subclass's build_extension may not expect threads.
        if self.parallel or type(self).build_extension is _BuildModules.build_extension:
            pool.run_all(self._build_unless_optional, self.extensions)
        else:
            for extension in self.extensions:
                self._build_unless_optional(extension)

    def _build_unless_optional(self, extension: Extension) -> None:
        try:
            self.build_extension(extension)
        except Exception as error:
            if not extension.optional:
                raise
            self.warn(f"the optional extension {extension.name} was not built: {error}")

    def build_extension(self, ext: Extension) -> None:
        suffixes = {Path(source).suffix for source in ext.sources}
        uses_torch = str(torch_install.folder() / "include") in ext.include_dirs
        if ".pyx" in suffixes or (suffixes == {".c"} and not uses_torch):
            super().build_extension(ext)
            return
        (artifact,) = built([bundle.Unit(self._spec(ext), NativeCompiler(), ())], None)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # A running process may have the old one mapped.
        shutil.copyfile(artifact, target)
        # Some setup scripts strip or patch what was built, and count on a linker's mode.
        target.chmod(0o755)
        if asked := getattr(ext, "opbuild_spec", None):
            installed.record(target, artifact, asked)

    def _spec(self, extension: Extension) -> BuildSpec:
        """The extension, with what Python, the variables and the command's options add."""
        compiler: Any = self.compiler
        undefined = [(name,) for name in extension.undef_macros]
        common = [*map(_macro, (*extension.define_macros, *undefined, *compiler.macros))]
        common += ["-g"] if self.debug else []
        extra = torch_spec.by_tool(extension.extra_compile_args)
        if extension.py_limited_api and "Py_LIMITED_API" not in " ".join(common + extra["cxx"]):
            common.append("-DPy_LIMITED_API=0x030A0000")
        host = _options(compiler.compiler_so) + tool_choice.command_from("CXXFLAGS")
        device_link = [
            flag for flag in extra.get("nvcc_dlink", ()) if flag not in ("-dlink", "-dlto")
        ]
        folders = (*extension.library_dirs, *compiler.library_dirs)
        run_paths = (*extension.runtime_library_dirs, *compiler.runtime_library_dirs)
        spec = torch_spec.spec_of(
            extension.name,
            extension.sources,
            include_paths=[*extension.include_dirs, *compiler.include_dirs],
            # torch's headers decide the standard, unless the extension itself names one.
            cxx_args=[*(f for f in host if not f.startswith("-std=")), *common, *extra["cxx"]],
            nvcc_args=[*common, *extra["nvcc"], *device_link],
            ldflags=[
                *(flag for flag in _options(compiler.linker_so) if flag != "-shared"),
                *map(str, (*extension.extra_objects, *compiler.objects)),
                *(f"-L{folder}" for folder in folders),
                *(f"-Wl,-rpath,{folder}" for folder in run_paths),
                *(f"-l{name}" for name in (*extension.libraries, *compiler.libraries)),
                *extension.extra_link_args,
            ],
            cuda="cudart" in extension.libraries
            or any(Path(source).suffix == ".cu" for source in extension.sources),
            flags_start=Path.cwd(),
        )
        named = settings.text("TORCH_CUDA_ARCH_LIST") or targets.target_flags(spec.nvcc_args)
        if named or not spec.cuda_archs:
            return spec
        # As in torch, so that what is installed also runs on a later GPU than this machine's.
        newest = f"{spec.cuda_archs[-1].removesuffix('+PTX')}+PTX"
        return dataclasses.replace(spec, cuda_archs=(*spec.cuda_archs[:-1], newest))


class BuildExtension(BuildBundles, _BuildModules):
    """A `build_ext` for `CppExtension`, `CUDAExtension` and `OpBuilder.extension()`."""

    @classmethod
    def with_options(cls, **options: object) -> type[BuildExtension]:
        """As in torch. `use_ninja` has no effect: we always use ninja."""
        preset = functools.partialmethod(cls.__init__, **options)
        return type(cls.__name__, (cls,), {"__init__": preset})


def _options(command: Iterable[str]) -> list[str]:
    return tool_choice.split_command(list(command))[1]


def _macro(macro: tuple[Any, ...]) -> str:
    """One of setuptools' (name, value) to define, or (name,) to undefine."""
    if len(macro) == 1:
        return f"-U{macro[0]}"
    return f"-D{macro[0]}" if macro[1] is None else f"-D{macro[0]}={macro[1]}"
