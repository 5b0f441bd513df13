"""The Triton kernels, with their dispatch, in Triton's interpreter. It has no bfloat16."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests import ROOT
from tests.ops.attention.cases import check_against_float64, make_call, random_call

half = partial(make_call, dtype=torch.float16)


def with_huge_logits(call):
    call.q.mul_(1e4)
    call.k.mul_(1e4)
    return call


def with_a_mask_of_the_lowest_number(call):
    # float32 drops the scores beside such a term, and so does float64.
    call.mask[:, :, 3] = torch.finfo(torch.float32).min
    return call


# name: (call, a part of the name of the kernel that it is meant to reach)
AIMED = {
    **{f"head {d}": (half(1, 1, 70, 270, d), "triton/") for d in (24, 72, 96, 152, 184, 256, 392)},
    "float32 in chunks": (make_call(1, 1, 40, 70, 200, value_dim=136), "d512"),
    "unaligned": (half(1, 2, 40, 70, 36), "d64"),
    "causal": (half(1, 2, 300, 300, kv_heads=1, causal=True), "d64"),
    "causal, more queries": (half(1, 1, 400, 270, 40, causal=True), "d64"),
    "causal, more keys": (half(1, 1, 140, 400, causal=True), "d64"),
    "short keys": (half(2, 2, 100, 77, 80), "d80"),
    "narrow values": (half(1, 1, 40, 300, 192, value_dim=128), "d192"),
    "wide values": (half(1, 1, 40, 70, 16, value_dim=512), "d512"),
    "key mask": (half(2, 2, 70, 300, mask="bool", mask_shape=(2, 1, 1, 300)), "keys_mask"),
    "full mask": (half(1, 2, 70, 301, mask="float32", causal=True), "full_mask"),
    "aligned mask": (half(1, 2, 70, 96, mask="additive"), "full16_mask"),
    "decoding": (half(2, 4, 1, 700, kv_heads=2), "split"),
    "masked decoding": (half(1, 4, 1, 700, kv_heads=1, mask="bool"), "split"),
    "split wide head": (half(1, 1, 20, 600, 512), "split"),
    "split, some rows masked": (
        make_call(1, 1, 30, 600, 33, mask="bool", scale=-0.1, layouts=["stepped"] * 3),
        "general_split",
    ),
    "huge logits": (with_huge_logits(half(1, 1, 70, 600)), "d64"),
    "lowest mask": (with_a_mask_of_the_lowest_number(half(mask="float32")), "mask"),
    "negative scale": (half(scale=-0.3), "general"),
}
CASES = {name: (call, 90, None) for name, (call, _) in AIMED.items()}
CASES |= {f"far dimension {far}": (half(3, 3, 3, 3, mask="bool"), 90, far) for far in range(3)}
CASES |= {
    f"seed {seed}": (
        random_call(
            seed,
            longest=140,
            head_dims=(1, 8, 24, 33, 40, 64, 72, 96, 136),
            dtypes=(torch.float16, torch.float16, torch.float32),
        ),
        (80, 90)[seed % 2],
        None,
    )
    for seed in range(30)
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("interpreter") / "calls.pt"
    torch.save({name: (tuple(call), *rest) for name, (call, *rest) in CASES.items()}, path)
    subprocess.run(
        [sys.executable, "-m", "tests.ops.attention.interpreter", path],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        check=True,
    )
    return torch.load(path)


def test_every_call_matches_float64(results):
    for name, (call, _, _) in CASES.items():
        check_against_float64(results[name][1], call)


def test_calls_reach_the_kernels_made_for_them(results):
    for name, (_, part) in AIMED.items():
        kernel = results[name][0]
        assert part in kernel, name
        assert ("general" in kernel) == ("general" in part), name
