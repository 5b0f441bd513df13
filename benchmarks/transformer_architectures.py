"""The diffusion transformers that the benchmarks time, in bf16 and with random weights."""

import torch

TITLES = {
    "flux": "FLUX.1-dev step",
    "sd3": "SD 3.5 medium step",
    "wan": "Wan 2.1 1.3B step",
    "qwen": "Qwen-Image step",
}
GIB = {"flux": 28, "sd3": 13, "wan": 13, "qwen": 44}
"""What a process needs of the GPU: the weights, and room for a step in fp32."""
MODULES = ["diffusers.models.transformers"]
_CONFIGS = {
    "flux": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "sd3": (
        "SD3Transformer2DModel",
        {
            "num_layers": 24,
            "num_attention_heads": 24,
            "caption_projection_dim": 1536,
            "pos_embed_max_size": 384,
            "qk_norm": "rms_norm",
            "dual_attention_layers": tuple(range(13)),
        },
    ),
    "wan": (
        "WanTransformer3DModel",
        {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    ),
    "qwen": ("QwenImageTransformer2DModel", {}),
}
_TINY = {
    "flux": {"num_single_layers": 1},
    "sd3": {"caption_projection_dim": 64, "pos_embed_max_size": 8, "dual_attention_layers": (0,)},
    "wan": {"ffn_dim": 128},
    "qwen": {},
}


def build(name, device, tiny=False, **changes):
    """Return one of `TITLES`, always with the same weights. `tiny` is for trying a script out."""
    import diffusers

    cls, config = _CONFIGS[name]
    small = {"num_layers": 2, "num_attention_heads": 1} | _TINY[name] if tiny else {}
    torch.manual_seed(0)
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            model = getattr(diffusers, cls)(**config | small | changes)
    finally:
        torch.set_default_dtype(before)
    return torch.nn.Module.to(model, torch.bfloat16).eval().requires_grad_(False)


def example_inputs(name, device, tiny=False, other_size=False):
    """Return a step's arguments: for 1024 px, or for 81 frames of 480 x 832.

    The timestep and the guidance are exact in bf16, also when the model multiplies them by 1,000.
    """
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(*shape, generator=generator).to(device, torch.bfloat16)

    def full(batch, value):
        return torch.full((batch,), value, dtype=torch.bfloat16, device=device)

    frames, height, width = (21, 30, 52) if name == "wan" else (1, 64, 64)
    length = {"sd3": 333, "qwen": 128}.get(name, 512)
    if tiny:
        frames, height, width, length = min(frames, 2), 4, 4, 8
    if other_size:
        height, width, length = height * 3 // 4, width // 2 + 1, length // 2 + 3
    text = {
        "encoder_hidden_states": noise(
            1 + (name == "sd3"), length, 3584 if name == "qwen" else 4096
        )
    }
    if name == "flux":
        grid = torch.cartesian_prod(*map(torch.arange, (1, height, width)))
        return text | {
            "hidden_states": noise(1, height * width, 64),
            "pooled_projections": noise(1, 768),
            "timestep": full(1, 0.5),
            "guidance": full(1, 4.0),
            "img_ids": grid.to(device, torch.bfloat16),
            "txt_ids": 0 * noise(length, 3),
        }
    if name == "sd3":
        return text | {
            "hidden_states": noise(2, 16, 2 * height, 2 * width),
            "pooled_projections": noise(2, 2048),
            "timestep": full(2, 500.0),
        }
    if name == "wan":
        latents = noise(1, 16, frames, 2 * height, 2 * width)
        return text | {"hidden_states": latents, "timestep": full(1, 500.0)}
    return text | {
        "hidden_states": noise(1, height * width, 64),
        "encoder_hidden_states_mask": torch.arange(length, device=device)[None] < length * 25 // 32,
        "timestep": full(1, 0.5),
        "img_shapes": [[(1, height, width)]],
    }
