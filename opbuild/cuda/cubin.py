"""Loading a cubin into the context that torch uses for a device.

The driver is there wherever a GPU is, so launching needs no compiler, no toolkit and no Triton.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from typing import NamedTuple

from opbuild.cuda.driver import call

# CU_DEVICE_ATTRIBUTE_*: COMPUTE_CAPABILITY_MAJOR, MINOR, and MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_MAJOR, _MINOR, _SHARED_MEMORY_LIMIT = 75, 76, 97
# CU_FUNC_ATTRIBUTE_*: MAX_THREADS_PER_BLOCK, SHARED_SIZE_BYTES, MAX_DYNAMIC_SHARED_SIZE_BYTES
_MOST_THREADS, _STATIC_SHARED_MEMORY, _DYNAMIC_SHARED_MEMORY = 0, 1, 8


class Function(NamedTuple):
    """A kernel on one device."""

    handle: c_void_p
    device: int
    most_threads: int
    """In a block: what its registers and its launch bounds allow."""
    most_shared: int
    """Bytes of dynamic shared memory that fit beside its static ones."""


@functools.cache
def _device(index: int) -> c_int:
    device = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), index)
    return device


def _ask(question: str, attribute: int, subject: object) -> int:
    value = c_int()
    call(question, byref(value), attribute, subject)
    return value.value


@functools.cache
def capability(index: int) -> tuple[int, int]:
    major, minor = (_ask("cuDeviceGetAttribute", part, _device(index)) for part in (_MAJOR, _MINOR))
    return major, minor


@functools.cache
def primary_context(index: int) -> c_void_p:
    """The context that torch uses for a device."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), _device(index))
    return context


@contextmanager
def current(index: int) -> Iterator[None]:
    """Make a device's context this thread's. A new thread has none."""
    call("cuCtxPushCurrent_v2", primary_context(index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


_modules: dict[tuple[bytes, int], c_void_p] = {}


@functools.cache
def load_function(image: bytes, symbol: str, index: int) -> Function:
    """From a cubin or PTX. It is never unloaded: a captured graph may still hold it."""
    limit = _ask("cuDeviceGetAttribute", _SHARED_MEMORY_LIMIT, _device(index))
    module, handle = c_void_p(), c_void_p()
    with current(index):
        if (image, index) not in _modules:
            call("cuModuleLoadData", byref(module), image)
        # Even if two threads loaded it, all its kernels must share one set of global variables.
        module = _modules.setdefault((image, index), module)
        call("cuModuleGetFunction", byref(handle), module, symbol.encode())
        shared = limit - _ask("cuFuncGetAttribute", _STATIC_SHARED_MEMORY, handle)
        return Function(handle, index, _ask("cuFuncGetAttribute", _MOST_THREADS, handle), shared)


_allowed: dict[int | None, int] = {}
_allowing = threading.Lock()


def allow_shared(function: Function, size: int) -> None:
    """Let the kernel's launches have this much dynamic shared memory.

    Allowing all that the GPU has may slow each launch: see docs/hopper.md.
    """
    if size > _allowed.get(function.handle.value, 0):
        with _allowing, current(function.device):
            size = max(size, _allowed.get(function.handle.value, 0))
            call("cuFuncSetAttribute", function.handle, _DYNAMIC_SHARED_MEMORY, size)
            _allowed[function.handle.value] = size
