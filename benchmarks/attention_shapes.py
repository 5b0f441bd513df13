"""The calls that the attention benchmarks time, in sets."""

from typing import NamedTuple


class Shape(NamedTuple):
    use: str
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: bool = False
    kv_heads: int | None = None
    mask: str | range | None = None
    """Bool [B, 1, 1, Skv] for "padding" or a range of keys to hide; bool [B, 1, Sq, Skv] for
    "full"; additive [1, H, Sq, Skv] for "bias"."""
    window: int | None = None
    """The keys that a causal query sees, its own among them."""
    lengths: tuple[int, ...] | None = None
    """Of packed sequences."""
    backward: bool = False
    dtype: str | None = None
    """It overrides the command line's."""
    transposed: bool = False
    """[B, H, D, S] in memory, as a convolution leaves it."""
    spread: float = 1.0
    """The standard deviation of the logits."""

    @property
    def sizes(self):
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        notes = ["causal"] * self.causal + ["with backward"] * self.backward
        notes += [self.dtype] if self.dtype else []
        return ", ".join(map(str, [self.batch, heads, *self[3:6], *notes]))


def packed(use, lengths, heads, head_dim, **more):
    longest = max(lengths)
    return Shape(use, len(lengths), heads, longest, longest, head_dim, lengths=lengths, **more)


def with_backward(shapes):
    return [shape._replace(backward=True) for shape in shapes]


SHAPES = [
    Shape("SD 1.5 self", 2, 8, 4096, 4096, 40),
    Shape("SD 1.5 self", 2, 8, 1024, 1024, 80),
    Shape("SD 1.5 self", 2, 8, 256, 256, 160),
    Shape("SD 1.5 cross", 2, 8, 4096, 77, 40),
    Shape("SD 1.5 cross", 2, 8, 1024, 77, 80),
    Shape("SDXL self", 2, 10, 4096, 4096, 64),
    Shape("SDXL self", 2, 20, 1024, 1024, 64),
    Shape("SDXL cross", 2, 10, 4096, 77, 64),
    Shape("SDXL cross", 2, 20, 1024, 77, 64),
    Shape("VAE 512 px", 1, 1, 4096, 4096, 512),
    Shape("VAE 1024 px", 1, 1, 16384, 16384, 512),
    Shape("CLIP", 2, 12, 77, 77, 64),
    Shape("Flux", 1, 24, 4608, 4608, 128),
]

# Other resolutions, aspect ratios, batches, prompt lengths and models.
SWEEP = [
    Shape("SD 1.5 512x768 self", 2, 8, 6144, 6144, 40),
    Shape("SD 1.5 512x768 self", 2, 8, 1536, 1536, 80),
    Shape("SD 1.5 512x768 self", 2, 8, 384, 384, 160),
    Shape("SD 1.5 batch 1 self", 1, 8, 4096, 4096, 40),
    Shape("SD 1.5 batch 8 self", 8, 8, 1024, 1024, 80),
    Shape("SD 1.5 middle self", 2, 8, 64, 64, 160),
    Shape("SD 1.5 batch 8 cross", 8, 8, 4096, 77, 40),
    Shape("SD 1.5 batch 4 cross", 4, 8, 256, 77, 160),
    Shape("SD 1.5 long prompt", 2, 8, 4096, 231, 40),
    Shape("SD 1.5 long prompt", 2, 8, 1024, 154, 80),
    Shape("SD 2.1 768 px self", 2, 5, 9216, 9216, 64),
    Shape("SD 2.1 768 px self", 2, 20, 576, 576, 64),
    Shape("SDXL 832x1216 self", 2, 10, 3952, 3952, 64),
    Shape("SDXL 832x1216 self", 2, 20, 988, 988, 64),
    Shape("SDXL 832x1216 cross", 2, 20, 988, 77, 64),
    Shape("SDXL batch 8 self", 8, 20, 1024, 1024, 64),
    Shape("SDXL batch 1 cross", 1, 10, 4096, 77, 64),
    Shape("SDXL long prompt", 4, 20, 1024, 231, 64),
    Shape("VAE 512x768", 1, 1, 6144, 6144, 512),
    Shape("VAE batch 4", 4, 1, 4096, 4096, 512),
    Shape("VAE 256 px", 1, 1, 1024, 1024, 512),
    Shape("OpenCLIP bigG", 2, 20, 77, 77, 64, causal=True),
    Shape("DiT-XL 256 px", 8, 16, 256, 256, 72),
    Shape("DiT-XL 512 px", 2, 16, 1024, 1024, 72),
    Shape("PixArt self", 2, 16, 4096, 4096, 72),
    Shape("PixArt cross", 2, 16, 4096, 120, 72),
    Shape("SD 3 medium", 2, 24, 4429, 4429, 64),
    Shape("Flux 512 px", 1, 24, 1536, 1536, 128),
]

# What language models add: masks, causality, grouped heads and decoding.
OTHER = [
    Shape("Llama prefill", 1, 32, 2048, 2048, 128, causal=True, kv_heads=8),
    Shape("GPT-2 prefill", 8, 12, 1024, 1024, 64, causal=True),
    Shape("Gemma prefill", 1, 16, 2048, 2048, 256, causal=True, kv_heads=8),
    Shape("Llama decode", 1, 32, 1, 4096, 128, kv_heads=8),
    Shape("Llama decode", 16, 32, 1, 2048, 128, kv_heads=8),
    Shape("BERT padded", 16, 12, 512, 512, 64, mask="padding"),
    Shape("PixArt padded cross", 2, 16, 4096, 120, 72, mask="padding"),
    Shape("T5 bias", 2, 64, 512, 512, 64, mask="bias"),
    Shape("ViT-B", 32, 12, 197, 197, 64),
]

TRAINING = with_backward(
    [
        Shape("Llama 8B", 2, 32, 4096, 4096, 128, causal=True, kv_heads=8),
        Shape("Llama 8B, long", 1, 32, 16384, 16384, 128, causal=True, kv_heads=8),
        Shape("Flux", 1, 24, 4608, 4608, 128),
        Shape("SDXL self", 4, 10, 4096, 4096, 64),
        Shape("SD 1.5 self", 4, 8, 4096, 4096, 40),
        Shape("GPT-2", 8, 12, 1024, 1024, 64, causal=True),
        Shape("BERT", 16, 12, 512, 512, 64),
        Shape("ViT-B", 64, 12, 197, 197, 64),
        Shape("Llama 1B", 2, 32, 2048, 2048, 64, causal=True, kv_heads=8),
        Shape("DiT-XL 256 px", 32, 16, 256, 256, 72),
    ]
)

KEYS_MASKED = [
    Shape("Padding at the end", 1, 24, 4352, 4352, 128, mask=range(4200, 4352)),
    Shape("Qwen-Image, padding inside", 1, 24, 4224, 4224, 128, mask=range(100, 128)),
    Shape("SD 3, padding inside", 2, 24, 4429, 4429, 64, mask=range(4110, 4173)),
    Shape("BERT padded", 16, 12, 512, 512, 64, mask="padding"),
    Shape("PixArt padded cross", 2, 16, 4096, 120, 72, mask="padding"),
]

WINDOW = [
    Shape("Window of 1,024", 1, 32, 8192, 8192, 128, causal=True, window=1024),
    Shape("Mistral, 4,096", 1, 32, 16384, 16384, 128, causal=True, kv_heads=8, window=4096),
    Shape("gpt-oss, 128", 1, 64, 8192, 8192, 64, causal=True, kv_heads=8, window=128),
]
WINDOW += with_backward(WINDOW[:1])

DOCUMENTS = (1187, 4096, 312, 2650, 97, 803, 3391, 45, 1530, 611, 1662)
SENTENCES = tuple(20 + 151 * n % 493 for n in range(64))
PACKED = [
    packed("Documents", DOCUMENTS, 32, 128, causal=True, kv_heads=8),
    packed("Sentences", SENTENCES, 12, 64),
]
PACKED += with_backward(PACKED)

# Calls that are easy to be slow at.
AWKWARD = [
    Shape("VAE 1024 px", 1, 1, 16384, 16384, 512, dtype="fp32"),
    Shape("Gemma 7B prefill", 1, 16, 2048, 2048, 256, causal=True, dtype="fp32"),
    Shape("SD 1.5 self", 2, 8, 256, 256, 160, dtype="fp32"),
    Shape("Ragged full mask", 2, 16, 1001, 1001, 64, mask="full"),
    Shape("Ragged full mask", 1, 24, 2077, 2077, 128, mask="full"),
    Shape("Ragged bias", 8, 12, 577, 577, 64, mask="bias"),
    Shape("Last stride not 1", 2, 10, 4096, 4096, 64, transposed=True),
    Shape("Batched decoding", 16, 32, 1, 8192, 128, kv_heads=8),
    Shape("Batched decoding", 16, 32, 1, 2048, 128, kv_heads=8),
    Shape("Widely spread logits", 2, 10, 4096, 4096, 64, spread=16.0),
    Shape("Widely spread logits", 1, 24, 4608, 4608, 128, spread=16.0),
]

SPREAD = [
    SHAPES[index]._replace(use=f"Logits of deviation {spread}", spread=spread)
    for index in (0, 5, 12)
    for spread in (4, 8, 16)
]

SETS = {
    "main": SHAPES,
    "sweep": SWEEP,
    "other": OTHER,
    "training": TRAINING,
    "keys": KEYS_MASKED,
    "window": WINDOW,
    "packed": PACKED,
    "awkward": AWKWARD,
    "spread": SPREAD,
}
