"""Checks of graph capture and replay."""

from __future__ import annotations

from typing import Any

import torch

from opbuild.plugin.accelerator import Accelerator
from opbuild.testing.verdicts import Failed, blaming, expect, expect_equal, require

__all__: list[str] = []


class _Interrupted(Exception):
    pass


def _capture_scaling(a: Accelerator, x: torch.Tensor, by: int, pool: Any) -> tuple[Any, Any]:
    graph = a.create_graph()
    (x + 1) * by  # Kernels load on first use, which a capture may forbid.
    with blaming("capture_to_graph"), a.capture_to_graph(graph, pool):
        y = (x + 1) * by
    return graph, y


def _replayed(a: Accelerator, graph: Any, y: torch.Tensor) -> list[float]:
    a.replay_graph(graph)
    a.synchronize()
    return y.tolist()


def replay(a: Accelerator) -> None:
    """A capture records without running, and each replay reads the inputs anew."""
    require(a, "graphs")
    x, total = (torch.ones(1, device=a.current_device_name()) for _ in range(2))
    total.add_(x).zero_()
    graph = a.create_graph()
    expect(not a.is_capturing(), "is_capturing", "is true before a capture")
    with blaming("capture_to_graph"), a.capture_to_graph(graph):
        seen = a.is_capturing()
        total.add_(x)
    expect(seen, "is_capturing", "is false during a capture")
    expect(not a.is_capturing(), "is_capturing", "is true after a capture")
    a.synchronize()
    expect(total.item() == 0, "capture_to_graph", "ran the work that it should only record")
    expect_equal(_replayed(a, graph, total), [1], "replay_graph")
    x.fill_(5)
    expect_equal(_replayed(a, graph, total), [6], "replay_graph", "after the input changed")


def pool(a: Accelerator) -> None:
    """Graphs that share a pool each keep their live outputs."""
    require(a, "graphs")
    x, shared = torch.zeros(2, device=a.current_device_name()), a.graph_pool_handle()
    first, doubled = _capture_scaling(a, x, 2, shared)
    second, tripled = _capture_scaling(a, x, 3, shared)
    x.fill_(4)
    expect_equal(_replayed(a, first, doubled), [10, 10], "replay_graph", "in a shared pool")
    expect_equal(_replayed(a, second, tripled), [15, 15], "replay_graph", "in a shared pool")
    expect(doubled.eq(10).all(), "graph_pool_handle", "one graph overwrote another's output")


def _fail_a_capture(a: Accelerator, x: torch.Tensor, shared: Any, read_value: bool) -> None:
    graph = a.create_graph()
    try:
        with a.capture_to_graph(graph, shared):
            y = x + 1
            if read_value:
                y.sum().item()
            raise _Interrupted
    except _Interrupted:
        return
    except Exception as error:
        if read_value:
            return
        raise Failed("capture_to_graph", f"replaced the block's error with {error!r}") from error
    raise Failed("capture_to_graph", "swallowed the block's error")


def failure(a: Accelerator) -> None:
    """A failed capture raises, and leaves the device, its generator and the pool usable."""
    require(a, "graphs")
    x, shared = torch.zeros(2, device=a.current_device_name()), a.graph_pool_handle()
    (x + 1).sum()
    stream = a.current_stream() if a.supports("streams") else None
    for read_value in (False, True):
        _fail_a_capture(a, x, shared, read_value)
        expect(not a.is_capturing(), "capture_to_graph", "is still capturing after a failure")
        restored = stream is None or a.current_stream() == stream
        expect(restored, "capture_to_graph", "left its own stream current after a failure")
        with blaming("capture_to_graph"):
            torch.rand(2, device=x.device).tolist()
        a.empty_cache()
        graph, y = _capture_scaling(a, x, 2, shared)
        expect_equal(_replayed(a, graph, y), [2, 2], "capture_to_graph", "after a failed capture")
        del graph
