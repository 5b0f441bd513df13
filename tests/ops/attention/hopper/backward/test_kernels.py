"""The sm_90a backward on a GPU, against float64. The reference does the forward."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from opbuild.builders.cuda._hopper_attention_backward import HopperAttentionBackwardBuilder
from opbuild.ops.attention import Attention
from opbuild.ops.attention.hopper.backward.rules import divisions, tiling_for
from opbuild.ops.attention.reference import ReferenceKernels
from tests.ops.attention import harness
from tests.ops.attention.harness import check, make_packed, random_case

pytestmark = pytest.mark.gpu

HALF, BF16 = torch.float16, torch.bfloat16
NAMES = ("reference", "hopper/backward")


class Kernels(ReferenceKernels):
    """With `owned` given, it divides the work that way, and cuts half of the units into `parts`."""

    def __init__(self, owned=None, parts=1):
        self.hopper = HopperAttentionBackwardBuilder().load()
        self.owned, self.parts = owned, parts

    def plan_backward(self, backward):
        if self.owned is None:
            return self.hopper.plan_backward(backward)
        p = backward.problem
        launch = divisions(p, tiling_for(max(p.head_dim, p.value_dim)))[not self.owned]
        if self.parts > 1:
            launch = replace(launch, split_units=(launch.units + 1) // 2, parts=self.parts)
        return self.hopper.kernel(backward, launch)


def op_of(*how):
    return Attention("test", Kernels(*how), "cuda")


def case_of(*sizes, dtype=BF16, **options):
    return harness.make_case(*sizes, dtype=dtype, device="cuda", **options)


def gradients(op, case):
    return harness.results(lambda *arguments: harness.call(op, *arguments), case)


def check_each_division(case):
    for owned in (False, True):
        for parts in (1, 3):
            check(op_of(owned, parts), case, kernels=NAMES)


@pytest.fixture(autouse=True)
def dirty_memory(hopper):
    """Scratch and results then start as NaN, so that nothing right can come of a missing store."""
    torch.cuda.empty_cache()
    for size in (2**18, 2**25):
        torch.full((size,), math.nan, device="cuda")


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "dtype"),
    [
        (8, 8, HALF), (40, 40, HALF), (64, 64, BF16), (72, 72, BF16), (96, 96, HALF),
        (128, 128, BF16), (192, 128, BF16), (104, 160, HALF), (256, 256, BF16),
    ],
)  # fmt: skip
def test_each_tiling_at_ragged_lengths(head_dim, value_dim, dtype):
    for q_len, kv_len in ((333, 450), (1, 129), (130, 3)):
        case = case_of(2, 4, q_len, kv_len, head_dim, value_dim=value_dim, kv_heads=2, dtype=dtype)
        check_each_division(case)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("seed", range(20))
def test_causal_calls_and_windows(head_dim, seed):
    case = random_case(
        seed, "cuda", options=("lower_right", "window", "sinks", "lse", "groups"),
        longest=900, head_dims=(head_dim,), dtypes=(BF16,), chance=0.5,
    )  # fmt: skip
    if seed % 2 and not case.options["causal"]:
        case.options["causal"] = True
    check_each_division(case)


@pytest.mark.parametrize("seed", range(12))
def test_packed_sequences(seed):
    draw = random.Random(seed)
    q_lengths, kv_lengths = (
        [300, *(draw.choice([0, 1, 64, 128, draw.randrange(500)]) for _ in range(5))] for _ in "qk"
    )
    draw.shuffle(kv_lengths)
    case = make_packed(
        q_lengths, kv_lengths, 4, 64, kv_heads=draw.choice([1, 4]), padding=draw.choice([0, 70]),
        causal=draw.choice([True, "lower_right"]), window=draw.choice([None, (90, None)]),
        sinks=True, dtype=BF16, device="cuda", seed=seed,
    )  # fmt: skip
    check_each_division(case)


def test_a_packed_sequence_never_reads_its_neighbours():
    case = make_packed([70, 100, 30], causal=True, dtype=BF16, device="cuda")
    clean = gradients(op_of(True), case)
    for tensor in (case.q, case.k, case.v):
        tensor[:, :, 70:170] = math.nan
    dirty = gradients(op_of(True), case)
    for name in ("dq", "dk", "dv"):
        for rows in (slice(70), slice(170, None)):
            assert torch.equal(dirty[name][:, :, rows], clean[name][:, :, rows])


@pytest.mark.parametrize("seed", range(8))
def test_masks_over_keys_with_whole_blocks_hidden(seed):
    case = case_of(3, 4, 200, 1100, 128, kv_heads=2, mask="keys", causal="lower_right", seed=seed)
    if seed == 0:
        case.mask[1] = False
    check_each_division(case)


def test_additive_masks_over_keys_that_differ_by_head():
    case = case_of(2, 3, 150, 500, 64, mask="additive", mask_shape=(2, 3, 1, 500), dtype=HALF)
    case.mask[0, 1, 0, :300] = -math.inf
    case.mask[1, :, 0, 200:] = torch.finfo(case.mask.dtype).min
    check_each_division(case)


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [
        (64, {"dropout": 0.3}),
        (128, {"softcap": 5.0, "dropout": 0.1, "causal": True, "spread": 4.0}),
        (256, {"softcap": 50.0, "window": (100, 0), "spread": 20.0}),
    ],
)
def test_soft_caps_and_dropout(head_dim, options):
    check_each_division(case_of(2, 4, 260, 300, head_dim, kv_heads=2, **options))


@pytest.mark.parametrize("head_dim", [64, 128])
def test_workers_that_take_many_shares(head_dim):
    for q_len in (60, 200):
        check_each_division(case_of(50, 8, q_len, 300, head_dim, causal="lower_right"))


@pytest.mark.parametrize("spread", [1.0, 30.0])
def test_the_error_is_at_most_twice_that_of_torchs_fused_backward(spread):
    case = case_of(2, 4, 1500, 1500, 128, causal=True, spread=spread)

    def fused(case, q, k, v, *_):
        return scaled_dot_product_attention(q, k, v, is_causal=True), None

    exact = harness.results(harness.formula, case, dtype=torch.float64)
    ours, theirs = gradients(op_of(), case), harness.results(fused, case)
    for name in ("dq", "dk", "dv"):
        assert (ours[name] - exact[name]).norm() <= 2 * (theirs[name] - exact[name]).norm()


def test_deterministic_gradients_repeat_bit_for_bit(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    case, op = case_of(4, 16, 1000, 1000, 64, kv_heads=8, causal=True), op_of()
    torch.use_deterministic_algorithms(True)
    try:
        check(op, case, kernels=NAMES)
        first, *others = (gradients(op, case) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)
