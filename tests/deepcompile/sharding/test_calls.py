"""Mixed precision: which inputs are moved and cast, and what a buffer's dtype does."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding

from opbuild import deepcompile as dc
from opbuild.errors import InputError


class Seeing(nn.Linear):
    @torch.compiler.disable
    def forward(self, batch):
        return batch


def through(batch, **options):
    return dc.shard(Seeing(1, 1), backend="eager", compute_dtype=torch.bfloat16, **options)(batch)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Batch(dict):
    pass


Named = collections.namedtuple("Named", "x")


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Frozen, lambda batch: batch.x),
        (Named, lambda batch: batch.x),
        (lambda x: types.SimpleNamespace(x=[x]), lambda batch: batch.x[0]),
        (lambda x: Batch(x=(x,)), lambda batch: batch["x"][0]),
        (lambda x: BatchEncoding({"x": x}), lambda batch: batch.x),
        (lambda x: collections.deque([Frozen(x)]), lambda batch: batch[0].x),
        (lambda x: pack_sequence([x]), lambda batch: batch.data),
    ],
)
def test_a_batch_in_any_ordinary_container_is_moved_and_cast(device, pack, unpack):
    batch = pack(torch.ones(2))
    seen = through(batch)
    assert type(seen) is type(batch) and unpack(batch).dtype == torch.float32
    assert (unpack(seen).dtype, unpack(seen).device.type) == (torch.bfloat16, device)


def test_without_cast_inputs_a_timestep_keeps_its_value(device):
    seen = through(torch.tensor([998.0]), cast_inputs=False)
    assert (seen.item(), seen.device.type) == (998, device)


def test_a_container_that_needs_no_change_stays_the_callers_own(device):
    batch = types.SimpleNamespace(ids=torch.arange(2, device=device), log=[])
    batch.log.append(batch)
    assert through(batch) is batch


class Filtered(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.gain = op, nn.Parameter(torch.ones(1))
        self.register_buffer("blur", torch.ones(1, 1, 2, 2))

    def forward(self, x):
        return self.op(x * self.gain, self.blur)


@pytest.mark.parametrize("op", [torch.conv2d, torch.matmul])
def test_a_buffer_of_another_dtype_is_named(device, op):
    model = dc.shard(Filtered(op), backend="eager", compute_dtype=torch.bfloat16)
    with pytest.raises(InputError, match="not these buffers: blur"):
        model(torch.ones(1, 1, 2, 2))
    model.blur = model.blur.bfloat16()
    assert model(torch.ones(1, 1, 2, 2)).dtype == torch.bfloat16


class Scoring(nn.Linear):
    def forward(self, **named):
        return self.score(**named)

    def score(self, x, labels, count=2, quiet=False):
        return (super().forward(x) - labels).sum() / count


def test_one_tensor_may_be_two_arguments_after_a_call_with_other_keywords():
    model, x = Scoring(2, 2), torch.ones(2)
    wanted = model(x=x, labels=x).item()
    dc.shard(model, backend="eager")
    model(x=x, labels=x + 1, count=torch.tensor(3.0)).backward()
    assert model(x=x, labels=x, quiet=True).item() == pytest.approx(wanted)
