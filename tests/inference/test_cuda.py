"""What only a GPU can show: real graphs, streams, and offsets past 2^31."""

import gc
import time

import pytest
import torch

import opbuild
from opbuild.errors import InputError
from opbuild.models import DiffusersAttention, GraphRunner
from tests.inference.helpers import assert_near, captured, rotated, small_cache, tokens
from tests.inference.test_decoding import decoder, expected, sequence, step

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


def test_one_graph_decodes_every_step_even_after_release_and_retake(device):
    op, qkv = decoder(), sequence(8, device)
    token, count = qkv[:, 3:4].clone(), torch.tensor(4, device=device)
    step(op, qkv[:, :3])
    graph, out = captured(lambda: step(op, token, token_idx=count)[0])
    for _ in range(2):
        for n in range(4, 9):
            token.copy_(qkv[:, n - 1 : n])
            count.fill_(n)
            graph.replay()
            assert_near(out, expected(op, qkv)[:, n - 1 : n])
        op.workspace.release_workspace()
        assert op.workspace.retake_workspace()
        step(op, qkv.normal_()[:, :3])
    count.fill_(9)
    graph.replay()
    assert out.isnan().all()


@pytest.mark.parametrize("graphs", ["runner", "reduce-overhead"])
def test_automatic_graphs_follow_the_cache_when_it_is_replaced(device, graphs):
    from torch._dynamo.utils import counters

    op, skips = decoder(), counters["inductor"]["cudagraph_skips"]
    graphed = GraphRunner(op) if graphs == "runner" else torch.compile(op, mode=graphs)
    for batch in (1, 2, 1):
        qkv = sequence(8, device, batch)
        step(op, qkv[:, :3])
        for n in range(4, 9):
            count = torch.tensor(n, device=device)
            with torch.no_grad():
                out = step(graphed, qkv[:, n - 1 : n].clone(), token_idx=count)[0]
            assert_near(out, expected(op, qkv)[:, n - 1 : n])
    if graphs == "runner":
        assert graphed.stats.replays > 0
    assert counters["inductor"]["cudagraph_skips"] == skips
    torch.compiler.reset()


def test_the_graph_runner_leaves_steps_that_the_host_counts_eager(device):
    op = decoder()
    graphed = GraphRunner(op)
    for _ in range(3):
        qkv = sequence(8, device)
        for _ in range(3):
            parts = [step(graphed, qkv[:, :3].clone())[0]]
        parts += [step(graphed, token.clone())[0] for token in qkv[:, 3:].split(1, 1)]
        assert_near(torch.cat(parts, 1), expected(op, qkv))


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_the_layer_replays_with_new_inputs(device, dtype):
    from diffusers.models.attention_processor import Attention

    layer = DiffusersAttention.from_diffusers(
        Attention(320, dim_head=40).cuda().half(), dtype=dtype
    )
    x, mask = torch.randn(2, 256, 320).cuda().half(), torch.randn(2, 256).cuda().half()
    graph, out = captured(lambda: layer(x, None, mask))
    x.normal_(), mask.normal_()
    graph.replay()
    assert_near(out, layer(x, None, mask))


def test_cache_offsets_past_two_to_the_31(workspace, device):
    capacity = (1 << 21) + 64
    sizes = {"layers": 1, "batch": 2, "heads": 4, "head_size": 64, "max_tokens": capacity}
    cache = small_cache(workspace, device, dtype=torch.float16, **sizes)
    qkv = torch.randn(2, 3, 12 * 64, device=device).half()
    _, k, v = qkv.view(2, 3, 3, 4, 64).permute(2, 0, 3, 1, 4)
    end = torch.tensor(capacity, device=device)
    cache.append(0, v, k, end - 3)
    _, keys, values = opbuild.load_op("inference").rotate_append(
        qkv, cache, 0, end=end, rotary_dim=64
    )
    assert values[-1, -1, -6].storage_offset() > 1 << 31
    positions = torch.arange(capacity - 3, capacity, device=device)[None]
    assert_near(keys[:, :, -3:], rotated(k, positions, 64, False))
    assert torch.equal(values[:, :, -6:], torch.cat([k, v], 2))
    assert torch.equal(keys[:, :, -6:-3], v)
    assert not keys[:, :, :-6].any() and not values[:, :, :-6].any()


def test_head_transform_and_dequantize_past_two_to_the_31(device):
    op, rows = opbuild.load_op("inference"), (1 << 21) + 8
    weight = torch.randint(-127, 128, (rows, 1024), dtype=torch.int8, device=device)
    floats = op.dequantize(weight, torch.full((1024,), 127, dtype=torch.float16, device=device))
    assert torch.equal(floats[-4096:], weight[-4096:].half())
    del weight
    x, small = floats.view(2, rows // 2, 1024), floats[None, :1]
    out = op.split_heads(x, small, small, 8)[0]
    assert out.numel() > 1 << 31
    assert torch.equal(out[1, :, -4096:], x[1, -4096:].view(-1, 8, 128).transpose(0, 1))
    del floats, x, small, out
    torch.cuda.empty_cache()
