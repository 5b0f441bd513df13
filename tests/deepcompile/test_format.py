"""What a release stored must open in every later one. Never regenerate these folders.

`format1/` holds `model()` and its AdamW after one `step`, saved by two ranks. `format2/` holds the
same of `partly_frozen()` and `two_optimizers`, fully sharded and saved with `trainable_only`.
"""

import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from opbuild import deepcompile as dc
from tests.deepcompile.checkpoint.test_trust import Stateful


def model(fill=1.0):
    net = torch.nn.Linear(3, 5)
    net.load_state_dict({"weight": torch.arange(15.0).view(5, 3) * fill, "bias": torch.ones(5)})
    return net


def step(net, optimizer, scale):
    optimizer.zero_grad()
    net(torch.arange(6.0).view(2, 3) * scale).square().mean().backward()
    optimizer.step()


def test_a_format_1_checkpoint_resumes():
    plain, sharded = model(), dc.shard(model(fill=0.0), backend="eager")
    theirs, ours = (
        torch.optim.AdamW(plain.parameters(), 0.1),
        torch.optim.AdamW(sharded.parameters()),
    )
    step(plain, theirs, 1.0)
    assert dc.load_checkpoint(Path(__file__).with_name("format1"), sharded, ours) == {"step": 1}
    step(plain, theirs, -0.3)
    step(sharded, ours, -0.3)
    torch.testing.assert_close(dict(dc.full_state_dict(sharded)), dict(plain.state_dict()))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_format_1_extra_state_is_put_together_again(tmp_path):
    saved = Stateful({"seen": {1: 2}, "rows": [torch.ones(2), {"a": None}], "names": ["x"]})
    contents = {"shapes": {"weight": (2, 2), "bias": (2,)}, "optimizer": None, "extra": None}
    torch.save(contents, pickled := io.BytesIO())
    state = {"model": saved.state_dict(), "contents": pickled.getvalue()}
    dcp.save(state, checkpoint_id=tmp_path / "opbuild-save-1", no_dist=True)
    (tmp_path / "latest.json").write_text('{"version": 1, "save": 1}')
    dc.load_checkpoint(tmp_path, loaded := dc.shard(Stateful({"seen": {1: 0}})))
    assert loaded.state.pop("rows")[0].tolist() == [1, 1]
    assert loaded.state == {"seen": {1: 2}, "names": ["x"]}


def partly_frozen(fill=1.0, state=None):
    head = Stateful(state)
    for param in head.parameters():
        torch.nn.init.constant_(param, fill)
    return torch.nn.Sequential(model().requires_grad_(False), torch.nn.AdaptiveAvgPool1d(2), head)


def two_optimizers(net, lr):
    bias, weight = sorted((p for p in net.parameters() if p.requires_grad), key=torch.numel)
    return [torch.optim.AdamW([weight], lr), torch.optim.SGD([bias], lr, momentum=0.9)]


def step_both(net, optimizers, scale):
    net.zero_grad()
    net(torch.arange(6.0).view(2, 3) * scale).tanh().mean().backward()
    for optimizer in optimizers:
        optimizer.step()


def test_a_format_2_checkpoint_resumes():
    plain, sharded = partly_frozen(0.01), dc.shard(partly_frozen(0.0), backend="eager")
    theirs, ours = two_optimizers(plain, 0.1), two_optimizers(sharded, 1e-3)
    step_both(plain, theirs, 0.1)
    assert dc.load_checkpoint(Path(__file__).with_name("format2"), sharded, ours) == {"step": 1}
    assert sharded[2].state == {1: [2]}
    step_both(plain, theirs, -0.03)
    step_both(sharded, ours, -0.03)
    sharded[2].state = None
    torch.testing.assert_close(dict(dc.full_state_dict(sharded)), dict(plain.state_dict()))
