"""Times a video VAE after opbuild.optimize, beside eager and torch.compile. Its weights are random.

    python benchmarks/video.py
    python benchmarks/video.py --dtype float32 --encode --no-compile

All caches start empty. torch.compile gets each block with channels-last weights, and only the
shapes of the steady state, so the first frame of the 81 runs eagerly for it. It has
cudnn.benchmark, and the others have torch's defaults.
"""

import argparse
import contextlib
import copy
import os
import statistics
import tempfile
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLQwenImage, AutoencoderKLWan

import opbuild

if __package__:
    from .timing import stopwatch, take_turns
    from .wrappers import MIB, relative_error
else:
    from timing import stopwatch, take_turns
    from wrappers import MIB, relative_error

_WAN22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
_PATCHES = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
MODELS = {
    "wan2.1": (AutoencoderKLWan, (81, 480, 832)),
    "wan2.2": (partial(AutoencoderKLWan, **_WAN22, **_PATCHES), (49, 704, 1280)),
    "qwen": (AutoencoderKLQwenImage, (1, 1024, 1024)),
}


@contextlib.contextmanager
def cudnn_flag(name, value):
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    yield
    setattr(torch.backends.cudnn, name, before)


def run(vae, x, encode):
    return vae.encode(x).latent_dist.mean if encode else vae.decode(x).sample


def example(vae, size, encode):
    frames, height, width = size
    ratio = vae.spatial_compression_ratio
    latents = vae.z_dim, 1 + (frames - 1) // 4, height // ratio, width // ratio
    return torch.randn(1, *((3, *size) if encode else latents), device=vae.device, dtype=vae.dtype)


def _two_frames(cached, x):
    """What the second call finds in the cache means the same as zeros before it."""
    if isinstance(cached, str):
        cached = x[:, :, :0]
    if cached.shape[2] < 2:
        cached = F.pad(cached, (0, 0, 0, 0, 2 - cached.shape[2], 0))
    return cached.contiguous(memory_format=torch.channels_last_3d)


def _compiled_block(block, slots, is_video):
    """Blocks of one shape share their code only if each sees a cache of its own, from index 0."""
    stock, compiled = block.forward, torch.compile(block.forward, dynamic=False)

    def forward(x, feat_cache, feat_idx):
        start = feat_idx[0]
        own = feat_cache[start : start + slots]
        if is_video and any(cached is None for cached in own):
            return stock(x, feat_cache, feat_idx)
        own = [_two_frames(cached, x) for cached in own] if is_video else own
        out = compiled(x.contiguous(memory_format=torch.channels_last_3d), own, [0])
        feat_cache[start : start + slots], feat_idx[0] = own, start + slots
        return out

    return forward


def _compiled_head(layer, is_video):
    stock, compiled = layer.forward, torch.compile(layer.forward, dynamic=False)

    def forward(x, *cached):
        if is_video and x.shape[2] == 1:
            return stock(x, *cached)
        cached = [_two_frames(each, x) if is_video else each for each in cached]
        return compiled(x.contiguous(memory_format=torch.channels_last_3d), *cached)

    return forward


def compile_blocks(vae, is_video):
    torch._dynamo.config.recompile_limit = 64
    for name, module in vae.named_modules():
        kind = type(module).__name__
        if kind.endswith(("Conv2d", "Conv3d")):
            module.weight.data = module.weight.movedim(1, -1).contiguous().movedim(-1, 1)
        if kind.endswith("ResidualBlock"):
            module.forward = _compiled_block(module, 2, is_video)
        elif kind.endswith("Resample"):
            module.forward = _compiled_block(module, int(module.mode.endswith("3d")), is_video)
        elif kind.endswith("AttentionBlock"):
            module.compile(dynamic=False)
        elif name in ("decoder.norm_out", "decoder.conv_out"):
            module.forward = _compiled_head(module, is_video)
    return vae


def ways_to_run(stock, args):
    """Yield each way's name and function. A first call includes all of its preparation."""
    ours, peer = copy.deepcopy(stock), copy.deepcopy(stock)

    def optimized(x):
        return run(opbuild.optimize(ours), x, args.encode)

    def without_hopper(x):
        with mock.patch.dict(os.environ, OPBUILD_NO_HOPPER="1"):
            return optimized(x)

    def compiled(x):
        with cudnn_flag("benchmark", True):
            return run(peer, x, args.encode)

    yield "opbuild", optimized
    yield "eager", partial(run, stock, encode=args.encode)
    if stock.device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        yield "opbuild, Hopper off", without_hopper
    if not args.no_compile:
        compile_blocks(peer, is_video=args.size[0] > 1)
        yield "torch.compile", compiled


def peak_mib(call, vae):
    """With the weights of one copy of the model."""
    accelerator = opbuild.get_accelerator()
    accelerator.reset_peak_memory_stats()
    others = accelerator.memory_allocated() - sum(weight.nbytes for weight in vae.parameters())
    call()
    return (accelerator.max_memory_allocated() - others) / MIB


@torch.no_grad()
def measure(args):
    torch.manual_seed(0)
    with torch.device(opbuild.get_accelerator().device_name()):
        stock = torch.nn.Module.to(MODELS[args.model][0]().eval(), getattr(torch, args.dtype))
    x = example(stock, args.size, args.encode)
    ways, first = {}, {}
    for name, way in ways_to_run(stock, args):
        ways[name], first[name] = way, stopwatch(partial(way, x))
    spans = take_turns([partial(way, x) for way in ways.values()], args.rounds)
    times = dict(zip(ways, map(statistics.median, spans), strict=True))

    start = x[:, :, : 9 if args.encode else 3]
    with cudnn_flag("allow_tf32", False):
        exact = run(torch.nn.Module.float(copy.deepcopy(stock)), start.float(), args.encode)
    print(f"{args.model}, {'encoding' if args.encode else 'decoding'} {args.size} in {args.dtype}")
    print(
        "| | ms | Against eager | First result, s | Peak MiB | Error |\n|---|---|---|---|---|---|"
    )
    for name, way in ways.items():
        speed = (
            f"{1000 * times[name]:.1f} | {times['eager'] / times[name]:.2f}x | {first[name]:.1f}"
        )
        peak, error = peak_mib(partial(way, x), stock), relative_error(way(start), exact)
        print(f"| {name} | {speed} | {peak:.0f} | {error:.1e} |")
    frames, height, width = args.size
    smaller = example(stock, (frames, height - 32, width - 64), args.encode)
    print(f"opbuild at a new size: {1000 * stopwatch(partial(ways['opbuild'], smaller)):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, default="wan2.1")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--encode", action="store_true")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.size = args.size or MODELS[args.model][1]
    with tempfile.TemporaryDirectory() as caches:
        for variable in ("OPBUILD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(caches, variable)
        measure(args)


if __name__ == "__main__":
    main()
