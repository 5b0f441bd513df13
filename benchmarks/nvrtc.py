"""One small kernel through NVRTC, beside torch's own NVRTC call and CuPy, where it is installed.

python benchmarks/nvrtc.py
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import chain

import torch
from timing import host_seconds, take_turns

SOURCE = """
extern "C" __global__ void scale(const float* x, float* out, double by, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] * by;
}
"""
COUNT = 1024


def ours(x, out):
    import opbuild

    kernel = opbuild.cuda_kernel(SOURCE, "scale")
    return lambda: kernel[4, 256](x, out, 2.0, COUNT)


def torchs(x, out):
    kernel = torch.cuda._compile_kernel(SOURCE, "scale")
    return lambda: kernel((4, 1, 1), (256, 1, 1), [x, out, 2.0, COUNT])


def cupys_arrays(x, out):
    import cupy

    kernel, x, out = cupy.RawKernel(SOURCE, "scale"), cupy.asarray(x), cupy.asarray(out)
    return lambda: kernel((4,), (256,), (x, out, 2.0, cupy.int32(COUNT)))


def cupys(x, out):
    """As a torch program must call it: with torch's tensors, on torch's stream."""
    import cupy

    kernel = cupy.RawKernel(SOURCE, "scale")

    def call():
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            kernel((4,), (256,), (x.data_ptr(), out.data_ptr(), 2.0, cupy.int32(COUNT)))

    return call


LOADERS = {
    "opbuild": ours,
    "torch.cuda._compile_kernel": torchs,
    "CuPy, on torch's tensors and stream": cupys,
    "CuPy, on its own arrays and stream": cupys_arrays,
}


def first_result(name):
    """(seconds from source to result, the call), in a process that has used CUDA."""
    x, out = torch.randn(2, COUNT, device="cuda")
    expected = x * 2
    torch.equal(out, expected)
    start = time.perf_counter()
    call = LOADERS[name](x, out)
    call()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    assert torch.equal(out, expected), name
    return seconds, call


def fresh_processes(name, caches):
    """A process for each cache. Each gets ready, and then waits for its turn to measure."""
    children = []
    for cache in caches:
        places = dict.fromkeys(["OPBUILD_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"], cache)
        command = [sys.executable, __file__, "--child", name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen(command, env=os.environ | places, **pipes))
    return children


def child(name):
    torch.zeros(1, device="cuda")
    print(flush=True)
    input()
    print(first_result(name)[0], flush=True)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        child(arguments.child)
    calls = {}
    for name in LOADERS:
        try:
            calls[name] = first_result(name)[1]
        except ImportError as error:
            print(f"{name}: {error}", file=sys.stderr)
    times = take_turns(list(calls.values()), rounds=101, watch=host_seconds)
    print("| | Cold ms | Warm ms | A call, µs |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        runs = range(arguments.runs)
        groups = [
            fresh_processes(name, [f"{folder}/{i}-{run}" for run in runs] * 2)
            for i, name in enumerate(calls)
        ]
        for each in chain(*groups):
            each.stdout.readline()
        for name, spans, children in zip(calls, times, groups, strict=True):
            ms = [1e3 * float(each.communicate("\n")[0]) for each in children]
            cold, warm = statistics.median(ms[: len(runs)]), statistics.median(ms[len(runs) :])
            print(f"| {name} | {cold:.0f} | {warm:.0f} | {statistics.median(spans) * 1e6:.2f} |")


if __name__ == "__main__":
    main()
