"""Habits from unsharded training either work or are refused."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from opbuild import deepcompile as dc
from opbuild.errors import InputError, UnsupportedError
from tests.deepcompile.ranks import on_ranks


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))


def test_a_layer_added_after_sharding_is_refused_at_the_step():
    model = dc.shard(layers(), backend="eager")
    model[1] = nn.Linear(7, 2).to(model[0].bias.device)
    model[1](model[0].bias).sum().backward()
    with pytest.raises(UnsupportedError, match=r"'1\.weight' was added after shard"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    ("where", "kind", "message"),
    [("meta", torch.optim.SGD, "has replaced"), ("cpu", torch.optim.Adagrad, "state for whole")],
)
def test_an_early_optimizer_that_cannot_train_the_shards_is_refused(where, kind, message):
    with torch.device(where):
        model = layers()
    optimizer = kind(model.parameters())
    dc.shard(model, backend="eager")
    with pytest.raises(InputError, match=message):
        optimizer.step()


@on_ranks(2)
def test_one_ranks_shards_are_not_taken_for_the_model(group, tmp_path):
    model = dc.shard(layers(), group=group, backend="eager")
    with pytest.raises(dcp.CheckpointException, match="one rank's shard"):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path, process_group=group)
    file = io.BytesIO()
    torch.save(copy.deepcopy(model.state_dict()), file)
    files = [None, None]
    dist.all_gather_object(files, file.getvalue(), group)
    ours, theirs = (torch.load(io.BytesIO(files[i])) for i in (group.rank(), 1 - group.rank()))
    model.load_state_dict(ours)
    with pytest.raises(InputError, match=f"shard of rank {1 - group.rank()} of 2"):
        model.load_state_dict(theirs)
    torch.testing.assert_close(dc.full_state_dict(model), layers().state_dict())


@on_ranks(2)
def test_gradients_replaced_by_scaled_copies_are_clipped_by_the_whole_norm(group):
    norms = []
    for model in (layers(), dc.shard(layers(), group=group, backend="eager")):
        model[0].weight.square().sum().backward()
        param = next(model.parameters())
        param.grad = 2 * (param.grad / 3) * torch.tensor(0.7)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    torch.testing.assert_close(*norms)


@on_ranks(2)
def test_an_extra_that_does_not_pickle_is_an_error_on_every_rank(group, tmp_path):
    model = dc.shard(layers(), group=group, backend="eager")
    dc.save_checkpoint(tmp_path, model, extra=1)
    with pytest.raises(InputError, match="could not pickle"):
        dc.save_checkpoint(tmp_path, model, extra=lambda: 2)
    assert dc.load_checkpoint(tmp_path, model) == 1


@on_ranks(2)
def test_collectives_that_would_mix_the_ranks_parts_are_refused(group):
    model = dc.shard(layers(), group=group, backend="eager")
    model[0].weight.sum().backward()
    param = next(model.parameters())
    with pytest.raises(UnsupportedError, match=r"broadcast would mix .* '0\.weight'"):
        dist.broadcast(param.data, 0, group)
    with pytest.raises(UnsupportedError, match=r"allreduce would mix .* gradient of '0\.weight'"):
        dist.all_reduce(param.grad.data, group=group)
    torch.testing.assert_close(dc.full_state_dict(model), layers().state_dict())
    dist.all_reduce(count := torch.ones(1), group=group, async_op=True).wait()
    assert count == 2


def test_no_change_to_a_gathered_weight_is_lost_in_silence():
    model = dc.shard(layers(), backend="eager")
    model[1].requires_grad_(False)
    model[0].weight.data[0].zero_()
    with pytest.raises(UnsupportedError, match=r"'0\.weight' was changed in place"):
        torch.optim.SGD(model.parameters()).step()
    with pytest.raises(UnsupportedError, match="would be lost"):
        model[1].weight.data = torch.zeros(3, 7)
    model[0].bias.requires_grad = False
    model[1].weight.requires_grad_()
    assert [param.requires_grad for param in model.parameters()] == [True, False, True, False]
    total = torch.compile(lambda weight: weight.sum(), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(total(model[0].weight).cpu(), layers()[0].weight.sum())


class Clamping(nn.Linear):
    def forward(self, x, way):
        if way == "in place":
            self.weight.data.clamp_(-0.1, 0.1)
        else:
            self.weight.data = self.weight.data.clamp(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.parametrize("way", ["in place", "assigned"])
def test_a_forward_that_writes_through_data_is_refused(way):
    with pytest.raises(UnsupportedError, match=r"lose|lost"):
        dc.shard(Clamping(2, 2), backend="eager")(torch.ones(2), way)


def test_the_class_of_a_sharded_module_makes_ordinary_ones():
    fresh = type(dc.shard(nn.Linear(2, 3), backend="eager"))(4, 5)
    assert type(fresh) is nn.Linear and fresh.weight.shape == (5, 4)
