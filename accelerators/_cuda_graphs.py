"""CUDA graph capture that can fail without harm.

``torch.cuda.graph`` leaves a failed capture half open: the side stream stays current and, up to
torch 2.11 at least, the allocators keep routing to the pool and the generator refuses to draw.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import traceback
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from opbuild.accelerators import _cuda_driver
from opbuild.cuda import driver
from opbuild.errors import AcceleratorError

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
# Ends of the names of torch's builtins that spoil a capture, yet escape its debug mode for syncs.
_SPOILERS = ("synchronize", "synchronizeDevice", "query", "emptyCache", "memoryStats")

_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


def _has_pools() -> bool:
    """Under backend:cudaMallocAsync there are none: each graph allocates as it runs."""
    return torch.cuda.get_allocator_backend() != "cudaMallocAsync"


def _new_stream(index: int) -> torch.cuda.Stream:
    """Make a stream that nobody else has. It lives for good, since the allocator remembers it.

    `torch.cuda.Stream()` hands out the same 32 in turn, and another thread's work on a capturing
    stream would be recorded in place of being run.
    """
    torch.cuda.init()
    device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuDeviceGet", ctypes.byref(device), index)
    driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    driver.call("cuCtxPushCurrent_v2", context)
    try:
        driver.call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    finally:
        driver.call("cuCtxPopCurrent_v2", ctypes.byref(context))
    return torch.cuda.ExternalStream(stream.value, index)


class GraphPool:
    """Memory that graphs share, alive for as long as this object or one of the graphs.

    torch fails an assertion when a pool is used again after its last graph has gone, so an empty
    graph on each device holds it.
    """

    new_stream = staticmethod(_new_stream)

    def __init__(self) -> None:
        self._anchors: dict[int, torch.cuda.CUDAGraph] = {}

    @property
    def holds_memory(self) -> bool:
        """Whether what a capture allocates exists before the graph has run."""
        return _has_pools()

    def id_on(self, stream: torch.cuda.Stream) -> Any:
        """Return torch's id for the pool on the device of `stream`, which must be current."""
        if stream.device_index not in self._anchors:
            anchor = torch.cuda.CUDAGraph()
            anchor.capture_begin(capture_error_mode="relaxed")
            _end_empty(anchor)
            self._anchors[stream.device_index] = anchor
            if not _has_pools():
                # The driver keeps dead graphs' memory, and `empty_cache` does not ask for it.
                trim = driver.library().cuDeviceGraphMemTrim
                weakref.finalize(self, trim, stream.device_index).atexit = False
        return self._anchors[stream.device_index].pool()


def _end_empty(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Graph is empty")
        graph.capture_end()


def _abandon(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    # torch undoes its bookkeeping only when a capture ends well, so hand it an empty one that does.
    _cuda_driver.restart_capture(stream.cuda_stream)
    with contextlib.suppress(RuntimeError), torch.cuda.stream(stream):
        _end_empty(graph)
    graph.reset()


@contextlib.contextmanager
def _idle_stream(index: int) -> Iterator[torch.cuda.Stream]:
    # The same one if possible: a pool's freed blocks are reused only by the stream that took them.
    try:
        stream = _idle_streams[index].pop()
    except IndexError:
        stream = _new_stream(index)
    try:
        yield stream
    finally:
        _idle_streams[index].append(stream)


def _refuse_spoilers(frame: object, event: str, function: Any) -> None:
    if event == "c_call" and function.__name__.endswith(_SPOILERS):
        raise AcceleratorError(f"{function.__name__}() cannot be captured.")


@contextlib.contextmanager
def _without_pools(stream: torch.cuda.Stream) -> Iterator[None]:
    """Fork the capture to `stream`, and keep it valid until its tensors have been freed.

    torch ends the process when a free fails, as it does once the capture is invalid or over. So
    a wait for the device has to raise before CUDA sees it, and the error must hold no tensor.
    """
    origin, mode = torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(origin)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*prototype feature")
        torch.cuda.set_sync_debug_mode("error")
    profiler = sys.getprofile()
    try:
        # One written in C, such as cProfile, could not be put back.
        if profiler is None:
            sys.setprofile(_refuse_spoilers)
        with torch.cuda.stream(stream):
            yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        if profiler is None:
            sys.setprofile(None)
        torch.cuda.set_sync_debug_mode(mode)
        origin.wait_stream(stream)


@contextlib.contextmanager
def capture(
    graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream | None
) -> Iterator[None]:
    """Record the block's work into `graph`."""
    if torch.cuda.is_current_stream_capturing():
        raise AcceleratorError(
            "A graph is already being captured on this stream, and captures do not nest.\n"
            "  Ask is_capturing() first, and run the code directly when it is true."
        )
    index = stream.device_index if stream else torch.cuda.current_device()
    torch.cuda.synchronize(index)
    # The pool cannot borrow from the ordinary cache, nor can the cache be emptied during a capture.
    torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        # Destroying a graph may free the cuBLAS workspace of the stream that its capture began on.
        # With no pool to keep that memory for the other graphs, the work goes to another stream.
        work = stream or stack.enter_context(_idle_stream(index))
        origin = work if _has_pools() else stack.enter_context(_idle_stream(index))
        stack.enter_context(torch.cuda.stream(origin))
        pool_id = pool.id_on(origin) if isinstance(pool, GraphPool) else pool
        # In the default mode, other threads (a data loader pinning memory) would spoil the capture.
        graph.capture_begin(pool=pool_id, capture_error_mode="thread_local")
        try:
            with contextlib.nullcontext() if work is origin else _without_pools(work):
                yield
            if _cuda_driver.capture_is_invalid(origin.cuda_stream):
                raise AcceleratorError(
                    "The capture failed: the code made a call that cannot be captured, such as "
                    "reading a tensor's value, and caught the error.\n  Run this code eagerly."
                )
            graph.capture_end()
        except BaseException:
            _abandon(graph, origin)
            raise
