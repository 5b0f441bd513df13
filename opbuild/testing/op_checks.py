"""Checks of builder lookup, and of each built-in op against its reference."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator
from typing import Any

import torch

from opbuild.ops.attention import Attention, reference
from opbuild.plugin import builder_lookup
from opbuild.plugin.accelerator import Accelerator
from opbuild.plugin.selection import load_op
from opbuild.testing.comparing import Inputs, expect_close, expect_like_portable, loaded
from opbuild.testing.verdicts import Failed, blaming, expect, expect_equal

__all__: list[str] = []


def lookup(a: Accelerator) -> str:
    """Every module of builders imports, and each builder is found by both its names."""
    package = a.op_builder_dir()
    expect(isinstance(package, str | None), "op_builder_dir", f"gave {package!r}, not a name")
    for failure in builder_lookup.scan_failures(getattr(a, "__wrapped__", a)):
        raise Failed("op_builder_dir", str(failure)) from failure.error
    winners = [entry for entry in a.op_builders() if entry.shadowed_by is None]
    for entry in winners:
        if entry.origin == "portable":
            continue
        for name in (entry.name, entry.builder.__name__):
            expect_equal(a.get_op_builder(name), entry.builder, "get_op_builder", f"for {name!r}")
            made = a.create_op_builder(name)
            expect(isinstance(made, entry.builder), "create_op_builder", f"gave {made!r}")
    # DeepSpeed expects a builder that is "not implemented" for a class name that is unknown.
    unknown = "no_such_op" if a._written_for_deepspeed else "NoSuchBuilder"
    for member in ("get_op_builder", "create_op_builder"):
        expect_equal(getattr(a, member)(unknown), None, member, "for an unknown name")
    if importlib.util.find_spec("setuptools"):
        command = a.build_extension()
        expect(hasattr(command, "build_extensions"), "build_extension", f"gave {command!r}")
    own = [entry.name for entry in winners if entry.origin != "portable"]
    return f"brings {', '.join(own) or 'no builders'}"


def _attention_calls(new: Inputs) -> Iterator[tuple[str, dict[str, Any]]]:
    def qkv(q_len: int, kv_len: int, dim: int = 64, kv_heads: int = 4) -> dict[str, Any]:
        return {
            "q": new(2, q_len, 4, dim).transpose(1, 2),
            "k": new(2, kv_len, kv_heads, dim).transpose(1, 2),
            "v": new(2, kv_len, kv_heads, dim).transpose(1, 2),
        }

    yield "cross-attention", qkv(33, 77)
    yield "a causal mask", {**qkv(150, 150), "causal": True}
    visible = new(2, 1, 33, 77) > -0.5
    visible[:, :, 5] = False
    yield "a boolean mask with an empty row", {**qkv(33, 77), "mask": visible}
    if new.dtype != torch.float32:  # Each kind of call may be a build, so one type has them all.
        return
    bias = new(33, 77)
    bias[:, :70:2] = -math.inf
    yield "an additive mask", {**qkv(33, 77), "mask": bias}
    yield "causal with a mask", {**qkv(33, 77), "mask": visible, "causal": True}
    yield "grouped heads and one query", qkv(1, 300, kv_heads=2)
    yield "a large scale", {**qkv(33, 77), "scale": 4.0}
    yield "a head size of 40", qkv(33, 77, 40)
    yield "sliced inputs", {name: t[1:, :, 1::2, 1:41] for name, t in qkv(33, 77).items()}
    yield "no queries", qkv(0, 77)


def attention(a: Accelerator) -> str:
    """Attention and its gradients match the reference, and it leaves its inputs alone."""
    op, member, source = loaded(a, "attention")
    for new in Inputs.for_each_dtype(a):
        for what, call in _attention_calls(new):
            wide = {name: new.widened(value) for name, value in call.items()}
            with blaming(member):
                got = op.attention(**call)
            # Rounding errors in the scores grow with the scale.
            slack = 8 * call.get("scale", 1 / 8)
            expect_close(got, reference.attention(**wide), new, member, what, slack)
            for name, value in call.items():
                if isinstance(value, torch.Tensor):
                    expect(new.widened(value).equal(wide[name]), member, f"wrote to its {name}")
    # A plugin may bring a front of its own, which has none of the options.
    for new in Inputs.for_each_dtype(a) if isinstance(op, Attention) else ():
        for what, call in _training_calls(new):
            with blaming(member):
                got = _trained(op, call, new.device, new.dtype)
            wanted = _trained(load_op("attention", portable=True), call, new.device, torch.float32)
            expect_close(got, [new.widened(t) for t in wanted], new, member, what)
    return source


def _training_calls(new: Inputs) -> Iterator[tuple[str, dict[str, Any]]]:
    batch = {"q": new(2, 4, 70, 64), "k": new(2, 2, 150, 64), "v": new(2, 2, 150, 64)}
    yield "the gradients of a causal call", {**batch, "causal": True}
    if new.dtype != torch.float32:
        return
    options = {"causal": "lower_right", "window": (40, 0), "softcap": 3.0, "sinks": new(4)}
    options |= {"dropout": 0.25, "return_lse": True}
    yield "every option, and their gradients", {**batch, **options, "mask": new(4, 70, 150)}
    packed = {name: t[0].transpose(0, 1) for name, t in batch.items()}
    for side, bounds in (("q", [0, 9, 9, 66]), ("k", [0, 100, 103, 150])):
        packed |= {f"cu_seqlens_{side}": torch.tensor(bounds, device=new.device)}
    lengths = {"max_seqlen_q": 57, "max_seqlen_k": 100}
    yield "packed sequences, and their gradients", {**packed, **lengths, **options}


def _trained(
    op: Any, call: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> list[torch.Tensor]:
    """The results and then the gradients, leaving the generator as it was for the next call."""
    leaves = {
        name: t.detach().to(dtype).requires_grad_()
        for name, t in call.items()
        if isinstance(t, torch.Tensor) and t.is_floating_point()
    }
    attend = op.attention_varlen if "cu_seqlens_q" in call else op.attention
    others = [] if device.type == "cpu" else [device]
    with torch.enable_grad(), torch.random.fork_rng(others, device_type=device.type):
        result = attend(**call | leaves)
        results = [
            t.nan_to_num(neginf=0.0) for t in (result if call.get("return_lse") else [result])
        ]
        loss = torch.stack([t.float().sin().sum() for t in results]).sum()
        return [*(t.detach() for t in results), *torch.autograd.grad(loss, list(leaves.values()))]


def _cache(op: Any, dtype: torch.dtype, device: torch.device | str) -> Any:
    sizes = {"layers": 2, "batch": 2, "heads": 2, "max_tokens": 12, "head_size": 24}
    return op.kv_cache(**sizes, dtype=dtype, device=device)


def workspace(a: Accelerator) -> str:
    """Live scratch tensors never overlap, and a KV cache holds exactly what was appended."""
    op, member, source = loaded(a, "workspace")
    for new in Inputs.for_each_dtype(a):
        with blaming(member):
            live = [op.scratch((n, 33), new.dtype, new.device).fill_(n) for n in range(1, 4)]
            for n, tensor in enumerate(live, 1):
                expect_close(tensor, torch.full((n, 33), n), new, member, "scratch", slack=0)
            cache = _cache(op, new.dtype, new.device)
            keys, values = new(2, 9, 2, 24).transpose(1, 2), new(2, 2, 9, 24)
            wanted = [new.widened(keys), new.widened(values)]
            cache.append(1, keys[:, :, :7], values[:, :, :7])
            cache.append(0, values, keys)
            held = cache.append(1, keys[:, :, 7:8], values[:, :, 7:8])
            expect_close(held, [t[:, :, :8] for t in wanted], new, member, "append", slack=0)
            end = torch.tensor(9, device=new.device)
            held = [t[:, :, :9] for t in cache.append(1, keys[:, :, 8:], values[:, :, 8:], end)]
            expect_close(held, wanted, new, member, "append with its end in a tensor", slack=0)
            cache.release()
            expect_close(held, wanted, new, member, "views kept after a release", slack=0)
    return source


def inference(a: Accelerator) -> str:
    """Projections, head splitting and rotary appends match the portable op."""
    op, member, source = loaded(a, "inference")
    portable = load_op("inference", portable=True)
    memory, portable_memory = loaded(a, "workspace")[0], load_op("workspace", portable=True)
    for new in Inputs.for_each_dtype(a):
        quantized = (new(48, 40) * 40).clamp(-127, 127).to(torch.int8)
        qkv = {"query": new(2, 5, 120), "key": new(2, 7, 120), "value": new(2, 7, 120)}
        for method, call in (
            ("linear", {"x": new(2, 5, 48), "weight": new(48, 40), "bias": new(40)}),
            ("dequantize", {"weight": quantized, "absmax": new(40).abs()}),
            ("split_heads", {**qkv, "heads": 3, "pad_to": 64}),
        ):
            expect_like_portable((op, portable), method, dict(call), new, member)
        cache = _cache(memory, new.dtype, new.device)
        portable_cache = _cache(portable_memory, torch.float32, "cpu")
        for options in ({}, {"rotary_dim": 24}, {"rotary_dim": 8, "interleaved": True}):
            fused = new(2, 3, (4 + 2 * 2) * 24)
            with blaming(member):
                got = op.rotate_append(fused, cache, 1, **options)
            wide = new.widened(fused, torch.float32)
            wanted = portable.rotate_append(wide, portable_cache, 1, **options)
            expect_close(got, wanted, new, member, f"rotate_append with {options}")
    return source


def _spatial_calls(new: Inputs) -> Iterator[tuple[str, dict[str, Any]]]:
    image, tokens = new.image(2, 64, 9, 11), new(2, 13, 64)
    affine = {"weight": new(64), "bias": new(64)}
    yield "group_norm", {"x": image + 3, "groups": 8, **affine}
    fused = {"skip": new.image(2, 32, 9, 11), "input_bias": new(96), "shift": new(2, 96)}
    yield "group_norm", {"x": image, "groups": 32, **fused, "silu": True}
    yield "layer_norm", {"x": tokens, **affine}
    yield "add_layer_norm", {"x": tokens, "residual": new(2, 13, 64), **affine}
    for name in ("silu", "gelu", "quick_gelu", "geglu"):
        yield "activation", {"x": tokens, "name": name}
    yield "bias_add", {"x": image, "bias": new(64), "residual": new(2, 64, 9, 11)}
    yield "upsample_nearest", {"x": image}
    layer = {"x": tokens, "weight": new(128, 64) / 8, "bias": new(128)}
    yield "linear", {**layer, "activation": "geglu"}
    yield "linear", {**layer, "residual": new(2, 13, 128)}
    yield "linears", {"x": tokens, "weights": [new(64, 64), new(128, 64)]}
    convolution = {"x": image, "weight": new.image(64, 64, 3, 3) / 24, "bias": new(64)}
    yield "conv2d", {**convolution, "padding": 1, "residual": new.image(2, 64, 9, 11)}
    yield "conv2d", {**convolution, "padding": (0, 1), "stride": 2}
    if new.dtype == torch.float32:
        yield "timestep_embedding", {"timesteps": new(3).abs() * 10, "width": 32}


def spatial(a: Accelerator) -> str:
    """The fused pieces of diffusion models match the portable op."""
    op, member, source = loaded(a, "spatial_inference")
    portable = load_op("spatial_inference", portable=True)
    for new in Inputs.for_each_dtype(a):
        for method, call in _spatial_calls(new):
            expect_like_portable((op, portable), method, call, new, member)
    return source


def diffusion_transformer(a: Accelerator) -> str:
    """The fused pieces of diffusion transformers match the portable op."""
    op, member, source = loaded(a, "diffusion_transformer")
    portable = load_op("diffusion_transformer", portable=True)
    for new in Inputs.for_each_dtype(a):
        x, each, weight = new(2, 9, 128), new(2, 1, 128), new(128, 128) / 11
        heads = {"norm": new(64), "rotary": new(9, 32, 2).float()}
        epilogues: list[dict[str, Any]] = [{"gelu": True}, {"gate": each, "residual": x}, heads]
        linears = [op.Linear(x, w, **epilogue) for epilogue in epilogues for w in (weight, None)]
        calls: dict[str, dict[str, Any]] = {
            "norms": {"layers": [op.Norm(x, each, each)]},
            "linears": {"layers": linears},
            "modulations": {"x": each[:, 0], "weights": [weight] * 2},
        }
        for method, call in calls.items():
            expect_like_portable((op, portable), method, call, new, member)
    return source


def deepcompile(a: Accelerator) -> str:
    """On one rank, a gather gives the weight and a reduction gives its gradient."""
    handle, member, source = loaded(a, "deepcompile")
    new, dc = Inputs(a.current_device_name(), torch.float32), torch.ops.dc
    weight, grad = new(5, 3), new(5, 3)
    shard = torch.nn.Parameter(weight.flatten().clone())
    with blaming(member):
        model = handle.create_model()
        try:
            handle.register_param(model, shard, weight.shape)
            whole = dc.wait_allgather(dc.allgather_param(shard, weight.shape, new.dtype), shard)
            expect_close(whole, new.widened(weight), new, member, "a gather", slack=0)
            dc.release_param(whole, shard)
            handle.start_backward(True, model)
            dc.reduce_grad(grad, shard)
            handle.end_backward(model)
            expect_close(shard.grad, new.widened(grad).flatten(), new, member, "a reduction")
        finally:
            handle.destroy_model(model)
    return source
