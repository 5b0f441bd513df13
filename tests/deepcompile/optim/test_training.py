"""Accumulation, clipping, bf16 and optimizers."""

import contextlib
import functools

import pytest
import torch
from torch import optim

from opbuild import deepcompile as dc
from opbuild.errors import InputError, UnsupportedError
from tests.deepcompile.models import (
    Breaking,
    Net,
    adam,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    least_budget,
    pair,
    part_of,
    rank_and_world,
    seeded,
    tightest_pair,
    tokens,
    train_both,
)
from tests.deepcompile.ranks import on_ranks
from tests.deepcompile.watching import collectives, elements

net = functools.partial(seeded, Net)


def accumulate(sharded, plain, group, count=4):
    for seed in range(count):
        with sharded.no_sync() if seed < count - 1 else contextlib.nullcontext():
            backward_both(sharded, plain, group, seed=seed)


@on_ranks(2, 3)
def test_with_memory_to_spare_a_step_gathers_and_reduces_once(group):
    sharded, plain = pair(net(), group)
    total, (_, world) = sum(p.numel() for p in sharded.parameters()), rank_and_world(group)
    optimizers = [adam(model.parameters()) for model in (sharded, plain)]
    for _ in range(2):
        seen = collectives(lambda: accumulate(sharded, plain, group))
        assert_same_gradients(sharded, plain, group)
        assert (elements(seen, "gather"), elements(seen, "reduce")) == (total, total * world)
        assert len(seen) < len(list(sharded.parameters()))  # they travel in buckets
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(sharded, plain)
    assert dc.get_plan(sharded).moved.reduced_bytes == 2 * 4 * total * world


@on_ranks(2)
def test_each_rise_in_budget_moves_less_and_changes_no_gradient(group):
    least, moved = least_budget(net, tokens(0), group), []
    for factor in (1, 1.3, 1.5, 1.7, 3):
        sharded, plain = pair(net(), group, memory_budget=least * factor)
        accumulate(sharded, plain, group)
        assert_same_gradients(sharded, plain, group)
        train_both(sharded, plain, group, adam)
        assert_same_weights(sharded, plain)
        plan = dc.get_plan(sharded)
        assert plan.peak <= plan.budget
        moved.append(plan.moved)
    for field in ("gathered_bytes", "reduced_bytes", "optimizer_bytes"):
        sizes = [getattr(entry, field) for entry in moved]
        assert sizes == sorted(sizes, reverse=True) and sizes[0] > sizes[-1], (field, sizes)
    assert moved[-1].optimizer_bytes == moved[-1].activation_bytes == 0


@on_ranks(2)
def test_kept_weights_follow_an_edit_on_one_rank_that_leaves_no_trace(group):
    sharded, plain = pair(net(), group)
    backward_both(sharded, plain, group)
    assert not elements(collectives(lambda: backward_both(sharded, plain, group)), "gather")
    shard = sharded.head._parameters["weight"]
    if rank_and_world(group)[0] == 0:
        shard.data.mul_(2)
    plain.head.weight.data.view(-1)[: shard.numel()].mul_(2)
    backward_both(sharded, plain, group)
    assert_same_gradients(sharded, plain, group)


@on_ranks(2)
def test_gradients_waiting_under_no_sync_are_stepped_or_discarded(group):
    sharded, plain = pair(net(), group)
    with sharded.no_sync():
        backward_both(sharded, plain, group, seed=5)
        sharded.zero_grad()
        plain.zero_grad()
        train_both(sharded, plain, group, adam)
    assert_same_weights(sharded, plain)

    with dc.no_sync(sharded):
        sharded(tokens(0)).backward()
    next(sharded.parameters()).grad.mul_(0.5)
    with pytest.raises(InputError, match="edited while part of it waited"):
        sharded(tokens(0)).backward()


@pytest.mark.parametrize("norm", [2.0, float("inf")])
@pytest.mark.parametrize("way", ["ours", "torch"])
@on_ranks(3)
def test_clipping_uses_the_norm_over_all_ranks(group, way, norm):
    sharded, plain = pair(net(), group)
    with sharded.no_sync():
        backward_both(sharded, plain, group)
    if way == "ours":
        found = dc.clip_grad_norm_(sharded, 0.01, norm)
    else:
        found = torch.nn.utils.clip_grad_norm_(sharded.parameters(), 0.01, norm)
    norms = torch._foreach_norm([param.grad for param in sharded.parameters()], norm)
    assert torch.linalg.vector_norm(torch.stack(norms), norm) == pytest.approx(0.01, 1e-3)
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.01, norm)
    assert expected > 0.01
    torch.testing.assert_close(found, expected)
    assert_same_gradients(sharded, plain, group, atol=1e-7)


@on_ranks(2)
def test_bf16_compute_keeps_fp32_shards_and_halves_the_gathers(group):
    sharded, plain = pair(net(), group, compute_dtype=torch.bfloat16)
    rank, world = rank_and_world(group)
    sharded(tokens(rank)).backward()
    plain.bfloat16()
    each = [torch.autograd.grad(plain(tokens(r)), list(plain.parameters())) for r in range(world)]
    for shard, *grads in zip(sharded.parameters(), *each, strict=True):
        assert shard.dtype == shard.grad.dtype == torch.float32
        expected = part_of(sum(grad.float() for grad in grads) / world, group)
        torch.testing.assert_close(shard.grad, expected, atol=1e-5, rtol=0)
    moved = dc.get_plan(sharded).moved
    assert moved.reduced_bytes == 2 * moved.gathered_bytes


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adam": {"eps": 1e-3, "amsgrad": True, "foreach": True},
    "AdamW": {"eps": 1e-3, "fused": True},
    "Adagrad": {"eps": 1e-3},
    "RMSprop": {"eps": 1e-3, "lr": 1e-3, "centered": True},
    "NAdam": {"eps": 1e-3},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers_step_with_their_state_offloaded(device, name):
    def make(params):
        params = list(params)
        groups = [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.1}]
        return getattr(optim, name)(groups, **OPTIMIZERS[name])

    sharded, plain = tightest_pair(net())
    ours, _ = train_both(sharded, plain, None, make, steps=3)
    assert_same_weights(sharded, plain)
    assert dc.get_plan(sharded).moved.optimizer_bytes > 0
    assert sum(len(group["params"]) for group in ours.param_groups) == len(list(plain.parameters()))


def test_closures_schedulers_and_hooks_see_one_ordinary_step(device):
    sharded, plain = tightest_pair(net())
    for model in (sharded, plain):
        optimizer, seen = adam(model.parameters()), []
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def count(optimizer, *_, seen=seen):
            seen.append(len(optimizer.param_groups[0]["params"]))

        def closure(model=model):
            model.zero_grad()
            loss = model(tokens(0).to(device))
            loss.backward()
            return loss

        optimizer.register_step_post_hook(count)
        losses = []
        for step in range(3):
            losses.append(optimizer.step(closure).item())
            schedule.step()
            if step == 0:
                optimizer.register_step_pre_hook(count)
        assert seen == [len(list(plain.parameters()))] * 5
        assert losses == sorted(losses, reverse=True)
    assert_same_weights(sharded, plain)


def test_an_optimizer_may_have_other_parameters_too(device):
    sharded, plain = tightest_pair(net())
    scales = [torch.ones((), device=device, requires_grad=True) for _ in range(2)]
    for model, scale in zip((sharded, plain), scales, strict=True):
        optimizer = adam([*model.parameters(), scale])
        (model(tokens(0).to(device)) * scale).backward()
        optimizer.step()
    assert scales[0].item() == pytest.approx(scales[1].item()) != 1
    assert_same_weights(sharded, plain)


def test_an_optimizer_made_before_sharding_still_trains(device):
    model, plain = net(), net().to(device)
    optimizers = [adam(model.parameters()), adam(plain.parameters())]
    backward_both(dc.shard(model, backend="eager"), plain, None)
    for optimizer in optimizers:
        optimizer.step()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.LBFGS])
def test_optimizers_that_need_whole_tensors_are_refused(kind):
    sharded, plain = pair(net())
    sharded(tokens(0)).backward()
    with pytest.raises(UnsupportedError, match="not element-wise"):
        kind(sharded.parameters()).step(lambda: sharded(tokens(0)))
    assert_same_weights(sharded, plain, atol=0)


class Homemade(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"steps": 0})

    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for param in group["params"]:
                param.data -= 0.1 / group["steps"] * param.grad


def test_other_optimizers_are_called_once_and_cannot_offload():
    sharded, plain = pair(net(), memory_budget="1GiB")
    train_both(sharded, plain, None, Homemade)
    assert_same_weights(sharded, plain)
    tight = tightest_pair(net())
    with pytest.raises(UnsupportedError, match="optimizer state offloaded"):
        train_both(*tight, None, Homemade)


def test_gradients_of_the_inputs_alone_leave_the_shards_alone(device):
    sharded, plain = pair(net().blocks[0])
    x = torch.randn(3, 11, device=device, requires_grad=True)
    ours, theirs = (torch.autograd.grad(model(x).sum(), x) for model in (sharded, plain))
    torch.testing.assert_close(ours, theirs)
    assert all(param.grad is None for param in sharded.parameters())
    with pytest.raises(UnsupportedError, match="cannot return the gradient of a shard"):
        torch.autograd.grad(sharded(x).sum(), list(sharded.parameters()))


def test_a_second_backward_and_a_dropped_forward_with_offloaded_activations(device):
    sharded, plain = tightest_pair(net())
    for model in (sharded, plain):
        model(tokens(1).to(device))
        loss = model(tokens(0).to(device))
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(sharded, plain, None)
    assert dc.get_plan(sharded).moved.activation_bytes > 0


def test_training_goes_on_after_a_backward_pass_that_raised():
    sharded, plain = pair(seeded(Breaking, depth=3, tied=True))

    def fail(module, inputs, output):
        output.register_hook(lambda grad: 1 / 0)

    hook = sharded.embed.register_forward_hook(torch.compiler.disable(fail))
    with pytest.raises(ZeroDivisionError):
        sharded(tokens(3)).backward()
    hook.remove()
    sharded.zero_grad()
    backward_both(sharded, plain, None)
    assert_same_gradients(sharded, plain, None)


def test_the_prologue_runs_hooks_once_and_sets_the_boundary():
    sharded, plain = pair(net())
    calls = []
    with dc.add_pre_backward_hook(lambda: calls.append(1)):
        loss = sharded(tokens(0))
        dc.deepcompile_backward_prologue(False)
        loss.backward()
        assert (len(calls), dc.get_plan(sharded).moved.reductions) == (1, 0)
        sharded(tokens(1)).backward()
        assert len(calls) == 2
    sharded(tokens(2)).backward()
    assert len(calls) == 2
    sum(plain(tokens(seed).to(plain.head.weight.device)) for seed in range(3)).backward()
    assert_same_gradients(sharded, plain, None)


def test_two_sharded_models_in_one_backward_pass(device):
    pairs = [pair(block) for block in net().blocks]
    x = torch.randn(3, 11, device=device, requires_grad=True)
    for first, second in zip(*pairs, strict=True):
        second(first(x) + first(2 * x)).sum().backward()
    for sharded, plain in pairs:
        assert_same_gradients(sharded, plain, None)
