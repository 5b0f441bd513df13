"""Attention on the CPU beside torch's scaled_dot_product_attention: speed, error, extra memory.

python benchmarks/attention_cpu.py [--dtype float32] [--threads N] [--only speed|training|memory]
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from rich.console import Console
from rich.table import Table

import opbuild
from opbuild.accelerators.cpu import CpuAccelerator

if __package__:
    from .attention_peers import sdpa
    from .attention_shapes import SHAPES
    from .timing import take_turns
else:
    from attention_peers import sdpa
    from attention_shapes import SHAPES
    from timing import take_turns


@dataclass(frozen=True)
class Shape:
    use: str
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    kv_heads: int | None = None
    causal: bool = False
    padded: bool = False
    backward: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        return f"{self.batch}, {heads}, {self.q_len}, {self.kv_len}, {self.head_dim}"


DIFFUSION = [Shape(s.use, s.batch, s.heads, s.q_len, s.kv_len, s.head_dim) for s in SHAPES]
LANGUAGE = [
    Shape("ViT", 8, 12, 197, 197, 64),
    Shape("BERT, padded", 8, 12, 512, 512, 64, padded=True),
    Shape("GPT-2 prompt", 1, 12, 1024, 1024, 64, causal=True),
    Shape("Llama prompt", 1, 32, 1024, 1024, 128, kv_heads=8, causal=True),
    Shape("GPT-2 decode", 1, 12, 1, 1024, 64),
    Shape("GPT-2 decode, padded", 16, 12, 1, 1024, 64, padded=True),
    Shape("Llama decode", 1, 32, 1, 8192, 128, kv_heads=8),
    Shape("Multi-query decode", 1, 32, 1, 8192, 128, kv_heads=1),
]
TRAINING = [
    replace(shape, backward=True)
    for shape in (
        *LANGUAGE[:4],
        Shape("SD 1.5 self", 2, 8, 1024, 1024, 80),
        Shape("SDXL self", 2, 20, 1024, 1024, 64),
        Shape("SDXL cross", 2, 10, 4096, 77, 64),
        Shape("VAE 256 px", 1, 1, 1024, 1024, 512),
        Shape("CLIP", 2, 12, 77, 77, 64),
    )
]


def load_ours() -> Callable[..., torch.Tensor]:
    opbuild.set_accelerator(CpuAccelerator())
    return opbuild.load_op("attention").attention


def arguments(shape: Shape, dtype: torch.dtype) -> tuple:
    """Tensors as a model has them: [B, S, H, D] from a projection, [B, H, S, D] from a KV cache."""
    torch.manual_seed(0)

    def tensor(heads: int, length: int) -> torch.Tensor:
        x = torch.randn(shape.batch, length, heads, shape.head_dim, dtype=dtype).transpose(1, 2)
        return x.contiguous() if shape.q_len == 1 else x

    k, v = (tensor(shape.kv_heads or shape.heads, shape.kv_len) for _ in "kv")
    mask = None
    if shape.padded:
        lengths = torch.linspace(shape.kv_len, shape.kv_len / 2, shape.batch)
        mask = torch.arange(shape.kv_len) < lengths.view(-1, 1, 1, 1)
    return tensor(shape.heads, shape.q_len), k, v, mask, shape.causal


def with_gradients(attend: Callable, *args: object) -> torch.Tensor:
    """A forward and a backward. It gives dq."""
    leaves = [t.detach().requires_grad_() for t in args[:3]]
    return torch.autograd.grad(attend(*leaves, *args[3:]), leaves, args[0])[0]


def errors(calls: Sequence[Callable], args: tuple) -> list[float]:
    """Each call's relative error against float64, over the first 256 queries. torch's is first."""
    q, k, v, mask, causal = args
    q = q[:, :, :256]
    exact = calls[0](q.double(), k.double(), v.double(), mask, causal)
    return [float((call(q, k, v, mask, causal) - exact).norm() / exact.norm()) for call in calls]


def speed_table(title: str, shapes: Sequence[Shape], dtype: torch.dtype, seconds: float) -> Table:
    table = Table("Use", "B, H, Sq, Skv, D", "torch ms", "ours ms", "Speed-up", "Error / torch's")
    both, ratios = (sdpa, load_ours()), []
    for shape in shapes:
        calls = [partial(with_gradients, call) for call in both] if shape.backward else both
        args = arguments(shape, dtype)
        their_error, our_error = errors(calls, args)
        theirs, ours = map(min, take_turns([partial(c, *args) for c in calls], 2, seconds))
        ratios.append(theirs / ours)
        figures = f"{theirs * 1e3:.2f} {ours * 1e3:.2f} {ratios[-1]:.2f}×".split()
        table.add_row(shape.use, str(shape), *figures, f"{our_error / their_error:.2f}")
    table.title = f"{title}, {dtype}, {torch.get_num_threads()} threads"
    table.caption = f"geometric mean {geometric_mean(ratios):.2f}×"
    return table


def _kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def extra_megabytes(who: str, length: int, dtype: torch.dtype, threads: int) -> float:
    """How far one call raises the process's peak resident memory, less its result."""
    torch.set_num_threads(threads)
    call = load_ours() if who == "ours" else sdpa
    call(*arguments(Shape("warm-up", 1, threads, 64, 64, 64), dtype))
    args = arguments(Shape("memory", 1, 2, length, length, 64), dtype)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _kilobytes("VmRSS")
    out = call(*args)
    return ((_kilobytes("VmHWM") - before) * 1024 - out.nbytes) / 2**20


def memory_table(dtype: torch.dtype) -> Table:
    table = Table("Length", "The scores would take", "torch", "ours")
    table.title = "Memory beyond the inputs and the result, in MiB: 2 heads of size 64"
    # A new process for each figure, so that no call reuses what an earlier one freed.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for length in (1024, 4096, 16384, 32768):
            jobs = [(who, length, dtype, torch.get_num_threads()) for who in ("torch", "ours")]
            extras = (f"{max(pool.apply(extra_megabytes, job), 0):.1f}" for job in jobs)
            table.add_row(str(length), f"{2 * length**2 * 4 / 2**20:.0f}", *extras)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=1.0, help="least time for each shape")
    parser.add_argument("--only", choices=["speed", "training", "memory"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    dtype, console = getattr(torch, options.dtype), Console(width=110)
    if options.only in (None, "speed"):
        console.print(speed_table("Diffusion", DIFFUSION, dtype, options.seconds))
        console.print(speed_table("Language and vision", LANGUAGE, dtype, options.seconds))
    if options.only in (None, "training"):
        console.print(speed_table("Forward and backward", TRAINING, dtype, options.seconds))
    if options.only in (None, "memory"):
        console.print(memory_table(dtype))


if __name__ == "__main__":
    main()
