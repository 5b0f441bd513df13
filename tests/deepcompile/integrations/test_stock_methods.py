"""What would take a shard for a whole tensor either works, or is refused before any harm."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from opbuild import deepcompile as dc
from opbuild.errors import UnsupportedError
from tests.deepcompile.integrations.tiny import (
    assert_holds,
    once,
    pixart,
    sharded,
    tied_llama,
    trained_lora,
    views,
)
from tests.deepcompile.models import llama, rank_and_world, seeded, tokens
from tests.deepcompile.ranks import on_ranks


@views
@on_ranks(2)
def test_ddp_and_resizing_are_refused(group, view):
    model = sharded(view, seeded(llama), group)
    for wrapped in (model, nn.Sequential(model), model.model):
        with pytest.raises(UnsupportedError, match="would copy rank 0's shards"):
            DistributedDataParallel(wrapped, process_group=group)
    with pytest.raises(UnsupportedError, match="DataParallel would copy"):
        nn.DataParallel(model)
    with pytest.raises(UnsupportedError, match="before sharding"):
        model.resize_token_embeddings(99)
    assert_holds(model, seeded(llama))


@views
@pytest.mark.parametrize("build", [tied_llama, pixart])
@on_ranks(2)
def test_save_pretrained_needs_whole_tensors(group, tmp_path, build, view):
    model = sharded(view, seeded(build), group)
    for options in ({}, {"state_dict": model.state_dict()}):
        with pytest.raises(UnsupportedError, match="only this rank's shards"):
            model.save_pretrained(tmp_path / "half", **options)
    assert not (tmp_path / "half").exists()
    whole = dc.full_state_dict(model, rank0_only=True)
    once(group, lambda: model.save_pretrained(tmp_path / "whole", state_dict=whole))
    assert_holds(model, type(build()).from_pretrained(tmp_path / "whole"))


@on_ranks(2)
def test_a_model_with_the_hubs_mixin_is_saved_whole(group, tmp_path):
    from huggingface_hub import PyTorchModelHubMixin

    class Own(nn.Module, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

    model = sharded("shard", Own(), group)
    with pytest.raises(UnsupportedError, match="only this rank's shards"):
        model.save_pretrained(tmp_path, config={"size": 3})
    dc.save_pretrained(model, tmp_path)
    assert_holds(model, Own.from_pretrained(tmp_path))


def test_save_pretrained_of_one_rank_writes_whole_tensors(device, tmp_path):
    sharded("shard", seeded(llama)).save_pretrained(tmp_path)
    plain = seeded(llama)
    torch.testing.assert_close(
        type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict()
    )


@views
@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"target_modules": ["embed_tokens", "v_proj"]}], ids=str
)
@on_ranks(2)
def test_adapters_merge_and_unmerge_in_the_shards_own_dtype(group, options, view):
    model = sharded(view, trained_lora(**options), group, compute_dtype=torch.bfloat16)
    plain = trained_lora(**options)
    for method in ("merge_adapter", "unmerge_adapter"):
        getattr(model, method)(), getattr(plain, method)()
        assert_holds(model, plain, atol=1e-6)
    assert_holds(model.merge_and_unload(safe_merge=True), plain.merge_and_unload(), atol=1e-6)


@on_ranks(2)
def test_an_adapter_is_saved_whole_or_not_at_all(group, tmp_path):
    import peft
    from diffusers import UNet2DConditionModel
    from safetensors.torch import load_file

    model = sharded("shard", trained_lora(), group)
    for save in (peft.get_peft_model_state_dict, lambda model: model.save_pretrained(tmp_path)):
        with pytest.raises(UnsupportedError, match="only this rank's shards"):
            save(model)

    def build():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [8], "norm_num_groups": 2, "cross_attention_dim": 8}
        model = seeded(UNet2DConditionModel, **blocks, **sizes)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
        return model

    sharded("shard", build(), group).save_lora_adapter(tmp_path)
    saved = load_file(tmp_path / "pytorch_lora_weights.safetensors")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(build()))


@pytest.mark.parametrize(
    ("view", "build", "beams"), [("fully_shard", tied_llama, 1), ("shard", trained_lora, 2)]
)
@on_ranks(2)
def test_generate_goes_on_when_a_rank_finishes_early(group, view, build, beams):
    rank = rank_and_world(group)[0]
    model, plain = sharded(view, seeded(build), group).eval(), seeded(build).eval()
    options = {"max_new_tokens": 1 + 3 * rank, "num_beams": beams, "pad_token_id": 0}
    assert model.generate(tokens(rank), **options).equal(plain.generate(tokens(rank), **options))
    assert_holds(model, plain)
