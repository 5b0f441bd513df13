"""The real architectures that the model benchmarks time. Their weights are random."""

import string

import torch

TITLES = {
    "sd15_unet": "SD 1.5 UNet step",
    "sdxl_unet": "SDXL UNet step",
    "vae": "VAE decode, 512 px",
    "clip": "CLIP-L text",
    "pipeline": "SD 1.5, 512 px, 25 steps",
}
_SDXL = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def _construct(name, tiny):
    if name == "clip":
        from transformers import CLIPTextConfig, CLIPTextModel

        config = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        return CLIPTextModel(CLIPTextConfig(**config, num_hidden_layers=1 if tiny else 12))
    from diffusers import AutoencoderKL, UNet2DConditionModel

    if name == "vae":
        widths = (32, 32) if tiny else (128, 256, 512, 512)
        return AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * len(widths),
            up_block_types=("UpDecoderBlock2D",) * len(widths),
            block_out_channels=widths,
            layers_per_block=1 if tiny else 2,
            sample_size=16 if tiny else 512,
        )
    config = _SDXL if name == "sdxl_unet" else {"sample_size": 64, "cross_attention_dim": 768}
    if tiny:
        config = config | {
            "sample_size": 8,
            "block_out_channels": (64,),
            "down_block_types": ("DownBlock2D",),
            "up_block_types": ("UpBlock2D",),
            "layers_per_block": 1,
            "transformer_layers_per_block": 1,
            "attention_head_dim": 2,
        }
    return UNet2DConditionModel(**config)


def _pipeline(device, dtype, tiny):
    from diffusers import DDIMScheduler, StableDiffusionPipeline
    from transformers import CLIPTokenizer

    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
    )
    pipe = StableDiffusionPipeline(
        vae=build("vae", device, dtype, tiny),
        text_encoder=build("clip", device, dtype, tiny),
        tokenizer=CLIPTokenizer({word: i for i, word in enumerate(words)}, [], model_max_length=77),
        unet=build("sd15_unet", device, dtype, tiny),
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def build(name, device="cuda", dtype=torch.float16, tiny=False):
    """Return one of `TITLES`, always with the same weights. `tiny` is for trying a script out."""
    if name == "pipeline":
        return _pipeline(device, dtype, tiny)
    torch.manual_seed(0)
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float16)  # Every dtype gets the same values, in half the memory.
    try:
        with torch.device(device):
            model = _construct(name, tiny)
    finally:
        torch.set_default_dtype(before)
    return torch.nn.Module.to(model, dtype).eval().requires_grad_(False)


def example_inputs(name, device="cuda", dtype=torch.float16, size=None, tiny=False):
    """Return the arguments of `run`. `size` is the latents' side or (height, width)."""
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        # Rounded first, so that every dtype gets the same values.
        return torch.randn(*shape, generator=generator).half().to(device, dtype)

    size = size or (8 if tiny else 128 if name == "sdxl_unet" else 64)
    height, width = (size, size) if isinstance(size, int) else size
    if name == "clip":
        return {"input_ids": torch.randint(49406, (1, 77), generator=generator).to(device)}
    if name == "vae":
        return {"z": noise(1, 4, height, width)}
    if name == "pipeline":
        scale = 2 if tiny else 8
        return {
            "prompt": "a photograph of an astronaut riding a horse",
            "height": scale * height,
            "width": scale * width,
            "latents": noise(1, 4, height, width),
            "num_inference_steps": 4 if tiny else 25,
            "output_type": "pt",
        }
    inputs = {
        "sample": noise(2, 4, height, width),
        "timestep": torch.tensor(500, device=device),
        "encoder_hidden_states": noise(2, 77, 2048 if name == "sdxl_unet" else 768),
    }
    if name == "sdxl_unet":
        inputs["added_cond_kwargs"] = {"text_embeds": noise(2, 1280), "time_ids": noise(2, 6)}
    return inputs


def run(name, model, inputs):
    """Call the model as a pipeline does, and return its main tensor."""
    return (model.decode if name == "vae" else model)(**inputs, return_dict=False)[0]
