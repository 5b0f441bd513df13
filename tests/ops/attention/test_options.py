"""The options and packed sequences, forward and backward, with each accelerator's own kernels."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import opbuild
from opbuild.builders.cuda._packed_attention import PackedAttentionBuilder
from opbuild.errors import InputError
from opbuild.ops.attention import Attention, Extras, packed, reference
from opbuild.ops.attention.checks import describe_with, read_options
from opbuild.ops.attention.dropout import random_bits
from tests.cuda.fake_driver import recording
from tests.ops.attention import harness
from tests.ops.attention.harness import check, make_case, make_packed, random_case


@pytest.fixture
def op(device):
    return opbuild.load_op("attention")


def bounds(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_the_reference_matches_float64_in_slices_of_queries(monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 5000)
    op = Attention("test", reference.ReferenceKernels())
    for seed in range(80):
        check(op, random_case(seed, longest=70, head_dims=(1, 8, 33)))


@pytest.mark.parametrize("first_seed", range(0, 8, 2))
def test_random_calls_have_at_most_twice_torchs_error(op, device, first_seed):
    for seed in range(first_seed, first_seed + 2):
        names, _ = check(op, random_case(seed, device, longest=400, head_dims=(40, 64, 128)))
        assert "reference" not in names


@pytest.mark.parametrize("wrong", [{"window": (21, 0)}, {"softcap": 6.0}, {"dropout": 0.11}])
def test_the_harness_notices_an_option_that_is_slightly_off(wrong):
    case = make_case(dtype=torch.bfloat16, window=(20, 0), softcap=3.0, dropout=0.1)
    got = harness.results(harness.formula, replace(case, options=case.options | wrong))
    with pytest.raises(AssertionError, match=r"(?s)out: .*dq: .*dk: .*dv: "):
        harness.compare(got, case)


def test_a_window_counts_keys_on_each_side_of_the_querys_own(op, device):
    q, v = torch.zeros(1, 1, 8, 8, device=device), torch.eye(8, device=device)[None, None]

    def seen(queries, **options):
        out = op.attention(q[:, :, :queries], q, v, **options)
        return [row.nonzero().flatten().tolist() for row in out[0, 0]]

    assert seen(5, window=(2, 1))[3:] == [[1, 2, 3, 4], [2, 3, 4, 5]]
    assert seen(2, causal=True) == [[0], [0, 1]]
    assert seen(2, causal="lower_right", window=(1, None)) == [[5, 6], [6, 7]]


def test_results_over_parts_of_the_keys_merge_by_their_lse(op, device):
    case = make_case(device=device)
    halves = zip(case.k.split(30, 2), case.v.split(30, 2), strict=True)
    outs, lses = zip(*(op.attention(case.q, *kv, return_lse=True) for kv in halves), strict=True)
    merged = (torch.stack(outs) * torch.stack(lses).softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(merged, op.attention(case.q, case.k, case.v))


@pytest.mark.parametrize(
    "sizes",
    [
        [(0, 2, 3, 8), (0, 2, 5, 8), (0, 2, 5, 8)],
        [(1, 2, 0, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 2, 3, 8), (1, 2, 0, 8), (1, 2, 0, 8)],
        [(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 0)],
        [(1, 2, 3, 0), (1, 2, 5, 0), (1, 2, 5, 8)],
        [(3, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 2, 3, 8), (3, 2, 5, 8), (1, 2, 5, 8)],
    ],
    ids=str,
)
def test_empty_and_broadcast_sizes_have_an_lse_and_gradients(op, device, sizes):
    torch.manual_seed(0)
    q, k, v, sinks = leaves = [torch.randn(n, device=device).requires_grad_() for n in (*sizes, 2)]
    got = op.attention(q, k, v, scale=0.5, sinks=sinks, return_lse=True)
    scores = q @ k.mT * 0.5
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    wanted = scores.softmax(-1)[..., :-1] @ v, scores.logsumexp(-1)
    torch.testing.assert_close(got, wanted)
    gradients = [torch.autograd.grad(out.sum() + lse.sum(), leaves) for out, lse in (got, wanted)]
    torch.testing.assert_close(*gradients)


def test_a_sink_of_minus_infinity_changes_nothing(op, device):
    case = make_case(device=device, mask="bool", sinks=True)
    case.sinks[0] = -math.inf
    check(op, case)


@pytest.mark.parametrize("queries", [37, 1])
def test_rows_filled_with_the_lowest_number_have_finite_gradients(op, device, queries):
    shape = (2, 1, queries, 53)
    case = make_case(dtype=torch.bfloat16, device=device, mask="additive", mask_shape=shape)
    case.mask[1] = torch.finfo(torch.bfloat16).min
    got = harness.results(lambda *arguments: harness.call(op, *arguments), case)
    assert all(t.isfinite().all() for t in got.values())


@pytest.mark.parametrize(
    ("dtype", "mask"),
    [(torch.bfloat16, "additive"), (torch.float16, "additive"), (torch.float16, "float32")],
)
def test_queries_that_see_only_padding_of_the_lowest_number_get_true_gradients(
    op, device, dtype, mask
):
    case = make_case(
        2, 2, 150, 150, 64, dtype=dtype, device=device, mask=mask, mask_shape=(2, 1, 1, 150),
        causal=True,
    )  # fmt: skip
    case.mask[1, ..., :40] = torch.finfo(case.mask.dtype).min
    harness.check(op, case)


def test_dropouts_bits_are_even_and_unrelated_to_their_neighbours():
    index = torch.arange(512)
    seeds = [torch.tensor(seed, dtype=torch.int32) for seed in ([0, 0], [0, 1], [1, 0])]
    bits = [random_bits(seed, index[:2, None, None], index[:, None], index) for seed in seeds]
    for p in (0.1, 0.5):
        x = ((torch.stack(bits) < p * 2**32).double() - p) / math.sqrt(p * (1 - p))
        shifted = [x.roll(step, dim) for dim in (2, 3) for step in (1, 2, 8, 64)]
        others = [torch.ones_like(x), x.roll(1, 0), x.roll(1, 1), x.roll((1, 1), (2, 3)), *shifted]
        for other in others:
            assert (x * other).mean().abs() < 5 / math.sqrt(x.numel())
        for dim in (2, 3):  # Each row and column drops as many as chance would.
            assert 0.85 < x.sum(dim).var() / 512 < 1.15


def test_dropout_follows_torchs_generator(op, device):
    case = make_case(device=device)

    def draw():
        return op.attention(case.q, case.k, case.v, dropout=0.5)

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    assert not torch.equal(first, second)
    assert not op.attention(case.q, case.k, case.v, dropout=1).any()


def test_rows_after_the_last_sequence_are_zeros_and_so_are_their_gradients(op, device):
    options = {"padding": 70, "sinks": True, "return_lse": True, "dtype": torch.bfloat16}
    case = make_packed([5, 0, 130], [9, 4, 0], device=device, **options)
    got = harness.results(lambda *arguments: harness.call(op, *arguments), case)
    harness.compare(got, case)
    assert not any(got[name][:, :, -70:].any() for name in ("out", "dq", "dk", "dv"))


def test_bounds_may_be_int64_and_the_longest_length_a_loose_bound(op, device):
    q = torch.randn(9, 2, 8, device=device)
    cu = bounds(0, 4, 9, device=device)
    loose = op.attention_varlen(q, q, q, cu.long(), cu.long(), 10**12, 9)
    torch.testing.assert_close(loose, op.attention_varlen(q, q, q, cu, cu, 5, 5))


ROWS = torch.zeros(9, 2, 8)
PACKED = {"q": ROWS, "k": ROWS, "v": ROWS, "max_seqlen_q": 5, "max_seqlen_k": 5}
PACKED |= {"cu_seqlens_q": bounds(0, 4, 9), "cu_seqlens_k": bounds(0, 4, 9)}
BAD = {
    r"\[total, heads, head size\]": {"q": ROWS[None]},
    "cu_seqlens_q must be a tensor": {"cu_seqlens_q": [0, 4, 9]},
    "int32 or int64": {"cu_seqlens_k": torch.tensor([0.0, 4, 9])},
    r"sequences \+ 1": {"cu_seqlens_k": bounds(0, 9)},
    "goes from 1 to 9": {"cu_seqlens_q": bounds(1, 4, 9)},
    "goes from 0 to 10": {"cu_seqlens_k": bounds(0, 5, 10)},
    "least step is -1": {"cu_seqlens_k": bounds(0, 4, 3)},
    "must start at 0": {"cu_seqlens_k": torch.tensor([0, 4, 2**32 + 9])},
    "max_seqlen_q is 4, and a sequence has 5": {"max_seqlen_q": 4},
    "max_seqlen_k is 0": {"max_seqlen_k": 0},
    "max_seqlen_k must be an integer": {"max_seqlen_k": torch.tensor(5)},
    r"\(n - 1, 0\)": {"window": 128},
    "None, for no limit": {"window": (-1, 0)},
    "softcap must be a positive": {"softcap": 0.0},
    "None for no cap": {"softcap": math.inf},
    "from 0 to 1": {"dropout": 1.5},
    "dropout must be a number": {"dropout": None},
    "one logit for each of q's 2 heads": {"sinks": torch.zeros(3)},
    "floating-point logits": {"sinks": bounds(0, 0)},
    "lower_right": {"causal": "upper_left"},
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_option_is_refused_by_name_even_after_a_good_call(words):
    op = Attention("test", reference.ReferenceKernels())
    op.attention_varlen(**PACKED)
    op.attention_varlen(**PACKED, sinks=torch.zeros(2))
    with pytest.raises(InputError, match=words):
        op.attention_varlen(**PACKED | BAD[words])


@pytest.mark.parametrize("arch", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_the_guard_of_packed_sequences_compiles_and_launches(monkeypatch, arch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*arch))
    q, extras = ROWS[None].transpose(1, 2), Extras(None, None, None, bounds(0, 9), bounds(0, 9))
    options = read_options(max_seqlen_q=9, max_seqlen_k=9)
    problem = replace(
        describe_with(q, q, q, None, extras, options, False), device=torch.device("cuda", 0)
    )
    with recording(capability=arch) as launches:
        packed.on_the_gpu(problem, PackedAttentionBuilder().load().guard_packed, 4)(
            extras, q, (), None, 0.0
        )
    assert [launch.grid for launch in launches] == [(4, 1, 1)]


@pytest.mark.gpu
def test_bad_bounds_on_a_gpu_fail_an_assertion_that_names_them():
    code = (
        "import torch, opbuild; q = torch.zeros(9, 2, 64, device='cuda').bfloat16();"
        "cu = torch.tensor([0, 4, 9], device='cuda');"
        "opbuild.load_op('attention').attention_varlen(q, q, q, cu, cu, 4, 4).cpu()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert "max_seqlen must be at least the longest length" in result.stderr
