"""Builds the kernels for this machine's accelerator, checks them against torch and times them.

Run it twice: the second run finds every build in the cache.
"""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table

import opbuild


@dataclass(frozen=True)
class Case:
    """`ours(op, *inputs)` should give what `theirs(*inputs)` gives."""

    op: str
    about: str
    inputs: tuple[torch.Tensor, ...]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


def cases(device: str, dtype: torch.dtype) -> Iterator[Case]:
    random = partial(torch.randn, device=device, dtype=dtype)
    side = 32 if device == "cpu" else 64  # Of a latent image.

    def heads(count: int, length: int, size: int) -> torch.Tensor:
        return random(2, length, count, size).transpose(1, 2)

    for about, q, (k, v) in (
        ("self-attention", heads(10, side**2, 64), [heads(10, side**2, 64) for _ in "kv"]),
        ("cross-attention", heads(10, side**2, 64), [heads(10, 77, 64) for _ in "kv"]),
        ("grouped decoding", heads(32, 1, 128), [random(2, 8, 2048, 128) for _ in "kv"]),
    ):
        sdpa = partial(F.scaled_dot_product_attention, enable_gqa=q.size(1) != k.size(1))
        yield Case("attention", about, (q, k, v), lambda op, *qkv: op.attention(*qkv), sdpa)

    image = random(2, 320, side, side).to(memory_format=torch.channels_last)
    yield Case(
        "spatial_inference",
        "GroupNorm, SiLU",
        (image, random(320), random(320)),
        lambda op, x, weight, bias: op.group_norm(x, 32, weight, bias, silu=True),
        lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias)),
    )
    yield Case(
        "spatial_inference",
        "GEGLU",
        (random(2, side**2, 2560),),
        lambda op, x: op.geglu(x),
        lambda x: x[..., :1280] * F.gelu(x[..., 1280:]),
    )
    yield Case(
        "inference",
        "int8 weights",
        (torch.randint(-127, 128, (2048, 2048), device=device, dtype=torch.int8), random(2048)),
        lambda op, weight, absmax: op.dequantize(weight, absmax),
        lambda weight, absmax: weight * (absmax / 127),
    )
    yield kv_cache_case(heads(8, 1024, 128), heads(8, 1024, 128))


def kv_cache_case(key: torch.Tensor, value: torch.Tensor) -> Case:
    batch, heads, tokens, size = key.shape

    @cache
    def our_cache(op: Any) -> Any:
        sizes = {"batch": batch, "heads": heads, "max_tokens": tokens, "head_size": size}
        return op.kv_cache(layers=1, **sizes, dtype=key.dtype, device=key.device)

    their_cache = cache(lambda dtype: key.new_empty(2, *key.shape, dtype=dtype).unbind())
    return Case(
        "workspace",
        "KV cache append",
        (key, value),
        lambda op, k, v: our_cache(op).append(0, k, v, end=tokens),
        lambda k, v: (their_cache(k.dtype)[0].copy_(k), their_cache(k.dtype)[1].copy_(v)),
    )


class CompileCounter(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.getMessage().startswith("compiled ")
        if record.levelno >= logging.WARNING:
            print(record.getMessage(), file=sys.stderr)


def relative_error(case: Case, result: Any) -> float:
    """The distance from what torch gives in float64."""
    exact = case.theirs(*(x.double() if x.is_floating_point() else x for x in case.inputs))
    if isinstance(exact, tuple):
        result, exact = torch.stack(result), torch.stack(exact)
    return float((result - exact).norm() / exact.norm())


def seconds_per_call(*calls: Callable[[], object]) -> list[float]:
    """The best of several turns, host time included."""
    accelerator = opbuild.get_accelerator()
    repeats = 1 if accelerator.is_synchronized_device() else 20
    best = [math.inf] * len(calls)
    for _ in range(7):
        for i, call in enumerate(calls):
            accelerator.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            accelerator.synchronize()
            best[i] = min(best[i], (time.perf_counter() - start) / repeats)
    return best


def main() -> int:
    console, compiles = Console(highlight=False, markup=False), CompileCounter()
    if not console.is_terminal:
        console.width = 120
    logging.getLogger("opbuild").addHandler(compiles)
    logging.getLogger("opbuild").setLevel(logging.INFO)
    accelerator = opbuild.get_accelerator()
    device = accelerator.device_type
    dtype = torch.float16 if device != "cpu" and accelerator.is_fp16_supported() else torch.float32
    console.print(f"opbuild {opbuild.__version__} on {accelerator.name}, {dtype}\n")

    table = Table("Op", "Case", box=None, pad_edge=False)
    for column in ("First call", "Error", "torch", "opbuild", "Speed-up"):
        table.add_column(column, justify="right")
    load_op, wrong = cache(opbuild.load_op), []
    torch.manual_seed(0)
    for case in cases(device, dtype):
        # On a terminal, opbuild shows its own progress line while it compiles.
        console.print(f"{case.op}: {case.about}")
        before, start = compiles.count, time.perf_counter()
        ours = partial(case.ours, load_op(case.op), *case.inputs)
        result = ours()
        accelerator.synchronize()
        first = f"{'built' * (compiles.count > before)} {time.perf_counter() - start:5.2f} s"
        error = relative_error(case, result)
        if not error < 8 * torch.finfo(dtype).eps:
            wrong.append(f"{case.op} ({case.about})")
        times = seconds_per_call(partial(case.theirs, *case.inputs), ours)
        figures = (f"{error:.0e}", *(f"{t * 1e3:.3f} ms" for t in times))
        table.add_row(case.op, case.about, first, *figures, f"{times[0] / times[1]:.2f}×")

    console.print()
    console.print(table)
    if wrong:
        console.print(f"\nThese differ from torch: {', '.join(wrong)}.", style="bold red")
    else:
        console.print("\nEvery result matches torch's in float64.", style="bold green")
    return int(bool(wrong))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except opbuild.OpBuildError as error:
        sys.exit(f"{type(error).__name__}: {error}")
