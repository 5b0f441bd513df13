"""Finding the host compiler, nvcc and ninja, choosing a set that fits, and saying why."""

from __future__ import annotations

import functools
import glob
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opbuild import settings
from opbuild.errors import ToolchainError
from opbuild.jit import process, torch_install
from opbuild.jit.native import tool_choice
from opbuild.jit.spec import BuildSpec

SYSTEM_TOOLKITS = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda")
_OLDEST = {17: {"gcc": 9, "clang": 10}, 20: {"gcc": 10, "clang": 10}}
"""By C++ standard."""


@dataclass(frozen=True)
class HostCompiler:
    command: tuple[str, ...]
    family: str
    version: tuple[int, ...]
    origin: str
    include_dirs: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.family} {dotted(self.version)} ({' '.join(self.command)}, {self.origin})"


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, ...]
    origin: str
    include_dir: Path
    library_dir: Path

    def __str__(self) -> str:
        return f"CUDA {dotted(self.version)} ({self.nvcc}, {self.origin})"


@dataclass(frozen=True)
class Toolchain:
    ninja: Path
    host: HostCompiler
    toolkit: Toolkit | None
    nvcc_host: HostCompiler
    rejected: tuple[str, ...]
    """Each candidate that was passed over, with the reason."""

    def explain(self) -> list[str]:
        lines = [f"C++: {self.host}", f"ninja: {self.ninja}"]
        if self.toolkit:
            lines.append(f"nvcc: {self.toolkit}")
        if self.nvcc_host != self.host:
            lines.append(f"C++ under nvcc: {self.nvcc_host}")
        return lines + [f"passed over: {reason}" for reason in self.rejected]


def dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def toolchain_for(spec: BuildSpec) -> Toolchain:
    return find_toolchain(bool(spec.cuda_archs), spec.label, spec.nvcc_args, standard_for(spec))


def standard_for(spec: BuildSpec) -> int:
    """The C++ standard that a build gets unless its flags name one."""
    return 20 if spec.links_torch and torch_install.release() >= (2, 12) else 17


def find_toolchain(
    cuda: bool = False, who: str = "This op", nvcc_args: Sequence[str] = (), standard: int = 17
) -> Toolchain:
    """The tools that a build would use now. Raises ToolchainError with the remedy."""
    rejected: list[str] = []
    cxx = tool_choice.command_from("CXX"), "$CXX"
    host = next(_host_compilers(*cxx, rejected, standard), None)
    if host is None:
        raise ToolchainError(
            f"{who} needs a C++ compiler, and none that works was found.\n"
            f"  Looked in: {'; '.join(rejected)}.\n"
            "  Install one (apt install g++, or conda install -c conda-forge gxx), or set CXX."
        )
    if not cuda:
        return Toolchain(find_ninja(who), host, None, host, tuple(rejected))
    toolkit = find_toolkit(who, rejected)
    every_flag = (
        *tool_choice.nvcc_variable("PREPEND"),
        *nvcc_args,
        *tool_choice.nvcc_variable("APPEND"),
    )
    any_host = any("allow-unsupported-compiler" in flag for flag in every_flag)
    ccbin = tool_choice.chosen_nvcc_host(nvcc_args)
    separate = bool(ccbin[0])
    refusals: list[str] = []
    for candidate in _host_compilers(*(ccbin if separate else cxx), refusals, standard):
        newest = _newest_host(toolkit, candidate.family)
        if any_host or newest is None or candidate.version[0] <= newest:
            host = host if separate else candidate
            return Toolchain(find_ninja(who), host, toolkit, candidate, (*rejected, *refusals))
        refusals.append(f"{candidate} is newer than {candidate.family} {newest}, nvcc's limit")
    raise ToolchainError(
        f"{who} needs a host compiler that {toolkit} accepts.\n  {'; '.join(refusals)}.\n"
        f"  Install g++-{_newest_host(toolkit, 'gcc')} or older and name it in "
        f"{ccbin[1] if separate else 'CXX'}, or install a newer toolkit and set CUDA_HOME."
    )


def _host_compilers(
    named: list[str], where: str, rejected: list[str], standard: int
) -> Iterator[HostCompiler]:
    """Working compilers, best first. One that the user named is the only candidate."""
    if named:
        candidates = [(named, where)]
    else:
        beside = os.path.dirname(sys.executable)
        versions = [f"g++-{major}" for major in range(20, _OLDEST[17]["gcc"] - 1, -1)]
        found = [tool_choice.which(name) for name in ("c++", "g++", *versions, "clang++")]
        candidates = [([path], "PATH") for path in found if path]
        conda = glob.glob(os.path.join(glob.escape(beside), "*-conda-linux-gnu-g++"))
        candidates += [([path], "beside Python") for path in sorted(conda)]
        if not candidates:
            rejected.append(f"{where} (unset), PATH (no c++, g++ or clang++), {beside}")
    for command, origin in candidates:
        programs, options = tool_choice.split_command(command)
        resolved = [tool_choice.which(program) or "" for program in programs]
        if not resolved or not all(resolved):
            rejected.append(f"{origin} ({' '.join(command)}: no such program)")
            continue
        host = _probe_host((*resolved, *options), origin, tool_choice.fingerprint(resolved))
        if isinstance(host, str):
            rejected.append(f"{origin} ({' '.join(command)}: {host})")
        elif host.version[0] < (oldest := _OLDEST[standard][host.family]):
            rejected.append(f"{host} is older than {oldest}, which C++{standard} needs")
        else:
            yield host


def run_tool(command: Sequence[str], folder: Path | None = None) -> tuple[int, str]:
    """(status, output) of a quick question to a tool."""
    hidden = ("CPATH", "CPLUS_INCLUDE_PATH")
    environment = {k: v for k, v in os.environ.items() if k not in hidden} | {"LC_ALL": "C"}
    try:
        with process.start(
            command, folder, environment, subprocess.DEVNULL, subprocess.PIPE
        ) as tool:
            try:
                output, errors = tool.communicate(timeout=120)
            finally:
                tool.kill()
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return tool.returncode, os.fsdecode(output + errors)


@functools.cache
def _probe_host(command: tuple[str, ...], origin: str, fingerprint: str) -> HostCompiler | str:
    status, output = run_tool([*command, "-x", "c++", "-E", "-dM", "-v", "-"])
    macros = dict(re.findall(r"^#define (\w+) (\d+)$", output, re.MULTILINE))
    if status != 0 or "__GNUC__" not in macros:
        return f"does not work: {(output.strip().splitlines() or ['no output'])[-1]}"
    if "__clang__" in macros:
        family, parts = "clang", ("__clang_major__", "__clang_minor__")
    else:
        family, parts = "gcc", ("__GNUC__", "__GNUC_MINOR__")
    version = tuple(int(macros.get(part, 0)) for part in parts)
    listing = output.partition("<...> search starts here:\n")[2].partition("End of search")[0]
    folders = tuple(os.path.realpath(line.strip()) for line in listing.splitlines())
    return HostCompiler(command, family, version, origin, folders)


def _nvcc_candidates() -> Iterator[tuple[str, list[str]]]:
    """(where, nvcc paths that may be there), in order of preference."""
    yield "PATH", [tool_choice.which("nvcc") or ""]
    prefixes = dict.fromkeys(filter(None, [settings.text("CONDA_PREFIX"), sys.prefix]))
    yield "the conda prefix", [os.path.join(prefix, "bin", "nvcc") for prefix in prefixes]
    wheels = [os.path.join(glob.escape(folder), "nvidia/cu*/bin/nvcc") for folder in sys.path]
    yield "NVIDIA's pip wheels", [path for w in wheels for path in sorted(glob.glob(w))[::-1]]
    homes = [home for pattern in SYSTEM_TOOLKITS for home in sorted(glob.glob(pattern))[::-1]]
    yield "the system's folders", [os.path.join(home, "bin", "nvcc") for home in homes]


def find_toolkit(who: str = "This op", rejected: list[str] | None = None) -> Toolkit:
    """The toolkit that the user named, or else the one that best matches torch's CUDA."""
    rejected = [] if rejected is None else rejected
    wanted = torch_install.cuda_version()
    home = tool_choice.chosen_cuda_home()
    places = [(f"${home[0]}", [f"{home[1]}/bin/nvcc"])] if home else list(_nvcc_candidates())
    install = (
        f'pip install "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={dotted(wanted or (13, 0))}.*"'
        if not wanted or wanted[0] >= 13
        else f"conda install -c conda-forge cuda-nvcc cuda-version={dotted(wanted)}"
    )
    skip = settings.switch("OPBUILD_SKIP_CUDA_CHECK") or settings.switch("DS_SKIP_CUDA_CHECK")
    found: list[Toolkit] = []
    broken = []
    for origin, path in ((origin, path) for origin, paths in places for path in paths):
        if not (found and wanted in (None, found[-1].version)) and os.path.isfile(path):
            toolkit = _probe_toolkit(os.path.abspath(path), origin, tool_choice.fingerprint([path]))
            if isinstance(toolkit, str):
                broken.append(f"{path} {toolkit}")
            elif not skip and (mixture := _mixture(toolkit)):
                broken.append(f"{path} {mixture}")
            elif all(other.nvcc != toolkit.nvcc for other in found):
                found.append(toolkit)
    rejected += broken
    if not found:
        looked = [f"${home[0]} ({home[1]})"] if home else ["$CUDA_HOME (unset)"]
        looked += [] if home else [origin for origin, _ in places]
        raise ToolchainError(
            f"{who} needs nvcc, and none{' that works' * bool(broken)} was found.\n"
            f"  Looked in: {', '.join(looked)}.\n"
            + "".join(f"  {reason}.\n" for reason in broken)
            + (f"  Correct or unset {home[0]}.\n" if home else "")
            + f"  Install it with: {install}"
        )
    if wanted is None:
        return found[0]
    best = min(found, key=lambda t: (t.version != wanted, t.version[0] != wanted[0]))
    rejected += [f"{t} is no nearer torch's CUDA {dotted(wanted)}" for t in found if t != best]
    if best.version[0] != wanted[0] and not skip:
        raise ToolchainError(
            f"{who} would be built with {best}, but torch was built with CUDA {dotted(wanted)}.\n"
            f"  Point CUDA_HOME at a {wanted[0]}.x toolkit, or unset it and run: {install}\n"
            "  To build anyway, set OPBUILD_SKIP_CUDA_CHECK=1."
        )
    return best


@functools.cache
def _probe_toolkit(nvcc: str, origin: str, fingerprint: str) -> Toolkit | str:
    # nvcc finds its parts from the path that it is called by, which a symlink would mislead.
    real = Path(os.path.realpath(nvcc))
    path = real if real.name == "nvcc" else Path(nvcc)
    status, output = run_tool([str(path), "--version"])
    version = re.search(r"release (\d+)\.(\d+)", output)
    if status != 0 or not version:
        return f"does not work: {output.strip()[-200:]}"
    homes = [path.parent.parent]
    if not (path.parent / "nvcc.profile").is_file():
        # A wrapper script. Ask the real one where it lives.
        output = run_tool([str(path), "--dryrun", "-E", "-x", "cu", os.devnull])[1]
        homes[:0] = [Path(here).parent for here in re.findall(r"^#\$ _HERE_=(.+)", output, re.M)]
    machine = os.uname().machine
    target = "sbsa" if machine == "aarch64" else machine
    bases = [base for home in homes for base in (home / f"targets/{target}-linux", home)]
    includes = [base / "include" for base in bases]
    libraries = [b / lib for b in bases for lib in ("lib64", "lib", f"lib/{machine}-linux-gnu")]
    include = next((f for f in includes if (f / "cuda_runtime_api.h").is_file()), None)
    library = next((f for f in libraries if (f / "libcudart_static.a").is_file()), None)
    if include is None or library is None:
        return f"comes without the CUDA runtime's {'library' if include else 'headers'}"
    return Toolkit(path, (int(version[1]), int(version[2])), origin, include, library)


def _mixture(toolkit: Toolkit) -> str:
    """Says if the headers are another release's, as when pip has upgraded one wheel of several."""
    text = (toolkit.include_dir / "cuda_runtime_api.h").read_text(errors="replace")
    match = re.search(r"define\s+CUDART_VERSION\s+(\d+)", text)
    headers = (int(match[1]) // 1000, int(match[1]) % 1000 // 10) if match else toolkit.version
    if headers == toolkit.version:
        return ""
    return f"is of CUDA {dotted(toolkit.version)}, and its headers are of CUDA {dotted(headers)}"


def _newest_host(toolkit: Toolkit, family: str) -> int | None:
    """The newest major version of a compiler that nvcc takes, as the toolkit itself states it."""
    try:
        text = (toolkit.include_dir / "crt/host_config.h").read_text(errors="replace")
    except OSError:
        return None
    if family == "gcc":
        match = re.search(r"#if __GNUC__ > (\d+)", text)
        return int(match[1]) if match else None
    limits = re.findall(r"__clang_major__ >= *(\d+)", text)
    return int(limits[-1]) - 1 if limits else None


def find_ninja(who: str = "This op") -> Path:
    """Our dependency's own binary first: it is there even when the venv is not activated."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    try:
        import ninja

        folders.insert(0, ninja.BIN_DIR)
    except (ImportError, AttributeError):
        pass
    for program in (*(os.path.join(folder, "ninja") for folder in folders if folder), "ninja"):
        if path := tool_choice.which(program):
            return Path(path)
    raise ToolchainError(
        f"{who} needs ninja, and none was found.\n  Looked in: {', '.join(folders)}, PATH.\n"
        "  Install it with: pip install ninja"
    )
