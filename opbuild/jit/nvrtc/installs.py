"""Finding the NVRTC that suits torch and the driver, without opening any."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opbuild import settings
from opbuild.cuda import driver
from opbuild.errors import ToolchainError
from opbuild.jit import torch_install
from opbuild.jit.native import tool_choice

OLDEST = (12, 4)
SYSTEM_FOLDERS = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/usr")


class Nvrtc(NamedTuple):
    library: Path
    builtins: Path
    """Its second library, which it opens by name and so finds only if that is open already."""
    version: tuple[int, int]
    include_dirs: tuple[Path, ...]

    def __str__(self) -> str:
        return "NVRTC {}.{} ({})".format(*self.version, self.library)


def find_nvrtc(who: str = "This op") -> Nvrtc:
    """The first of torch's CUDA version, or else of its major one, that the driver can run."""
    wanted = torch_install.cuda_version()
    usable, reasons = [], []
    for nvrtc in _installed():
        if nvrtc.version < OLDEST:
            reasons.append("{} is older than {}.{}".format(nvrtc, *OLDEST))
        elif driver.is_older_than(nvrtc.version[0]):
            reasons.append(f"{nvrtc} is too new for the driver")
        elif not nvrtc.include_dirs:
            reasons.append(f"{nvrtc} comes without cuda_fp16.h")
        elif wanted in (None, nvrtc.version):
            return nvrtc
        else:
            usable.append(nvrtc)
    if usable and wanted:
        # A cubin links to nothing of torch's, so even another major version will do.
        return min(usable, key=lambda nvrtc: nvrtc.version[0] != wanted[0])
    version = "{}.{}".format(*(wanted or driver.version() or (13, 0)))
    raise ToolchainError(
        f"{who} needs NVRTC, and none{' that will do' * bool(reasons)} was found.\n"
        "  Looked in: NVIDIA's pip wheels, $CUDA_HOME, the conda prefix, the system's folders.\n"
        + "".join(f"  {reason}.\n" for reason in dict.fromkeys(reasons))
        + "  A CUDA build of torch brings it. Otherwise, install it with: "
        f'pip install "cuda-toolkit[nvrtc,cudart]=={version}.*"'
    )


def _installed() -> Iterator[Nvrtc]:
    for libraries, headers in _places():
        for builtins in sorted(glob.glob(f"{glob.escape(libraries)}/libnvrtc-builtins.so.*"))[::-1]:
            if match := re.search(r"\.so\.(\d+)\.(\d+)$", builtins):
                library = Path(libraries, f"libnvrtc.so.{match[1]}")
                if library.is_file():
                    version = int(match[1]), int(match[2])
                    yield Nvrtc(library, Path(builtins), version, _include_dirs(headers))


def _include_dirs(folders: list[str]) -> tuple[Path, ...]:
    if not Path(folders[0], "cuda_fp16.h").is_file():
        return ()
    return tuple(Path(f) for f in (*folders, f"{folders[0]}/cccl") if os.path.isdir(f))


def _places() -> Iterator[tuple[str, list[str]]]:
    """(a folder of libraries, its folders of headers), in order of preference."""
    for site in map(os.path.abspath, sys.path):
        # Since CUDA 13 the wheels share a folder. Before, each had its own.
        for home in sorted(glob.glob(f"{glob.escape(site)}/nvidia/cu[0-9]*"))[::-1]:
            yield f"{home}/lib", [f"{home}/include"]
        parts = ("cuda_runtime", "cuda_cccl", "cuda_nvcc")
        yield f"{site}/nvidia/cuda_nvrtc/lib", [f"{site}/nvidia/{part}/include" for part in parts]
    chosen = tool_choice.chosen_cuda_home()
    homes = [chosen[1] if chosen else "", settings.text("CONDA_PREFIX"), sys.prefix]
    homes += [home for pattern in SYSTEM_FOLDERS for home in sorted(glob.glob(pattern))[::-1]]
    machine = os.uname().machine
    target = "sbsa" if machine == "aarch64" else machine
    for home in filter(None, homes):
        for base in (f"{home}/targets/{target}-linux", home):
            for lib in ("lib64", "lib", f"lib/{machine}-linux-gnu"):
                yield f"{base}/{lib}", [f"{base}/include"]
