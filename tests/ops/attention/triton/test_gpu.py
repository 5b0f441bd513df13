"""Attention's Triton kernels on a GPU, by themselves: as on a GPU other than Hopper."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from opbuild.builders.cuda._triton_attention import TritonAttentionBuilder
from opbuild.ops.attention import Attention
from tests.ops.attention import harness
from tests.ops.attention.cases import (
    DTYPES,
    check_against_float64,
    make_call,
    random_call,
    torch_attention,
)
from tests.ops.attention.harness import check, make_case, make_packed, random_case

pytestmark = pytest.mark.gpu

# Calls that reach each row of the tile tables. Compilers have got single tilings wrong.
LONG = {"q_len": 333, "kv_len": 1001, "dtype": torch.float16}
TILES = [
    {**LONG, **options, "head_dim": size}
    for options, sizes in [
        ({}, (8, 40, 72, 88, 128, 160, 184, 256, 320, 512)),
        ({"kv_len": 77, "dtype": torch.bfloat16}, (32, 40, 80, 96, 128, 160, 192, 256, 512)),
        ({"kv_len": 1008, "mask": "float32"}, (32, 64, 80, 128, 160, 256, 512)),
        ({"q_len": 1}, (64, 128, 256, 512)),
        ({}, (7, 36, 98, 300)),
        ({"dtype": torch.float32}, (32, 40, 128, 512)),
        ({"dtype": torch.float32, "mask": "bool"}, (64, 128, 256)),
        ({"layouts": ["stepped"] * 3, "mask": "additive"}, (40, 200)),
        ({"layouts": ["transposed"] * 3, "dtype": torch.float32}, (40, 200)),
    ]
    for size in sizes
]
BACKWARD_TILES = [
    {**LONG, "q_len": 601, **options, "head_dim": size}
    for options, sizes in [
        ({}, (72, 128, 256, 320)),
        ({"mask": "additive", "mask_grad": True, "mask_shape": (4, 601, 1001)}, (64,)),
        ({"mask": "keys", "value_dim": 128, "dtype": torch.bfloat16}, (192,)),
        ({"dtype": torch.float32}, (64, 200)),
    ]
    for size in sizes
]


@pytest.fixture
def op():
    return Attention("triton", TritonAttentionBuilder().load(), "cuda")


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_long_calls_match_float64(op, seed):
    call = random_call(seed, "cuda", longest=1200, head_dims=(24, 40, 64, 72, 96, 128, 160, 512))
    check_against_float64(op.attention(*call), call)


@pytest.mark.parametrize("options", TILES, ids=str)
def test_every_tile_is_right_at_ragged_lengths(op, options):
    for batch, causal in [(1, False), (9, False), (2, True)]:
        call = make_call(batch, 4, kv_heads=2, causal=causal, device="cuda", **options)
        check_against_float64(op.attention(*call), call)


@pytest.mark.parametrize("spread", [1, 30])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_error_is_at_most_twice_torchs(op, dtype, spread):
    call = make_call(1, 4, 512, 2048, 64, dtype=dtype, device="cuda")
    call.q.mul_(spread)
    exact = torch_attention(call, torch.float64)
    theirs = scaled_dot_product_attention(*call[:3])
    assert (op.attention(*call) - exact).norm() <= 2 * (theirs - exact).norm()


def test_a_first_call_can_be_captured_and_replays_bit_for_bit(op):
    call = make_call(1, 2, 3, 3000, 32, dtype=torch.bfloat16, device="cuda", mask="bool")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op.attention(*call)
    call.q.normal_()
    graph.replay()
    assert "split" in op.kernel_name(*call)
    assert torch.equal(out, op.attention(*call))
    check_against_float64(out, call)


def test_an_output_and_a_mask_past_two_to_the_31_elements_are_right(op):
    q, k, v, *_ = make_call(1, 1, 64, 64, dtype=torch.float16, device="cuda")
    batch = 2**19 + 2
    mask = torch.ones(batch, 1, 64, 64, dtype=torch.bool, device="cuda")
    mask[-1].tril_()
    out = op.attention(q.expand(batch, -1, -1, -1), k, v, mask)
    assert torch.equal(out[-1:], op.attention(q, k, v, mask[-1:]))
    assert not torch.equal(out[-1], out[-2])


@pytest.mark.parametrize("seed", range(4))
def test_random_options_and_their_gradients_match_float64(op, seed):
    check(op, random_case(seed, "cuda", longest=700, chance=0.35), kernels="triton")


@pytest.mark.parametrize("options", BACKWARD_TILES, ids=str)
def test_every_tile_of_the_backward_is_right_at_ragged_lengths(op, options):
    for batch, band in [(1, {}), (9, {"causal": "lower_right", "window": (450, 0)})]:
        check(
            op, make_case(batch, 4, kv_heads=2, device="cuda", **band, **options), kernels="triton"
        )


def test_uneven_packed_sequences_are_right_in_decoding_too(op):
    more = {"heads": 4, "kv_heads": 1, "dtype": torch.bfloat16, "device": "cuda", "padding": 5}
    for sides in [([0, 700, 64, *[1, 5] * 70],), ([1, 0, 2], [3000, 9, 700])]:
        check(op, make_packed(*sides, causal="lower_right", sinks=True, **more), kernels="triton")


def test_gradients_repeat_bit_for_bit_with_a_broadcast_mask(op):
    case = make_case(
        9, 4, 601, 1001, 64, kv_heads=2, dtype=torch.float16, device="cuda",
        mask="additive", mask_shape=(601, 1001), mask_grad=True,
    )  # fmt: skip
    first, second = (harness.results(partial(harness.call, op), case) for _ in range(2))
    assert set(first) == {"out", "dq", "dk", "dv", "dmask"}
    assert all(torch.equal(first[name], second[name]) for name in first)
