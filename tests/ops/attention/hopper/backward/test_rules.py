"""Which calls the backward takes, and how it divides them. No GPU is needed."""

import random
from dataclasses import replace

import pytest
import torch

from opbuild.ops.attention.hopper.backward.rules import choose
from opbuild.ops.attention.hopper.backward.tiling import Features
from tests.ops.attention.hopper.backward.problems import MULTIPROCESSORS, request


def launch_of(backward, **changes):
    return choose(replace(backward, **changes), MULTIPROCESSORS)


def masked(strides, **sizes):
    return request(2, 4, 300, 300, 64, mask_dtype=torch.bool, mask_strides=strides, **sizes)


@pytest.mark.parametrize(
    "backward",
    [
        request(2, 4, 300, 300, 64, dtype=torch.float32),
        request(2, 4, 300, 300, 60),
        request(2, 4, 300, 300, 264),
        request(2, 4, 300, 300, 64, value_dim=512),
        request(2, 4, 300, 300, 64, scale=-0.1),
        request(2, 4, 300, 300, 64, aligned=False),
        request(2, 4, 300, 300, 64, k_strides=(78000, 65, 260, 1)),
        masked((0, 0, 300, 1)),
        request(2, 4, 300, 300, 64, mask_dtype=torch.float32, mask_strides=(300, 0, 0, 1)),
        masked((0, 300, 0, 1), kv_heads=2),
        replace(masked((300, 0, 0, 1)), d_mask_strides=(300, 0, 0, 1)),
    ],
)
def test_what_the_kernels_cannot_do_is_left_to_others(backward):
    assert launch_of(backward) is None


def test_masks_over_keys_are_taken():
    assert launch_of(masked((300, 0, 0, 1), kv_heads=2))
    assert launch_of(masked((0, 300, 0, 1)))


def test_a_plain_call_compiles_no_option():
    backward = request(1, 24, 4608, 4608, 128)
    assert launch_of(backward).features(backward.problem) == Features()


def test_few_keys_for_many_queries_still_fill_the_gpu():
    assert launch_of(request(2, 8, 4096, 77, 40)).shares > 0.8 * MULTIPROCESSORS


@pytest.mark.parametrize("head_dim", [64, 128])
def test_long_heads_are_shared_however_many_they_are(head_dim):
    assert not launch_of(request(33, 16, 2048, 2048, head_dim)).owned


def test_causal_blocks_go_in_pairs_but_those_of_a_window_do_not():
    assert launch_of(request(1, 8, 8192, 8192, 128, causal=True)).unit_blocks == 2
    assert launch_of(request(1, 8, 8192, 8192, 128, causal=True, window=(999, 0))).unit_blocks == 1


def test_a_deterministic_call_has_no_atomic_sums_and_no_large_scratch():
    draw, taken = random.Random(0), 0
    for _ in range(200):
        batch, heads, length = (2 ** draw.randrange(*span) for span in ((6,), (6,), (4, 15)))
        backward = request(batch, heads, length, length, 128, causal=draw.random() < 0.5)
        if launch := launch_of(backward, deterministic=True):
            taken += 1
            assert launch.owned
            assert launch.partial_bytes <= max(2**27, 4 * batch * heads * length * 128)
    assert 100 < taken < 200
