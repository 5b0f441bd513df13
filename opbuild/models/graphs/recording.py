"""A captured call with its buffers, and what all the captures on one device share."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opbuild import _torch
from opbuild.models.graphs.tree import NotCapturableError, Outline, flatten, rebuild
from opbuild.plugin.accelerator import Accelerator

# A pool keeps every block that any of its graphs ever needed, so ever larger shapes would grow it
# without end. It starts afresh when it exceeds twice the largest capture by this many bytes.
_POOL_SLACK = 128 << 20

Tensors = Sequence[torch.Tensor]
Call = Callable[[Tensors], object]


class _Pool:
    """Scratch memory, alive for as long as a recording uses it."""

    def __init__(self, handle: object) -> None:
        self.handle = handle
        self.recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
        self._size = self._largest = 0

    def outgrown_by(self, growth: int) -> bool:
        self._size += growth
        self._largest = max(self._largest, growth)
        return growth > self._largest // 8 and self._size > 2 * self._largest + _POOL_SLACK


class Lane:
    """One device's streams and pool. Its graphs share memory, so they run one at a time.

    The runner's lock orders the host's side of that, and `turn` the device's.
    """

    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self.accelerator = accelerator
        self.device = device
        self._workspace_pool = handle = accelerator.graph_pool_handle()
        self.has_pools: bool = getattr(handle, "holds_memory", True)
        """If not, a graph allocates as it runs, and nothing may outlive its capture."""
        new_stream = getattr(handle, "new_stream", lambda index: accelerator.Stream())
        with accelerator.device(device.index):
            self._side, self._capture_stream = new_stream(device.index), new_stream(device.index)
            self._done = accelerator.Event()
        self._last: object = None
        self._workspace_graph: object = None
        self._pool: Callable[[], _Pool | None] = lambda: None

    @contextlib.contextmanager
    def turn(self) -> Iterator[Any]:
        """Order a block, on the current stream, between the lane's earlier and later work."""
        stream = self.accelerator.current_stream(self.device.index)
        if self._last is not None and stream != self._last:
            stream.wait_event(self._done)
        try:
            yield stream
        finally:
            self._done.record(stream)
            self._last = stream

    @contextlib.contextmanager
    def aside(self, stream: Any) -> Iterator[None]:
        """Run a block on the side stream, in `stream`'s order."""
        self._side.wait_stream(stream)
        try:
            with self.accelerator.stream(self._side):
                yield
        finally:
            stream.wait_stream(self._side)

    def capture(self, graph: Any, pool: _Pool) -> contextlib.AbstractContextManager[Any]:
        """Return the context that records into `graph`."""
        self._pin_workspaces()
        return self.accelerator.capture_to_graph(graph, pool.handle, self._capture_stream)

    def _pin_workspaces(self) -> None:
        """Make cuBLAS take its workspace from a pool that is never given back.

        torch keeps one workspace for each stream, whose address ends up in the graphs, and frees
        it whenever torch.compile records or, in later versions, any graph is destroyed. So nothing
        runs eagerly on the capture stream, and its first GEMMs are these.
        """
        accelerator = self.accelerator

        def multiply() -> None:
            x = torch.ones(16, 16, device=self.device)
            torch.nn.functional.linear(x @ x, x, x[0])

        if not self.has_pools:
            with accelerator.stream(self._capture_stream):
                return multiply()
        multiply()  # A thread's first GEMM creates a handle, which a capture forbids.
        graph = accelerator.create_graph()
        with accelerator.capture_to_graph(graph, self._workspace_pool, self._capture_stream):
            multiply()
        if self._workspace_graph is None:
            self._workspace_graph = graph

    def pool(self) -> _Pool:
        """Return the pool in use, or a new one."""
        pool = self._pool()
        if pool is None:
            pool = _Pool(self.accelerator.graph_pool_handle())
            self._pool = weakref.ref(pool)
        return pool

    def drop_pool(self) -> None:
        """Close every recording. Those still wanted are captured again by their next call."""
        pool, self._pool = self._pool(), lambda: None
        for recording in list(pool.recordings if pool else ()):
            recording.close()


def _narrowed(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Keep one index of each dimension that `like` broadcasts: `copy_` refuses the repeats."""
    for dim, (size, stride) in enumerate(zip(like.shape, like.stride(), strict=True)):
        if stride == 0 and size > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _versions(tensors: Tensors) -> list[int]:
    return [_torch.version_of(tensor) for tensor in tensors if not tensor.is_inference()]


@contextlib.contextmanager
def _fit_for_capture() -> Iterator[None]:
    # The collector could destroy another graph, which is illegal during a capture, and autocast's
    # cache would lend casts of the weights that are freed later.
    collecting, caching = gc.isenabled(), torch.is_autocast_cache_enabled()
    gc.disable()
    torch.clear_autocast_cache()
    # torch.compile guards on this switch, and a compiled block must not compile in a capture.
    torch.set_autocast_cache_enabled(caching and not _torch.any_autocast())
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        torch.clear_autocast_cache()
        if collecting:
            gc.enable()


def check_results(results: object, device: torch.device) -> tuple[Outline, list[torch.Tensor]]:
    """Flatten a call's results, refusing those that a replay could not give again."""
    outline, tensors = flatten(results, "results")
    for tensor in tensors:
        if tensor.device != device:
            raise NotCapturableError(f"its results include a tensor on {tensor.device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise NotCapturableError("its results need gradients")
    return outline, tensors


def _copying_out(call: Call, example: object) -> Call:
    """Return the call, with its results in memory that was allocated beforehand."""
    buffers = [torch.empty_like(tensor) for tensor in flatten(example, "results")[1]]

    def copying(inputs: Tensors) -> object:
        found, outputs = flatten(call(inputs), "results")
        for buffer, output in zip(buffers, outputs, strict=True):
            if (buffer.shape, buffer.dtype) != (output.shape, output.dtype):
                raise NotCapturableError("the shapes of its results change from call to call")
            buffer.copy_(output)
        return rebuild(found, buffers)

    return copying


class Recording:
    """One call as a graph. It owns its input buffers and hands out copies of its outputs."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.graph: Any = None
        """None before the capture and once closed."""
        self.failure: str | None = None
        self.pure = False
        """It draws no random number and writes no weight, so a needless replay does no harm."""
        self.replays = 0
        self._pool: _Pool | None = None
        self._inputs: list[torch.Tensor] = []
        self._targets: list[torch.Tensor] = []
        self._outputs: list[torch.Tensor] = []
        self._outline: Outline = ()

    def record(self, call: Call, tensors: Tensors, weights: Tensors, may_drop_pool: bool) -> Any:
        """Warm up, then capture. Return the warm-up's result: the device does the work once."""
        lane, accelerator = self.lane, self.lane.accelerator
        with accelerator.device(lane.device.index), lane.turn() as stream:
            try:
                # What earlier calls left in the allocator's cache is of no use to the side stream.
                accelerator.empty_cache()
                result = self._warm_up(call, tensors, weights, stream)
                if self.failure is None:
                    self._capture(call, result, may_drop_pool)
                return result
            finally:
                if self.graph is None:
                    self.close()

    def _random_state(self) -> bytes | None:
        accelerator = self.lane.accelerator
        if not accelerator.supports("random"):
            return None
        return bytes(accelerator.get_rng_state(self.lane.device.index).tolist())

    def _warm_up(self, call: Call, tensors: Tensors, weights: Tensors, stream: Any) -> object:
        with self.lane.aside(stream):
            # Ordinary tensors count their in-place writes, which inference tensors do not.
            with torch.inference_mode(False):
                self._inputs = [
                    torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                    for t in tensors
                ]
                self._targets = [_narrowed(buffer, buffer) for buffer in self._inputs]
            self._fill(tensors)
            loaded, written = _versions(self._inputs), _versions(weights)
            random = self._random_state()
            result = call(self._inputs)
        self.pure = (
            random is not None and random == self._random_state() and written == _versions(weights)
        )
        for tensor, buffer, version in zip(tensors, self._inputs, loaded, strict=True):
            if _torch.version_of(buffer) != version:
                tensor.copy_(buffer)
                self.failure = "it writes to its arguments"
        try:
            outline, outputs = check_results(result, self.lane.device)
        except NotCapturableError as error:
            self.failure = str(error)
            return result
        return rebuild(outline, [output.clone() for output in outputs])

    def _capture(self, call: Call, example: object, may_drop: bool) -> None:
        lane, accelerator = self.lane, self.lane.accelerator
        counts = lane.has_pools and accelerator.supports("memory_counters")
        try:
            graph, pool = accelerator.create_graph(), lane.pool()
            if not lane.has_pools:
                call = _copying_out(call, example)
            with _fit_for_capture(), lane.capture(graph, pool):
                before = accelerator.memory_reserved(lane.device.index) if counts else 0
                self._outline, self._outputs = check_results(call(self._inputs), lane.device)
        except Exception as error:
            # The same call has just run, so whatever went wrong is the capture's doing.
            cause = str(error).strip().partition("\n")[0]
            self.failure = f"its capture failed ({type(error).__name__}: {cause})"
            return
        self.graph, self._pool = graph, pool
        pool.recordings.add(self)
        if counts:
            kept = sum(output.untyped_storage().nbytes() for output in self._outputs)
            growth = max(accelerator.memory_reserved(lane.device.index) - before - kept, 0)
            if pool.outgrown_by(growth) and may_drop:
                lane.drop_pool()

    def _fill(self, tensors: Tensors) -> None:
        for buffer, target, tensor in zip(self._inputs, self._targets, tensors, strict=True):
            target.copy_(tensor if target is buffer else _narrowed(tensor, buffer))

    def replay(self, tensors: Tensors) -> Any:
        """Run the graph on new values, on the current stream."""
        with self.lane.turn():
            self._fill(tensors)
            self.lane.accelerator.replay_graph(self.graph)
            copies = [output.clone() for output in self._outputs]
        return rebuild(self._outline, copies)

    def close(self) -> None:
        """Free the graph and its buffers."""
        self._inputs, self._targets, self._outputs = [], [], []
        self.graph, self._pool, self.pure = None, None, False
