"""Parameters that are DTensors, with the tools of torch that rely on their shapes."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

from opbuild import deepcompile as dc
from opbuild.errors import InputError, UnsupportedError
from tests.deepcompile.models import (
    Block,
    Net,
    adam,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    mesh_of,
    pair,
    seeded,
    tightest_pair,
    tokens,
    train_both,
)
from tests.deepcompile.ranks import Ranks, on_ranks

net = functools.partial(seeded, Net)


class Odd(Net):
    """A scalar, and a parameter with fewer rows than there are ranks."""

    def __init__(self):
        super().__init__(tied=True)
        self.scale, self.shift = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, 11))

    def apply_block(self, block, x):
        return block(x * self.scale + self.shift)


@on_ranks(3)
def test_parameters_keep_their_shapes_and_attributes_and_train(group):
    model = seeded(Odd)
    model.shift.no_decay = True
    sharded, plain = pair(model, mesh=mesh_of(group))
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert isinstance(ours, nn.Parameter) and ours.shape == theirs.shape
        assert ours.placements == (Shard(0) if ours.dim() else Replicate(),)
    assert sharded.shift.no_decay and sharded.head.weight is sharded.embed.weight
    with sharded.no_sync():
        backward_both(sharded, plain, group)
    backward_both(sharded, plain, group, seed=1)
    assert_same_gradients(sharded, plain, group)
    train_both(sharded, plain, group, adam)
    assert_same_weights(sharded, plain)


@on_ranks(3)
def test_clipping_by_torch_or_by_us_uses_the_whole_norm(group):
    sharded, plain = pair(seeded(Odd), mesh=mesh_of(group))
    backward_both(sharded, plain, group)
    clip = nn.utils.clip_grad_norm_
    norm = clip(sharded.parameters(), 0.1).full_tensor()
    torch.testing.assert_close(norm, clip(plain.parameters(), 0.1))
    torch.testing.assert_close(dc.clip_grad_norm_(sharded, 0.05), clip(plain.parameters(), 0.05))
    assert_same_gradients(sharded, plain, group)


@on_ranks(2)
def test_gradients_follow_what_is_done_to_the_dtensors(group):
    sharded, plain = pair(net(), mesh=mesh_of(group))

    def replace(model):
        for param in model.parameters():
            param.grad = param.grad * 3

    edits = (
        replace,
        lambda model: model.zero_grad(set_to_none=False),
        lambda model: model.head.weight.grad.mul_(2),
        lambda model: model.zero_grad(),
        lambda model: (model.zero_grad(), model.head.weight.requires_grad_(False)),
    )
    backward_both(sharded, plain, group)
    for edit in edits:
        edit(sharded), edit(plain)
        backward_both(sharded, plain, group)
        assert_same_gradients(sharded, plain, group)
    with sharded.no_sync():
        sharded(tokens(5)).backward()
    sharded.zero_grad(), plain.zero_grad()
    backward_both(sharded, plain, group)
    assert_same_gradients(sharded, plain, group)


@on_ranks(2)
def test_outside_forward_a_weight_is_its_parameter(group):
    sharded, plain = pair(net(), mesh=mesh_of(group))
    backward_both(sharded, plain, group)  # the weights are now kept
    for model in (sharded, plain):
        model.zero_grad()
        nn.init.constant_(model.blocks[0].up.bias, 0.5)
        model.head.weight.data.mul_(2)
    (sharded.head.weight.square().sum().full_tensor() + sharded(tokens(0))).backward()
    (plain.head.weight.square().sum() + plain(tokens(0))).backward()
    assert_same_gradients(sharded, plain, group)
    x = torch.ones(2, 11)
    torch.testing.assert_close(sharded.blocks[0](x), plain.blocks[0](x))


@on_ranks(2)
def test_a_hook_on_a_parameter_runs_or_is_refused(group):
    sharded, plain = pair(net(), mesh=mesh_of(group))
    seen = []
    sharded.head.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    backward_both(sharded, plain, group)
    torch.testing.assert_close([grad.full_tensor() for grad in seen], [plain.head.weight.grad])
    sharded.head.weight.register_hook(print)
    with pytest.raises(UnsupportedError, match="register_hook"):
        sharded(tokens(0))


@on_ranks(2)
def test_adafactor_and_weight_averaging_match_one_process(group):
    sharded, plain = pair(net(), mesh=mesh_of(group))
    averages = [torch.optim.swa_utils.AveragedModel(model) for model in (sharded, plain)]
    for _ in range(2):
        train_both(sharded, plain, group, torch.optim.Adafactor)
        for average, model in zip(averages, (sharded, plain), strict=True):
            average.update_parameters(model)
    assert_same_weights(sharded, plain)
    with torch.no_grad():
        torch.testing.assert_close(averages[0](tokens(9)), averages[1](tokens(9)))
    assert_same_weights(averages[0].module, averages[1].module)


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "transformers"])
@on_ranks(3)
def test_optimizers_of_whole_tensors_take_any_shape_and_offload(group, name):
    def build():
        return nn.Sequential(nn.Linear(5, 4, bias=False), nn.Linear(4, 1, bias=False))

    def make(params):
        if name == "transformers":
            return transformers.Adafactor(params, lr=1e-2, beta1=0.9, relative_step=False)
        return getattr(torch.optim, name)(params, lr=1e-2)

    x = torch.arange(10.0).view(2, 5).sin()
    sharded, plain = tightest_pair(seeded(build), batch=x, mesh=mesh_of(group))
    for model in (sharded, plain):
        optimizer = make(model.parameters())
        for _ in range(2):
            model(x).sum().backward()
            for param in model.parameters():  # of full rank, for Muon's sake
                param.grad.add_(param.detach())
            optimizer.step()
    assert_same_weights(sharded, plain, atol=1e-3 if name == "Muon" else 1e-6)


@on_ranks(3)
def test_offloaded_optimizer_state_stays_dtensors(group):
    sharded, plain = tightest_pair(seeded(Odd), mesh=mesh_of(group))
    ours, theirs = train_both(sharded, plain, group, adam)
    assert dc.get_plan(sharded).moved.optimizer_bytes
    assert_same_weights(sharded, plain)
    for mine, other in zip(ours.state.values(), theirs.state.values(), strict=True):
        torch.testing.assert_close(mine["exp_avg"].full_tensor(), other["exp_avg"])


@on_ranks(3)
def test_distributed_checkpoints_pass_to_and_from_fsdp2(group, tmp_path):
    def hand_over(source, target, folder):
        dcp.save(dict(enumerate(get_state_dict(*source))), checkpoint_id=folder)
        model_state, optimizer_state = states = get_state_dict(*target)
        dcp.load(dict(enumerate(states)), checkpoint_id=folder)
        set_state_dict(*target, model_state_dict=model_state, optim_state_dict=optimizer_state)

    def step(model, optimizer, seed):
        backward_both(model, plain, group, seed=seed)
        for each in (optimizer, expected):
            each.step()
            each.zero_grad()

    sharded, plain = pair(net(), mesh=mesh_of(group))
    peer = fsdp.fully_shard(Net(), mesh=mesh_of(group))
    ours, theirs = (sharded, adam(sharded.parameters())), (peer, adam(peer.parameters()))
    expected = adam(plain.parameters())
    step(*ours, 0)
    hand_over(ours, theirs, tmp_path / "ours")
    step(*theirs, 1)
    hand_over(theirs, ours, tmp_path / "theirs")
    step(*ours, 2)
    assert_same_weights(sharded, plain)


@on_ranks(2)
def test_whole_tensors_load_and_what_would_detach_the_shards_is_refused(group):
    model, mesh = net(), mesh_of(group)
    early = adam(model.parameters())
    sharded, plain = dc.fully_shard(model, mesh=mesh, backend="eager"), seeded(Net).requires_grad_()
    nn.init.normal_(plain.head.weight)
    sharded.load_state_dict(plain.state_dict())
    backward_both(sharded.to("cpu"), plain, group)
    with pytest.raises(InputError, match="sharding has replaced"):
        early.step()
    with pytest.raises(UnsupportedError, match="LBFGS"):
        torch.optim.LBFGS(sharded.parameters()).step(lambda: 0.0)
    with pytest.raises(InputError, match=r"'embed\.weight' was replaced, moved or cast"):
        sharded.double()(tokens(0))
    with pytest.raises(InputError, match="not a DeviceMesh"):
        dc.fully_shard(net(), mesh=dist.group.WORLD)


class Experts(nn.Module):
    """Each token takes its best two of three experts."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 3, bias=False)
        self.experts = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x):
        scores, chosen = self.router(x).topk(2)
        gates = torch.zeros(*x.shape[:-1], 3).scatter(-1, chosen, scores.softmax(-1))
        return sum(gates[..., [i]] * expert(x) for i, expert in enumerate(self.experts))


def _train_experts_on_two_by_two(_):
    model = net()
    model.blocks = nn.ModuleList([Experts(11)])
    sharded, plain = pair(model, mesh=init_device_mesh("cpu", (2, 2)))
    assert sharded.head.weight.placements == (Replicate(), Shard(0))
    optimizers = []
    for each in (sharded, plain):
        # Not the routers: their gradients lack a rank, and Muon would fill it with rounding noise.
        matrices = [p for name, p in each.named_parameters() if "experts" in name and p.dim() == 2]
        others = [param for param in each.parameters() if id(param) not in map(id, matrices)]
        optimizers += [torch.optim.Muon(matrices, lr=0.01), adam(others)]
    for step in range(2):
        before = {name: value.clone() for name, value in plain.state_dict().items()}
        with sharded.no_sync():
            backward_both(sharded, plain, None, seed=2 * step)
        backward_both(sharded, plain, None, seed=2 * step + 1)
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        torch.testing.assert_close(dc.clip_grad_norm_(sharded, 1.0), expected)
        assert_same_gradients(sharded, plain, None)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        # Muon iterates in bf16, where a sum over ranks rounds otherwise than one GEMM does.
        state = dc.full_state_dict(sharded)
        for name, value in plain.state_dict().items():
            assert (state[name] - value).norm() < 0.1 * (value - before[name]).norm(), name
        plain.load_state_dict(state)
    return all(isinstance(param, DTensor) for param in sharded.parameters())


def test_experts_with_muon_on_a_two_by_two_mesh_match_one_process(ranks, tmp_path):
    with Ranks(tmp_path, 4) as four:
        assert four.run(_train_experts_on_two_by_two) == [True] * 4


def _train_over_nccl(_, tight, backend):
    mesh = init_device_mesh("cuda", (1, 1))
    sharded, plain = (tightest_pair if tight else pair)(net(depth=4), None, backend, mesh=mesh)
    train_both(sharded, plain, None, functools.partial(torch.optim.AdamW, eps=1e-3, fused=True))
    assert_same_weights(sharded, plain)
    return bool(dc.get_plan(sharded).moved.optimizer_bytes)


@pytest.mark.gpu
@pytest.mark.parametrize(("tight", "backend"), [(False, "eager"), (True, "inductor")])
def test_dtensors_train_over_nccl_with_and_without_offloading(tmp_path, tight, backend):
    dc.get_deepcompile_handle()
    with Ranks(tmp_path, 1, backend="nccl") as alone:
        assert alone.run(_train_over_nccl, tight=tight, backend=backend) == [tight]
