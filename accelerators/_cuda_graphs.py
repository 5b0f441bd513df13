"""CUDA graph capture that can fail without harm.

``torch.cuda.graph`` leaves a failed capture half open: the side stream stays current and, up to
torch 2.11 at least, the allocators keep routing to the pool and the generator refuses to draw.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from opbuild.accelerators import _cuda_driver
from opbuild.errors import AcceleratorError

_thread = threading.local()


class GraphPool:
    """Memory that graphs share, alive for as long as this object or one of the graphs.

    torch fails an assertion when a pool is used again after its last graph has gone, so an empty
    graph on each device holds it.
    """

    def __init__(self) -> None:
        self._anchors: dict[int, torch.cuda.CUDAGraph] = {}

    def id_on(self, stream: torch.cuda.Stream) -> Any:
        """Return torch's id for the pool on the device of `stream`, which must be current."""
        if stream.device_index not in self._anchors:
            anchor = torch.cuda.CUDAGraph()
            anchor.capture_begin(capture_error_mode="relaxed")
            _end_empty(anchor)
            self._anchors[stream.device_index] = anchor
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


def _side_stream() -> torch.cuda.Stream:
    # Always the same one: a pool's freed blocks are reused only by the stream that took them.
    streams: dict[int, torch.cuda.Stream] = vars(_thread).setdefault("streams", {})
    index = torch.cuda.current_device()
    if index not in streams:
        streams[index] = torch.cuda.Stream(index)
    return streams[index]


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
    side = stream or _side_stream()
    torch.cuda.synchronize(side.device)
    # The pool cannot borrow from the ordinary cache, nor can the cache be emptied during a capture.
    torch.cuda.empty_cache()
    with torch.cuda.stream(side):
        pool_id = pool.id_on(side) if isinstance(pool, GraphPool) else pool
        # In the default mode, other threads (a data loader pinning memory) would spoil the capture.
        graph.capture_begin(pool=pool_id, capture_error_mode="thread_local")
        try:
            yield
            if _cuda_driver.capture_is_invalid(side.cuda_stream):
                raise AcceleratorError(
                    "The capture failed: the code made a call that cannot be captured, such as "
                    "reading a tensor's value, and caught the error.\n  Run this code eagerly."
                )
            graph.capture_end()
        except BaseException:
            _abandon(graph, side)
            raise
