"""The C++ and CUDA compiler, as far as a cache hit needs it. The build is in ninja_build.py."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.errors import InputError
from opbuild.jit import flags, loader, settings, targets
from opbuild.jit.spec import BuildSpec, Compiler

if TYPE_CHECKING:
    from opbuild.jit.compiled import Compiled

_STEERING_VARIABLES = ("GCC_EXEC_PREFIX", "COMPILER_PATH", "LD_RUN_PATH")
_FOR_THIS_CPU = ("-march=native", "-mcpu=native", "-mtune=native")


class NativeCompiler(Compiler):
    """Builds a shared library with the host compiler, nvcc and ninja."""

    def facts(self, spec: BuildSpec) -> Mapping[str, str]:
        facts = {"machine": os.uname().machine}
        # The limited API and DLPack's major version are the whole ABI of a light build.
        portable = uses_limited_api(spec)
        facts["python"] = "abi3" if portable else f"{sys.implementation.cache_tag}{sys.abiflags}"
        facts["torch"] = "dlpack 1"
        if spec.links_torch:
            from opbuild.jit import torch_install

            facts["torch"] = torch_install.build_id()
        for where in ("PREPEND", "APPEND") if spec.cuda_archs else ():
            # conda names its compiler here, which is a choice of tool and no flag.
            if others := flags.split_host(nvcc_variable(where))[1]:
                facts[f"NVCC_{where}_FLAGS"] = " ".join(others)
        if options := " ".join(split_command(command_from("CXX"))[1]):
            facts["CXX options"] = options
        every_flag = " ".join((*spec.cxx_args, *spec.nvcc_args, *facts.values()))
        if any(flag in every_flag for flag in _FOR_THIS_CPU):
            facts["CPU features"] = " ".join(sorted(targets.cpu_features()))
        return facts

    def objection(self, spec: BuildSpec, traits: Mapping[str, str], can_build: bool) -> str | None:
        if can_build:
            chosen = chosen_tools(spec)
            for tool in ("cxx", "nvcc", "ccbin"):
                built = traits.get(tool, "")
                if tool in chosen:
                    if chosen[tool] and chosen[tool] != built:
                        return f"compiler: built with another {tool} than the one chosen"
                elif traits.get(f"{tool} chosen"):
                    return f"compiler: built with a {tool} that is no longer chosen"
            for name in _STEERING_VARIABLES:
                if traits.get(name, "") != settings.text(name):
                    return f"compiler: built with another {name}"
        if needed := traits.get("cpu", "").split():
            lacking = [feature for feature in needed if feature not in targets.cpu_features()]
            if lacking:
                return f"CPU features: it uses {', '.join(lacking)}, which this processor lacks"
        if "cuda" in traits and _driver_is_older_than(int(traits["cuda"].partition(".")[0])):
            return f"toolkit: built with CUDA {traits['cuda']}, too new for this driver"
        return None

    def check(self, spec: BuildSpec) -> None:
        from opbuild.jit.toolchain import toolchain_for

        toolchain_for(spec)

    def compile(self, spec: BuildSpec, folder: Path) -> Compiled:
        from opbuild.jit.ninja_build import compile_library

        return compile_library(spec, folder)

    def load(self, artifact: Path, spec: BuildSpec) -> Any:
        return loader.open_library(artifact, spec)


def uses_limited_api(spec: BuildSpec) -> bool:
    return not spec.links_torch and "t" not in sys.abiflags  # Free-threaded Python has none.


def command_from(variable: str) -> list[str]:
    value = settings.text(variable)
    if not value or os.path.isfile(value):
        return [value] if value else []
    if not any(quote in value for quote in "\"'\\"):
        return value.split()
    import shlex

    try:
        return shlex.split(value)
    except ValueError as error:
        raise InputError(f"{variable}={value!r} is not a command: {error}. Fix it.") from None


def steering() -> dict[str, str]:
    """The variables that pick the compiler's parts, as far as they are set."""
    return {name: value for name in _STEERING_VARIABLES if (value := settings.text(name))}


def nvcc_variable(where: str) -> list[str]:
    return settings.text(f"NVCC_{where}_FLAGS").split()


def host_in_flags(nvcc_args: Sequence[str]) -> str:
    """The -ccbin that nvcc will see last, or ""."""
    return flags.split_host([*nvcc_variable("PREPEND"), *nvcc_args, *nvcc_variable("APPEND")])[0]


def chosen_nvcc_host(nvcc_args: Sequence[str]) -> tuple[list[str], str]:
    """(the host compiler that the user named for nvcc alone, where). nvcc takes a folder too."""
    named = host_in_flags(nvcc_args)
    command = [named] if named else command_from("NVCC_CCBIN")
    if len(command) == 1 and os.path.isdir(command[0]):
        command = [os.path.join(command[0], "gcc")]
    return command, "-ccbin" if named else "$NVCC_CCBIN"


def split_command(command: list[str]) -> tuple[list[str], list[str]]:
    """(programs, options): "ccache g++ -m64" is (["ccache", "g++"], ["-m64"])."""
    count = next((i for i, word in enumerate(command) if word.startswith("-")), len(command))
    return command[:count], command[count:]


def which(program: str) -> str | None:
    for folder in [""] if "/" in program else os.get_exec_path():
        path = os.path.join(folder, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    return None


def fingerprint(programs: list[str]) -> str:
    """Tells programs apart without running them; "" if one is absent.

    The size and first block cover a script whole, and a binary's build id.
    """
    state = hashlib.sha256()
    for program in programs:
        try:
            with open(which(program) or "", "rb") as file:
                state.update(b"%d %s" % (os.fstat(file.fileno()).st_size, file.read(1 << 16)))
        except OSError:
            return ""
        # One binary can be several compilers, told apart by the name it is called by.
        state.update(os.fsencode(os.path.basename(program)))
    return state.hexdigest()[:32]


def chosen_cuda_home() -> tuple[str, str] | None:
    """(variable, folder)"""
    names = [name for name in ("CUDA_HOME", "CUDA_PATH") if settings.text(name)]
    return (names[0], str(settings.absolute(settings.text(names[0])))) if names else None


def chosen_tools(spec: BuildSpec) -> dict[str, str]:
    """Fingerprints of the compilers that the user named; "" for one that is absent."""
    chosen = {"cxx": split_command(command_from("CXX"))[0]}
    if spec.cuda_archs:
        home = chosen_cuda_home()
        chosen["nvcc"] = [os.path.join(home[1], "bin", "nvcc")] if home else []
        chosen["ccbin"] = split_command(chosen_nvcc_host(spec.nvcc_args)[0])[0]
    return {tool: fingerprint(programs) for tool, programs in chosen.items() if programs}


def _driver_is_older_than(major: int) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and int((torch.version.cuda or "0").partition(".")[0]) >= major:
        return False  # Whatever runs this torch runs the op.
    return 0 < driver_cuda_major() < major


def driver_cuda_major() -> int:
    """The newest CUDA major version that the driver runs, or 0."""
    return (targets.driver_version() or (0, 0))[0]
