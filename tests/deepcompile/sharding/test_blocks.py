"""Deep models, whose like blocks share one compiled graph."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

from opbuild import deepcompile as dc
from opbuild.deepcompile.planning import ladder
from tests.deepcompile.models import (
    Net,
    assert_same_gradients,
    backward_both,
    llama,
    mesh_of,
    pair,
    seeded,
    tightest_pair,
    tokens,
)
from tests.deepcompile.ranks import on_ranks
from tests.deepcompile.watching import GATHER, collectives, elements, ops_run

deep = functools.partial(seeded, Net, depth=4)


def graphs_compiled(run):
    before = counters["stats"]["unique_graphs"]
    run()
    return counters["stats"]["unique_graphs"] - before


@on_ranks(2)
def test_a_llama_compiles_as_much_at_any_depth_and_once_more_for_all_lengths(group):
    def train(layers, *lengths):
        model = seeded(llama, num_hidden_layers=layers)  # whose default is to fill a KV cache
        sharded, plain = pair(model, mesh=mesh_of(group), bucket_size="1MiB")
        for length in lengths:
            batch = tokens(length, length)
            plain(batch, labels=batch).loss.backward()
            yield graphs_compiled(lambda b=batch: sharded(b, labels=b).loss.backward())
        assert_same_gradients(sharded, plain, group)

    first, second, *later = train(4, 7, 9, 16, 5, 7)
    assert first == second == 4  # the embedding, a layer, the norm, and the head with the loss
    assert later == [0, 0, 0] and list(train(9, 11)) == [0]


@on_ranks(2)
def test_the_next_blocks_gather_starts_before_this_block_computes(group):
    sharded, plain = pair(deep(), group, bucket_size="1MiB")
    engine = sharded._deepcompile_engine
    backward_both(sharded, plain, group)
    engine.handle.drop_weights(engine.id)
    seen = ops_run(lambda: backward_both(sharded, plain, group), GATHER, "aten::gelu")
    before_each_block = [seen[:i].count(GATHER) for i, op in enumerate(seen) if op != GATHER]
    assert before_each_block[:4] == [3, 4, 5, 6]  # the embedding's, its own and the next
    assert_same_gradients(sharded, plain, group)
    assert [gather.prefetched for gather in dc.get_plan(sharded).gathers[:6]] == [0, 1, 1, 1, 1, 1]


@on_ranks(2)
def test_one_plan_spans_the_blocks(group):
    sharded, plain = tightest_pair(deep(tied=True), group)
    for seed in range(2):
        backward_both(sharded, plain, group, seed=seed)
    assert_same_gradients(sharded, plain, group)
    plan = dc.get_plan(sharded)
    assert {name.split(":")[0] for name in plan.offloaded_activations} >= set("1234")
    assert plan.peak <= plan.budget and not plan.eager

    roomy, plain = pair(deep(), group)
    backward_both(roomy, plain, group)
    backward_both(roomy, plain, group)
    assert elements(collectives(lambda: roomy(tokens(0)).backward()), "gather") == 0


@torch.no_grad()
def test_the_least_budget_for_an_evaluation_serves_its_largest_graph():
    sharded, plain = tightest_pair(deep(), batch=tokens(0, 64))
    assert sharded(tokens(0, 64)).item() == pytest.approx(plain.cpu()(tokens(0, 64)).item(), 1e-4)


def test_the_first_pass_offloads_no_more_than_the_plan_does(device):
    sharded, plain = tightest_pair(deep(), batch=tokens(0, 64))
    engine = sharded._deepcompile_engine
    saved = engine.handle.counters(engine.id).offloaded_bytes
    engine.planner.budget += saved // 2
    backward_both(sharded, plain, None, lambda seed: tokens(seed, 64))
    assert_same_gradients(sharded, plain, None)
    planned = sum(dc.get_plan(sharded).offloaded_activations.values())
    assert 0 < engine.handle.counters(engine.id).offloaded_bytes - saved == planned < saved


def test_batches_of_two_kinds_in_turn_are_planned_once_each(device, monkeypatch):
    sharded, plain = pair(deep())
    for turn in range(5):
        backward_both(sharded, plain, None, lambda s, t=turn: tokens(s, batch=1 + t % 2))
        if turn == 2:
            monkeypatch.delattr(ladder, "highest_fitting")
    assert_same_gradients(sharded, plain, None)


@pytest.mark.parametrize("recompute", ["reentrant", "plain"])
@on_ranks(2)
def test_the_plan_learns_of_checkpoints_around_blocks(group, recompute):
    def saved(model):
        sharded, plain = pair(model, group, memory_budget="1GiB")
        for seed in range(2):
            backward_both(sharded, plain, group, seed=seed)
        assert_same_gradients(sharded, plain, group)
        rows = dc.get_plan(sharded).timeline
        assert any("gelu" in row.node for row in rows if row.phase == "backward")
        return [row.activations for row in rows if row.phase == "forward"][-1]

    assert saved(deep(recompute=recompute)) < 0.6 * saved(deep())


def test_a_hook_on_one_block_runs_for_that_block_alone(device):
    sharded, plain = pair(deep())
    backward_both(sharded, plain, None)
    for model in (sharded, plain):
        model.blocks[2].up.register_forward_hook(lambda module, args, output: output * 2)
    backward_both(sharded, plain, None)
    assert_same_gradients(sharded, plain, None)


def test_a_transformer_checkpoints_gives_hidden_states_and_decodes(device):
    sharded, plain = pair(seeded(llama, num_hidden_layers=4))
    batch, results = tokens(0).to(device), []
    for model in (sharded, plain):
        model.gradient_checkpointing_enable()
        output = model(batch, labels=batch, output_hidden_states=True, use_cache=False)
        output.loss.backward()
        text = model.eval().generate(batch, max_new_tokens=3, do_sample=False, pad_token_id=0)
        results.append((output.hidden_states, text))
    torch.testing.assert_close(*results)
    assert_same_gradients(sharded, plain, None)
