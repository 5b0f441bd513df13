"""Saving and resuming."""

import functools
import math
import os
import random
import signal

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from opbuild import deepcompile as dc
from opbuild.deepcompile.checkpoint.pieces import boxes
from opbuild.errors import InputError, OpBuildError
from tests.deepcompile.models import (
    Net,
    adam,
    assert_same_weights,
    backward_both,
    pair,
    rank_and_world,
    seeded,
    tightest_pair,
    train_both,
)
from tests.deepcompile.ranks import Ranks, on_ranks

net = functools.partial(seeded, Net)


def _train_and_save(group, path):
    sharded, plain = pair(net(), group)
    ours, theirs = train_both(sharded, plain, group, adam)
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["lr"] = 0.02
    dc.save_checkpoint(path / "run é $x", sharded, ours, extra={"step": 2})
    if rank_and_world(group)[0] == 0:
        torch.save((plain.state_dict(), theirs.state_dict()), path / "plain.pt")


def _resume(group, path, tight):
    torch.manual_seed(1)
    sharded, plain = (tightest_pair if tight else pair)(Net(), group)
    ours, theirs = adam(sharded.parameters()), adam(plain.parameters())
    assert dc.load_checkpoint(path / "run é $x", sharded, ours) == {"step": 2}
    for target, state in zip((plain, theirs), torch.load(path / "plain.pt"), strict=True):
        target.load_state_dict(state)
    backward_both(sharded, plain, group, seed=7)
    ours.step()
    theirs.step()
    assert_same_weights(sharded, plain)
    dc.save_checkpoint(path / "again", sharded, ours)


def test_training_resumes_at_other_world_sizes(ranks, tmp_path):
    ranks.run(_train_and_save, 3, path=tmp_path)
    assert ranks.run(_resume, 2, path=tmp_path, tight=True) == [None] * 2
    assert ranks.run(_resume, 3, path=tmp_path, tight=False) == [None] * 3


@pytest.mark.parametrize("tight", [False, True])
def test_training_resumes_without_a_process_group(device, tmp_path, tight):
    _train_and_save(None, tmp_path)
    _resume(None, tmp_path, tight)


def test_torchs_own_tools_read_whole_tensors(ranks, tmp_path):
    ranks.run(_train_and_save, 2, path=tmp_path)
    (save,) = (tmp_path / "run é $x").glob("opbuild-save-*")
    dcp_to_torch_save(save, tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)["model"]
    torch.testing.assert_close(whole, dict(torch.load(tmp_path / "plain.pt")[0]), atol=1e-5, rtol=0)


def _save_and_die(group, path, at):
    sharded = dc.shard(net(), backend="eager")
    dc.save_checkpoint(path, sharded, extra="first")
    with torch.no_grad():
        for param in sharded.parameters():
            param.add_(1)
    real, calls = os.fsync, iter(range(100))
    os.fsync = lambda file: (
        os.kill(os.getpid(), signal.SIGKILL) if next(calls) == at else real(file)
    )
    dc.save_checkpoint(path, sharded, extra="second")


def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path):
    outcomes = []
    while not outcomes or outcomes[-1] == "first":  # killed at each point in turn
        path = tmp_path / str(len(outcomes))
        with Ranks(tmp_path, 1, backend=None) as ranks:
            assert ranks.run(_save_and_die, path=path, at=len(outcomes)) == ["died"]
        sharded, plain = pair(net())
        outcomes.append(dc.load_checkpoint(path, sharded))
        for param in plain.parameters():
            param.data += outcomes[-1] == "second"
        assert_same_weights(sharded, plain, atol=0)
        (path / "notes").mkdir()
        dc.save_checkpoint(path, sharded)
        assert sorted(entry.name for entry in path.iterdir()) == [
            "latest.json",
            "notes",
            "opbuild-save-3",
        ]
    assert outcomes.count("first") >= 3


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    other = dc.shard(Net(), backend="eager")
    dc.save_checkpoint(tmp_path / "bare", other)
    dc.save_checkpoint(tmp_path / "sgd", other, torch.optim.SGD(other.parameters()))
    dc.save_checkpoint(tmp_path / "wide", dc.shard(Net(width=12), backend="eager"))
    (tmp_path / "new").mkdir()
    (tmp_path / "new/latest.json").write_text('{"version": 3}')
    sharded, plain = pair(net())
    for name, message in {
        "none": "no complete checkpoint",
        "new": "format 3",
        "wide": r"embed.weight: \(53, 12\) there, \(53, 11\) here",
        "bare": "without an optimizer",
        "sgd": "SGD has groups",
    }.items():
        with pytest.raises(InputError, match=message):
            dc.load_checkpoint(tmp_path / name, sharded, adam(sharded.parameters()))
    for data in (tmp_path / "bare").glob("*/*.distcp"):
        data.write_bytes(b"")
    with pytest.raises(OpBuildError, match="could not read the checkpoint"):
        dc.load_checkpoint(tmp_path / "bare", sharded)
    assert_same_weights(sharded, plain, atol=0)


@on_ranks(2)
def test_a_folder_that_cannot_be_written_is_an_error_on_every_rank(group, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OpBuildError, match="could not write a checkpoint"):
        dc.save_checkpoint(tmp_path / "file/below", dc.shard(net(), group=group))


@on_ranks(3)
def test_state_dicts_go_out_and_come_in_whole(group):
    sharded, plain = pair(net(tied=True), group)
    whole = dc.full_state_dict(sharded, rank0_only=True)
    if rank_and_world(group)[0] == 0:
        assert whole["head.weight"] is whole["embed.weight"]
    else:
        assert whole == {}
    torch.manual_seed(4)
    plain = Net(tied=True)
    sharded.load_state_dict(plain.state_dict())
    sharded.load_state_dict(sharded.state_dict())
    assert_same_weights(sharded, plain, atol=0)


def test_boxes_cover_any_range_of_any_shape():
    draw = random.Random(0)
    for _ in range(300):
        shape = tuple(draw.randint(1, 4) for _ in range(draw.randint(0, 4)))
        start, stop = sorted(draw.randint(0, math.prod(shape)) for _ in range(2))
        whole = torch.arange(math.prod(shape)).view(shape)
        covered = [
            whole[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))].flatten().tolist()
            for box in boxes(shape, start, stop)
        ]
        assert [number for box in covered for number in box] == list(range(start, stop))
