"""Stable Diffusion models and pipelines, tiny and with random weights."""

import copy
import functools
import string

import diffusers
import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

TEXT_WIDTH = 32
FAMILIES = ("sd15", "sd2", "sdxl")
TASKS = ("text", "image", "inpaint", "controlnet")
_TASK_NAMES = {"text": "", "image": "Img2Img", "inpaint": "Inpaint", "controlnet": "ControlNet"}
_UNETS = {
    "sd15": {},
    "sd2": {"use_linear_projection": True, "upcast_attention": True, "attention_head_dim": (2, 4)},
    "sdxl": {
        "use_linear_projection": True,
        "attention_head_dim": (2, 4),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 2 * TEXT_WIDTH,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 6 * 8 + TEXT_WIDTH,
    },
}


def seeded(make):
    """Build once, and hand out copies. No parameter keeps the zero or one it may start at."""

    @functools.cache
    def original(*args, **kwargs):
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            model = make(*args, **kwargs)
            for weight in model.parameters():
                weight += 0.03 * torch.randn_like(weight)
        return model.eval()

    return functools.wraps(make)(lambda *args, **kwargs: copy.deepcopy(original(*args, **kwargs)))


@seeded
def unet(family="sd15", in_channels=4):
    config = {
        "sample_size": 8,
        "in_channels": in_channels,
        "block_out_channels": (32, 64),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 2,
        "cross_attention_dim": TEXT_WIDTH,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    return UNet2DConditionModel(**config | _UNETS[family])


@seeded
def controlnet(family="sd15"):
    return ControlNetModel.from_unet(unet(family), conditioning_embedding_out_channels=(8, 16))


@seeded
def vae():
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(32, 32),
        norm_num_groups=8,
        sample_size=16,
    )


def tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({word: i for i, word in enumerate(words)}, [], model_max_length=12)


@seeded
def text_encoder(projection=False, activation="quick_gelu"):
    config = CLIPTextConfig(
        vocab_size=54,
        bos_token_id=52,
        eos_token_id=53,
        pad_token_id=53,
        max_position_embeddings=12,
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=2,
        hidden_act=activation,
    )
    return (CLIPTextModelWithProjection if projection else CLIPTextModel)(config)


def pipeline(family="sd15", task="text", device="cpu", dtype=torch.float32):
    """Return a new pipeline. Two that are built alike have equal weights."""
    parts = {
        "unet": unet(family, 9 if task == "inpaint" else 4),
        "vae": vae(),
        "tokenizer": tokenizer(),
        "text_encoder": text_encoder(activation="gelu" if family == "sd2" else "quick_gelu"),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    }
    if family == "sdxl":
        parts |= {"tokenizer_2": tokenizer(), "text_encoder_2": text_encoder(True, "gelu")}
        parts["scheduler"] = diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear")
    else:
        parts |= {"safety_checker": None, "feature_extractor": None}
        parts["requires_safety_checker"] = False
    if task == "controlnet":
        parts["controlnet"] = controlnet(family)
    name = f"StableDiffusion{'XL' * (family == 'sdxl')}{_TASK_NAMES[task]}Pipeline"
    pipe = getattr(diffusers, name)(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device, dtype)


def generate(pipe, prompt="a cat", steps=3, **options):
    """Return the images as a tensor, from fixed noise and the inputs that the task needs."""
    name = type(pipe).__name__
    generator = torch.Generator().manual_seed(1)
    if any(task in name for task in ("Img2Img", "Inpaint", "ControlNet")):
        options.setdefault("image", torch.rand(1, 3, 16, 16, generator=generator))
    if "Img2Img" in name or "Inpaint" in name:
        options.setdefault("strength", 0.99)
        steps += 1
    if "Inpaint" in name:
        options.setdefault("mask_image", torch.rand(1, 1, 16, 16, generator=generator).round())
    options.setdefault("output_type", "pt")
    return pipe(prompt, num_inference_steps=steps, generator=generator, **options).images
