"""Small models, their batches, and the single-process gradients that sharding must reproduce."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.utils.checkpoint import checkpoint

from opbuild import deepcompile as dc

VOCAB = 53


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    """A language model in miniature. No size divides by 2 or by 3 unless `width` does."""

    def __init__(self, width=11, depth=2, tied=False, recompute=None):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCAB, bias=False)
        self.recompute = recompute
        if tied:
            self.head.weight = self.embed.weight
            nn.init.normal_(self.head.weight, std=0.3)

    def apply_block(self, block, x):
        if self.recompute:
            return checkpoint(block, x, use_reentrant=self.recompute == "reentrant")
        return block(x)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.apply_block(block, x)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens.flatten())


class Breaking(Net):
    """Dynamo gives up on a function with a graph break in a loop, and compiles what it calls."""

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.apply_block(block, x)
            torch._dynamo.graph_break()
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class CausalLM(nn.Module):
    """Gives a transformers model the signature of the others."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(input_ids=tokens, labels=tokens, use_cache=False).loss


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": VOCAB, **sizes, **heads, **changes}))


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs)


def tokens(seed, length=7, batch=2):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def rank_and_world(group):
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def mesh_of(group, device_type="cpu"):
    return DeviceMesh.from_group(group or dist.group.WORLD, device_type)


def pair(model, group=None, backend="eager", **options):
    """A sharded model, and an unsharded copy of it on the same device. A `mesh` gives DTensors."""
    plain = copy.deepcopy(model)
    if "mesh" in options:
        sharded = dc.fully_shard(model, backend=backend, **options)
    else:
        sharded = dc.shard(model, group=group, backend=backend, **options)
    return sharded, plain.to(next(sharded.parameters()).device)


def tightest_pair(model, group=None, backend="eager", batch=None, **options):
    """A pair whose budget is the least for the batch, with whatever else is on the device now."""
    sharded, plain = pair(model, group, backend, memory_budget=1, **options)
    with pytest.raises(dc.BudgetError) as caught:
        sharded(tokens(0) if batch is None else batch)
    planner = sharded._deepcompile_engine.planner
    planner.budget = caught.value.least
    planner.update(accumulates=True)  # or the room for gradients goes to activations
    return sharded, plain


def backward_both(sharded, plain, group, batch=tokens, seed=0):
    """One micro-batch: each rank's own through `sharded`, and the mean of all through `plain`."""
    rank, world = rank_and_world(group)
    device = next(plain.parameters()).device
    loss = sharded(batch(seed * world + rank))
    loss.backward()
    for other in range(world):
        expected = plain(batch(seed * world + other).to(device))
        (expected / world).backward()
        if other == rank:
            torch.testing.assert_close(loss, expected, atol=1e-5, rtol=1e-5)


def part_of(whole, group):
    rank, world = rank_and_world(group)
    flat = whole.detach().flatten()
    return nn.functional.pad(flat, (0, -len(flat) % world)).chunk(world)[rank]


def assert_same_gradients(sharded, plain, group, atol=1e-5):
    for (name, ours), theirs in zip(sharded.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if isinstance(ours.grad, DTensor):
            error = (ours.grad.full_tensor() - theirs.grad).abs().max()
            assert error <= atol, f"{name} is off by {error}"
        elif theirs.grad is not None:
            error = (ours.grad - part_of(theirs.grad, group)).abs().max()
            assert error <= atol, f"{name} is off by {error}"


def assert_same_weights(sharded, plain, atol=1e-5):
    expected = {name: value.cpu() for name, value in plain.state_dict().items()}
    torch.testing.assert_close(dc.full_state_dict(sharded), expected, atol=atol, rtol=0)


def train_both(sharded, plain, group, make_optimizer, steps=2, batch=tokens):
    optimizers = [make_optimizer(model.parameters()) for model in (sharded, plain)]
    for step in range(steps):
        backward_both(sharded, plain, group, batch, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return optimizers


def adam(params):
    # A large eps, or rounding in a gradient that is nearly zero decides the sign of its update.
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-3)


def least_budget(build, batch, group=None, **options):
    """What a BudgetError states for this model and batch."""
    model = dc.shard(build(), group=group, memory_budget=1, **{"backend": "eager", **options})
    try:
        model(batch)
    except dc.BudgetError as error:
        return error.least
    raise AssertionError("one byte was enough")
