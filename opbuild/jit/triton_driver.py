"""The few calls of the CUDA driver that load a cubin, through ctypes.

The driver is there wherever a GPU is, so launching needs no compiler, no toolkit and no Triton.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p

from opbuild.errors import KernelError, UnsupportedError

# CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_SHARED_MEMORY_LIMIT = 97
# CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_DYNAMIC_SHARED_MEMORY = 8


@functools.cache
def driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnsupportedError(
            f"Running a Triton kernel needs NVIDIA's driver, which did not load: {error}. "
            "Install it or, in a container, pass the GPU through."
        ) from None


def failure(code: int, action: str) -> KernelError:
    text = c_char_p()
    driver().cuGetErrorString(code, byref(text))
    reason = (text.value or b"unknown error").decode()
    return KernelError(f"{action} failed: {reason} (CUDA driver error {code}).")


def _call(name: str, *arguments: object) -> None:
    if code := getattr(driver(), name)(*arguments):
        raise failure(code, name)


@functools.cache
def _device(index: int) -> c_int:
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    return device


@functools.cache
def primary_context(index: int) -> c_void_p:
    """The context that torch uses for a device."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(index))
    return context


@contextmanager
def current(index: int) -> Iterator[None]:
    """Make a device's context this thread's. A new thread has none."""
    _call("cuCtxPushCurrent_v2", primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def load_function(cubin: bytes, symbol: str, shared: int, index: int) -> c_void_p:
    """A kernel's handle on a device. It is never unloaded: a captured graph may still hold it."""
    limit, module, function = c_int(), c_void_p(), c_void_p()
    _call("cuDeviceGetAttribute", byref(limit), _SHARED_MEMORY_LIMIT, _device(index))
    if shared > limit.value:
        raise UnsupportedError(
            f"The Triton kernel {symbol} needs {shared} bytes of shared memory, and cuda:{index} "
            f"has {limit.value}. Use smaller tiles or fewer stages."
        )
    with current(index):
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(function), module, symbol.encode())
        _call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_MEMORY, shared)
    return function
