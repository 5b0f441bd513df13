"""Wrote `models.pt.xz`, before compression, with opbuild 0.1. Do not make the sample again."""

import sys

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

import opbuild
from opbuild.models import GraphedClipEncoder, GraphedUNet, GraphedVAE, GraphRunner

torch.manual_seed(0)
unet = UNet2DConditionModel(
    block_out_channels=(4, 4),
    norm_num_groups=2,
    layers_per_block=1,
    cross_attention_dim=8,
    attention_head_dim=1,
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
)
vae = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "max_position_embeddings": 4}
counts = {"num_attention_heads": 1, "num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 7}
clip = CLIPTextModel(CLIPTextConfig(**sizes, **counts))
calls = [
    (unet, GraphedUNet, (torch.randn(1, 4, 4, 4), 3, torch.randn(1, 2, 8))),
    (vae, GraphedVAE, (torch.randn(1, 3, 4, 4),)),
    (clip, GraphedClipEncoder, (torch.tensor([[0, 3, 7]]),)),
]
with torch.no_grad():
    sample = [
        {
            "inputs": inputs,
            "expected": model.eval()(*inputs)[0],
            "model": opbuild.optimize(model),
            "wrapper": wrapper(model),
            "runner": GraphRunner(model),
        }
        for model, wrapper, inputs in calls
    ]
torch.save(sample, sys.argv[1])
