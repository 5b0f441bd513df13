"""Digests of the libraries' code that the fused forwards have been checked against.

`python -m tests.models.fused.check_release` checks the installed versions and adds theirs.
"""

CHECKED = {
    "AdaLayerNormZero": "c57a5f212990",
    "AdaLayerNormZeroSingle": "647476bda70a",
    "Attention": "10493d3836c7 e00225e6896f 2c24ccbec86f 62c1ae32bf9a",
    "BasicTransformerBlock": "fdceb801db4a 327a1ea9d81e",
    "CLIPAttention": "d8c757190c38 14c023319bd9 9b264eef21a1 e7b392b99e1b f095b1716528 "
    "0cb3a23ddada 7925980feadc ab6268d638f3 7ad7450bb187 52ab9325113a "
    "a0251a8266c1 104170a50ca4 e0e52de8f40a 4859f7484365",
    "CLIPEncoderLayer": "e80cb9c9ac99 f8a3cad1a11d b51dbefdc6c0",
    "CLIPTextModel": "23d4dbbcd9d8 39a37a33e03e 8aa40d12ff48 877c1c11c533",
    "CLIPTextTransformer": "d16fb260ffd1 b5d4522e9999 b550ee17de8a 3e7d7053d7ff",
    "CrossAttnUpBlock2D": "0820f2f12c2d c166f8441391",
    "Decoder": "df6b0a1362a0 148ffff6e897",
    "Downsample2D": "fe52426ce6c1",
    "Encoder": "78a2af89c8c3",
    "FP32LayerNorm": "3b4cad059a02",
    "FeedForward": "6d3adaf41d9c 985bdf3c00fd 18daceea8a73 159c9031bda0",
    "FluxAttention": "35f3884b3f93",
    "FluxPosEmbed": "ab61d1488b78",
    "FluxSingleTransformerBlock": "ba55dc868e0d",
    "FluxTransformerBlock": "0df6c470c155",
    "GELUActivation": "f3509e475c02",
    "JointTransformerBlock": "c0d50089f32b",
    "Linear": "0d80fcabe6b7",
    "QuickGELUActivation": "17de89f0ed6c",
    "QwenImageTransformerBlock": "36992dab02cc",
    "RMSNorm": "b9dbb74ca151",
    "ResnetBlock2D": "06133b32b34f 47f4c15f8b9e",
    "SD35AdaLayerNormZeroX": "8d22744437fa",
    "SiLUActivation": "25307dd2d337",
    "TimestepEmbedding": "c50e880be9f9 44984cf48c09",
    "Timesteps": "96c462935053",
    "Transformer2DModel": "2876f02ade0d 8c07424ba254 b909c4060ee3",
    "UpBlock2D": "f9daabbe077d def0a4935fe5",
    "Upsample2D": "127f30c2e28c 7bc6c3be4430 a4f7e121dee6",
    "WanAttention": "aabd31b3a5d6",
    "WanTransformerBlock": "c71f760773aa",
}
