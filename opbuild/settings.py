"""The environment variables that steer opbuild. They are read at each use."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from opbuild.errors import CacheError, InputError

_LEVELS = ("debug", "info", "warning", "error", "critical")
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_handler: logging.Handler | None = None


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def switch(name: str) -> bool:
    value = text(name).lower()
    if value in _ON:
        return True
    if value in _OFF:
        return False
    raise InputError(f"{name}={os.environ[name]!r} is neither on nor off. Set it to 1 or 0.")


def jit_allowed() -> bool:
    return not switch("OPBUILD_NO_JIT")


def debugging(op: str) -> bool:
    """OPBUILD_DEBUG is on, or lists the op's name, with or without its namespace."""
    value = text("OPBUILD_DEBUG")
    names = value.replace(",", " ").split()
    return value.lower() in _ON or op in names or op.rpartition("::")[2] in names


def cache_limit() -> str | None:
    """The size that the cache prunes itself to, as it was written, or None."""
    value = text("OPBUILD_CACHE_LIMIT") or "20GiB"
    return None if value.lower() in _OFF else value


def cache_dir() -> Path:
    """The cache's folder, which may not exist yet."""
    if chosen := text("OPBUILD_CACHE_DIR"):
        return absolute(chosen)
    # The XDG rule, spelt out: importing platformdirs takes longer than a whole warm load.
    base = text("XDG_CACHE_HOME")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    if not os.path.isabs(base):
        raise CacheError("This user has no home folder for the cache. Set OPBUILD_CACHE_DIR.")
    return Path(base, "opbuild")


def prebuilt_dirs() -> list[Path]:
    items = (item.strip() for item in text("OPBUILD_PREBUILT").split(os.pathsep))
    return [absolute(item) for item in items if item]


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def apply_log_level() -> None:
    """Send the library's log to stderr at the level that OPBUILD_LOG names, if it is set."""
    global _handler
    level = text("OPBUILD_LOG").lower()
    if not level:
        return
    level = "warning" if level == "warn" else level
    if level not in _LEVELS:
        raise InputError(f"OPBUILD_LOG={level!r} is not a level. Use one of: {', '.join(_LEVELS)}.")
    logger = logging.getLogger("opbuild")
    logger.setLevel(level.upper())
    if _handler is None and not logger.hasHandlers():
        _handler = logging.StreamHandler()
        _handler.setFormatter(logging.Formatter("opbuild: %(message)s"))
        logger.addHandler(_handler)
