"""Small versions of the causal video VAEs."""

from functools import partial

import torch
from diffusers import AutoencoderKLQwenImage, AutoencoderKLWan

_SMALL = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1}
_RESIDUAL = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
_MAKERS = {
    "wan2.1": partial(AutoencoderKLWan, **_SMALL),
    "wan2.2": partial(
        AutoencoderKLWan, **_SMALL, **_RESIDUAL, decoder_base_dim=16, scale_factor_spatial=16
    ),
    "qwen": partial(AutoencoderKLQwenImage, **_SMALL),
}
NAMES = list(_MAKERS)


def make(name, **widths):
    torch.manual_seed(0)
    vae = _MAKERS[name](**widths).eval().requires_grad_(False)
    for path, parameter in vae.named_parameters():
        if path.endswith("gamma"):
            parameter.uniform_(0.5, 1.5)
    return vae


def round_trip(vae, batch=1, frames=9, height=32, width=48, device=None):
    """The encoding of a seeded video, and the decoding of seeded latents of the same size."""
    generator = torch.Generator().manual_seed(1)
    like = {"device": device or vae.device, "dtype": vae.dtype}
    video = torch.randn(batch, 3, frames, height, width, generator=generator).to(**like)
    moments = vae.encode(video).latent_dist.parameters
    latents = torch.randn(moments.chunk(2, 1)[0].shape, generator=generator).to(**like)
    return moments, vae.decode(latents).sample
