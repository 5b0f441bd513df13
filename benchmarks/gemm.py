"""The transformer op's GEMMs beside cuBLAS, at the sizes of diffusion transformers' blocks.

    python benchmarks/gemm.py [--seconds 0.15]

It needs a GPU. The sides take turns under CUDA-graph replay, so that the power limit slows them
alike. "cuBLAS" is the GEMMs and their biases alone; "and a pass" has OPBUILD_NO_HOPPER=1.
"""

import argparse
import os
import statistics
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F

import opbuild
from opbuild.jit import pool

if __package__:
    from .timing import graphed
else:
    from timing import graphed

CALLS = 4  # In one graph.


def draw(*shape, scale=1.0, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype) * scale


def cases(op):
    """Yield a title and the layers of one call."""

    def layer(x, width, **more):
        depth = x.shape[2] + (more["tail"].shape[2] if "tail" in more else 0)
        return op.Linear(x, draw(width, depth, scale=depth**-0.5), draw(width), **more)

    def gated(x, width, dtype=torch.bfloat16, **more):
        gate, residual = draw(len(x), 1, width, dtype=dtype), draw(*x.shape[:2], width)
        return layer(x, width, gate=gate, residual=residual, **more)

    def qkv(x, head, rotated):
        rotary = draw(x.shape[1], head // 2, 2, dtype=torch.float32) if rotated else None
        heads = {"norm": draw(head), "rotary": rotary} if head else {}
        return [layer(x, x.shape[2], **more) for more in (heads, heads, {})]

    def block(name, batch, lengths, width, inner, head, rotated, gates=torch.bfloat16):
        xs = [draw(batch, length, width) for length in lengths]
        yield f"{name} QKV", [each for x in xs for each in qkv(x, head, rotated)]
        yield f"{name} attention out", [gated(x, width, gates) for x in xs]
        yield f"{name} MLP up", [layer(x, inner, gelu=True) for x in xs]
        yield f"{name} MLP down", [gated(draw(batch, n, inner), width, gates) for n in lengths]

    yield from block("FLUX", 1, (4096, 512), 3072, 12288, 128, True)
    x = draw(1, 4608, 3072)
    yield "FLUX single in", [*qkv(x, 128, True), layer(x, 12288, gelu=True)]
    yield "FLUX single out", [gated(x, 3072, tail=draw(1, 4608, 12288))]
    yield from block("SD 3.5", 2, (4096, 333), 1536, 6144, 64, False)
    yield from block("Wan", 1, (32760,), 1536, 8960, 0, False, torch.float32)
    yield from block("Qwen-Image", 1, (4096, 128), 3072, 12288, 128, True)
    yield "512 x 3072 x 3072", [layer(draw(1, 512, 3072), 3072)]


def replays(op, layers):
    inputs = [each.x if each.tail is None else torch.cat((each.x, each.tail), 2) for each in layers]

    def cublas():
        return [F.linear(x, each.weight, each.bias) for x, each in zip(inputs, layers, strict=True)]

    with mock.patch.dict(os.environ, OPBUILD_NO_HOPPER="1"):
        expected, unfused = op.linears(layers), graphed(lambda: op.linears(layers), CALLS)
    torch.testing.assert_close(op.linears(layers), expected, rtol=0.05, atol=0.2)
    return [graphed(lambda: op.linears(layers), CALLS), graphed(cublas, CALLS), unfused]


def microseconds(sides, seconds):
    """Each side's median time for a call."""

    def spans(rounds):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds * len(sides) + 1)]
        for index, event in enumerate(events):
            sides[(index - 1) % len(sides)]()
            event.record()
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in pairwise(events)]

    times = spans(max(3, int(1e6 * seconds / sum(spans(1)))))
    return [statistics.median(times[side :: len(sides)]) / CALLS for side in range(len(sides))]


@torch.no_grad()
def report(op, seconds):
    print(
        f"{'µs, and times ours':28}{'opbuild':>10}{'TFLOP/s':>10}{'cuBLAS':>18}{'and a pass':>18}"
    )
    for title, layers in cases(op):
        ours, *peers = microseconds(replays(op, layers), seconds)
        flops = sum(2 * each.x.shape[:2].numel() * each.weight.numel() for each in layers)
        cells = "".join(f"{f'{peer:.1f} ({peer / ours:.2f}x)':>18}" for peer in peers)
        print(f"{title:28}{ours:10.1f}{flops / ours / 1e6:10.0f}{cells}", flush=True)

    x, weights = draw(1, 3072), [draw(6 * 3072, 3072, scale=0.02) for _ in range(38)]
    biases = [draw(len(weight)) for weight in weights]
    calls = (
        lambda: op.modulations(x, weights, biases),
        lambda: [F.linear(x, *layer) for layer in zip(weights, biases, strict=True)],
    )
    ours, peer = microseconds([graphed(call, CALLS) for call in calls], seconds)
    rate = sum(weight.nbytes for weight in weights) / ours / 1e6
    print(f"38 modulations: {ours:.0f} µs, {rate:.2f} TB/s; cuBLAS {peer:.0f} ({peer / ours:.2f}x)")


def built():
    op = opbuild.load_op("diffusion_transformer", device="cuda")
    pool.run_all(lambda job: job(), op.build_jobs(torch.bfloat16, torch.device("cuda")))
    return op


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=0.15, help="for each case")
    report(built(), parser.parse_args().seconds)
