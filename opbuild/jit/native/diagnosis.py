"""From a failed build's output to an error that leads with the cause."""

from __future__ import annotations

import re

from opbuild import host_limits, units
from opbuild.errors import BuildError, CompileError, ToolchainError
from opbuild.jit.compiler_output import full_disk, with_colons
from opbuild.jit.native.commands import Commands

_CAUSES = (
    re.compile(r"^\S.*?:\d+(:\d+)?: (fatal |catastrophic )?error"),
    re.compile(r"undefined reference|multiple definition|cannot find -l"),
    re.compile(r"(ptxas|nvcc|nvlink).* (error|fatal) "),
    re.compile(r"\berror\b", re.IGNORECASE),
)
_NO_TORCH = r"\b(torch|ATen|c10|pybind11)/\S+(: No such file|' file not found)"
_NO_OPENMP = r"'omp\.h' file not found|cannot find -lomp|unable to find library -lomp"
_KILLED = re.compile(
    r"Killed signal|^Killed$|signal 9|code=137|internal compiler error: Killed|command: Killed"
    r"|out of memory allocating|memory exhausted|LLVM ERROR: out of memory",
    re.MULTILINE,
)


def readable(output: str, commands: Commands) -> str:
    """The output with the user's own paths, and nvcc's file(line) spelt file:line."""
    names = re.compile(r"(?:\./)?(opbuild-link\d+-)")
    output = names.sub(lambda match: commands.aliases.get(match[1], match[0]), output)
    return with_colons(output)


def failure(output: str, commands: Commands, job_count: int) -> BuildError:
    spec = commands.library
    # After FAILED, ninja repeats the command, which is no part of the cause.
    said = re.sub(r"^(FAILED: .*\n).*\n", r"\1", output, flags=re.MULTILINE)
    # The lines of source that a compiler quotes are indented, and may say anything.
    unquoted = re.sub(r"^[ \t].*", "", said, flags=re.MULTILINE)
    if full := full_disk(unquoted, spec.label, commands.folder):
        return full
    if _KILLED.search(unquoted):
        fewer = "Lower MAX_JOBS, or give" if job_count > 1 else "Give"
        return CompileError(
            f"The compiler was killed while building {spec.label}, most likely for lack of memory "
            f"({job_count} at once; {units.format_bytes(host_limits.memory()[0])} is free now).\n"
            f"  {fewer} the process more memory."
        )
    if arch := re.search(r"Unsupported gpu architecture '(\w+)'", said):
        return ToolchainError(
            f"{commands.tools.toolkit} cannot build {spec.label} for {arch[1]}.\n"
            "  Take it out of TORCH_CUDA_ARCH_LIST, or point CUDA_HOME at a toolkit that has it."
        )
    if ptx := re.search(r"Unsupported \.version ([\d.]+); current version is '?([\d.]+)", said):
        return ToolchainError(
            f"{commands.tools.toolkit} cannot build {spec.label}: it writes PTX {ptx[1]}, "
            f"and its ptxas reads up to {ptx[2]}. Its parts are of two CUDA releases.\n"
            "  Give the wheels nvidia-nvvm and nvidia-cuda-nvcc one version (pip list shows both), "
            "or point CUDA_HOME at a whole toolkit."
        )
    if commands.tools.host.family == "clang" and re.search(_NO_OPENMP, unquoted):
        return ToolchainError(
            f"{spec.label} uses OpenMP, which {commands.tools.host} lacks.\n"
            "  Set CXX=g++, whose threads are torch's own; or install clang's OpenMP with: "
            f"apt install libomp-{commands.tools.host.version[0]}-dev"
        )
    lines = [line for line in said.splitlines() if not line.startswith(("FAILED:", "ninja: build"))]
    at = next(
        (i for cause in _CAUSES for i, line in enumerate(lines) if cause.search(line)),
        max(0, len(lines) - 4),
    )
    shown = "\n".join(line[:400] for line in lines[at : at + 4]) or "The compiler said nothing."
    remedy = "Fix this and load it again."
    if not spec.links_torch and re.search(_NO_TORCH, shown):
        remedy = "It uses torch's headers, so its builder must return True from links_torch()."
    given = (*spec.cxx_args, *spec.nvcc_args, *spec.ldflags)
    joined = [flag for flag in given if re.match(r"-[^D]\S* +-", flag)]
    if joined and not _CAUSES[0].search(shown):
        remedy = f"No shell splits {joined[0]!r}: give each flag as an item of its own."
    return CompileError(f"{shown}\n  {spec.label} did not compile. {remedy}")
