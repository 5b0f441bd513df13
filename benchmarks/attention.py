"""Attention on a CUDA GPU, beside SDPA's fastest back end and, if it is there, FlashAttention 4.

    python benchmarks/attention.py                      # the 13 diffusion shapes, fp16
    python benchmarks/attention.py --set training keys window packed awkward --dtype bf16
    python benchmarks/attention.py --kernels triton     # without Hopper's kernels

FlashAttention 4 comes with `pip install --pre flash-attn-4`. Times are medians under CUDA-graph
replay, with the contenders taking turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch.nn.functional import scaled_dot_product_attention

import opbuild

if __package__:
    from . import attention_peers as peers
    from .attention_shapes import SETS, SHAPES, Shape
    from .timing import host_seconds, take_turns
else:
    import attention_peers as peers
    from attention_shapes import SETS, SHAPES, Shape
    from timing import host_seconds, take_turns

FA4 = "FlashAttention 4"
# Measured on an H100 80GB HBM3 with a large 16-bit matrix product and a large copy.
TFLOPS, TERABYTES = 798.0, 3.0


class Replay:
    """A graph of about two milliseconds of a call. Calling it gives the microseconds of one."""

    def __init__(self, call):
        self._call = call  # It owns the graph's inputs.
        self._capture(1)
        count = min(100, int(2000 / self()))
        if count > 1:
            self._capture(count)

    def _capture(self, count):
        self._graph, self._count, stream = torch.cuda.CUDAGraph(), count, torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._call()
            self._graph.capture_begin()
            try:
                for _ in range(count):
                    self._call()
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def __call__(self):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):  # The first replay keeps the GPU busy while the second is sent.
            self._graph.replay()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / self._count


@dataclass
class Result:
    shape: Shape
    kernel: str
    us: dict[str, float]
    """By contender: "ours", SDPA's back ends, and FA4."""
    errors: dict[str, list[float]]
    floor_us: float

    @property
    def backend(self):
        return min(self.us.keys() & peers.BACKENDS, key=self.us.get)

    def over(self, *names):
        """Our speed-up over the fastest of those that ran, or None."""
        times = [self.us[name] for name in names if name in self.us]
        return min(times) / self.us["ours"] if times else None

    @property
    def error_ratio(self):
        """The worst among the result and the gradients."""
        pairs = zip(self.errors["ours"], self.errors[self.backend], strict=True)
        return max(ours / theirs for ours, theirs in pairs)


class Contest:
    """Everything that precedes the timing of one shape: builds, errors and graphs."""

    def __init__(self, op, shape, dtype=torch.float16, fa4=False, backends=tuple(peers.BACKENDS)):
        x = peers.make_inputs(shape, dtype)
        self._shape, self._dtype, self._exact = shape, x.q.dtype, peers.exact(x)
        self._replays, self._errors = {}, {}
        self._enter("ours", peers.ours(x, op))
        self._kernel = _kernel_names(op, x)
        for backend in backends:
            if backend != "math" or len(self._replays) == 1:
                call = peers.torchs(x, backend)
                if _takes(call):
                    self._enter(backend, call)
        if fa4:
            try:
                self._enter(FA4, peers.flash_attention_4(x))
            except Exception as error:
                print(f"{FA4} failed at {shape.sizes}: {error!r}", file=sys.stderr)

    def _enter(self, name, call):
        pairs = zip(peers.sample(self._shape, call()), self._exact, strict=True)
        self._errors[name] = [((got - exact).norm() / exact.norm()).item() for got, exact in pairs]
        self._replays[name] = Replay(call)

    def run(self, rounds=7, ceilings=(TFLOPS, TERABYTES)):
        us = {name: replay() for name, replay in self._replays.items()}
        # Back ends far behind the best are not worth more turns, but cuDNN has a column.
        best = min(us[name] for name in us.keys() & peers.BACKENDS)
        close = [n for n in us if n in ("ours", FA4, "cudnn") or us[n] < 1.3 * best]
        turns = take_turns([self._replays[name] for name in close], rounds, watch=lambda r: r())
        us |= dict(zip(close, map(statistics.median, turns), strict=True))
        floor = floor_us(self._shape, self._dtype, *ceilings)
        return Result(self._shape, self._kernel, us, self._errors, floor)


def _takes(call):
    try:
        call()
    except RuntimeError:
        return False
    return True


def _kernel_names(op, x):
    if x.shape.lengths:
        return "packed"
    q = x.q.detach().requires_grad_(x.shape.backward)
    name = partial(op.kernel_name, q, *x[2:5], x.shape.causal, window=peers.window_of(x.shape))
    return f"{name()}, {name(backward=True)}" if x.shape.backward else name()


def floor_us(s, dtype=torch.float16, tflops=TFLOPS, terabytes=TERABYTES):
    """The larger of FLOPs and bytes over the card's ceilings. A mask is not counted."""
    lengths = [(n, n) for n in s.lengths] if s.lengths else [(s.q_len, s.kv_len)] * s.batch
    pairs = rows = 0
    for queries, keys in lengths:
        reach = min(keys, s.window or keys)
        pairs += queries * reach - reach**2 / 2 * s.causal
        rows += s.heads * queries + (s.kv_heads or s.heads) * keys
    flops = (14 if s.backward else 4) * s.heads * pairs * s.head_dim
    size = (6 if s.backward else 2) * rows * s.head_dim * dtype.itemsize
    return max(flops / tflops, size / terabytes) / 1e6


def host_us(op, shape=SHAPES[11], dtype=torch.float16, backward=False):
    """Host time of an eager call, ours and SDPA's with its own choice of back end."""
    _, *qkv, _, d_out = peers.make_inputs(shape, dtype)
    qkv = [t.requires_grad_(backward) for t in qkv]

    def train(attend):
        torch.autograd.grad(attend(*qkv), qkv, d_out)

    both = (op.attention, scaled_dot_product_attention)
    calls = [partial(train, call) if backward else partial(call, *qkv) for call in both]
    times = take_turns(calls, 15, watch=partial(host_seconds, repeats=50))
    return tuple(1e6 * statistics.median(t) for t in times)


def table(results):
    def times(ratio):
        return "" if ratio is None else f"{ratio:.2f}×"

    def summary(ratios):
        known = [ratio for ratio in ratios if ratio is not None]
        mean = statistics.geometric_mean(known)
        return f"geometric mean {mean:.2f}×, lowest {min(known):.2f}×, of {len(known)} shapes"

    lines = [
        "| Use | B, H, Sq, Skv, D | Kernel | Ours µs | Best SDPA µs | Speed-up | Over cuDNN "
        f"| Over {FA4} | Over the floor | Error over SDPA's |",
        "|---" * 10 + "|",
    ]
    for r in results:
        lines.append(
            f"| {r.shape.use} | {r.shape.sizes} | {r.kernel} | {r.us['ours']:.1f} "
            f"| {r.us[r.backend]:.1f} ({r.backend}) | {times(r.over(r.backend))} "
            f"| {times(r.over('cudnn'))} | {times(r.over(FA4))} "
            f"| {r.us['ours'] / r.floor_us:.1f}× | {r.error_ratio:.2f} |"
        )
    lines.append(f"\nOver the best SDPA: {summary(r.over(r.backend) for r in results)}.")
    # SDPA's fast back ends refuse the VAE's head size, which flatters the mean.
    others = [r.over(r.backend) for r in results if not r.shape.use.startswith("VAE")]
    if 0 < len(others) < len(results):
        lines.append(f"Without the VAE shapes: {summary(others)}.")
    if any(FA4 in r.us for r in results):
        lines.append(f"Over {FA4}: {summary(r.over(FA4) for r in results)}.")
        lines.append(f"Over the best of all: {summary(r.over(r.backend, FA4) for r in results)}.")
    return "\n".join(lines)


def has_fa4():
    return find_spec("flash_attn") is not None and find_spec("flash_attn.cute") is not None


def rehearse(op, jobs, numbers, fa4):
    """Compile for some jobs, and print the number of each that FlashAttention 4 can replay."""
    inputs = {n: peers.make_inputs(jobs[n][0], peers.DTYPES[jobs[n][1]]) for n in numbers}
    for x in inputs.values():
        peers.ours(x, op)()
    for number, x in inputs.items() if fa4 else ():
        try:
            if call := peers.flash_attention_4(x):
                Replay(call)
                print("replays", number, flush=True)
        except Exception as error:
            print(f"{FA4} failed at {x.shape.sizes}: {error!r}", file=sys.stderr, flush=True)


def rehearse_side_by_side(jobs, processes, seconds):
    """Fill the compilers' caches from processes that may crash. Gives the jobs that FA4 can do."""

    def run(first):
        command = [sys.executable, __file__, *sys.argv[1:], "--rehearse"]
        command += map(str, range(first, len(jobs), processes))
        try:
            return subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds).stdout
        except subprocess.TimeoutExpired as late:
            print(f"A process was still compiling after {seconds} s.", file=sys.stderr)
            return late.stdout or b""

    with ThreadPoolExecutor(processes) as pool:
        outputs = pool.map(run, range(min(processes, len(jobs))))
        for shape, dtype in jobs:  # cuDNN compiles too, and keeps the result in this process alone.
            _takes(peers.torchs(peers.make_inputs(shape, peers.DTYPES[dtype]), "cudnn"))
        lines = b"\n".join(outputs).splitlines()
    return {int(line.split()[1]) for line in lines if line.startswith(b"replays ")}


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--set", nargs="+", choices=SETS, default=["main"], dest="sets")
    add("--dtype", nargs="+", choices=peers.DTYPES, default=["fp16"], dest="dtypes")
    add("--kernels", choices=["all", "triton"], default="all")
    add("--no-fa4", action="store_true", help=f"leave {FA4} out, though it is installed")
    add("--processes", type=int, default=min(16, os.cpu_count()), help="that compile beforehand")
    add("--compile-seconds", type=float, default=150, help="after which those are stopped")
    add("--tflops", type=float, default=TFLOPS, help="the card's ceiling")
    add("--terabytes", type=float, default=TERABYTES, help="its bandwidth")
    add("--rehearse", nargs="+", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a CUDA GPU. For the CPU, run benchmarks/attention_cpu.py.\n")
    return options


def report(op, options, jobs, with_fa4):
    ceilings = (options.tflops, options.terabytes)
    for name in options.sets:
        by_dtype = {}
        for dtype in options.dtypes:
            by_dtype[dtype] = []
            for shape in SETS[name]:
                fa4 = jobs.index((shape, dtype)) in with_fa4
                result = Contest(op, shape, peers.DTYPES[dtype], fa4).run(ceilings=ceilings)
                by_dtype[dtype].append(result)
                torch.cuda.empty_cache()
            print(f"\n{name}, {dtype}\n\n{table(by_dtype[dtype])}", flush=True)
        if "fp16" in by_dtype and "bf16" in by_dtype:
            pairs = zip(by_dtype["bf16"], by_dtype["fp16"], strict=True)
            slower = [b.us["ours"] / f.us["ours"] for b, f in pairs]
            mean = statistics.geometric_mean(slower)
            print(f"\nbf16 takes {mean:.2f}× the time of fp16, at most {max(slower):.2f}×.")
    for what, backward in (("call", False), ("forward and backward", True)):
        ours, peer = host_us(op, backward=backward)
        print(f"Host time of an eager {what}: {ours:.1f} µs, against SDPA's {peer:.1f} µs.")


def main():
    options = parse()
    if options.kernels == "triton":
        os.environ["OPBUILD_NO_HOPPER"] = "1"
    op, fa4 = opbuild.load_op("attention"), not options.no_fa4 and has_fa4()
    jobs = [(s, dtype) for name in options.sets for dtype in options.dtypes for s in SETS[name]]
    jobs = list(dict.fromkeys(jobs))
    if options.rehearse:
        return rehearse(op, jobs, options.rehearse, fa4)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] = "1"
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", cache)
        processes = max(1, options.processes)
        with_fa4 = rehearse_side_by_side(jobs, processes, options.compile_seconds)
        return report(op, options, jobs, with_fa4)


if __name__ == "__main__":
    main()
