"""Miniature Hugging Face models, and both ways to shard one."""

import pytest
import torch
import torch.distributed as dist

from opbuild import deepcompile as dc
from tests.deepcompile.models import VOCAB, llama, mesh_of, rank_and_world, seeded

views = pytest.mark.parametrize("view", ["fully_shard", "shard"])


def sharded(view, model, group=None, **options):
    if view == "shard":
        return dc.shard(model, group=group, backend="eager", **options)
    return dc.fully_shard(model, mesh=group and mesh_of(group), backend="eager", **options)


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def once(group, action):
    if rank_and_world(group)[0] == 0:
        action()
    if dist.is_initialized():
        dist.barrier(group)


def assert_holds(model, plain, atol=0):
    expected = {name: value.cpu() for name, value in plain.state_dict().items()}
    torch.testing.assert_close(dict(dc.full_state_dict(model)), expected, atol=atol, rtol=0)


def tied_llama():
    return llama(tie_word_embeddings=True)


def with_lora(model, **options):
    import peft

    options = {"r": 3, "target_modules": ["q_proj", "down_proj"], **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def trained_lora(**options):
    return with_lora(seeded(tied_llama), init_lora_weights=False, **options)


def moe(family):
    """With more than ten experts, whose keys do not sort as text does."""
    import transformers

    experts = {
        "Mixtral": {"num_local_experts": 11},
        "Qwen3Moe": {"num_experts": 11, "moe_intermediate_size": 5, "num_experts_per_tok": 2},
    }[family]
    sizes = {"hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 1, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **experts)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def pixart():
    """Its tables and its position embedding get values only in their constructors."""
    from diffusers import PixArtTransformer2DModel

    return PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=4,
        num_layers=1,
        cross_attention_dim=8,
        sample_size=4,
        caption_channels=8,
        use_additional_conditions=False,
    )


BUILDERS = {
    "tied": tied_llama,
    "Mixtral": lambda: moe("Mixtral"),
    "Qwen3Moe": lambda: moe("Qwen3Moe"),
    "pixart": pixart,
}
