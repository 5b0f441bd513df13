"""Windows, masks over keys, packed sequences and the other options of the sm_90a kernel."""

import math
import random
from dataclasses import replace

import pytest
import torch

from opbuild.ops.attention import Attention
from opbuild.ops.attention.hopper.rules import family, tile_count
from opbuild.ops.attention.hopper.tiling import Launch
from opbuild.ops.attention.protocol import Extras
from tests.ops.attention.harness import call, check, leaves, make_case, make_packed, random_case

pytestmark = pytest.mark.gpu

HALF, BF16 = torch.float16, torch.bfloat16
ON_GPU = {"dtype": BF16, "device": "cuda"}
FREE_OPTIONS = ("causal", "lower_right", "sinks", "lse", "groups")


class Forced:
    """The kernels with one tiling, whatever the rules say, and so with few builds."""

    def __init__(self, hopper, division="drawn"):
        self.hopper, self.division = hopper, division

    def plan(self, problem):
        tiling = family(problem.head_dim)[0]
        twins = self.division == "twins"
        tiles = tile_count(problem, tiling.rows * (1 + twins))
        workers, split = min(7, tiles), self.division in ("split", "twins")
        launch = Launch(tiling, workers, tiles * split, split, self.division == "drawn", twins)
        self.last = problem, self.hopper.kernel(problem, launch)
        return self.last[1]

    plan_forward = plan


def op_of(kernels):
    return Attention("test", kernels, "cuda")


def check_forward(kernels, case):
    check(op_of(kernels), case, backward=False, kernels="hopper")


def result(kernels, case):
    return call(op_of(kernels), case, *leaves(case, backward=False).values())[0]


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, HALF), (128, BF16)])
@pytest.mark.parametrize("option", ["window", "key_mask", "packed"])
def test_random_calls_match_float64(hopper, option, head_dim, dtype):
    for seed in range(10):
        options = (option, *random.Random(seed).sample(FREE_OPTIONS, 3))
        case = random_case(
            seed, "cuda", options=options, shortest=16, longest=900, head_dims=[head_dim],
            dtypes=[dtype], chance=0.8,
        )  # fmt: skip
        check_forward(hopper, case)


@pytest.mark.parametrize("head_dim", [40, 64, 128, 160, 256, 512])
@pytest.mark.parametrize("division", ["whole", "split", "drawn"])
def test_masks_and_windows_match_float64_however_the_work_is_divided(hopper, division, head_dim):
    bands = [{}, {"causal": True}, {"causal": "lower_right"}, {"window": (70, 130)}]
    for seed, (band, kv_len) in enumerate((b, n) for b in bands for n in (50, 333, 1100)):
        case = make_case(
            3, 2, 600, kv_len, head_dim, mask="keys", return_lse=True, seed=seed, **band, **ON_GPU
        )
        check_forward(Forced(hopper, division=division), case)


@pytest.mark.parametrize("head_dim", [40, 64, 128])
@pytest.mark.parametrize("mask", [None, "keys"])
def test_twins_match_float64(hopper, mask, head_dim):
    for q_len, kv_len in [(100, 50), (600, 333), (1300, 1100)]:
        case = make_case(3, 2, q_len, kv_len, head_dim, mask=mask, return_lse=True, **ON_GPU)
        check_forward(Forced(hopper, division="twins"), case)


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_all_options_together_match_float64(hopper, head_dim):
    for softcap in (1.0, 50.0):  # Either side of the polynomial's range.
        case = make_packed(
            [300, 0, 5, 700, 64], [400, 9, 0, 650, 64], 4, head_dim, kv_heads=2, padding=9,
            causal="lower_right", window=(200, 0), softcap=softcap, sinks=True, dropout=0.2,
            return_lse=True, spread=4.0, **ON_GPU,
        )  # fmt: skip
        check_forward(Forced(hopper), case)


@pytest.mark.parametrize("softcap", [0.5, 4.0, 50.0, 1e6])
def test_the_soft_cap_is_exact_to_float32(hopper, softcap):
    case = make_case(
        1, 2, 300, 700, 64, softcap=softcap, return_lse=True, dtype=HALF, device="cuda"
    )
    _, lse = call(op_of(Forced(hopper)), case, *leaves(case, backward=False).values())
    logits = case.q.double() @ case.k.double().mT / 8
    assert (lse - (softcap * (logits / softcap).tanh()).logsumexp(-1)).abs().max() < 1e-5


@pytest.mark.parametrize("shape", [(2, 3, 1, 777), (1, 3, 1, 777), (2, 1, 1, 777), (2, 3, 1, 1)])
@pytest.mark.parametrize("kind", ["bool", "additive", "float32"])
def test_masks_of_any_dtype_shape_and_alignment_match_float64(hopper, kind, shape):
    case = make_case(2, 3, 300, 778, 128, mask=kind, mask_shape=(*shape[:3], 778), **ON_GPU)
    case = replace(case, k=case.k[:, :, 1:], v=case.v[:, :, 1:])
    check_forward(Forced(hopper), replace(case, mask=case.mask[..., -shape[3] :]))


@pytest.mark.parametrize("hidden", [-1e4, torch.finfo(BF16).min])
def test_a_finite_bias_stays_a_number_however_low(hopper, hidden):
    case = make_case(2, 2, 300, 700, 128, mask="keys", causal=True, return_lse=True, **ON_GPU)
    case.mask[..., :200] = False
    bias = torch.zeros_like(case.mask, dtype=BF16).masked_fill(~case.mask, hidden)
    check_forward(Forced(hopper), replace(case, mask=bias))


def test_a_mask_longer_than_one_pass_of_its_table_matches_float64(hopper):
    for kv_len in (8192, 20000):
        check_forward(Forced(hopper), make_case(2, 1, 64, kv_len, 128, mask="keys", **ON_GPU))


def test_hidden_blocks_are_never_read(hopper):
    masked = make_case(1, 2, 400, 2000, 128, mask="keys", **ON_GPU)
    masked.mask[..., 512:1024] = False
    windowed = make_case(1, 2, 400, 2000, 128, causal="lower_right", window=(500, 0), **ON_GPU)
    for case in (masked, windowed):
        expected = result(Forced(hopper), case)
        case.k[:, :, 512:1024] = case.v[:, :, 512:1024] = math.nan
        assert torch.equal(result(Forced(hopper), case), expected)


def test_nan_stays_within_its_packed_sequence(hopper):
    case = make_packed([100, 30, 200], heads=2, head_dim=128, padding=7, **ON_GPU)
    expected = result(Forced(hopper), case)
    for tensor in (case.q, case.k, case.v):
        tensor[:, :, 100:130] = tensor[:, :, 330:] = math.nan
    expected[:, :, 100:130] = math.nan
    torch.testing.assert_close(
        result(Forced(hopper), case), expected, rtol=0, atol=0, equal_nan=True
    )


def test_more_sequences_than_threads_are_all_listed(hopper):
    lengths = random.Random(0).choices(range(12), k=600)
    check_forward(Forced(hopper), make_packed(lengths, heads=1, head_dim=128, **ON_GPU))


def test_a_graph_follows_new_lengths_and_repeats_bit_for_bit(hopper):
    kernels = Forced(hopper)
    case = make_packed([900, 100, 500], heads=4, head_dim=128, causal=True, **ON_GPU)
    out = torch.empty_like(result(kernels, case))
    offsets = torch.zeros(4, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        extras = Extras(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        kernels.last[1].run(case.q, case.k, case.v, None, out, extras)
    for lengths in ([900, 100, 500], [0, 800, 700], [1, 599, 900]):
        offsets[1:] = torch.tensor(lengths).cumsum(0)
        graph.replay()
        assert torch.equal(out, result(kernels, replace(case, lengths=(lengths, lengths))))
