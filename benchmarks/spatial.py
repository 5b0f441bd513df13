"""The spatial op's kernels beside eager PyTorch and torch.compile, at diffusion models' sizes.

    python benchmarks/spatial.py [--device cuda] [--compile]

All sides get channels-last inputs. GPU times are of CUDA-graph replays, with cudnn.benchmark on.
"""

import argparse

import torch
import torch.nn.functional as F

import opbuild

if __package__:
    from .timing import device_us, take_turns
else:
    from timing import device_us, take_turns


def cases(op, device, dtype):
    """Yield a title, our call and the same in plain PyTorch."""

    def draw(*shape, scale=1.0):
        x = torch.randn(shape, device=device, dtype=dtype) * scale
        return x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x

    def norm(images, channels, side):
        x, shift = draw(images, channels, side, side), draw(images, channels)
        affine = 32, draw(channels), draw(channels)
        return (
            f"add, GroupNorm, SiLU {images}x{channels}x{side}x{side}",
            lambda: op.group_norm(x, *affine, shift=shift, silu=True),
            lambda: F.silu(F.group_norm(x + shift[..., None, None], *affine)),
        )

    def layer_norm(rows, width):
        x, residual, affine = draw(rows, width), draw(rows, width), (draw(width), draw(width))
        return (
            f"add, LayerNorm {rows}x{width}",
            lambda: op.add_layer_norm(x, residual, *affine),
            lambda: (total := x + residual, F.layer_norm(total, (width,), *affine)),
        )

    def geglu(rows, width):
        x, layer = draw(rows, width), (draw(8 * width, width, scale=0.03), draw(8 * width))

        def plain():
            value, gate = F.linear(x, *layer).chunk(2, -1)
            return value * F.gelu(gate)

        return (
            f"linear, GEGLU {rows}x{width}",
            lambda: op.linear(x, *layer, activation="geglu"),
            plain,
        )

    def conv(images, channels, side):
        x, residual = (draw(images, channels, side, side) for _ in range(2))
        layer = draw(channels, channels, 3, 3, scale=0.01), draw(channels)
        return (
            f"3x3 convolution, add {images}x{channels}x{side}x{side}",
            lambda: op.conv2d(x, *layer, padding=1, residual=residual),
            lambda: F.conv2d(x, *layer, padding=1) + residual,
        )

    def upsample(images, channels, side):
        x = draw(images, channels, side, side)
        layer = draw(channels, channels, 3, 3, scale=0.01), draw(channels)
        return (
            f"upsample, convolution {images}x{channels}x{side}x{side}",
            lambda: op.conv2d(x, *layer, padding=1, upsample=True),
            lambda: F.conv2d(F.interpolate(x, scale_factor=2.0), *layer, padding=1),
        )

    yield from (norm(2, 320, 64), norm(2, 1280, 16), norm(1, 128, 512))
    yield from (layer_norm(8192, 320), geglu(8192, 320), geglu(2048, 1280))
    yield from (conv(2, 320, 64), conv(2, 1280, 8), conv(1, 512, 128), upsample(1, 512, 128))


def microseconds(call, device):
    return device_us(call) if device == "cuda" else 1e6 * min(take_turns([call])[0])


@torch.no_grad()
def prepare(device, with_compile):
    """Return each case's title and its calls, built, warmed up and checked against one another."""
    torch.backends.cudnn.benchmark = True
    op = opbuild.load_op("spatial_inference", device=device)
    rows = []
    for title, ours, eager in cases(op, device, torch.half if device == "cuda" else torch.float):
        calls = {"opbuild": ours, "eager": eager}
        if with_compile:
            calls["torch.compile"] = torch.compile(eager, dynamic=False)
        for call in calls.values():
            torch.testing.assert_close(call(), eager(), rtol=2e-2, atol=3e-2)
        rows.append((title, calls))
    return rows


@torch.no_grad()
def report(rows, device):
    print(f"{'µs, and times ours':44}" + "".join(f"{name:>20}" for name in rows[0][1]))
    for title, calls in rows:
        ours, *peers = (microseconds(call, device) for call in calls.values())
        cells = [f"{ours:.1f}", *(f"{peer:.1f} ({peer / ours:.2f}x)" for peer in peers)]
        print(f"{title:44}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    arguments = parser.parse_args()
    report(prepare(arguments.device, arguments.compile), arguments.device)
