"""A model whose training state exceeds the cap, on one GPU: DeepCompile and FSDP2 with offload.

Both compute in bf16 over fp32 parameters, and use fused AdamW. FSDP2 runs it on the CPU, with all
cores. The allocator is capped for both.

    python benchmarks/deepcompile_offload.py [--cap 14] [--micro-batches 1]
"""

import argparse
import gc
import os

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")

import torch
import torch.distributed as dist
from deepcompile_models import BF16, LARGE, batches, fsdp2, llama, step
from timing import median_seconds
from torch.distributed.fsdp import CPUOffloadPolicy

from opbuild import deepcompile

GIB = 2**30


def ours(cap):
    model = llama(**LARGE, device="cuda")
    return deepcompile.fully_shard(model, memory_budget=cap, compute_dtype=torch.bfloat16)


def peer(cap):
    model = llama(**LARGE, device="cuda")
    return fsdp2(model, mp_policy=BF16, offload_policy=CPUOffloadPolicy())


WAYS = {"DeepCompile": ours, "FSDP2, CPUOffloadPolicy": peer}


def start(cap):
    dist.init_process_group("cuda:nccl,cpu:gloo", rank=0, world_size=1, store=dist.HashStore())
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])


def prepare(way, cap, micro_batches):
    """Returns a warmed-up function that runs a step and gives its loss."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = WAYS[way](cap)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    data = batches(micro_batches, 2, 2048, LARGE["vocab"], "cuda")

    def run():
        return step(model, optimizer, data).item()

    run()
    run()
    return run


def measure(run, repeats):
    return median_seconds(run, repeats), torch.cuda.max_memory_allocated(), run()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cap", type=float, default=14, help="GiB")
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cap = int(options.cap * GIB)
    start(cap)
    state = 16 * sum(p.numel() for p in llama(**LARGE, device="meta").parameters())
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads")
    print(f"Parameters, gradients and AdamW state: {state / GIB:.1f} GiB. Cap: {options.cap} GiB.")
    results = {
        way: measure(prepare(way, cap, options.micro_batches), options.repeats) for way in WAYS
    }
    print(f"{'':26}{'ms a step':>10}{'÷ ours':>8}{'peak GiB':>10}{'last loss':>11}")
    for way, (seconds, peak, loss) in results.items():
        ratio = seconds / results["DeepCompile"][0]
        print(f"{way:26}{seconds * 1e3:10.0f}{ratio:8.2f}{peak / GIB:10.2f}{loss:11.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
