"""Loading a cubin into the context that torch uses for a device.

The driver is there wherever a GPU is, so launching needs no compiler, no toolkit and no Triton.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p

from opbuild.cuda.driver import call
from opbuild.errors import UnsupportedError

# CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_SHARED_MEMORY_LIMIT = 97
# CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_DYNAMIC_SHARED_MEMORY = 8


@functools.cache
def _device(index: int) -> c_int:
    device = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), index)
    return device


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


@functools.cache
def load_function(cubin: bytes, symbol: str, shared: int, index: int) -> c_void_p:
    """A kernel's handle on a device. It is never unloaded: a captured graph may still hold it."""
    limit, module, function = c_int(), c_void_p(), c_void_p()
    call("cuDeviceGetAttribute", byref(limit), _SHARED_MEMORY_LIMIT, _device(index))
    if shared > limit.value:
        raise UnsupportedError(
            f"The kernel {symbol} needs {shared} bytes of shared memory, and cuda:{index} "
            f"has {limit.value}. Use smaller tiles or fewer stages."
        )
    with current(index):
        call("cuModuleLoadData", byref(module), cubin)
        call("cuModuleGetFunction", byref(function), module, symbol.encode())
        call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_MEMORY, shared)
    return function
