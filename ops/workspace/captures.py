"""Learns when the CUDA graphs of a capture are gone.

The captured graph is given a user object. Its clones and executables share that object, and CUDA
destroys it once they are all destroyed and their last launches have finished. The destructor runs
on a thread of the driver's, where Python must not, so it is libc's `sem_post`.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from ctypes import byref, c_void_p

import torch
from torch import Tensor

from opbuild.cuda import driver
from opbuild.errors import InputError

_ACTIVE = 1  # CU_STREAM_CAPTURE_STATUS_ACTIVE
_NO_DESTRUCTOR_SYNC = 1
_MOVE = 1
_SEMAPHORE_BYTES = 128  # A sem_t has 32 with glibc, and 128 with musl.

_lock = threading.RLock()
_semaphores: dict[int, c_void_p] = {}


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    return libc


def watch(tensor: Tensor) -> int:
    """Name the capture under way on the tensor's device, and have its end reported."""
    stream = c_void_p(torch.cuda.current_stream(tensor.device).cuda_stream)
    status, capture, graph = ctypes.c_int(), ctypes.c_uint64(), c_void_p()
    answers = byref(status), byref(capture), byref(graph)
    driver.call("cuStreamGetCaptureInfo_v2", stream, *answers, None, None)
    if status.value != _ACTIVE:
        raise InputError(
            "This device's stream is not being captured, or its capture has failed. Capture on "
            "the device that holds the cache."
        )
    with _lock:
        if capture.value not in _semaphores:
            # Not Python's memory, as the driver may report a graph after the interpreter has ended.
            libc, owned = _libc(), c_void_p()
            semaphore = c_void_p(libc.malloc(ctypes.c_size_t(_SEMAPHORE_BYTES)))
            libc.sem_init(semaphore, 0, 0)
            destructor = semaphore, libc.sem_post
            driver.call("cuUserObjectCreate", byref(owned), *destructor, 1, _NO_DESTRUCTOR_SYNC)
            driver.call("cuGraphRetainUserObject", graph, owned, 1, _MOVE)
            _semaphores[capture.value] = semaphore
    return capture.value


def pop_finished() -> int | None:
    """A watched capture whose graphs are all destroyed, each once; then None."""
    with _lock:
        for capture, semaphore in list(_semaphores.items()):
            if _libc().sem_trywait(semaphore) == 0:
                _libc().free(_semaphores.pop(capture))
                return capture
    return None
