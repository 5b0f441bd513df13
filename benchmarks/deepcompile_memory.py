"""Measured peak memory against the budget and the plan's estimate, on one GPU.

It is the one rank of an NCCL group. torch's fake process group could play one of many, but it
holds no buffers, so its peaks are too low.

    python benchmarks/deepcompile_memory.py [--budgets 13GiB 20GiB 32GiB]
"""

import argparse
import gc

import torch
import torch.distributed as dist
from deepcompile_models import LARGE, batches, llama, step

from opbuild import deepcompile

GIB = 2**30


def measure(budget, data, backend="inductor"):
    """Returns the plan, and the peaks of allocated and reserved memory from sharding on."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = llama(**LARGE, device="meta")
    deepcompile.fully_shard(
        model, backend=backend, memory_budget=budget, compute_dtype=torch.bfloat16
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        step(model, optimizer, data, model.no_sync)
    torch.cuda.synchronize()
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return deepcompile.get_plan(model), *peaks


def describe(plan, allocated, reserved):
    sizes = (plan.budget, plan.peak, allocated)
    choices = (plan.offloaded_activations, plan.offloaded_states, plan.kept, plan.deferred)
    return (
        "".join(f"{size / GIB:10.2f}" for size in sizes)
        + f"{allocated / plan.peak:10.3f}{reserved / GIB:10.2f}"
        + "".join(f"{sum(choice.values()) / GIB:10.2f}" for choice in choices)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budgets", nargs="+", default=["13GiB", "20GiB", "32GiB"])
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
    data = batches(2, 2, 2048, LARGE["vocab"], "cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; sizes in GiB")
    columns = "budget estimate measured ratio reserved act.out state.out kept deferred"
    print("".join(f"{column:>10}" for column in columns.split()))
    for budget in options.budgets:
        try:
            print(describe(*measure(budget, data, options.backend)), flush=True)
        except deepcompile.BudgetError as error:
            print(error)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
