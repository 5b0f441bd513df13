"""The processors that code is built for: GPU architectures and CPU features."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Sequence

from opbuild import settings
from opbuild.errors import InputError, ToolchainError

_MAJORS = (3, 5, 6, 7, 8, 9, 10, 11, 12)
_TARGET_FLAGS = (
    "-gencode",
    "--generate-code",
    "-arch",
    "--gpu-architecture",
    "-code",
    "--gpu-code",
)
_NAMED = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
}


def parse_archs(text: str | Iterable[str]) -> tuple[str, ...]:
    """Read a list in any spelling that torch takes, into sorted names like "9.0a+PTX"."""
    joined = text if isinstance(text, str) else ";".join(text)
    found: dict[tuple[int, int, str], bool] = {}
    for word in joined.translate(str.maketrans(";,\"'", "    ")).split():
        name = word.lower()
        base = name.removesuffix("+ptx")
        for item in _detected_archs() if name == "native" else _NAMED.get(base, name).split():
            (major, minor), kind, ptx = _read(item) or ((0, 0), "", False)
            if major not in _MAJORS or (kind and major < 9):
                raise InputError(
                    f"{word!r} in {joined!r} is not a GPU architecture. Write compute "
                    "capabilities such as '8.0;9.0a+PTX', or names such as 'Ampere'."
                )
            found[major, minor, kind] = found.get((major, minor, kind)) or ptx or name != base
    return tuple(f"{a}.{b}{kind}{'+PTX' * ptx}" for (a, b, kind), ptx in sorted(found.items()))


def split_arch(arch: str) -> tuple[tuple[int, int], str, bool]:
    """(capability, "" or "a" or "f", has PTX) of a name from `parse_archs`."""
    if parts := _read(arch):
        return parts
    raise InputError(f"{arch!r} is not a GPU architecture. Write it like '9.0a'.")


def _read(arch: str) -> tuple[tuple[int, int], str, bool] | None:
    # By hand: every warm load comes here, and compiling a pattern would be a tenth of its time.
    name = arch.lower().removesuffix("+ptx")
    kind = name[-1] if name.endswith(("a", "f")) else ""
    number = name.removesuffix(kind).removeprefix("sm_").removeprefix("compute_")
    major, minor = number[:-1].removesuffix("."), number[-1:]
    if not (number.isascii() and major.isdecimal() and minor.isdecimal()):
        return None
    return (int(major), int(minor)), kind, len(name) < len(arch)


def default_archs() -> tuple[str, ...]:
    """What TORCH_CUDA_ARCH_LIST names, or else the visible GPUs."""
    return parse_archs(settings.text("TORCH_CUDA_ARCH_LIST")) or parse_archs("native")


def target_flags(nvcc_args: Sequence[str]) -> list[str]:
    """The flags that name GPU targets, each with its value."""
    return [
        flag
        for i, flag in enumerate(nvcc_args)
        if flag.partition("=")[0] in _TARGET_FLAGS or (i and nvcc_args[i - 1] in _TARGET_FLAGS)
    ]


def named_in(nvcc_args: Sequence[str]) -> tuple[str, ...]:
    """Targets that the flags themselves name, which win over any list."""
    line = " ".join(target_flags(nvcc_args))
    if not line:
        return ()
    if re.search(r"[= ]all(-major)?\b", line):
        raise InputError(
            f"{line!r} means other GPUs with each toolkit. Remove it, and name the targets in "
            "TORCH_CUDA_ARCH_LIST."
        )
    if re.search(r"(-arch|--gpu-architecture)[= ]native", line):
        return parse_archs("native")
    found = re.findall(r"(code=\[?\"?|,)?\b(sm|compute)_(\d+[af]?)", line)
    return parse_archs(
        arch + "+PTX" * bool(code and kind == "compute") for code, kind, arch in found
    )


def _detected_archs() -> list[str]:
    if capabilities := visible_gpus():
        return [f"{major}.{minor}" for major, minor in capabilities]
    raise ToolchainError(
        "No GPU is visible, so there is no architecture to build CUDA code for.\n"
        '  Name the targets: TORCH_CUDA_ARCH_LIST="8.0;9.0a", or opbuild build --arch "8.0;9.0a".'
    )


def visible_gpus() -> list[tuple[int, int]]:
    """Compute capabilities of the GPUs in sight. Leaves CUDA uninitialised, so a fork works."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    from opbuild.cuda import devices

    gpus = devices.installed()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = [name.strip() for name in visible.split(",")]
        if not names[0] or names[0].startswith("-"):
            return []
        if all(name.startswith("GPU-") for name in names):
            gpus = tuple(gpu for gpu in gpus if gpu[0].startswith(tuple(names)))
        elif len({capability for _, capability in gpus}) > 1:
            # NVML and CUDA number devices differently, and here it matters which are meant.
            return devices.as_cuda_sees_them()
    return [capability for _, capability in gpus]


def runs_on(arch: str, gpu: tuple[int, int]) -> bool:
    capability, kind, ptx = split_arch(arch)
    if kind == "a":
        return capability == gpu
    return capability <= gpu and (capability[0] == gpu[0] or (ptx and not kind))


def can_stand_in(built: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether code for `built` runs wherever this process would have run code for `wanted`."""
    if not built or not wanted:
        return not built and not wanted
    needs = [(gpu, arch) for gpu in visible_gpus() for arch in wanted if runs_on(arch, gpu)]
    needs = needs or [(split_arch(arch)[0], arch) for arch in wanted]
    # A builder that asks for nothing but "a" targets uses their instructions.
    special = all(split_arch(arch)[1] for arch in wanted)
    return all(
        any(runs_on(have, gpu) and (split_arch(have)[1] or not special) for have in built)
        for gpu, _ in needs
    )


@functools.cache
def cpu_features() -> frozenset[str]:
    """This processor's features, as /proc/cpuinfo spells them."""
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
            for line in lines:
                if line.startswith(("flags", "Features")):
                    return frozenset(line.partition(":")[2].split())
    except OSError:
        pass
    return frozenset()
