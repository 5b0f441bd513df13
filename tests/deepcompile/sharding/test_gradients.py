"""On real ranks, a sharded model has the gradients of a single process."""

import pytest
import torch
from torch import nn

from opbuild import deepcompile as dc
from tests.deepcompile.models import (
    VOCAB,
    Breaking,
    CausalLM,
    Net,
    adam,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    least_budget,
    llama,
    pair,
    rank_and_world,
    seeded,
    tokens,
    train_both,
)
from tests.deepcompile.ranks import on_ranks
from tests.deepcompile.watching import collectives, elements


def shard_elements(model):
    return sum(param.numel() for param in model.parameters())


@on_ranks(2, 3)
def test_llama_matches_a_single_process(group):
    sharded, plain = pair(seeded(lambda: CausalLM(llama(tie_word_embeddings=True))), group)
    backward_both(sharded, plain, group)
    assert_same_gradients(sharded, plain, group)
    train_both(sharded, plain, group, adam)
    assert_same_weights(sharded, plain)
    assert not dc.get_plan(sharded).eager


class Mixed(nn.Module):
    """Convolution, batch norm, fused attention, a scalar, a table and a parameter list."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1, VOCAB, 6))
        self.conv = nn.Conv1d(6, 6, 3, padding=1)
        self.norm = nn.BatchNorm1d(6)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.gains = nn.ParameterList([torch.tensor(0.7), torch.randn(6)])

    def forward(self, tokens):
        x = self.norm(self.conv(self.table[0][tokens].mT)).mT
        x = self.attention(x, x, x, need_weights=False)[0]
        return (x * self.gains[0] + self.gains[1]).square().mean()


class Recurrent(nn.Module):
    """Dynamo does not trace an LSTM, which also keeps its own list of its weights."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 5)
        self.lstm = nn.LSTM(5, 7, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embed(tokens))[0].square().mean()


class Interrupted(nn.Module):
    """A weight that crosses a graph break, a layer in two graphs, and an empty parameter."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 5)
        self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(5, 5))
        self.empty = nn.Parameter(torch.empty(0))

    def forward(self, tokens):
        weight = self.embed.weight
        x = self.linear(weight[tokens]).tanh()
        torch._dynamo.graph_break()
        return (self.linear(x) @ weight.t()).square().mean()


@pytest.mark.parametrize("build", [Mixed, Recurrent, Interrupted])
@on_ranks(2, 3)
def test_other_architectures_match_a_single_process(group, build):
    sharded, plain = pair(seeded(build), group)
    train_both(sharded, plain, group, adam)
    backward_both(sharded, plain, group)
    assert_same_gradients(sharded, plain, group)


@on_ranks(2, 3)
def test_sizes_that_do_not_divide_are_padded(group):
    sharded, plain = pair(seeded(Net), group)
    _, world = rank_and_world(group)
    assert any(whole.numel() % world for whole in plain.parameters())
    for shard, whole in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert type(shard) is nn.Parameter and shard.shape == (-(-whole.numel() // world),)
    seen = collectives(lambda: backward_both(sharded, plain, group))
    assert_same_gradients(sharded, plain, group)
    assert elements(seen, "gather") == shard_elements(sharded)
    assert elements(seen, "reduce") == shard_elements(sharded) * world


@on_ranks(2, 3)
def test_tied_frozen_and_unused_weights(group):
    model = seeded(Net, tied=True)
    model.blocks[0].requires_grad_(False)
    model.unused = nn.Linear(31, 29)
    sharded, plain = pair(model, group)
    assert sharded.embed._parameters["weight"] is sharded.head._parameters["weight"]
    seen = collectives(lambda: backward_both(sharded, plain, group))
    assert_same_gradients(sharded, plain, group)
    assert all(
        p.grad is None for p in (*sharded.blocks[0].parameters(), *sharded.unused.parameters())
    )
    used = shard_elements(sharded) - shard_elements(sharded.unused)
    trained = used - shard_elements(sharded.blocks[0])
    assert elements(seen, "reduce") == trained * rank_and_world(group)[1]
    seen = collectives(lambda: train_both(sharded, plain, group, adam, steps=2))
    assert used <= elements(seen, "gather") <= 2 * used
    assert_same_weights(sharded, plain)


@on_ranks(2, 3)
def test_eager_code_after_a_graph_break_in_a_loop_sees_whole_weights(group):
    sharded, plain = pair(seeded(Breaking, depth=3, tied=True), group)
    train_both(sharded, plain, group, adam)
    backward_both(sharded, plain, group)
    assert_same_gradients(sharded, plain, group)
    plan = dc.get_plan(sharded)
    assert "embed.weight" in plan.eager
    assert {name for gather in plan.gathers for name in gather.params} >= {"blocks.2.up.weight"}


class Varying(Net):
    """A forward of its own, so that dynamo keeps Net's shapes static."""

    def forward(self, tokens):
        return super().forward(tokens)


@on_ranks(2, 3)
def test_ranks_that_recompile_apart_stay_in_step(group):
    rank, world = rank_and_world(group)
    torch._dynamo.reset_code(Varying.forward.__code__)
    sharded, plain = pair(seeded(Varying, depth=1), group, memory_budget="120KiB")

    def batch(
        seed,
    ):  # rank 0's length never changes; the last rank's outgrows the budget's top rung
        step, owner = divmod(seed, world)
        return tokens(seed, length=7 + 30 * step * (owner == world - 1))

    train_both(sharded, plain, group, adam, steps=3, batch=batch)
    assert_same_weights(sharded, plain)
    assert not dc.get_plan(sharded).deferred  # even rank 0 has had to follow it down

    # Evaluation, with sizes that become symbolic.
    with torch.no_grad():
        for length in (5, 6 + rank, 9 + 2 * rank):
            torch.testing.assert_close(sharded(tokens(rank, length)), plain(tokens(rank, length)))
    backward_both(sharded, plain, group, batch, seed=2)
    assert_same_gradients(sharded, plain, group)


@on_ranks(2, 3)
def test_checkpointed_blocks_gather_again(group):
    def build():
        return seeded(Net, depth=1, recompute="modern")

    sharded, plain = pair(build(), group, memory_budget=least_budget(build, tokens(0), group))
    seen = collectives(lambda: backward_both(sharded, plain, group))
    assert_same_gradients(sharded, plain, group)
    size = sharded.blocks[0].up._parameters["weight"].numel()  # down's is the same
    assert sum(sizes.count(size) for kind, sizes in seen if kind == "gather") == 2 * 2
    assert torch._C._distributed_c10d._get_work_registry_size() == 0  # all were waited for


@on_ranks(2)
def test_reentrant_checkpoints_in_eager_code(group):
    sharded, plain = pair(seeded(Breaking, recompute="reentrant"), group)
    for seed in range(2):
        backward_both(sharded, plain, group, seed=seed)
    assert_same_gradients(sharded, plain, group)


@on_ranks(2)
def test_weights_can_be_read_outside_forward(group):
    sharded, plain = pair(seeded(Net), group)
    if rank_and_world(group)[0] == 0:
        assert repr(sharded) == repr(plain)  # alone, so it must not gather
    for model in (sharded, plain):
        (model(tokens(0)) + model.head.weight.square().sum()).backward()
    assert_same_gradients(sharded, plain, group)


@on_ranks(2)
def test_every_rank_starts_from_the_first_ranks_weights(group):
    torch.manual_seed(rank_and_world(group)[0])
    model = Mixed()
    model.norm.running_mean.normal_()
    expected = seeded(Mixed)
    expected.norm.running_mean.normal_()
    assert_same_weights(dc.shard(model, group=group, backend="eager"), expected, atol=0)
