"""What really ran and what was really allocated, according to torch's profiler."""

import itertools
import math

import torch

GATHER = "_c10d_functional::all_gather_into_tensor_coalesced"
REDUCE = "_c10d_functional::reduce_scatter_tensor_coalesced"


def _events(run, **options):
    with torch.autograd.profiler.profile(use_kineto=True, **options) as profile:
        run()
    return sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())


def ops_run(run, *names):
    return [event.name() for event in _events(run) if event.name() in names]


def collectives(run):
    """The kind of each collective, and the elements of each tensor that this rank put in."""
    kinds = {GATHER: "gather", REDUCE: "reduce"}
    return [
        (kinds[event.name()], [math.prod(shape) for shape in event.structured_input_shapes()[0]])
        for event in _events(run, record_shapes=True)
        if event.name() in kinds
    ]


def elements(seen, kind):
    return sum(sum(sizes) for name, sizes in seen if name == kind)


def peak_bytes(run, device):
    """The most that `run` had allocated at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()
    events = _events(run, profile_memory=True)
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
