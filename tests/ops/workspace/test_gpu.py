"""What only a GPU can show: real graphs and streams."""

import gc
import time

import pytest
import torch

from opbuild.errors import InputError
from tests.ops.inference.helpers import captured, small_cache, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def settled_bytes(workspace, wanted):
    """The workspace's bytes, once the driver's thread has reported the destroyed graphs."""
    torch.cuda.synchronize()
    deadline = time.monotonic() + 10
    while workspace.nbytes() > wanted and time.monotonic() < deadline:
        time.sleep(0.01)
    return workspace.nbytes()


def squatters(like, count=64):
    """Tensors that take any freed memory of this size."""
    return [torch.full_like(like, 7) for _ in range(count)]


def test_a_graph_keeps_its_scratch_through_growth_and_release(workspace, device):
    x = torch.randn(1000, device=device)
    graph, out = captured(lambda: workspace.scratch(x.shape, x.dtype, device).copy_(x) + 1)
    workspace.scratch((1 << 22,), torch.uint8, device)
    workspace.release()
    others = squatters(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, x + 1) and all((other == 7).all() for other in others)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fate", ["released", "grown", "dropped"])
def test_a_graph_keeps_its_cache_for_as_long_as_it_lives(workspace, device, fate, compiled):
    gc.collect()
    workspace.release()
    before = settled_bytes(workspace, 0)
    caches, new = [small_cache(workspace, device, layers=1)], tokens(1, device)
    end = torch.tensor(1, device=device)

    def append():
        return caches[0].append(0, *new, end)[0].clone()

    # aot_eager writes to a copy of the cache, and copies that back.
    graph, keys = captured(torch.compile(append, backend="aot_eager") if compiled else append)
    torch.compiler.reset()
    {"released": workspace.release, "grown": lambda: caches[0].grow(batch=5), "dropped": tuple}[
        fate
    ]()
    caches.clear()
    gc.collect()
    torch.cuda.synchronize()
    time.sleep(0.05)
    assert workspace.nbytes() == before + 2 * keys.nbytes
    others = squatters(torch.stack([keys, keys]))
    end += 1
    graph.replay()
    assert torch.equal(keys[:, :, :2], new[0].expand(-1, -1, 2, -1)) and not keys[:, :, 2:].any()
    assert all((other == 7).all() for other in others)
    del graph
    assert settled_bytes(workspace, before) == before


def test_many_captures_and_releases_leak_nothing(workspace, device):
    new, end = tokens(1, device), torch.tensor(1, device=device)

    def cycle():
        cache = small_cache(workspace, device, max_tokens=4096)
        graph, _ = captured(lambda: cache.append(0, *new, end)[0].sum())
        workspace.release()
        graph.replay()

    gc.collect()
    workspace.release()
    before = settled_bytes(workspace, 0), torch.cuda.memory_allocated()
    for _ in range(8):
        cycle()
    assert settled_bytes(workspace, before[0]) == before[0]
    assert torch.cuda.memory_allocated() < before[1] + (1 << 16)


def test_a_failed_capture_holds_nothing(workspace, device):
    gc.collect()
    before = settled_bytes(workspace, 0)
    cache, new = small_cache(workspace, device), tokens(1, device)
    end, graph = torch.tensor(1, device=device), torch.cuda.CUDAGraph()
    with pytest.raises(InputError, match="as a tensor"), torch.cuda.graph(graph):
        cache.append(0, *new, end)
        cache.append(1, *new)
    del cache, graph
    gc.collect()
    assert settled_bytes(workspace, before) == before


def test_streams_have_arenas_of_their_own_and_only_a_few_are_kept(workspace, device):
    workspace.release()
    before, addresses = workspace.nbytes(), []
    for _ in range(12):
        with torch.cuda.stream(torch.cuda.Stream()):
            addresses.append(workspace.scratch((1 << 20,), torch.uint8, device).data_ptr())
    assert len(set(addresses)) == 12
    assert workspace.nbytes() - before == 4 << 20


def test_a_cache_released_while_another_stream_writes_it_is_not_reused_early(workspace, device):
    cache, new = small_cache(workspace, device, layers=1), tokens(8, device)
    like, side = torch.stack(new), torch.cuda.Stream()
    cache.append(0, *new)
    squatters(like)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        cache.append(0, *new, 8)
    cache.release()
    others = squatters(like)
    torch.cuda.synchronize()
    assert all((other == 7).all() for other in others)


def test_scratch_inside_an_op_survives_torch_compiles_own_graphs(workspace, device):
    @torch.library.custom_op("opbuild_tests::via_scratch", mutates_args=())
    def via_scratch(x: torch.Tensor) -> torch.Tensor:
        return workspace.scratch(x.shape, x.dtype, x.device).copy_(x) * 2

    via_scratch.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: via_scratch(x + 1), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(4096, device=device)
        assert torch.equal(compiled(x), (x + 1) * 2)
    torch.compiler.reset()
