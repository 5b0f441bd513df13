"""Pipelines around the tiny transformers. Prompts come as embeddings, so there is no T5 or Qwen."""

import diffusers
import torch
import transformers

from tests.models.families.dit.models import TEXT, config, transformer
from tests.models.families.test_results import noise
from tests.models.pipelines import seeded

_NAMES = {"flux": "Flux", "sd3": "StableDiffusion3", "wan": "Wan", "qwen": "QwenImage"}
_ENCODERS = {
    "flux": "text_encoder tokenizer text_encoder_2 tokenizer_2",
    "sd3": "text_encoder tokenizer text_encoder_2 tokenizer_2 text_encoder_3 tokenizer_3",
    "wan": "text_encoder tokenizer",
    "qwen": "text_encoder tokenizer",
}
_WAN_TASKS = {
    "ImageToVideo": {"in_channels": 12, "image_dim": 8, "added_kv_proj_dim": 32},
    "VACE": {"cls": "WanVACETransformer3DModel", "vace_layers": (0, 1), "vace_in_channels": 72},
}


@seeded
def vae(family):
    if family in ("flux", "sd3"):
        return diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            block_out_channels=(16, 16),
            norm_num_groups=4,
            sample_size=16,
            shift_factor=0.1,
        )
    cls = diffusers.AutoencoderKLWan if family == "wan" else diffusers.AutoencoderKLQwenImage
    sizes = {"dim_mult": [1] * 4} if family == "wan" else {"dim_mult": [1, 1]}
    sizes |= {} if family == "wan" else {"temperal_downsample": [False]}
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return cls(base_dim=8, z_dim=4, num_res_blocks=1, **sizes, **statistics)


@seeded
def controlnet(family):
    name = {"flux": "Flux", "sd3": "SD3", "qwen": "QwenImage"}[family]
    return getattr(diffusers, f"{name}ControlNetModel")(**config(family) | {"num_layers": 2})


@seeded
def image_encoder():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes, **layers))


def pipeline(family, task="", device="cpu"):
    """Return a new pipeline. `task` is the word that its class has in its name."""
    parts = dict.fromkeys(_ENCODERS[family].split()) | {
        "transformer": transformer(family, **_WAN_TASKS.get(task, {})),
        "vae": vae(family),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
    }
    if task == "ImageToVideo":
        parts["image_encoder"] = image_encoder()
        parts["image_processor"] = transformers.CLIPImageProcessor(
            size=8, crop_size=8, do_rescale=False
        )
    if task == "ControlNet":
        parts["controlnet"] = controlnet(family)
    pipe = getattr(diffusers, f"{_NAMES[family]}{task}Pipeline")(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def generate(pipe, family, task="", steps=3, batch=1, length=5, **options):
    """Return the images or frames, from fixed noise and the inputs that the task needs."""
    device, side = pipe._execution_device, 32 if family == "wan" else 16
    length = 512 if task == "ImageToVideo" else length
    given = {"height": side, "width": side, "prompt_embeds": noise(batch, length, TEXT)}
    if family != "flux":
        given["negative_prompt_embeds"] = -noise(batch, length, TEXT)
    if family in ("flux", "sd3"):
        given["pooled_prompt_embeds"] = noise(batch, TEXT)
    if family == "sd3":
        given["negative_pooled_prompt_embeds"] = -noise(batch, TEXT)
    if family == "wan":
        given["num_frames"] = 5
    if family == "qwen":
        mask = torch.arange(length).expand(batch, -1)
        given["prompt_embeds_mask"] = (mask < length - 1).long()
        given["negative_prompt_embeds_mask"] = (mask < 2).long()
    given = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in given.items()}
    picture = noise(1, 3, side, side).sigmoid()
    given |= {
        "ControlNet": {"control_image": picture},
        "Kontext": {"image": picture, "max_area": side * side, "_auto_resize": False},
        "ImageToVideo": {
            "image": picture,
        },
    }.get(task, {})
    generator = torch.manual_seed(1)  # SD 3 encodes a control image with the global one.
    options = given | {"output_type": "pt"} | options
    return pipe(num_inference_steps=steps, generator=generator, return_dict=False, **options)[0]


def lora(pipe, seed):
    """Return a LoRA for every linear layer of the blocks, as the pipelines load one."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, layer in pipe.transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and "blocks" in name:
            for half, shape in {"A": (2, layer.in_features), "B": (layer.out_features, 2)}.items():
                value = 0.2 * torch.randn(shape, generator=generator)
                weights[f"transformer.{name}.lora_{half}.weight"] = value
    return weights
