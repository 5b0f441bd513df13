"""DiffusersAttention beside diffusers' Attention, on every layer shape of SD 1.5 and SDXL.

    python benchmarks/attention_layer.py            # fp16 on a GPU, else fp32 on the CPU
    python benchmarks/attention_layer.py --int8     # ours with quantised weights
    python benchmarks/attention_layer.py --decoder  # the KV cache's kernels beside plain PyTorch

Eager is the wall time of back-to-back calls; graph is the device time under CUDA-graph replay.
"Fused" is the stock layer after fuse_projections(). The layers take turns, and each keeps its
best round.
"""

import argparse
import copy
import statistics
from functools import partial
from typing import NamedTuple

import torch

import opbuild
from opbuild.models import DiffusersAttention, InferenceConfig, SoftmaxContextOp, WorkspaceOp

if __package__:
    from .timing import graphed, stopwatch, take_turns
else:
    from timing import graphed, stopwatch, take_turns

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
PROMPT_TOKENS = 77


class Layer(NamedTuple):
    model: str
    tokens: int
    width: int
    heads: int
    context: int | None
    batch: int = 2

    def __str__(self):
        kind = "cross" if self.context else "self"
        return f"{self.model} {kind} {self.tokens}x{self.width}"


LAYERS = [
    Layer(model, tokens, width, heads, context)
    for model, text_width, levels in [
        ("SD 1.5", 768, [(4096, 320, 8), (1024, 640, 8), (256, 1280, 8), (64, 1280, 8)]),
        ("SDXL", 2048, [(4096, 640, 10), (1024, 1280, 20)]),
    ]
    for context in (None, text_width)
    for tokens, width, heads in levels
]


def build(shape, dtype, device):
    """A stock layer of this shape, and its arguments."""
    from diffusers.models.attention_processor import Attention

    with torch.device(device):
        layer = Attention(
            shape.width, shape.context, heads=shape.heads, dim_head=shape.width // shape.heads
        )
        x = torch.randn(shape.batch, shape.tokens, shape.width, dtype=dtype)
        text = shape.context and torch.randn(shape.batch, PROMPT_TOKENS, shape.context, dtype=dtype)
    return layer.to(dtype).requires_grad_(False).eval(), (x, text)


def race(calls, rounds=5):
    """Microseconds for one call of each: eager, then under graph replay where there are graphs."""
    graphs = opbuild.get_accelerator().supports("graphs")
    count = 40 if graphs else 1
    eager = take_turns(calls, rounds, watch=partial(stopwatch, repeats=count))
    replayed = take_turns([graphed(call, count) for call in calls], rounds) if graphs else []
    return [1e6 * min(times) for times in eager], [1e6 * min(times) / count for times in replayed]


@torch.no_grad()
def layer_calls(shape, dtype, int8=False):
    """Ours, the stock layer and the fused one, warmed up; and the first two's errors."""
    from diffusers.models.attention_processor import FusedAttnProcessor2_0

    stock, arguments = build(shape, dtype, opbuild.get_accelerator().current_device_name())
    ours = DiffusersAttention.from_diffusers(stock, dtype=torch.int8 if int8 else None)
    fused = copy.deepcopy(stock)
    fused.fuse_projections()
    fused.set_processor(FusedAttnProcessor2_0())
    calls = [lambda layer=layer: layer(*arguments) for layer in (ours, stock, fused)]
    truth = copy.deepcopy(stock).double()(*(x if x is None else x.double() for x in arguments))
    errors = [float((call() - truth).norm() / truth.norm()) for call in calls]
    return calls, f"{errors[0]:.1e} / {errors[1]:.1e}"


@torch.no_grad()
def decoder_calls(batch, tokens, past, dtype):
    """One Llama 3 8B attention step, ours and in PyTorch with a preallocated cache."""
    heads, kv_heads, size, end = 32, 8, 128, past + tokens
    device = opbuild.get_accelerator().current_device_name()
    config = InferenceConfig(dtype=dtype, max_out_tokens=end, rotary_dim=size, rotate_half=True)
    op = SoftmaxContextOp(config, workspace=WorkspaceOp(config, private=True))
    whole = torch.randn(batch, end, (heads + 2 * kv_heads) * size, dtype=dtype, device=device)
    _, keys, values = op(whole, None, heads, kv_heads, size**-0.25, True, 0, 1)
    keys, values, qkv = keys.clone(), values.clone(), whole[:, past:].contiguous()
    speeds = config.rope_theta ** (-torch.arange(0, size, 2, device=device) / size)
    angles = (torch.arange(past, end, device=device)[:, None] * speeds).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def ours():
        return op(qkv, None, heads, kv_heads, size**-0.25, True, 0, 1, None, past == 0, end)[0]

    def plain():
        split = qkv.unflatten(2, (-1, size)).transpose(1, 2)
        turning, v = split.split([heads + kv_heads, kv_heads], 1)
        first, second = turning.chunk(2, -1)
        q, k = (turning * cos + torch.cat([-second, first], -1) * sin).split([heads, kv_heads], 1)
        keys[:, :, past:], values[:, :, past:] = k, v
        out = torch.nn.functional.scaled_dot_product_attention(
            q, keys, values, is_causal=past == 0, enable_gqa=True
        )
        return out.transpose(1, 2).flatten(2)

    difference = (ours() - plain()).float().norm() / plain().float().norm()
    return [ours, plain], f"{difference:.1e}"


DECODER_STEPS = {
    "prompt of 2048": (1, 2048, 0),
    "token 512, batch 1": (1, 1, 511),
    "token 4096, batch 1": (1, 1, 4095),
    "token 2048, batch 16": (16, 1, 2047),
}


@torch.no_grad()
def report(cases, peers, note, race=race):
    """Print a row for each (name, (calls, note)), whose first call is ours."""
    modes = ["eager", "graph"] if opbuild.get_accelerator().supports("graphs") else ["eager"]
    titles = [title for mode in modes for title in (f"{mode} µs", *(f"vs {p}" for p in peers))]
    print(f"{'':24}" + "".join(f"{title:>11}" for title in titles) + f"  {note}")
    ratios = []
    for name, (calls, remark) in cases:
        timed = [times for times in race(calls) if times]
        ratios.append([peer / times[0] for times in timed for peer in times[1:]])
        cells = [
            f"{times[0]:11.1f}" + "".join(f"{peer / times[0]:10.2f}x" for peer in times[1:])
            for times in timed
        ]
        print(f"{name!s:24}{''.join(cells)}  {remark}", flush=True)
    means = iter(statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    cells = [" " * 11 + "".join(f"{next(means):10.2f}x" for _ in peers) for _ in modes]
    print(f"{'geometric mean':24}{''.join(cells)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--decoder", action="store_true")
    options = parser.parse_args()
    on_cpu = opbuild.get_accelerator().device_type == "cpu"
    dtype = DTYPES[options.dtype or ("fp32" if on_cpu else "fp16")]
    if options.decoder:
        cases = ((name, decoder_calls(*step, dtype)) for name, step in DECODER_STEPS.items())
        report(cases, ["torch"], "difference")
    else:
        cases = ((shape, layer_calls(shape, dtype, options.int8)) for shape in LAYERS)
        report(cases, ["stock", "fused"], "error against float64: ours / stock")


if __name__ == "__main__":
    main()
