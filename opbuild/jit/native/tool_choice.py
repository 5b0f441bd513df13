"""The tools that the user's variables and flags name, told apart without running them."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Sequence

from opbuild import settings
from opbuild.errors import InputError
from opbuild.jit import flags
from opbuild.jit.spec import BuildSpec

STEERING_VARIABLES = ("GCC_EXEC_PREFIX", "COMPILER_PATH", "LD_RUN_PATH")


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
    return {name: value for name in STEERING_VARIABLES if (value := settings.text(name))}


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
