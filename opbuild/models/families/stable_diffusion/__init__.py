"""The UNet, ControlNet and VAE of SD 1.5, SD 2 and SDXL."""

from functools import partial

from opbuild.models.families.family import Block, Family, Model
from opbuild.models.families.stable_diffusion import batching, images, timestep
from opbuild.models.families.stable_diffusion import convolutional as conv
from opbuild.models.families.stable_diffusion import transformer as attn
from opbuild.models.fused import layers

_UNET = "diffusers.models.unets.unet_2d_condition.UNet2DConditionModel"
_CONTROLNET = "diffusers.models.controlnets.controlnet.ControlNet"
_VAE = "diffusers.models.autoencoders.autoencoder_kl.AutoencoderKL"
_BLOCKS = "diffusers.models.unets.unet_2d_blocks"

_image_block = partial(Block, makes_images=True)
_LAYERS = {
    layers.CONV: _image_block("convolution", layers.lone_conv),
    layers.GROUP_NORM: _image_block("group norm", layers.lone_group_norm),
}
_denoiser = partial(Block, "batched time and prompt projections", batching.batched_model)
_vae_half = partial(
    _image_block,
    children="conv_in down_blocks mid_block up_blocks conv_norm_out conv_act conv_out",
    returns_row_major=True,
)

FAMILY = Family(
    models={
        _UNET: Model(adapt=timestep.as_input),
        f"{_CONTROLNET}Model": Model(adapt=timestep.as_input),
        # Tiling, slicing and sampling stay outside the graphs, and all tiles of a size share one.
        _VAE: Model(graphed=("encoder", "decoder")),
        # This one rounds a float timestep.
        "diffusers.models.unets.unet_2d.UNet2DModel": Model(
            None, partial(timestep.as_input, floats=False)
        ),
    },
    blocks={
        _UNET: _denoiser(layers=_LAYERS, returns_row_major=True),
        f"{_CONTROLNET}Model": _denoiser(layers=_LAYERS),
        f"{_CONTROLNET}ConditioningEmbedding": Block(layers=_LAYERS),
        "diffusers.models.controlnets.multicontrolnet.MultiControlNetModel": Block(),
        _VAE: Block(layers=_LAYERS),
        "diffusers.models.autoencoders.vae.Encoder": _vae_half("VAE encoder", conv.encoder),
        "diffusers.models.autoencoders.vae.Decoder": _vae_half("VAE decoder", conv.decoder),
        f"{_BLOCKS}.DownBlock2D": Block(),
        f"{_BLOCKS}.CrossAttnDownBlock2D": Block(),
        f"{_BLOCKS}.UNetMidBlock2D": Block(),
        f"{_BLOCKS}.UNetMidBlock2DCrossAttn": Block(),
        f"{_BLOCKS}.DownEncoderBlock2D": Block(),
        f"{_BLOCKS}.UpDecoderBlock2D": Block(),
        f"{_BLOCKS}.UpBlock2D": _image_block("up block", conv.up_block, "resnets upsamplers"),
        f"{_BLOCKS}.CrossAttnUpBlock2D": _image_block(
            "up block", conv.cross_attention_up_block, "resnets attentions upsamplers"
        ),
        batching.RESNET: _image_block(
            "resnet",
            conv.resnet,
            "norm1 conv1 time_emb_proj norm2 dropout conv2 nonlinearity upsample downsample "
            "conv_shortcut",
            conv.resnet_objection,
        ),
        "diffusers.models.upsampling.Upsample2D": _image_block(
            "upsampler", conv.upsample, "norm conv Conv2d_0", conv.resampler_objection
        ),
        "diffusers.models.downsampling.Downsample2D": _image_block(
            "downsampler", conv.downsample, "norm conv Conv2d_0", conv.resampler_objection
        ),
        "diffusers.models.embeddings.Timesteps": Block("time embedding", conv.timesteps, ""),
        "diffusers.models.embeddings.TimestepEmbedding": Block(
            "time embedding", conv.time_embedding, "linear_1 cond_proj act linear_2 post_act"
        ),
        "diffusers.models.transformers.transformer_2d.Transformer2DModel": _image_block(
            "spatial transformer",
            attn.spatial_transformer,
            "norm proj_in transformer_blocks proj_out",
            attn.spatial_transformer_objection,
        ),
        "diffusers.models.attention.BasicTransformerBlock": Block(
            "transformer block",
            attn.transformer_block,
            "norm1 attn1 norm2 attn2 norm3 ff fuser",
            attn.transformer_block_objection,
        ),
        batching.ATTENTION: Block(
            "attention",
            attn.attention,
            "group_norm to_q to_k to_v to_out to_qkv to_kv processor",
            attn.attention_objection,
            head_size=lambda block: block.inner_dim // block.heads,
        ),
        "diffusers.models.attention.FeedForward": Block(
            "feed-forward", attn.feed_forward, "net", attn.feed_forward_objection
        ),
    },
    image_slots=images.SLOTS,
    output_slots=("conv_out", "quant_conv", "post_quant_conv"),
)
