"""The memory that was really live, against the budget and the plan."""

import csv
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

from opbuild import deepcompile as dc
from opbuild.errors import InputError
from tests.deepcompile.models import Net, adam, least_budget, seeded, tightest_pair, tokens
from tests.deepcompile.ranks import Ranks, on_ranks
from tests.deepcompile.watching import peak_bytes

net = functools.partial(seeded, Net)


def train(model, batch, micro_batches):
    optimizer = adam(model.parameters())
    for _ in range(2):
        with model.no_sync():
            for _ in range(micro_batches - 1):
                model(batch).backward()
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def _measure_as_one_of_four(_, backend, factors, depth):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())

    def build():
        with torch.device("meta"):
            return Net(width=128, depth=depth)

    batch, results = tokens(0, length=96), []
    least = least_budget(build, batch, backend=backend)
    train(dc.shard(build(), backend=backend, memory_budget=least), batch, 1)  # compiles backward
    for factor, micro_batches in factors:
        plans = []

        def run(budget=least * factor, micro_batches=micro_batches, plans=plans):
            model = dc.shard(build(), backend=backend, memory_budget=budget)
            train(model, batch, micro_batches)
            plans.append(dc.get_plan(model))

        gc.collect()
        results.append((peak_bytes(run), plans[0]))
    return results


@pytest.mark.parametrize(("backend", "depth"), [("eager", 3), ("inductor", 3), ("eager", 6)])
def test_the_peak_is_under_the_budget_and_near_the_estimate(tmp_path, backend, depth):
    factors = [(1, 2), (1.5, 2), (2.2, 1), (2.6, 2), (9, 2)]
    with Ranks(tmp_path, 1, backend=None) as ranks:
        (results,) = ranks.run(
            _measure_as_one_of_four, backend=backend, factors=factors, depth=depth
        )
    for measured, plan in results:
        assert measured <= plan.budget, plan
        assert measured == pytest.approx(plan.peak, rel=0.1), plan
    (tightest, frugal), (loosest, lavish) = results[0], results[-1]
    assert frugal.offloaded_activations and frugal.offloaded_states and not frugal.kept
    assert lavish.kept and lavish.deferred and not lavish.offloaded_states
    assert tightest < loosest / 2


@on_ranks(2)
def test_a_released_weight_does_not_live_on_for_its_buckets_sake(group):
    def build():
        layers = nn.Embedding(4096, 64), nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)
        return nn.Sequential(*layers).requires_grad_(False)

    batch = tokens(0, length=512)
    with torch.no_grad():
        budget = least_budget(build, batch, group)
        model = dc.shard(build(), group=group, backend="eager", memory_budget=budget)
        model(batch)
        shards = sum(param.nbytes for param in model.parameters())
        assert shards + peak_bytes(lambda: model(batch)) <= budget


def test_a_budget_that_cannot_be_met_fails_before_training_and_states_the_least(device):
    gc.collect()  # on a GPU, whatever else is allocated counts
    model = dc.shard(net(), backend="eager", memory_budget="1KiB")
    with pytest.raises(dc.BudgetError, match=r"1.00KiB cannot be met") as caught:
        model(tokens(0))
    least = caught.value.least
    stated = str(caught.value).split("The least that can is ")[1].split()[0]
    del model, caught
    gc.collect()
    with pytest.raises(dc.BudgetError):
        dc.shard(net(), backend="eager", memory_budget=least - 1)(tokens(0))
    gc.collect()
    model = dc.shard(net(), backend="eager", memory_budget=stated)
    train(model, tokens(0), 2)
    assert dc.get_plan(model).peak <= dc.get_plan(model).budget


def test_release_really_frees(device):
    model, _ = tightest_pair(net())
    engine = model._deepcompile_engine
    loss = model(tokens(0))
    assert engine.handle.counters(engine.id).live_weight_bytes == 0
    loss.backward()
    counters = engine.handle.counters(engine.id)
    assert (counters.live_weight_bytes, counters.live_staged_bytes) == (0, 0)
    weight = torch.multiprocessing.reductions.StorageWeakRef(model.head.weight.untyped_storage())
    assert weight.expired()


def test_a_dropped_model_frees_its_shards():
    model = dc.shard(net(), backend="eager")
    train(model, tokens(0), 2)
    shard = torch.multiprocessing.reductions.StorageWeakRef(
        next(model.parameters()).untyped_storage()
    )
    del model
    gc.collect()
    gc.collect()
    assert shard.expired()


def test_the_plan_can_be_read_written_and_drawn(tmp_path):
    model, _ = tightest_pair(net())
    with pytest.raises(InputError, match="no plan yet"):
        dc.get_plan(model)
    train(model, tokens(0), 1)
    plan = dc.get_plan(model)
    assert f"states offloaded      {len(plan.offloaded_states)} (" in str(plan)
    assert plan.moved.activation_bytes == 2 * 2 * sum(plan.offloaded_activations.values())
    plan.to_csv(tmp_path / "plan.csv")
    with open(tmp_path / "plan.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert max(int(row["total"]) for row in rows) == plan.peak
    assert [*dict.fromkeys(row["phase"] for row in rows)] == [
        "forward",
        "loss",
        "backward",
        "optimizer",
    ]
    plan.plot(tmp_path / "plan.svg")
    assert "activations" in (tmp_path / "plan.svg").read_text()
