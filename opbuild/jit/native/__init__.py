"""The C++ and CUDA compiler, as far as a cache hit needs it. The build is in library.py.

It stands in the package's own file because each further import is a part of every warm load.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild import settings
from opbuild.errors import BuildError
from opbuild.jit import flags, targets
from opbuild.jit.native import loader, tool_choice
from opbuild.jit.spec import BuildSpec, Compiler

if TYPE_CHECKING:
    from opbuild.jit.compiler_output import Compiled

STABLE_ABI = "stable ABI"
"""In place of a version among the facts. The entry's traits then say which versions it serves."""
_FOR_THIS_CPU = ("-march=native", "-mcpu=native", "-mtune=native")


class NativeCompiler(Compiler):
    """Builds a shared library with the host compiler, nvcc and ninja."""

    _asks_the_linker = True

    def facts(self, spec: BuildSpec) -> Mapping[str, str]:
        facts = self._exact_facts(spec)
        if spec.links_torch:
            from opbuild.jit.native import stable_abi

            if stable_abi.aims_at(spec):
                facts |= {"torch": STABLE_ABI, "python": STABLE_ABI}
        return facts

    def _exact_facts(self, spec: BuildSpec) -> dict[str, str]:
        facts = {"machine": os.uname().machine}
        # The limited API and DLPack's major version are the whole ABI of a light build.
        portable = tool_choice.uses_limited_api(spec)
        facts["python"] = "abi3" if portable else f"{sys.implementation.cache_tag}{sys.abiflags}"
        facts["torch"] = "dlpack 1"
        if spec.links_torch:
            from opbuild.jit import torch_install

            facts["torch"] = torch_install.build_id()
        for where in ("PREPEND", "APPEND") if spec.cuda_archs else ():
            # conda names its compiler here, which is a choice of tool and no flag.
            if others := flags.split_host(tool_choice.nvcc_variable(where))[1]:
                facts[f"NVCC_{where}_FLAGS"] = " ".join(others)
        if options := " ".join(tool_choice.split_command(tool_choice.command_from("CXX"))[1]):
            facts["CXX options"] = options
        every_flag = " ".join((*spec.cxx_args, *spec.nvcc_args, *facts.values()))
        if any(flag in every_flag for flag in _FOR_THIS_CPU):
            facts["CPU features"] = " ".join(sorted(targets.cpu_features()))
        if settings.debugging(spec.name):
            # Debug information holds paths, so such a build cannot follow its sources.
            facts["debug"] = " ".join(map(str, (*spec.sources, *spec.include_paths)))
        return facts

    def objection(self, spec: BuildSpec, traits: Mapping[str, str], can_build: bool) -> str | None:
        if can_build:
            chosen = tool_choice.chosen_tools(spec)
            for tool in ("cxx", "nvcc", "ccbin"):
                built = traits.get(tool, "")
                if tool in chosen:
                    if chosen[tool] and chosen[tool] != built:
                        return f"compiler: built with another {tool} than the one chosen"
                elif traits.get(f"{tool} chosen"):
                    return f"compiler: built with a {tool} that is no longer chosen"
            for name in tool_choice.STEERING_VARIABLES:
                if traits.get(name, "") != settings.text(name):
                    return f"compiler: built with another {name}"
        if needed := traits.get("cpu", "").split():
            lacking = [feature for feature in needed if feature not in targets.cpu_features()]
            if lacking:
                return f"CPU features: it uses {', '.join(lacking)}, which this processor lacks"
        if "cuda" in traits and _driver_is_older_than(int(traits["cuda"].partition(".")[0])):
            return f"toolkit: built with CUDA {traits['cuda']}, too new for this driver"
        return None

    def outdated(self, spec: BuildSpec, traits: Mapping[str, str], exact: bool) -> str | None:
        if "abi" in traits:
            from opbuild.jit.native import stable_abi

            if reason := stable_abi.mismatch(traits):
                return reason
        if "linked" in traits:
            from opbuild.jit.native import link_state

            return link_state.change(spec, traits["linked"], exact)
        if exact and flags.link_more(spec.ldflags):
            return "linked files: the release that built it did not record them"
        return None

    def _released(self, spec: BuildSpec) -> Compiler | None:
        return _FirstRelease() if spec.ldflags or spec.links_torch else None

    def check(self, spec: BuildSpec) -> None:
        from opbuild.jit.native.toolchain import toolchain_for

        toolchain_for(spec)

    def compile(self, spec: BuildSpec, folder: Path) -> Compiled:
        from opbuild.jit.native.library import compile_library

        return compile_library(spec, self._exact_facts(spec), folder)

    def load(self, artifact: Path, spec: BuildSpec) -> Any:
        refusals: set[str] = set()
        while True:
            try:
                return loader.open_library(artifact, spec)
            except BuildError as error:
                from opbuild.jit.native import cuda_libraries

                if str(error) in refusals or not cuda_libraries.preload(str(error)):
                    raise
                refusals.add(str(error))


class _FirstRelease(NativeCompiler):
    """Its recipes hold the files that `ldflags` name, and the versions of a stable-ABI op."""

    _asks_the_linker = False

    def facts(self, spec: BuildSpec) -> Mapping[str, str]:
        return self._exact_facts(spec)


def _driver_is_older_than(major: int) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and int((torch.version.cuda or "0").partition(".")[0]) >= major:
        return False  # Whatever runs this torch runs the op.
    from opbuild.cuda import driver  # Late: ctypes is slow to import.

    return driver.is_older_than(major)
