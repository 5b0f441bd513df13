"""Step time and bytes moved on gloo ranks, with memory to spare: DeepCompile and FSDP2.

Each rank has one thread. The contenders take turns, so that noise falls on all alike. Bytes are
those of the whole tensors that each rank's collectives gather or reduce in one step.

    python benchmarks/deepcompile.py [--ranks 2] [--micro-batches 4] [--rows 1 2 4]
"""

import argparse
import contextlib
import functools
import math
import os
import statistics
import tempfile

import torch
import torch.distributed as dist
from deepcompile_models import SMALL, batches, fsdp2, llama, step
from timing import stopwatch, take_turns
from torch.distributed.device_mesh import init_device_mesh

import opbuild
from opbuild import deepcompile

BASELINE = "FSDP2, default"


@contextlib.contextmanager
def fsdp2_no_sync(model):
    model.set_requires_gradient_sync(False)
    model.set_reshard_after_backward(False)
    yield
    model.set_requires_gradient_sync(True)
    model.set_reshard_after_backward(True)


def contenders(ranks):
    """Each one's model, and its context for all but the last micro-batch."""
    mesh = init_device_mesh("cpu", (ranks,))
    default = fsdp2(llama(**SMALL), mesh=mesh)
    tuned = fsdp2(llama(**SMALL), mesh=mesh, reshard_after_forward=False)
    ours, plain_loop = (deepcompile.fully_shard(llama(**SMALL), mesh=mesh) for _ in range(2))
    return {
        BASELINE: (default, contextlib.nullcontext),
        "FSDP2, no reshard, no sync": (tuned, functools.partial(fsdp2_no_sync, tuned)),
        "DeepCompile": (ours, ours.no_sync),
        "DeepCompile, without no_sync": (plain_loop, contextlib.nullcontext),
    }


def bytes_moved(model, run):
    if hasattr(model, "no_sync"):
        before = deepcompile.get_plan(model).moved
        run()
        after = deepcompile.get_plan(model).moved
        return (
            after.gathered_bytes - before.gathered_bytes,
            after.reduced_bytes - before.reduced_bytes,
        )
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    whole = {"c10d::_allgather_base_": 0, "c10d::_reduce_scatter_base_": 1}  # which argument
    return tuple(
        sum(4 * math.prod(e.input_shapes[argument]) for e in profile.events() if e.name == name)
        for name, argument in whole.items()
    )


def on_all_ranks(run):
    dist.barrier()
    return stopwatch(lambda: (run(), dist.barrier()))


def compare(models, data, repeats):
    runs = {
        name: functools.partial(step, model, optimizer, data, no_sync)
        for name, (model, no_sync, optimizer) in models.items()
    }
    for run in runs.values():
        run()  # compiles
        run()  # follows the plan
    moved = {name: bytes_moved(models[name][0], run) for name, run in runs.items()}
    times = take_turns(list(runs.values()), repeats, watch=on_all_ranks)
    seconds = dict(zip(runs, times, strict=True))
    losses = {name: run().item() for name, run in runs.items()}
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    title = f"{len(data)} micro-batches of {data[0].numel()} tokens"
    lines = [f"{title:32}  s a step  (min-max)  speed  gathered MB  reduced MB   last loss"]
    for name, median in medians.items():
        gathered, reduced = moved[name]
        lines.append(
            f"{name:32}{median:10.2f}  {min(seconds[name]):.2f}-{max(seconds[name]):.2f}"
            f"{medians[BASELINE] / median:7.2f}{gathered / 1e6:13.0f}{reduced / 1e6:12.0f}"
            f"{losses[name]:12.5f}"
        )
    return "\n".join(lines)


def rank_main(rank, options, folder):
    torch.set_num_threads(1)
    opbuild.set_accelerator("cpu")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=options.ranks)
    models = {
        name: (model, no_sync, torch.optim.AdamW(model.parameters(), lr=1e-4))
        for name, (model, no_sync) in contenders(options.ranks).items()
    }
    for rows in options.rows:
        torch.compiler.reset()  # every contender gets kernels for this exact shape
        data = batches(options.micro_batches, rows, options.length, SMALL["vocab"], seed=rank)
        table = compare(models, data, options.repeats)
        if rank == 0:
            print(table, end="\n\n", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--rows", type=int, nargs="+", default=[2], help="sequences a micro-batch")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    count = sum(p.numel() for p in llama(**SMALL, device="meta").parameters())
    print(
        f"Llama of {count / 1e6:.1f}M parameters, {options.ranks} ranks, torch {torch.__version__}"
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (options, folder), nprocs=options.ranks)


if __name__ == "__main__":
    main()
