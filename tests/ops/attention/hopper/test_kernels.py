"""The sm_90a kernels on a GPU, against float64 and against torch's own fused attention."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from opbuild.ops.attention.checks import describe
from opbuild.ops.attention.hopper.rules import family, options
from opbuild.ops.attention.hopper.tiling import Launch
from opbuild.ops.divisor import ceil_div
from opbuild.ops.gpu import gpu_of
from tests.ops.attention.cases import (
    LAYOUTS,
    Call,
    check_against_float64,
    make_call,
    torch_attention,
)

pytestmark = pytest.mark.gpu

HALF, BF16 = torch.float16, torch.bfloat16
MODEL_HEADS = (40, 64, 72, 80, 128, 160, 512)
each_dtype = pytest.mark.parametrize("dtype", [HALF, BF16], ids=["fp16", "bf16"])


def call_of(*sizes, dtype=HALF, **options):
    return make_call(*sizes, dtype=dtype, device="cuda", **options)


def run(hopper, call, launch=None):
    """The result, written between guards that must stay as they were."""
    batch, heads, rows, width = call.q.shape
    room = call.q.new_full((batch, rows + 2, heads, width + 16), math.nan)
    out = room[:, 1:-1, :, 8:-8].transpose(1, 2)
    problem = replace(describe(*call), out_strides=out.stride())
    # Drawing takes builds of its own, which test_options.py covers.
    ranked = sorted(options(problem, gpu_of(call.q.device).multiprocessors), key=lambda o: o[0])
    launch = launch or next(launch for _, launch in ranked if not launch.draws)
    hopper.kernel(problem, launch).run(*call[:4], out)
    result = out.clone()
    out.fill_(math.nan)
    assert room.isnan().all(), call
    return result


def check(hopper, call, launch=None):
    out = run(hopper, call, launch)
    check_against_float64(out, call)
    assert torch.equal(out, run(hopper, call, launch)), call
    return out


def check_beside_torch(hopper, call):
    exact = torch_attention(call, torch.float64)
    q, k, v = (t.contiguous() for t in call[:3])
    theirs = scaled_dot_product_attention(q, k, v, is_causal=call.causal, scale=call.scale)
    assert (run(hopper, call) - exact).norm() <= 2 * (theirs - exact).norm(), call


def random_calls(head_dim, dtype, count):
    draw = random.Random(head_dim)
    lengths = [1, 7, 64, 77, 80, 81, 128, 129, 191, 256, 500, 1025]
    for seed in range(count):
        kv_heads = draw.choice([1, 2, 5])
        yield call_of(
            draw.choice([1, 3]), kv_heads * draw.choice([1, 1, 4]),
            draw.choice([*lengths, 2100]), draw.choice(lengths), head_dim,
            kv_heads=kv_heads, dtype=dtype, layouts=draw.choices(LAYOUTS[:3], k=3),
            causal=draw.random() < 0.3, scale=draw.choice([None, None, 0.3, 0.02]), seed=seed,
        )  # fmt: skip


@each_dtype
@pytest.mark.parametrize("head_dim", MODEL_HEADS)
def test_any_lengths_strides_and_groups_match_float64(hopper, head_dim, dtype):
    for call in random_calls(head_dim, dtype, 24):
        check(hopper, call)


@pytest.mark.parametrize("head_dim", [8, 24, 32, 56, 88, 96, 120, 136, 192, 256, 264, 384, 392])
def test_other_head_sizes_match_float64(hopper, head_dim):
    for call in random_calls(head_dim, HALF, 10):
        check(hopper, call)


@pytest.mark.parametrize("head_dim", MODEL_HEADS)
def test_every_division_of_the_work_matches_float64(hopper, head_dim):
    for tiling in family(head_dim):
        for blocks in (1, 2, 7):
            call = call_of(2, 2, 2 * tiling.rows + 5, blocks * tiling.keys - 3, head_dim)
            for workers, shared in [(1, 0), (5, 0), (5, 7), (5, 12), (12, 12), (11 * blocks, 12)]:
                workers = min(workers, 64)
                check(hopper, call, Launch(tiling, workers, shared, splits_keys=True))
        call = call_of(1, 3, 700, 700, head_dim, causal=True)
        tiles = 3 * ceil_div(700, tiling.rows)
        for workers in (1, 2, ceil_div(tiles, 2), tiles):
            check(hopper, call, Launch(tiling, workers, 0))
            check(hopper, call, Launch(tiling, workers + 2, tiles, splits_keys=True))


@each_dtype
@pytest.mark.parametrize("head_dim", [40, 64, 128, 512])
@pytest.mark.parametrize(
    "kind", ["normal", "peaked", "spread", "rising", "falling", "spike", "offset"]
)
def test_error_is_at_most_twice_torchs(hopper, kind, head_dim, dtype):
    q, k, v, *_ = call_of(1, 3, 333, 3001, head_dim, dtype=dtype)
    ramp = torch.linspace(0.1, 12, k.size(2), device="cuda", dtype=dtype)[:, None]
    if kind == "peaked":
        q *= 6
    elif kind == "spread":
        q *= 20
    elif kind == "rising":
        k *= ramp
    elif kind == "falling":
        k *= ramp.flip(0)
    elif kind == "spike":
        k[:, :, 1234::411] *= 300
    elif kind == "offset":
        q += 3
        k -= 3
    check_beside_torch(hopper, Call(q, k, v))


@each_dtype
@pytest.mark.parametrize("head_dim", [40, 64, 512])
@pytest.mark.parametrize("size", [-60000.0, -9.0, 9.0, 60000.0])
def test_equal_logits_of_any_size_average_the_values(hopper, size, head_dim, dtype):
    q, k, v, *_ = call_of(1, 2, 100, 1000, head_dim, dtype=dtype)
    out = run(hopper, Call(q.fill_(abs(size)), k.fill_(size), v))
    mean = v.double().mean(2, keepdim=True)
    assert (out - mean).norm() <= torch.finfo(dtype).eps * mean.expand_as(out).norm()


@pytest.mark.parametrize("head_dim", [40, 64])
def test_nan_in_any_key_reaches_every_query_of_its_head(hopper, head_dim):
    q, k, v, *_ = call_of(1, 130, 70, 512, head_dim)
    for head in range(128):
        k[0, head, 256 + head, 3] = math.nan
    out = run(hopper, Call(q, k, v))
    assert out[0, :128].isnan().all()
    assert out[0, 128:].isfinite().all()


@each_dtype
def test_hidden_and_vanishing_keys_weigh_exactly_nothing(hopper, dtype):
    q, k, v, *_ = call_of(1, 2, 600, 600, 40, dtype=dtype)
    v[:, :, :300], v[:, :, 300:] = 0, torch.finfo(dtype).max / 1024
    assert not run(hopper, Call(q, k, v, causal=True))[:, :, :300].any()
    k[:, :, 300:] = -100
    assert not run(hopper, Call(q.abs_(), k, v)).any()


def test_offsets_beyond_32_bits_are_addressed(hopper):
    q, k, v, *_ = call = call_of(2, 1, 200, 200, 64)
    memory = q.new_empty(2, 2**31 + 2**20)
    far = memory[:, : 3 * 200 * 64].view(2, 3, 1, 200, 64).copy_(torch.stack([q, k, v], 1))
    assert torch.equal(run(hopper, Call(*far.unbind(1))), run(hopper, call))


def test_broadcast_keys_match_float64(hopper):
    q, k, v, *_ = call_of(3, 4, 200, 300, 64)
    check(hopper, Call(q, k[:1].expand_as(k), v[:, :1].expand_as(v)))


@pytest.mark.parametrize("sizes", [(1, 1, 2048, 2048, 512), (1, 2, 128, 8192, 64)])
def test_split_keys_survive_graph_replays_and_concurrent_streams(hopper, sizes):
    call = call_of(*sizes)
    kernel = hopper.plan(describe(*call))
    assert kernel.name.endswith("_split")
    outs = [torch.empty_like(call.q) for _ in range(4)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel.run(*call[:4], outs[0])
    streams = [torch.cuda.Stream() for _ in outs[1:]]
    for _ in range(5):
        call.v.normal_()
        torch.cuda.synchronize()
        graph.replay()
        for stream, out in zip(streams, outs[1:], strict=True):
            with torch.cuda.stream(stream):
                kernel.run(*call[:4], out)
        torch.cuda.synchronize()
        check_against_float64(outs[0], call)
        assert all(torch.equal(outs[0], out) for out in outs[1:])


@pytest.mark.parametrize("sizes", [(2, 8, 1024, 77, 64), (1, 1, 1024, 1024, 512)])
def test_a_launch_that_starts_early_still_sees_the_previous_result(hopper, sizes):
    q, k, v, *_ = call = call_of(*sizes)
    kernel = hopper.plan(describe(*call))

    def chain(between):
        a, b = q.clone(), torch.empty_like(q)
        for _ in range(3):
            kernel.run(a, k, v, None, b)
            between()
            a, b = b, a
        return a

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


def test_a_launch_may_be_a_threads_first_use_of_the_gpu(hopper):
    call = call_of(1, 2, 100, 100, 64)
    kernel, out = hopper.plan(describe(*call)), torch.empty_like(call.q)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel.run, *call[:4], out).result()
    check_against_float64(out, call)
