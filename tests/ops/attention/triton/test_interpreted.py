"""The Triton kernels, with their dispatch, in Triton's interpreter. It has no bfloat16."""

import os
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests import ROOT
from tests.ops.attention.cases import check_against_float64, make_call, random_call
from tests.ops.attention.harness import compare, make_case, make_packed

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
    "full mask": (half(1, 2, 9, 301, mask="float32", causal=True), "full_mask"),
    "copied mask": (half(2, 8, 20, 77, mask="bool", mask_shape=(2, 1, 20, 77)), "full16_mask"),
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

trained = partial(make_case, dtype=torch.float16)
packed = partial(make_packed, dtype=torch.float16, head_dim=24)
EVERY_OPTION = {"softcap": 5.0, "sinks": True, "dropout": 0.1, "return_lse": True}


def with_padded_keys(case, *seen):
    case.mask[:] = False
    for row, keys in zip(case.mask, seen, strict=True):
        row[..., keys] = True
    return case


def learned_mask(*shape):
    return trained(2, 2, 70, 40, 16, mask="float32", mask_shape=shape, mask_grad=True, causal=True)


# name: (case, a pattern for the names of its forward and backward kernels)
TRAINED = {
    "every option": (
        trained(
            1, 2, 70, 130, 64, kv_heads=1, causal="lower_right", window=(80, 0), **EVERY_OPTION
        ),
        "softcap_dropout .*softcap_dropout",
    ),
    "a window with clear tiles": (trained(1, 1, 270, 270, 16, window=(150, 20)), "d32.* .*d32"),
    "queries that see nothing": (trained(1, 1, 140, 30, 72, causal="lower_right"), "d80.* .*d80"),
    "packed": (
        packed([5, 0, 70, 3], [7, 3, 90, 0], padding=9, causal="lower_right", dropout=0.5),
        "packed .*packed",
    ),
    "packed decoding": (
        packed([1, 2], [520, 9], kv_heads=1, padding=2, sinks=True, return_lse=True),
        "m16.*packed_split3 .*split2x1",
    ),
    "packed cross-attention": (packed([520, 3], [9, 5], heads=1, padding=2), " .*packed_split1x2"),
    "decoding in a window": (
        trained(
            1, 2, 3, 800, 16, kv_heads=1, causal="lower_right", window=(600, 0), **EVERY_OPTION
        ),
        "m16.*split4 ",
    ),
    "padded keys": (
        with_padded_keys(trained(3, 1, 20, 300, 16, mask="keys"), slice(150), slice(70, None), []),
        "keys_mask .*keys_mask",
    ),
    "narrow values": (trained(1, 1, 40, 40, 192, value_dim=128), "d(192|256).* .*d192"),
    "a wide head in float32": (make_case(1, 1, 20, 20, 136, value_dim=264), "d512.* .*d512"),
    "general": (
        trained(1, 2, 20, 40, 9, mask="bool", scale=-0.2, **EVERY_OPTION),
        "general .*general",
    ),
    "a learned bias": (learned_mask(2, 70, 40), "full.* .*full"),
    "a learned bias of keys": (learned_mask(2, 1, 1, 40), "keys_mask .*keys_mask"),
    "a learned bias of queries": (learned_mask(70, 1), "general .*general"),
    "a row of the lowest number": (
        with_a_mask_of_the_lowest_number(trained(1, 1, 20, 40, 16, mask="float32", mask_grad=True)),
        "full.* .*full",
    ),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("interpreter") / "calls.pt"
    calls = {name: (tuple(call), *rest) for name, (call, *rest) in CASES.items()}
    torch.save(calls | {f"trained {n}": (case, 80, None) for n, (case, _) in TRAINED.items()}, path)
    subprocess.run(
        [sys.executable, "-m", "tests.ops.attention.triton.interpreter", path],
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


@pytest.mark.parametrize("name", TRAINED)
def test_options_and_gradients_match_float64(results, name):
    case, pattern = TRAINED[name]
    kernels, got = results[f"trained {name}"]
    assert re.search(pattern, kernels)
    compare(got, case)
