"""The transformer op's memory-bound kernels beside a plain copy and PyTorch, at models' sizes.

    python benchmarks/transformer_ops.py [--device cuda]

GPU times are of CUDA-graph replays, which go through more inputs than the L2 cache holds.
"""

import argparse
import itertools

import torch

import opbuild

if __package__:
    from .timing import device_us, take_turns
else:
    from timing import device_us, take_turns

BYTES_IN_TURN = 200e6
SIDES = "opbuild", "the reference", "a copy of x"


def cases(op, device, dtype):
    """Yield a title, the method, the tensors that it moves, and what makes its layer."""

    def draw(*shape, dtype=dtype):
        return torch.randn(shape, device=device, dtype=dtype)

    def norm(model, batch, length, width, kind=dtype):
        def layer():
            return op.Norm(draw(batch, length, width), *draw(2, batch, 1, width, dtype=kind))

        return f"{model}: norm, scale, shift", "norms", 2, layer

    def heads(model, batch, length, width, size, turns):
        def layer():
            rotary = draw(length, 64, 2, dtype=torch.float32) if turns else None
            return op.Linear(draw(batch, length, width), norm=draw(size), rotary=rotary)

        return f"{model}: RMSNorm" + ", rotation" * turns, "linears", 2, layer

    def gated():
        x, residual = draw(2, 1, 4608, 3072)
        return op.Linear(x, gate=draw(1, 1, 3072), residual=residual)

    yield norm("FLUX", 1, 4608, 3072)
    yield norm("SD 3.5", 2, 4096, 1536)
    yield norm("Wan", 1, 32760, 1536, torch.float32)
    yield heads("FLUX", 1, 4608, 3072, 128, True)
    yield heads("SD 3.5", 2, 4096, 1536, 64, False)
    yield heads("Wan", 1, 32760, 1536, 1536, True)
    yield "FLUX: gated residual", "linears", 3, gated
    yield "FLUX: GELU", "linears", 2, lambda: op.Linear(draw(1, 4608, 12288), gelu=True)


def in_turn(call, layers):
    turns = itertools.cycle(layers)
    return lambda: call([next(turns)])


@torch.no_grad()
def prepare(device):
    """Yield each case's title, its bytes and its calls, warmed up and checked."""
    op = opbuild.load_op("diffusion_transformer", device=device)
    portable = opbuild.load_op("diffusion_transformer", portable=True)
    for title, method, moved, make in cases(op, device, torch.bfloat16):
        layers = [make()]
        layers += [make() for _ in range(int(BYTES_IN_TURN / layers[0].x.nbytes))]
        calls = [getattr(op, method), getattr(portable, method)]
        ours, reference = (call(layers[:1]) for call in calls)
        torch.testing.assert_close(ours, reference, rtol=2e-2, atol=1e-2)
        calls.append(lambda some: some[0].x.clone())
        timed = [in_turn(call, layers) for call in calls]
        yield title, moved * layers[0].x.nbytes, timed


@torch.no_grad()
def report(rows, device):
    print(f"{'µs':30}{'our GB/s':>10}" + "".join(f"{name:>15}" for name in SIDES))
    for title, size, calls in rows:
        times = [
            device_us(call) if device == "cuda" else 1e6 * min(take_turns([call])[0])
            for call in calls
        ]
        cells = "".join(f"{each:15.1f}" for each in times)
        print(f"{title:30}{size / times[0] / 1e3:10.0f}{cells}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    report(prepare(arguments.device), arguments.device)
