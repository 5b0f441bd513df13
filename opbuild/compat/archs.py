"""The toolkit's version and GPU targets, as DeepSpeed's builders see them."""

from __future__ import annotations

from typing import Any

from opbuild.errors import ToolchainError
from opbuild.jit import targets, torch_install
from opbuild.jit.native import toolchain


def installed_cuda_version(name: str = "") -> tuple[int, int]:
    """(major, minor) of the toolkit that a build would use."""
    major, minor = toolchain.find_toolkit(repr(name) if name else "This op").version
    return major, minor


def get_default_compute_capabilities() -> str:
    """The GPUs in common use that the toolkit builds for, as TORCH_CUDA_ARCH_LIST spells them."""
    version: tuple[int, ...]
    try:
        version = installed_cuda_version()
    except ToolchainError:  # DeepSpeed's setup.py asks on every machine.
        version = torch_install.cuda_version() or (12, 0)
    since = {"7.5": (10, 0), "8.0": (11, 0), "8.6": (11, 1), "9.0": (11, 8), "10.0;12.0": (12, 8)}
    return ";".join(arch for arch, first in since.items() if version >= first)


class Arch(str):
    """A target such as "9.0a+PTX". Older builders read it as text, and newer ones by field."""

    def __init__(self, text: str) -> None:
        (self.major, self.minor), self.suffix, self.ptx = targets.split_arch(text)


class SplitArch(list[str]):
    """The same as ["9", "0a+PTX"], which older builders get from `filter_ccs`."""

    def __init__(self, arch: Any) -> None:
        text = spelled(arch)
        super().__init__(text.split("."))
        vars(self).update(vars(Arch(text)))

    def __str__(self) -> str:
        return ".".join(self)


def spelled(arch: Any) -> str:
    """The text of a target in any of the forms that `filter_ccs` may return."""
    is_split = isinstance(arch, list | tuple) and not hasattr(arch, "major")
    return ".".join(map(str, arch)) if is_split else str(arch)


def with_ptx(archs: tuple[str, ...]) -> tuple[str, ...]:
    """The targets, able to serve later GPUs too. The PTX of an "a" target serves no other."""
    plain = [arch for arch in archs if not Arch(arch).suffix]
    if not plain or any(Arch(arch).ptx for arch in archs):
        return archs
    return targets.parse_archs([*archs, f"{plain[-1]}+PTX"])
