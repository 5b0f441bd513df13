"""A build as `torch.utils.cpp_extension` would be asked for it, turned into a BuildSpec."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from opbuild import settings
from opbuild.errors import InputError, UnsupportedError
from opbuild.jit import flags, targets
from opbuild.jit.native import tool_choice
from opbuild.jit.spec import BuildSpec

# A spec needs a target to get the toolkit, even if no source has device code.
_ANY_GPU = ("7.5+PTX",)
_RELAXED_CONSTEXPR = "--expt-relaxed-constexpr"
_NO_HALF = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")


def shell_words(items: Iterable[str]) -> list[str]:
    """Split flags as a shell would, without running one.

    torch's `load` pastes them into ninja's shell line, so callers put several in one string,
    quote their values, and write "$$" for "$".
    """
    words = []
    for item in items:
        folder = re.fullmatch(r"-[IL](.+)", item)
        try:
            whole = folder and os.path.isdir(folder[1])
            words += [item] if whole else shlex.split(item.replace("$$", "$"))
        except ValueError:
            words.append(item)
    return words


def by_tool(
    extra_compile_args: Mapping[str, Sequence[str]] | Sequence[str],
) -> dict[str, list[str]]:
    """An extension's flags for "cxx", for "nvcc" and so on. A plain list is for both."""
    if not isinstance(extra_compile_args, Mapping):
        extra_compile_args = dict.fromkeys(("cxx", "nvcc"), extra_compile_args)
    given = {tool: list(items or ()) for tool, items in extra_compile_args.items()}
    return {"cxx": [], "nvcc": [], **given}


def cudnn_folders(*names: str) -> list[str]:
    home = settings.text("CUDNN_HOME") or settings.text("CUDNN_PATH")
    return [path for name in names if home and os.path.isdir(path := os.path.join(home, name))]


def spec_of(
    name: str,
    sources: Iterable[str | os.PathLike[str]],
    *,
    include_paths: Iterable[str],
    cxx_args: Sequence[str],
    nvcc_args: Sequence[str],
    ldflags: Sequence[str],
    cuda: bool,
    flags_start: Path,
) -> BuildSpec:
    """Relative paths in flags start at `flags_start`, and all others in the current folder."""
    here = Path.cwd()
    files = tuple(dict.fromkeys(here / source for source in sources))
    suffixes = {file.suffix for file in files}
    if foreign := suffixes & {".sycl", ".hip"}:
        raise UnsupportedError(
            f"{name!r} has a {min(foreign)} source, and this torch was not built for that device. "
            "Install an XPU or ROCm build of torch."
        )
    if ".cu" in suffixes and not cuda:
        raise InputError(f"{name!r} has a .cu source, and with_cuda is False. Leave with_cuda out.")
    device_flags: tuple[str, ...] = ()
    archs: tuple[str, ...] = _ANY_GPU if cuda else ()
    if ".cu" in suffixes:
        device_flags = _anchored(
            [*_common_nvcc_edits(), *_host(nvcc_args), *nvcc_args], flags_start
        )
        archs = targets.named_in(device_flags) or targets.default_archs()
    return BuildSpec(
        name=name,
        sources=files,
        include_paths=tuple(dict.fromkeys(here / path for path in include_paths)),
        cxx_args=_anchored(cxx_args, flags_start),
        nvcc_args=device_flags,
        ldflags=_anchored(ldflags, flags_start),
        cuda_archs=archs,
        links_torch=True,
        module_name=name.rpartition(".")[2],
    )


def _anchored(given: Iterable[str], base: Path) -> tuple[str, ...]:
    """The engine works in a folder of its own, so -Wl,--version-script=FILE needs a full path."""

    def full(piece: re.Match[str]) -> str:
        return str(base / piece[0]) if os.path.isfile(base / piece[0]) else piece[0]

    return flags.anchored(
        (re.sub(r"(?<=[,=])[^,=]+", full, f) if f.startswith("-Wl,") else f for f in given), base
    )


def _common_nvcc_edits() -> list[str]:
    """Projects edit torch's list COMMON_NVCC_FLAGS in place, mostly to get half's operators."""
    common = getattr(sys.modules.get("torch.utils.cpp_extension"), "COMMON_NVCC_FLAGS", None)
    if common is None:
        return []
    usual = [f"-D__CUDA_NO_{what}__" for what in _NO_HALF]
    removed = [f"-U{flag[2:]}" for flag in usual if flag not in common]
    return removed + [flag for flag in common if flag not in (*usual, _RELAXED_CONSTEXPR)]


def _host(nvcc_args: Sequence[str]) -> list[str]:
    """torch gives nvcc $CC as its host compiler."""
    programs = tool_choice.split_command(tool_choice.command_from("CC"))[0]
    chosen = tool_choice.chosen_nvcc_host(nvcc_args)[0]
    return ["-ccbin", programs[-1]] if programs and not chosen else []
