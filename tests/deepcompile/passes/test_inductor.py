"""What inductor must not undo: the order of collectives, and the buffers that they use."""

import itertools
from unittest import mock

import pytest
import torch

from opbuild import deepcompile as dc
from opbuild.deepcompile.planning import ladder
from tests.deepcompile.models import (
    Net,
    assert_same_gradients,
    backward_both,
    least_budget,
    pair,
    seeded,
    tokens,
)
from tests.deepcompile.ranks import on_ranks
from tests.deepcompile.watching import GATHER, REDUCE, collectives, ops_run


def net():
    # With a width of 53 and 53 tokens, weights and activations have one size, which invites reuse.
    return seeded(Net, width=53, tied=True)


def batch(seed):
    return tokens(seed, length=53, batch=1)


@on_ranks(2)
def test_no_buffer_is_reused_while_the_runtime_holds_it(group):
    for rung in (max, min):  # the plan that keeps everything, and the one that offloads it
        sharded, plain = pair(net(), group, "inductor", memory_budget="1GiB")
        with mock.patch.object(ladder, "highest_fitting", lambda *a, pick=rung: pick(a[2:])):
            for seed in range(3):
                backward_both(sharded, plain, group, batch, seed)
        assert_same_gradients(sharded, plain, group)
        plan = dc.get_plan(sharded)
        assert plan.kept if rung is max else plan.moved.activation_bytes


@on_ranks(2)
def test_prefetches_run_before_the_compute_that_they_overlap(group):
    sharded, plain = pair(net(), group, "inductor", memory_budget="1GiB")
    backward_both(sharded, plain, group, batch)
    dc.get_deepcompile_handle().drop_weights()
    ran = ops_run(lambda: sharded(batch(0)), GATHER, "aten::addmm")
    # The embedding's bucket and each matrix's are requested one bucket ahead of their use.
    gathers_before = itertools.accumulate(name == GATHER for name in ran)
    ahead = [count for count, name in zip(gathers_before, ran, strict=True) if name != GATHER]
    assert ahead == [3, 4, 5, 5]

    ran = ops_run(sharded(batch(0)).backward, REDUCE, "aten::mm")
    assert "aten::mm" in ran[ran.index(REDUCE) :]  # reductions overlap the backward pass too


@on_ranks(2)
def test_both_backends_issue_the_same_collectives(group):
    seen = []
    for backend in ("eager", "inductor"):
        budget = least_budget(net, batch(0), group, backend=backend)
        sharded = dc.shard(net(), group=group, backend=backend, memory_budget=budget)
        sharded(batch(0)).backward()
        seen.append(collectives(lambda sharded=sharded: sharded(batch(0)).backward()))
    assert seen[0] == seen[1] and len(seen[0]) > 10


def _evaluate(group):
    sharded, plain = pair(net().blocks[0], group, "inductor")
    with torch.inference_mode():
        for rows in (3, 5, 9):
            x = torch.randn(rows, 53, device=plain.up.weight.device)
            torch._dynamo.mark_dynamic(x, 0)
            torch.testing.assert_close(sharded(x), plain(x))


@on_ranks(2)
def test_evaluation_with_symbolic_sizes(group):
    _evaluate(group)


@pytest.mark.gpu
def test_evaluation_with_symbolic_sizes_on_a_gpu():
    _evaluate(None)
