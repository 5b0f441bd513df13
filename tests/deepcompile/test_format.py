"""What a release stored must open in every later one. Never regenerate `format1/`.

It holds `model()` and its AdamW after one `step`, saved by two ranks.
"""

from pathlib import Path

import torch

from opbuild import deepcompile as dc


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
