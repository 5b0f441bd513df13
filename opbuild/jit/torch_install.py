"""Facts about the installed torch, read without importing it where that can be done."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

from opbuild.errors import ToolchainError


def folder() -> Path:
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        raise ToolchainError("torch is not installed. Install it with: pip install torch")
    return Path(found.origin).parent


def _field(name: str) -> str | None:
    text = (folder() / "version.py").read_text()
    match = re.search(rf"""^{name}\b[^=\n]*= *['"]([^'"]*)""", text, re.MULTILINE)
    return match[1] if match else None


def build_id() -> str:
    """What tells one binary build of torch from another."""
    return f"{_field('__version__')} {_field('git_version')} cuda={_field('cuda')}"


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _field("__version__") or "")[:2]))


def cuda_version() -> tuple[int, ...] | None:
    """(major, minor) of the CUDA that torch was built with; None for a CPU build."""
    text = _field("cuda")
    return tuple(map(int, text.split(".")[:2])) if text else None
