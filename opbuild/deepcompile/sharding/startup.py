"""Shortens the wait for the first step."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import threading
from collections.abc import Iterator

from opbuild import _torch

_NEW_OBJECTS = 200_000  # between two collections; Python waits for 700 or 2,000


@functools.cache
def warm_up_inductor() -> None:
    """Start its workers, and its hash of Triton's files, while the model is sharded and traced."""
    _torch.warm_compile_workers()
    if importlib.util.find_spec("triton"):
        threading.Thread(target=_torch.triton_hasher(), name="opbuild-hash-triton").start()


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """A compiler makes many objects that last, so collecting takes long and finds little."""
    young, *older = gc.get_threshold()
    if ours := 0 < young < _NEW_OBJECTS:
        gc.set_threshold(_NEW_OBJECTS, *older)
    try:
        yield
    finally:
        if ours:
            gc.set_threshold(young, *older)
