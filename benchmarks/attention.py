"""Attention on a CUDA GPU, beside the fastest back end of torch's SDPA.

    python benchmarks/attention.py                      # the 13 diffusion shapes, fp16
    python benchmarks/attention.py --set sweep --dtype bf16
    python benchmarks/attention.py --kernels triton     # as on a machine without nvcc

Inputs are [B, S, H, D] in memory, as a model's projections leave them. Times are medians under
CUDA-graph replay. The floor is the larger of FLOPs and bytes over the card's ceilings.
"""

import argparse
import math
import statistics
import warnings
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import opbuild

if __package__:
    from .timing import device_us, host_seconds, take_turns
else:
    from timing import device_us, host_seconds, take_turns

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Measured on an H100 80GB HBM3 with a large 16-bit matrix product and a large copy.
TFLOPS, TERABYTES = 798.0, 3.0


class Shape(NamedTuple):
    use: str
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: bool = False
    kv_heads: int | None = None
    mask: str | None = None  # "padding": bool [B, 1, 1, Skv]; "bias": additive [1, H, Sq, Skv]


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
SETS = {"main": SHAPES, "sweep": SWEEP, "other": OTHER}


@dataclass
class Result:
    shape: Shape
    kernel: str
    ours_us: float
    peer: str
    peer_us: float
    floor_us: float
    error: float
    peer_error: float

    @property
    def ratio(self):
        return self.peer_us / self.ours_us


def inputs(shape, dtype=torch.float16, device="cuda"):
    """The arguments of attention for a shape: q, k, v, mask and causal."""

    def tensor(length, heads):
        size = (shape.batch, length, heads, shape.head_dim)
        return torch.randn(size, dtype=dtype, device=device).transpose(1, 2)

    mask = None
    if shape.mask == "padding":
        lengths = torch.randint(shape.kv_len // 2, shape.kv_len + 1, (shape.batch, 1, 1, 1))
        mask = (torch.arange(shape.kv_len) < lengths).to(device)
    elif shape.mask == "bias":
        mask = torch.randn(1, shape.heads, shape.q_len, shape.kv_len, dtype=dtype, device=device)
    k, v = (tensor(shape.kv_len, shape.kv_heads or shape.heads) for _ in range(2))
    return tensor(shape.q_len, shape.heads), k, v, mask, shape.causal


def sdpa(q, k, v, mask=None, causal=False):
    grouped = q.size(1) != k.size(1)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def usable_backends(*arguments):
    """The back ends of SDPA that take these arguments. It also warms them up."""
    usable = []
    for name, backend in BACKENDS.items():
        try:
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                sdpa(*arguments)
        except RuntimeError:
            continue
        usable.append(name)
    return usable


def best_sdpa_us(*arguments, timer=device_us):
    """The time and the name of SDPA's fastest back end."""
    times = []
    for name in usable_backends(*arguments):
        with sdpa_kernel(BACKENDS[name]):
            times.append((timer(lambda: sdpa(*arguments)), name))
    return min(times) if times else (timer(lambda: sdpa(*arguments)), "math")


def relative_error(out, q, k, v, mask=None, causal=False):
    """The norm of the error against float64 over the result's, on up to 256 spread-out queries."""
    rows = torch.linspace(0, q.size(2) - 1, min(q.size(2), 256), device=q.device).long()
    k, v = (t.double().repeat_interleave(q.size(1) // t.size(1), dim=1) for t in (k, v))
    scores = q[:, :, rows].double() @ k.mT / math.sqrt(q.size(3))
    if mask is not None:
        mask = mask.expand(*q.shape[:3], k.size(2))[:, :, rows]
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(torch.arange(k.size(2), device=q.device) <= rows[:, None], -math.inf)
    exact = scores.softmax(-1) @ v
    return ((out[:, :, rows].double() - exact).norm() / exact.norm()).item()


def floor_us(shape, dtype=torch.float16, tflops=TFLOPS, terabytes=TERABYTES):
    pairs = shape.q_len * shape.kv_len * (0.5 if shape.causal else 1)
    flops = 4 * shape.batch * shape.heads * pairs * shape.head_dim
    rows = shape.heads * shape.q_len + (shape.kv_heads or shape.heads) * shape.kv_len
    size = 2 * shape.batch * rows * shape.head_dim * dtype.itemsize
    return max(flops / tflops, size / terabytes) / 1e6


def measure(op, shape, dtype=torch.float16, timer=device_us, ceilings=(TFLOPS, TERABYTES)):
    arguments = inputs(shape, dtype)
    error = relative_error(op.attention(*arguments), *arguments)
    peer_us, peer = best_sdpa_us(*arguments, timer=timer)
    with sdpa_kernel(BACKENDS.get(peer, SDPBackend.MATH)):
        peer_error = relative_error(sdpa(*arguments), *arguments)
    ours_us = timer(lambda: op.attention(*arguments))
    floor = floor_us(shape, dtype, *ceilings)
    kernel = op.kernel_name(*arguments)
    return Result(shape, kernel, ours_us, peer, peer_us, floor, error, peer_error)


def host_us(op, shape=SHAPES[11], dtype=torch.float16):
    """Host time of an eager call, ours and SDPA's with its own choice of back end."""
    q, k, v, _, _ = inputs(shape, dtype)
    calls = [partial(call, q, k, v) for call in (op.attention, scaled_dot_product_attention)]
    return tuple(1e6 * statistics.median(t) for t in take_turns(calls, 15, watch=host_seconds))


def table(results):
    lines = [
        "| Use | B, H, Sq, Skv, D | Kernel | Ours µs | Best SDPA µs | Speed-up | Over the floor "
        "| Error over SDPA's |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for r in results:
        lines.append(
            f"| {r.shape.use} | {', '.join(map(str, r.shape[1:6]))} | {r.kernel} | {r.ours_us:.1f} "
            f"| {r.peer_us:.1f} ({r.peer}) | {r.ratio:.2f}× | {r.ours_us / r.floor_us:.1f}× "
            f"| {r.error / r.peer_error:.2f} |"
        )
    ratios = [r.ratio for r in results]
    lines.append(
        f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×."
    )
    # SDPA's fast back ends refuse the VAE's head size, which flatters the mean.
    others = [r.ratio for r in results if not r.shape.use.startswith("VAE")]
    if 0 < len(others) < len(ratios):
        lines.append(f"Without the VAE shapes, {statistics.geometric_mean(others):.2f}×.")
    return "\n".join(lines)


def load(kernels="all"):
    if kernels == "all":
        return opbuild.load_op("attention")
    from opbuild.builders.cuda._triton_attention import TritonAttentionBuilder
    from opbuild.ops.attention import Attention

    return Attention("triton", TritonAttentionBuilder().load(), "cuda")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--set", nargs="+", choices=SETS, default=["main"], dest="sets")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["fp16"], dest="dtypes")
    parser.add_argument("--kernels", choices=["all", "triton"], default="all")
    parser.add_argument("--tflops", type=float, default=TFLOPS, help="the card's ceiling")
    parser.add_argument("--terabytes", type=float, default=TERABYTES, help="its bandwidth")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a CUDA GPU. For the CPU, run benchmarks/attention_cpu.py.\n")
    torch.manual_seed(0)
    op = load(options.kernels)
    ceilings = (options.tflops, options.terabytes)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in options.sets:
        by_dtype = {}
        for dtype in options.dtypes:
            by_dtype[dtype] = [measure(op, s, DTYPES[dtype], ceilings=ceilings) for s in SETS[name]]
            print(f"\n{name}, {dtype}\n\n{table(by_dtype[dtype])}", flush=True)
        if "fp16" in by_dtype and "bf16" in by_dtype:
            pairs = zip(by_dtype["bf16"], by_dtype["fp16"], strict=True)
            slower = [b.ours_us / f.ours_us for b, f in pairs]
            mean = statistics.geometric_mean(slower)
            print(f"\nbf16 takes {mean:.2f}× the time of fp16, at most {max(slower):.2f}×.")
    ours, peer = host_us(op)
    print(f"\nHost time of an eager call: {ours:.1f} µs, against SDPA's {peer:.1f} µs.")


if __name__ == "__main__":
    main()
