"""What shard() accepts, builds and refuses."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from opbuild import deepcompile as dc
from opbuild.errors import InputError, UnsupportedError
from opbuild.units import format_bytes, parse_bytes
from tests.deepcompile.models import (
    CausalLM,
    Net,
    adam,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    llama,
    pair,
    seeded,
    tightest_pair,
    tokens,
    train_both,
)
from tests.deepcompile.ranks import Ranks, on_ranks
from tests.deepcompile.watching import collectives, peak_bytes


@on_ranks(3)
def test_a_meta_model_is_initialised_as_its_modules_would(group):
    with torch.device("meta"):
        model = Net()
    torch.manual_seed(dist.get_rank())
    dc.shard(model, group=group, backend="eager")
    assert_same_weights(model, seeded(Net), atol=0)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_meta_model_is_never_whole(device):
    def run():
        dc.shard(model, backend="eager")

    with torch.device("meta"):
        model = Net(width=64, depth=12)
    whole = sum(param.nbytes for param in model.parameters())
    assert whole <= peak_bytes(run) < 1.3 * whole  # alone, the shards are all of it


def test_meta_transformers_get_their_own_initialisation():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        first = llama(hidden_size=64)
        second = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=99))
    dc.shard(first, backend="eager")
    rotary = first.model.rotary_emb.inv_freq.cpu()
    torch.testing.assert_close(rotary, llama(hidden_size=64).model.rotary_emb.inv_freq)
    state = dc.full_state_dict(dc.shard(second, backend="eager"))
    assert state["lm_head.weight"] is state["transformer.wte.weight"]
    assert state["transformer.h.0.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert state["transformer.h.0.mlp.c_proj.weight"].std() == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_meta_tensor_that_nothing_fills_is_refused(dtype):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 3))
        model.register_buffer("table", torch.ones(4, dtype=dtype))
    model.loaded = nn.Linear(2, 2)
    loaded = model.loaded.weight.detach().clone()
    with pytest.raises(InputError, match="'table' is on the meta device"):
        dc.shard(model)
    assert model[0].weight.shape == (3, 2)

    def fill(module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.fill_(1)

    state = dc.full_state_dict(dc.shard(model, init=fill))
    assert state["table"].all() and state["0.weight"].eq(1).all()
    assert torch.equal(state["loaded.weight"], loaded)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *[
            ({"memory_budget": bad}, InputError, "not a size")
            for bad in ("lots", "4 GiBs", 0, -1, True)
        ],
        ({"memory_budget": float("nan")}, InputError, "not a size"),
        ({"bucket_size": "0KiB"}, InputError, "bucket_size"),
        ({"backend": "tvm"}, InputError, "inductor"),
        ({"compute_dtype": torch.float16}, UnsupportedError, "loss scaling"),
        ({"compute_dtype": "bf16"}, InputError, "torch.bfloat16"),
        ({"timeout": 0}, InputError, "positive"),
        ({"group": [0, 1]}, InputError, "not a process group"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_model_whole(options, error, message):
    model = nn.Linear(3, 2)
    with pytest.raises(error, match=message):
        dc.shard(model, **options)
    assert type(model) is nn.Linear and model.weight.shape == (2, 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "model", "takes a torch.nn.Module"),
        (nn.ReLU, "no parameters"),
        (lambda: nn.LazyLinear(3), "lazy"),
        (lambda: nn.Embedding(3, 3, max_norm=1), "max_norm"),
        (lambda: nn.Sequential(dc.shard(nn.Linear(2, 2))), "already sharded"),
        (lambda: torch.compile(nn.Linear(2, 2)), "plain module"),
    ],
)
def test_models_that_cannot_be_sharded_are_refused(build, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        dc.shard(build())


def test_sizes_are_read_as_written_and_printed_large_enough():
    assert parse_bytes("40GiB", "") == 40 * 2**30
    assert parse_bytes(" 1.5 gb", "") == 1_500_000_000
    for size in (1, 1023, 1025, 10**6 + 1, 2**30, 10**12 + 7):
        assert size <= parse_bytes(format_bytes(size, at_least=True), "") <= size * 1.01


class Clamping(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-1, 1)
        return super().forward(x)


def test_misuse_of_a_sharded_model_is_named():
    with pytest.raises(UnsupportedError, match=r"writes to a parameter \(clamp_\)"):
        dc.shard(Clamping(2, 2), backend="eager")(torch.ones(2))
    model = dc.shard(seeded(Net), backend="eager")
    with pytest.raises(UnsupportedError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(InputError, match="not a sharded model"):
        dc.full_state_dict(model.head)
    expected = model(tokens(0))
    nn.init.zeros_(model.head.weight)
    with pytest.raises(UnsupportedError, match=r"'head.weight' was changed in place"):
        model(tokens(0))
    assert model(tokens(0)) == expected
    with pytest.raises(InputError, match="moved, cast or resized"):
        _ = model.double().head.weight


class Regularised(Net):
    def forward(self, tokens):
        return super().forward(tokens) + sum(p.square().sum() for p in self.head.parameters())


def test_a_graph_can_use_a_shard_as_well_as_its_weight():
    sharded, plain = pair(seeded(Regularised, depth=0, tied=True))
    backward_both(sharded, plain, None)
    assert_same_gradients(sharded, plain, None)


def test_a_graph_compiled_by_the_user_gathers_too(device):
    sharded, plain = pair(seeded(Net))
    x = torch.randn(3, 11, device=device)
    for model in (sharded, plain):
        torch.compile(model.blocks[0], backend="aot_eager")(x).sum().backward()
    assert_same_gradients(sharded, plain, None)


def test_a_taken_namespace_is_reported():
    script = (
        "import torch, opbuild\n"
        "theirs = torch.library.Library('dc', 'DEF')\n"
        "theirs.define('allgather_param(Tensor a, int graph_id, int id) -> Tensor')\n"
        "opbuild.load_op('deepcompile')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "BuildError: The torch.ops.dc namespace is already taken" in result.stderr


def _train_over_nccl(group, backend):
    def build():
        return seeded(lambda: CausalLM(llama(tie_word_embeddings=True)))

    for tight in (False, True):
        roomy = functools.partial(pair, memory_budget="8GiB")
        sharded, plain = (tightest_pair if tight else roomy)(build(), backend=backend)
        train_both(sharded, plain, None, adam, steps=3)
        assert_same_weights(sharded, plain)
        seen = collectives(lambda models=(sharded, plain): backward_both(*models, None))
        assert_same_gradients(sharded, plain, None)
        assert {kind for kind, _ in seen} == {"gather", "reduce"}
        moved = dc.get_plan(sharded).moved
        assert bool(moved.activation_bytes) == bool(moved.optimizer_bytes) == tight


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_nccl_at_world_size_one_matches_unsharded_training(tmp_path, backend):
    with Ranks(tmp_path, 1, "nccl") as ranks:
        assert ranks.run(_train_over_nccl, backend=backend) == [None]
