"""Which calls the sm_90a kernels take, and how they divide them. No GPU is needed."""

import dataclasses
import random

import pytest
import torch

from opbuild.builders.cuda._hopper_attention import HopperAttentionBuilder
from opbuild.ops.attention.checks import describe
from opbuild.ops.attention.hopper import HopperKernels
from opbuild.ops.attention.hopper.rules import (
    choose,
    family,
    features,
    is_banded,
    options,
    tile_count,
)
from opbuild.ops.attention.hopper.tiling import PLAIN
from opbuild.ops.attention.protocol import UNBOUNDED
from opbuild.ops.divisor import ceil_div

H100 = 132
HEAD_SIZES = range(8, 513, 8)


def problem_of(batch=2, heads=8, q_len=1024, kv_len=1024, head_dim=64, causal=False, **more):
    q, k = (
        torch.empty(batch, length, heads, head_dim, dtype=torch.float16, device="meta")
        for length in (q_len, kv_len)
    )
    plain = describe(q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2), None, causal)
    return dataclasses.replace(plain, **more)


def key_mask(batch_stride=0):
    return {"mask_dtype": torch.bool, "mask_strides": (batch_stride, 0, 0, 1)}


def tiles_and_blocks(problem, launch):
    return tile_count(problem, launch.rows), ceil_div(problem.kv_len, launch.tiling.keys)


def test_every_head_size_has_tilings_that_cover_it():
    for head_dim in HEAD_SIZES:
        for tiling in family(head_dim):
            assert tiling.width * tiling.cluster >= head_dim
            assert tiling.width == head_dim or head_dim > 256


def test_the_tilings_of_a_head_size_have_different_names():
    for head_dim in HEAD_SIZES:
        assert len({tiling.name for tiling in family(head_dim)}) == len(family(head_dim))


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": torch.float32},
        {"mask_dtype": torch.bool, "mask_strides": (0, 0, 1024, 1)},
        key_mask() | {"kv_len": 2**21},
        {"softcap": 1e30},
        {"packed": (2**27, 1024)},
        {"aligned": False},
        {"value_dim": 32},
        {"head_dim": 60, "value_dim": 60},
        {"scale": 0.0},
        {"scale": -0.125},
        {"scale": 1e-60},
        {"scale": 1e60},
        {"q_len": 1},
        {"q_len": 2**30},
        {"kv_len": 2**30},
        {"q_strides": (2**20, 64, 516, 1)},
        {"k_strides": (2**20, 128, 1024, 2)},
        {"v_strides": (2**20, 64, 0, 1)},
        {"out_strides": (2**20, 64, 516, 1)},
        {"v_strides": (2**39, 64, 512, 1)},
    ],
    ids=str,
)
def test_calls_that_the_kernel_cannot_do_are_declined(change):
    assert choose(problem_of(), H100) is not None
    assert choose(dataclasses.replace(problem_of(), **change), H100) is None


def test_every_launch_gives_each_worker_a_task_and_has_scratch_when_it_splits():
    draw = random.Random(0)
    for _ in range(1000):
        problem = problem_of(
            draw.randint(1, 8), draw.choice([1, 5, 24]),
            *(int(2 ** draw.uniform(0, 15)) for _ in "qk"),
            draw.choice(HEAD_SIZES), causal=draw.random() < 0.3,
        )  # fmt: skip
        problem = dataclasses.replace(problem, **draw.choice([
            {}, {}, key_mask(), key_mask(2**15), {"causal": True, "lower_right": True},
            {"window": (draw.randrange(2000), draw.choice([0, 9, UNBOUNDED]))},
            {"packed": (draw.randint(1, problem.batch * problem.q_len), problem.kv_len)},
        ]))  # fmt: skip
        multiprocessors = draw.choice([16, 78, 114, H100])
        for _, launch in options(problem, multiprocessors):
            tiles, blocks = tiles_and_blocks(problem, launch)
            assert 1 <= launch.workers * launch.cluster <= multiprocessors
            assert launch.workers <= (launch.shared_tiles * blocks or tiles)
            assert launch.shared_tiles <= tiles
            assert launch.splits_keys == (launch.shared_tiles > 0 and blocks > 1)
            assert not (launch.draws and launch.shared_tiles)
            # Twins must visit the same blocks.
            assert not (launch.twins and (launch.draws or is_banded(problem)))
            assert launch.draws or not problem.packed


@pytest.mark.parametrize(
    "more", [{"window": (1023, 0)}, key_mask(8192), {"packed": (20000, 20000)}], ids=str
)
def test_tiles_of_unequal_lengths_are_drawn(more):
    assert choose(problem_of(4, 32, 8192, 8192, 128, **more), H100).draws


def test_training_and_sinks_need_no_build_of_their_own():
    problem = problem_of(2, 8, 300, 1000, lse=True, sinks=True, causal=True, lower_right=True)
    assert features(problem, choose(problem, H100)) == PLAIN


def test_a_few_queries_after_a_long_cache_split_its_keys():
    problem = problem_of(1, 8, 128, 32768, 128, causal=True, lower_right=True)
    assert choose(problem, H100).splits_keys


def test_too_few_tiles_split_their_keys_to_fill_the_gpu():
    launch = choose(problem_of(1, 1, 4096, 4096, 512), H100)
    assert launch.splits_keys
    assert launch.workers * launch.tiling.cluster > 0.9 * H100


def test_a_prompts_keys_take_one_pass():
    for head_dim in (40, 64, 80):
        problem = problem_of(2, 8, 4096, 77, head_dim)
        assert tiles_and_blocks(problem, choose(problem, H100))[1] == 1


@pytest.mark.parametrize("masked", [False, True])
def test_build_jobs_and_bundles_cover_every_length(masked):
    for head_dim in (40, 64, 80, 128, 160, 512):
        built = []
        kernels = HopperKernels(lambda built=built, **variant: built.append(variant))
        for job in kernels.build_jobs(head_dim, torch.float16, masked):
            job()
        for length in (16, 77, 300, 1024, 4096, 20000):
            for kv_len in (77, length):
                problem = problem_of(
                    2, 8, length, kv_len, head_dim, **key_mask(1) if masked else {}
                )
                launch = choose(problem, H100)
                assert launch.tiling.variant(False, features(problem, launch)) in built
        bundled = HopperAttentionBuilder().variants()
        assert all(variant in bundled for variant in built)
        causal = problem_of(2, 32, 8192, 8192, head_dim, causal=True)
        launch = choose(causal, H100)
        assert launch.tiling.variant(True, features(causal, launch)) in bundled
