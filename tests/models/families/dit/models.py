"""The four diffusion transformers, tiny and with random weights, and ways to call them."""

import diffusers
import peft
import torch

from tests.models.families.test_results import noise
from tests.models.pipelines import seeded

TEXT = 24
"""The width of a prompt's embedding."""
FAMILIES = ("flux", "sd3", "wan", "qwen")


def config(family, head=16):
    common = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": head}
    axes = {"axes_dims_rope": (head // 4, head // 4, head // 2), "joint_attention_dim": TEXT}
    own = {
        "flux": axes
        | {"in_channels": 16, "num_layers": 1, "num_single_layers": 2}
        | {"pooled_projection_dim": TEXT, "guidance_embeds": True},
        "sd3": {"sample_size": 8, "in_channels": 4, "out_channels": 4, "pos_embed_max_size": 12}
        | {"joint_attention_dim": TEXT, "pooled_projection_dim": TEXT, "qk_norm": "rms_norm"}
        | {"caption_projection_dim": 2 * head, "dual_attention_layers": (0,)},
        "wan": {"in_channels": 4, "out_channels": 4, "text_dim": TEXT, "ffn_dim": 4 * head}
        | {"freq_dim": 16, "rope_max_seq_len": 32},
        "qwen": axes | {"in_channels": 16, "out_channels": 4},
    }
    return common | own[family]


@seeded
def transformer(family, head=16, cls=None, **changes):
    name = {"flux": "Flux", "sd3": "SD3", "qwen": "QwenImage"}.get(family)
    cls = cls or (f"{name}Transformer2DModel" if name else "WanTransformer3DModel")
    return getattr(diffusers, cls)(**config(family, head) | changes)


def inputs(family, batch=2, side=4, length=5):
    text = {"encoder_hidden_states": noise(batch, length, TEXT)}
    time = torch.linspace(0.25, 0.75, batch)
    if family == "flux":
        return text | {
            "hidden_states": noise(batch, side * side, 16),
            "pooled_projections": noise(batch, TEXT),
            "timestep": time,
            "guidance": 4 * time,
            "img_ids": (3 * noise(side * side, 3)).round(),
            "txt_ids": noise(length, 3).round(),
        }
    if family == "sd3":
        latents, pooled = noise(batch, 4, 2 * side, 2 * side), noise(batch, TEXT)
        return text | {"hidden_states": latents, "pooled_projections": pooled, "timestep": time}
    if family == "wan":
        return text | {"hidden_states": noise(batch, 4, 2, side, 2 * side), "timestep": time}
    return text | {
        "hidden_states": noise(batch, side * side, 16),
        "encoder_hidden_states_mask": torch.arange(length)
        < length - 2 * torch.arange(batch)[:, None],
        "timestep": time,
        "img_shapes": [[(1, side, side)]] * batch,
    }


def caller(family, sizes=(), **extras):
    def call(model, device=None, dtype=None):
        def moved(x):
            if isinstance(x, torch.Tensor):
                kind = (dtype or model.dtype) if x.is_floating_point() else None
                return x.to(device or model.device, kind)
            if isinstance(x, dict):
                return {name: moved(value) for name, value in x.items()}
            return [moved(each) for each in x] if isinstance(x, list) else x

        return model(**moved(inputs(family, *sizes) | extras), return_dict=False)[0]

    return call


def add_lora(model, name="default", targets="all-linear", **options):
    if targets == "all-linear":
        linears = (n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear))
        targets = [each for each in linears if "blocks" in each]
    with torch.random.fork_rng():
        torch.manual_seed(len(name))
        lora = peft.LoraConfig(
            r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False, **options
        )
        model.add_adapter(lora, name)
    return model


def _packed(model):
    model.fuse_qkv_projections()
    return model


def _sample(family, changes=(), change=lambda model: model, **extras):
    def make(head=16):
        return change(transformer(family, head, **dict(changes)))

    return make, caller(family, **extras)


_FROM_IMAGE = {"image_dim": 8, "added_kv_proj_dim": 32}
_IMAGE = {"encoder_hidden_states_image": noise(2, 3, 8), "sizes": (2, 4, 512)}
SAMPLES = {
    **{family: _sample(family) for family in FAMILIES},
    **{f"{family} with a LoRA": _sample(family, change=add_lora) for family in FAMILIES},
    "flux with a mask": _sample(
        "flux", joint_attention_kwargs={"attention_mask": noise(2, 1, 21, 21) > -1}
    ),
    "flux with ControlNet residuals": _sample(
        "flux",
        controlnet_block_samples=[noise(2, 16, 32)],
        controlnet_single_block_samples=[noise(2, 16, 32)],
    ),
    "flux with packed projections": _sample("flux", change=_packed),
    "sd3 without norms": _sample("sd3", {"qk_norm": None, "dual_attention_layers": ()}),
    "sd3 with layer norms": _sample("sd3", {"qk_norm": "layer_norm"}),
    "sd3 with a skipped layer": _sample("sd3", skip_layers=[0]),
    "wan from an image": _sample("wan", _FROM_IMAGE, **_IMAGE),
    "wan with packed projections": _sample("wan", _FROM_IMAGE, _packed, **_IMAGE),
    "wan with a timestep for each token": _sample(
        "wan", {"cross_attn_norm": False}, timestep=noise(2, 16).abs()
    ),
    "qwen without a mask": _sample("qwen", encoder_hidden_states_mask=None),
    "qwen editing": _sample(
        "qwen", {"zero_cond_t": True}, img_shapes=[[(1, 2, 4), (1, 2, 2), (1, 2, 2)]] * 2
    ),
}
