"""Random LoRA and IP-Adapter weights, in the formats that the pipelines load."""

import torch

RANK = 2


def lora(pipe, seed):
    """Return a LoRA for the attention, feed-forward and convolution layers of UNet and CLIP."""
    generator = torch.Generator().manual_seed(seed)
    targets = ("to_q", "to_v", "to_out.0", "ff.net.0.proj", "conv1", "time_emb_proj")
    targets += ("q_proj", "v_proj", "fc1")
    weights = {}
    for part in ("unet", "text_encoder"):
        for name, layer in getattr(pipe, part).named_modules():
            if name.endswith(targets):
                outputs, inputs, *kernel = layer.weight.shape
                shapes = {"A": (RANK, inputs, *kernel), "B": (outputs, RANK, *[1] * len(kernel))}
                for half, shape in shapes.items():
                    value = 0.15 * torch.randn(shape, generator=generator)
                    weights[f"{part}.{name}.lora_{half}.weight"] = value
    return weights


def ip_adapter(unet, image_width):
    generator = torch.Generator().manual_seed(5)
    width = unet.config.cross_attention_dim

    def noise(*shape):
        return 0.3 * torch.randn(shape, generator=generator)

    projection = {"proj.weight": noise(4 * width, image_width), "proj.bias": noise(4 * width)}
    projection |= {"norm.weight": 1 + noise(width), "norm.bias": noise(width)}
    layers = [name for name in unet.attn_processors if name.endswith("attn2.processor")]
    weights = {}
    for index, name in enumerate(layers):
        inner = unet.get_submodule(name.removesuffix(".processor")).inner_dim
        for kind in "kv":
            weights[f"{2 * index + 1}.to_{kind}_ip.weight"] = noise(inner, width)
    return {"image_proj": projection, "ip_adapter": weights}
