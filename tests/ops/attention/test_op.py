"""The op as users load it, with each accelerator's own kernels."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import opbuild
from tests.ops.attention.cases import DTYPES, check_against_float64, make_call, random_call


@pytest.fixture
def op(device):
    return opbuild.load_op("attention")


@pytest.mark.parametrize("first_seed", range(0, 60, 10))
def test_random_calls_match_float64(op, device, first_seed):
    for seed in range(first_seed, first_seed + 10):
        call = random_call(seed, device)
        check_against_float64(op.attention(*call), call)


def test_merging_the_heads_of_the_result_is_free(op, device):
    out = op.attention(*make_call(2, 3, 5, 7, 16, value_dim=8, device=device))
    assert out.transpose(1, 2).reshape(2, 5, 24).data_ptr() == out.data_ptr()


@pytest.mark.parametrize("dtype", DTYPES)
def test_huge_logits_give_a_finite_and_right_result(op, device, dtype):
    call = make_call(1, 2, 70, 300, dtype=dtype, device=device)
    call.q.mul_(1e4)
    call.k.mul_(1e4)
    check_against_float64(op.attention(*call), call)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_row_filled_with_the_lowest_number_attends_to_every_key(op, device, dtype):
    q, k, v, *_ = make_call(dtype=dtype, device=device)
    mask = torch.zeros(37, 53, dtype=dtype, device=device)
    mask[3] = torch.finfo(dtype).min
    torch.testing.assert_close(op.attention(q, k, v, mask)[:, :, 3], v.mean(2))


def test_a_nan_query_spoils_its_own_row_only(op, device):
    call = make_call(dtype=torch.float16, device=device)
    call.q[1, 0, 5, 2] = math.nan
    spoiled = op.attention(*call).isnan()
    assert spoiled[1, 0, 5].all()
    assert spoiled.sum() == 64


@pytest.mark.parametrize(
    "sizes",
    [
        [(0, 2, 3, 8), (0, 2, 5, 8), (0, 2, 5, 8)],
        [(1, 0, 3, 8), (1, 0, 5, 8), (1, 0, 5, 8)],
        [(1, 2, 0, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 2, 3, 8), (1, 2, 0, 8), (1, 2, 0, 8)],
        [(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 0)],
        [(1, 2, 3, 0), (1, 2, 5, 0), (1, 2, 5, 8)],
        [(3, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 2, 3, 8), (3, 2, 5, 8), (1, 2, 5, 8)],
    ],
    ids=str,
)
def test_empty_and_broadcast_sizes_behave_as_in_torch(op, device, sizes):
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in sizes]
    out = op.attention(*(t.to(device) for t in tensors))
    with sdpa_kernel(SDPBackend.MATH):  # In torch 2.11 the default one divides by zero heads.
        torch.testing.assert_close(out.cpu(), scaled_dot_product_attention(*tensors))


@pytest.mark.parametrize("far", [0, 1, 2], ids=["batch", "head", "row"])
def test_offsets_past_two_to_the_31_are_right(op, device, far):
    # On the CPU, pages that nothing touches take no memory.
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device=device)
    strides = [4096, 1024, 64, 1]
    strides[far] = 2**30
    call = make_call(3, 3, 3, 3, dtype=torch.float16, device=device)
    q, k, v = (
        memory.as_strided(t.shape, strides, i * 2**16).copy_(t) for i, t in enumerate(call[:3])
    )
    check_against_float64(op.attention(q, k, v), call)


def test_a_plan_is_not_reused_for_tensors_that_start_elsewhere(op, device):
    for layout in ("bhsd", "offset", "bhsd"):
        call = make_call(dtype=torch.float16, device=device, layouts=[layout] * 3)
        check_against_float64(op.attention(*call), call)


def test_autocast_lowers_the_precision_as_it_does_for_torch(op, device):
    q, k, v, mask, *_ = make_call(device=device, mask="additive")
    with torch.autocast(device, torch.bfloat16):
        out = op.attention(q, k.half(), v, mask)
    expected = op.attention(*(t.bfloat16() for t in (q, k.half(), v, mask)))
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, expected)


def test_it_traces_as_one_graph_with_dynamic_sizes(op, device):
    def block(q, k, v, mask):
        return op.attention(q, k, v, mask, causal=True, scale=0.2).transpose(1, 2).flatten(2)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in [(9, 11), (20, 13)]:
        tensors = make_call(2, 4, *lengths, 16, kv_heads=2, device=device, mask="bool")[:4]
        assert torch.equal(compiled(*tensors), block(*tensors))
