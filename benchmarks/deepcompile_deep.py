"""Compile time, step time and memory of a 32-layer Llama on one GPU, against FSDP2.

Each contender is a process of its own with empty compiler caches, and plays rank 0 of 8 in torch's
fake process group. Nothing is exchanged, so this shows compiling and overhead alone.

    python benchmarks/deepcompile_deep.py [--only fsdp2|ours [--budget 18GiB]] [--profile]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from deepcompile_models import BF16, DEEP, batches, fsdp2, llama, step
from timing import median_seconds, stopwatch
from torch.testing._internal.distributed.fake_pg import FakeStore

from opbuild import deepcompile

RANKS = 8
LENGTHS = (4096, 3584, 3000)


def measure(way, budget, profile):
    """Yields each figure as soon as it is known."""
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    deepcompile.get_deepcompile_handle()  # built once for an installation
    model, made = llama(**DEEP, device="cuda"), []
    initial = [param.detach().chunk(RANKS)[0].cpu() for param in model.parameters()]
    data = [batches(1, 2, length, DEEP["vocab"], "cuda") for length in LENGTHS]

    def start():
        if way == "fsdp2":
            fsdp2(model, mp_policy=BF16)
        else:
            deepcompile.fully_shard(model, memory_budget=budget, compute_dtype=torch.bfloat16)
        made.append(torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True))
        run()

    def run(which=0):
        return step(model, made[0], data[which])

    def watch(call):
        """The fake group's reductions leave garbage, and GEMMs of NaNs run at a higher clock."""
        for param, values in zip(model.parameters(), initial, strict=True):
            param.detach().to_local().copy_(values)
        return stopwatch(call)

    yield "first step, s", stopwatch(start)
    median_seconds(run, 2, watch=watch)
    torch.cuda.reset_peak_memory_stats()
    yield "step, ms", 1e3 * median_seconds(run, 11, watch=watch)
    yield "peak, GiB", torch.cuda.max_memory_allocated() / 2**30
    if profile:
        print_profile(run, watch, None if way == "fsdp2" else model)
    if budget:
        return
    yield "2nd length, s", watch(lambda: run(1))
    yield "3rd length, s", watch(lambda: run(2))
    median_seconds(run, 2, watch=watch)
    yield "step after, ms", 1e3 * median_seconds(run, 5, watch=watch)
    watch(lambda: made.append(run()))
    yield "loss", made[-1].item()


def print_profile(run, watch, sharded):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        watch(run)
    kernels = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    lines = [f"{k.device_time_total / 1e3:8.2f} ms {k.count:5} {k.key[:130]}" for k in kernels[:36]]
    total = sum(kernel.device_time_total for kernel in kernels) / 1e3
    plan = deepcompile.get_plan(sharded) if sharded else ""
    print(*lines, f"{total:8.2f} ms in all", plan, sep="\n", file=sys.stderr)


def in_new_process(title, *arguments):
    command = [sys.executable, __file__, "--only", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    figures = dict(map(json.loads, output.splitlines()))
    print(f"{title:30}", *(f"{name} {value:.1f};" for name, value in figures.items()), flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["fsdp2", "ours"])
    parser.add_argument("--budget")
    parser.add_argument("--profile", action="store_true", help="list a step's kernels")
    options = parser.parse_args()
    if options.only:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
            for figure in measure(options.only, options.budget, options.profile):
                print(json.dumps(figure), flush=True)
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rest = ["--profile"] * options.profile
    peak = in_new_process("FSDP2", "fsdp2", *rest)["peak, GiB"]
    in_new_process("fully_shard", "ours", *rest)
    in_new_process("fully_shard, in FSDP2's peak", "ours", f"--budget={peak:.4f}GiB", *rest)


if __name__ == "__main__":
    main()
