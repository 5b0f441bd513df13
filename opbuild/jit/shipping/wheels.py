"""Bundles in a setuptools build, with the sources that their keys need and the wheel's tag."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from opbuild import settings
from opbuild.errors import BuildError, ToolchainError
from opbuild.jit import targets
from opbuild.jit.cache import key, reader
from opbuild.jit.cache.key import Json
from opbuild.jit.shipping import bundle

_FLAG_VARIABLES = ("CFLAGS", "CPPFLAGS", "CXXFLAGS", "LDFLAGS")
_OLDEST_PYTHON = 10
_GPU_ARTIFACTS = ("kernels.json", "kernel.cubin")  # NVRTC's and Triton's.


class BundleExtension(Extension):
    """Becomes a bundle folder that holds every variant of a builder.

    If it is `optional`, CUDA code is left out where no GPU is named or visible.
    """

    def __init__(self, name: str, builder: bundle.Buildable, optional: bool = False) -> None:
        super().__init__(name, [], optional=optional)
        self.builder = builder


class BuildBundles(build_ext):
    """Builds each BundleExtension, and leaves other extensions to the next class."""

    command_name = "build_ext"

    def get_ext_filename(self, fullname: str) -> str:
        if isinstance(self.ext_map.get(fullname), BundleExtension):
            return str(Path(*fullname.split(".")))
        usual: Callable[[str], str] = super().get_ext_filename
        return usual(fullname)

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **options: Any) -> Any:
        # An in-place or editable build copies each result into the source tree.
        if Path(infile).is_dir():
            shutil.rmtree(outfile, ignore_errors=True)
            return shutil.copytree(infile, outfile), True
        return super().copy_file(infile, outfile, *args, **options)

    def get_output_mapping(self) -> dict[str, str]:
        # A strict editable install links each of these, and cannot link a folder.
        return {k: v for k, v in super().get_output_mapping().items() if not Path(v).is_dir()}

    def get_source_files(self) -> list[str]:
        """What the source distribution needs."""
        ours = {file for extension in self._bundles() for file in self._sources(extension)}
        return [*super().get_source_files(), *sorted(map(os.path.relpath, ours))]

    def build_extensions(self) -> None:
        everything, bundles = self.extensions, self._bundles()
        self.extensions = [extension for extension in everything if extension not in bundles]
        try:
            if self.extensions:
                super().build_extensions()
        finally:
            modules, self.extensions = self.extensions, everything
        if not bundles:
            return
        if self.define or self.undef or any(map(settings.text, _FLAG_VARIABLES)):
            self.warn(
                f"-D, -U, {', '.join(_FLAG_VARIABLES)} do not apply to a bundle, which is found "
                "by its builder's flags. Give such flags in the builder."
            )
        manifests = []
        for name in dict.fromkeys(extension.name for extension in bundles):
            manifests += self._build_bundle([each for each in bundles if each.name == name])
        if not self._makes_wheel():
            return
        wheel: Any = self.distribution.command_obj["bdist_wheel"]
        if not modules and all(m["artifact"] in _GPU_ARTIFACTS for m in manifests):
            # It has no code for the host, so auditwheel would refuse to make it a manylinux wheel.
            wheel.get_tag = lambda: ("py3", "none", "any")
        elif tag := _abi3_tag(manifests, modules):
            wheel.py_limited_api = wheel.py_limited_api or tag

    def _bundles(self) -> list[BundleExtension]:
        return [each for each in self.extensions if isinstance(each, BundleExtension)]

    def _package(self, extension: Extension) -> tuple[Path, Path]:
        """The top-level package of an extension: in the source tree, and in the build."""
        name = extension.name.partition(".")[0]
        build_py: Any = self.get_finalized_command("build_py")
        return Path(os.path.abspath(build_py.get_package_dir(name))), Path(self.build_lib, name)

    def _sources(self, extension: BundleExtension) -> set[Path]:
        # Any target will do to list files, and making a source distribution needs no GPU.
        with bundle.targeting(None if _has_target() else "9.0"):
            units = bundle.units_of([extension.builder])
        return _mentioned(self._package(extension)[0], units)

    def _units(self, extension: BundleExtension) -> list[bundle.Unit]:
        try:
            return bundle.units_of([extension.builder])
        except ToolchainError:
            if not extension.optional or _has_target():
                raise
        self.warn(
            f"{type(extension.builder).__name__} is left to be compiled at first use, as no GPU is "
            "visible. To prebuild it, set cuda-archs in [tool.opbuild], or TORCH_CUDA_ARCH_LIST."
        )
        return []

    def _build_bundle(self, extensions: Sequence[BundleExtension]) -> list[Json]:
        """The manifests of its entries."""
        folder = Path(self.get_ext_fullpath(extensions[0].name))
        package, copy = self._package(extensions[0])
        # Start afresh, or a wheel would carry every earlier build too.
        shutil.rmtree(folder, ignore_errors=True)
        units = list({u.spec: u for each in extensions for u in self._units(each)}.values())
        files = {file for extension in extensions for file in self._sources(extension)}
        artifacts = built(units, folder)
        manifests = [json.loads(a.with_name(reader.MANIFEST).read_bytes()) for a in artifacts]
        for unit, manifest in zip(units, manifests, strict=True):
            for file in _key_files(unit, manifest):
                if file.is_relative_to(package):
                    files.add(file)
                elif self._makes_wheel() and _is_the_projects(file):
                    raise BuildError(
                        f"{unit.spec.label} is found by the content of {file}, which lies outside "
                        f"the package and so will not be installed.\n  Move it into {package}."
                    )
        shutil.rmtree(folder / "locks", ignore_errors=True)
        for file in files:
            target = copy / file.relative_to(package)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            shutil.copyfile(file, target)
        return manifests

    def _makes_wheel(self) -> bool:
        return "bdist_wheel" in self.distribution.command_obj and not self.editable_mode


def built(units: Sequence[bundle.Unit], out: Path | None) -> list[Path]:
    """The units' artifacts, in the bundle `out` or else in the cache."""
    outcomes = bundle.build_units(units, out)
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error
    return [outcome.artifact for outcome in outcomes if outcome.artifact]


def _has_target() -> bool:
    return bool(settings.text("TORCH_CUDA_ARCH_LIST") or targets.visible_gpus())


def _is_the_projects(file: Path) -> bool:
    """A virtual environment may lie in the project, and what it holds is installed by others."""
    return file.is_relative_to(Path.cwd()) and not {"site-packages", "dist-packages"} & {
        *file.parts
    }


def _key_files(unit: bundle.Unit, manifest: Json) -> set[Path]:
    """What a lookup will read, apart from opbuild's own headers."""
    headers = key.header_paths(unit.spec, manifest["watched"]).values()
    read = (*key.input_files(unit.spec, unit.compiler), *headers)
    paths = {Path(os.path.normpath(path)) for path in read}
    return {path for path in paths if path.is_file() and not path.is_relative_to(key.BINDING_DIR)}


def _abi3_tag(manifests: Sequence[Json], modules: Sequence[Extension]) -> str | None:
    """The oldest Python that all of these serve, such as "cp310"; None if one needs this Python."""
    if "t" in sys.abiflags or not all(module.py_limited_api for module in modules):
        return None
    asked = repr([(module.define_macros, module.extra_compile_args) for module in modules])
    minors = [_OLDEST_PYTHON]
    for manifest in manifests:
        recipe, traits = manifest["recipe"], manifest["watched"]["traits"]
        if "python" in traits or str(sys.implementation.cache_tag) in repr(recipe):
            return None
        asked += repr(recipe)
        minors += map(int, traits.get("oldest python", "").split(".")[1:2])
    minors += (int(minor, 16) for minor in re.findall(r"Py_LIMITED_API\W+0x0?3(\w\w)", asked))
    return f"cp3{max(minors)}"


def _mentioned(package: Path, units: Iterable[bundle.Unit]) -> set[Path]:
    """The package's files that a build for any target might read, found without a compiler.

    They are the units' sources, and every file whose name their flags or, in turn, their
    preprocessor lines hold.
    """
    by_name: dict[str, list[Path]] = {}
    for folder, _, names in os.walk(package, followlinks=True):
        for name in names if "opbuild_prebuilt" not in folder else ():
            by_name.setdefault(name, []).append(Path(folder, name))
    pending: list[Path] = []

    def follow(text: str) -> None:
        for name in re.findall(r"""[^/"<>]+(?=[">])|[^\s/"<>=,@]+""", text):
            pending.extend(by_name.pop(name, ()))

    for unit in units:
        spec = unit.spec
        pending += (Path(os.path.normpath(path)) for path in key.input_files(spec))
        follow("\n".join((*spec.cxx_args, *spec.nvcc_args, *spec.ldflags)))
    found = set()
    for file in pending:
        if file not in found and file.is_relative_to(package) and file.is_file():
            found.add(file)
            lines = re.findall(rb"#\s*(?:include|define|embed|if|elif)\b.*", file.read_bytes())
            for line in lines:
                follow(os.fsdecode(line))
    return found
