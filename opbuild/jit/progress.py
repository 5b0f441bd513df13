"""The one thing the library prints: a line on a terminal while it compiles."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

_running: dict[object, tuple[str, float]] = {}
_muted: list[object] = []


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For a caller that shows progress of its own."""
    _muted.append(None)
    try:
        yield
    finally:
        _muted.pop()


@contextlib.contextmanager
def verbosely() -> Iterator[None]:
    """Show the library's informational log, on stderr unless the program has a handler."""
    logger, handler = logging.getLogger("opbuild"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    if not logger.hasHandlers():
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


@contextlib.contextmanager
def compiling(label: str) -> Iterator[None]:
    if _muted or not _is_terminal():
        yield
        return
    done = threading.Event()
    _running[done] = (label, time.monotonic())
    painter = threading.Thread(target=_paint, args=(done,), daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()
        del _running[done]
        _show("")


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def _paint(done: threading.Event) -> None:
    while not done.wait(0.2):
        (label, since), *others = list(_running.values())
        more = f" and {len(others)} more" if others else ""
        _show(f"opbuild: {time.monotonic() - since:.0f} s, compiling {label}{more}")


def _show(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        sys.stderr.write(f"\r\x1b[K{line[: width - 1]}")
        sys.stderr.flush()
