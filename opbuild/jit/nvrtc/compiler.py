"""NVRTC as a `Compiler`, as far as a cache hit needs it. The build is in build.py."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from opbuild import settings
from opbuild.cuda import driver
from opbuild.jit import engine
from opbuild.jit.spec import BuildSpec, Compiler

if TYPE_CHECKING:
    from opbuild.jit.compiler_output import Compiled
    from opbuild.jit.nvrtc.module import Module

# The version of kernels.json, and of the options that build.py adds.
_FORMAT = "1"


@dataclass(frozen=True)
class NvrtcSpec(BuildSpec):  # type: ignore[misc]
    """NVRTC's options are its `nvcc_args`."""

    instances: tuple[str, ...] = ()
    """Template instances to compile, such as "scale<float, 4>"."""


class NvrtcCompiler(Compiler):
    """Compiles each source for each target, with or without a GPU."""

    def facts(self, spec: BuildSpec) -> Mapping[str, str]:
        assert isinstance(spec, NvrtcSpec)
        facts = {"NVRTC launch format": _FORMAT, "instances": "; ".join(spec.instances)}
        if settings.debugging(spec.name):
            # Debug information holds paths, so such a build cannot follow its sources.
            facts["debug"] = " ".join(map(str, (*spec.sources, *spec.include_paths)))
        return facts

    def objection(self, spec: BuildSpec, traits: Mapping[str, str], can_build: bool) -> str | None:
        if driver.is_older_than(int(traits["nvrtc"].partition(".")[0])):
            return f"toolkit: built with NVRTC {traits['nvrtc']}, too new for this driver"
        return None

    def check(self, spec: BuildSpec) -> None:
        from opbuild.jit.nvrtc.installs import find_nvrtc

        find_nvrtc(spec.label)

    def compile(self, spec: BuildSpec, folder: Path) -> Compiled:
        from opbuild.jit.nvrtc.build import compile_images

        assert isinstance(spec, NvrtcSpec)
        return compile_images(spec, spec.instances, folder)

    def load(self, artifact: Path, spec: BuildSpec) -> Module:
        from opbuild.jit.nvrtc.module import Module

        assert isinstance(spec, NvrtcSpec)
        images = json.loads(artifact.read_bytes())
        code = {image["file"]: artifact.with_name(image["file"]).read_bytes() for image in images}

        def instantiate(instance: str) -> Module:
            module: Module = engine.load(replace(spec, instances=(instance,)), self)
            return module

        return Module(spec.label, images, code, instantiate)
