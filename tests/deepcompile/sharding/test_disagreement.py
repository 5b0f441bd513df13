"""Ranks that disagree, stall or die give an error, not a hang or a wrong result."""

import os
import signal
import time

import pytest
import torch
from torch import nn

from opbuild import deepcompile as dc
from tests.deepcompile.models import (
    Breaking,
    Net,
    assert_same_gradients,
    backward_both,
    least_budget,
    pair,
    rank_and_world,
    seeded,
    tokens,
)
from tests.deepcompile.ranks import Ranks, on_ranks


@pytest.mark.parametrize("about", ["model", "frozen", "budget"])
@on_ranks(2)
def test_different_models_or_budgets_are_refused_and_left_whole(group, about):
    odd = rank_and_world(group)[0] == 1
    model = Net(width=11 + (odd and about == "model"))
    model.head.requires_grad_(not (odd and about == "frozen"))
    budget = "2GiB" if odd and about == "budget" else "1GiB"
    with pytest.raises(dc.RankError, match=r"(?s)Rank 0 is at shard\(.*Rank 1 is at shard\("):
        dc.shard(model, group=group, memory_budget=budget)
    assert model.head.weight.dim() == 2


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x, swap):
        return (self.b(self.a(x)) if swap else self.a(self.b(x))).sum()


@on_ranks(2)
def test_collectives_of_equal_size_in_another_order_are_caught(group):
    model = dc.shard(Either(), group=group, backend="eager")
    rank, _ = rank_and_world(group)
    with pytest.raises(dc.RankError, match=r"(?s)b.weight to a.weight.*a.weight to b.weight"):
        model(torch.ones(4), swap=rank == 1)
    with pytest.raises(dc.RankError, match=r"(?s)a read of a.weight.*a read of b.weight"):
        _ = (model.a, model.b)[rank].weight
    loss = model(torch.ones(4), swap=False)
    with pytest.raises(dc.RankError, match=r"no_sync\(\) backward"), torch.enable_grad():
        dc.deepcompile_backward_prologue(rank == 0)
        loss.backward()


@on_ranks(2)
def test_a_batch_too_large_for_one_rank_fails_on_all_and_training_goes_on(group):
    budget = least_budget(lambda: seeded(Breaking), tokens(0), group)
    sharded, plain = pair(seeded(Breaking), group, memory_budget=budget)
    with pytest.raises(dc.BudgetError) as caught:
        sharded(tokens(0, length=7 + 200 * rank_and_world(group)[0]))
    assert caught.value.least > budget
    backward_both(sharded, plain, group)
    assert_same_gradients(sharded, plain, group)


@on_ranks(2)
def test_a_rank_that_does_not_come_times_out(group):
    torch.distributed.barrier(group)
    model = dc.shard(Either(), group=group, timeout=3)
    if rank_and_world(group)[0] == 0:
        with pytest.raises(dc.RankError, match=r"a read of a.weight.*within 3 s"):
            _ = model.a.weight
    torch.distributed.barrier(group)


def _outlive_a_peer(group):
    model = dc.shard(Either(), backend="eager")
    if torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    started = time.monotonic()
    with pytest.raises(dc.RankError, match="has died"):
        _ = model.a.weight
    shard = next(model.parameters())
    with pytest.raises(dc.RankError, match="A collective failed"):  # as in the middle of a graph
        torch.ops.dc.wait_allgather(torch.ops.dc.allgather_param(shard, [4, 4], shard.dtype), shard)
    return time.monotonic() - started < 300  # long before the timeout


def test_a_rank_that_dies_is_an_error_on_the_others(tmp_path):
    with Ranks(tmp_path, 2) as ranks:
        assert ranks.run(_outlive_a_peer) == [True, "died"]
