"""What a compiler hands back."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opbuild.errors import CacheError

__all__ = ["Compiled"]


@dataclass(frozen=True)
class Compiled:
    """What a compiler made."""

    artifact: Path
    extras: Sequence[Path] = ()
    """More files for the entry. They will lie beside the artifact, under their own names."""
    headers: Sequence[Path] = ()
    """The files that it read besides the sources. A change to one causes a rebuild."""
    system_headers: Sequence[str] = ()
    """Include names that it found outside the op, or not at all. A file that comes to answer to
    one of them on the op's include path causes a rebuild."""
    traits: Mapping[str, str] | None = None
    """Facts known only after compiling, which `Compiler.objection` judges before each reuse."""
    include_dirs: Sequence[Path] = ()
    """Folders that it searched for the op's headers, besides those that the spec names."""


def with_colons(output: str) -> str:
    """A log with NVIDIA's file(line) spelt file:line, as editors and other compilers have it."""
    return re.sub(r"(?m)^(\S.*?)\((\d+)\): (?=(?:catastrophic )?error|warning)", r"\1:\2: ", output)


def full_disk(output: str, label: str, folder: Path) -> CacheError | None:
    """The error for a build in `folder`, if a tool's output says that it ran out of space."""
    if full := re.search(r"No space left on device|Disk quota exceeded", output):
        return CacheError(
            f"Compiling {label} in {folder.parent} failed: {full[0]}.\n"
            "  Free some space (opbuild cache prune helps), or set OPBUILD_CACHE_DIR elsewhere."
        )
    return None
