"""What really ran and what was really allocated, according to torch's profiler."""

import itertools
import math

import torch

GATHER = "_c10d_functional::all_gather_into_tensor_coalesced"
REDUCE = "_c10d_functional::reduce_scatter_tensor_coalesced"


def _profile(run, **options):
    with torch.autograd.profiler.profile(use_kineto=True, **options) as profile:
        run()
    return profile.kineto_results


def _ops(run, names):
    found, todo = [], list(_profile(run, record_shapes=True).experimental_event_tree())
    while todo:
        found.append(event := todo.pop())
        todo += event.children
    return sorted((e for e in found if e.name in names), key=lambda event: event.start_time_ns)


def ops_run(run, *names):
    return [event.name for event in _ops(run, names)]


def collectives(run):
    """The kind of each collective, and the elements of each tensor that this rank put in."""
    kinds = {GATHER: "gather", REDUCE: "reduce"}
    return [
        (kinds[event.name], [math.prod(tensor.sizes) for tensor in event.extra_fields.inputs[0]])
        for event in _ops(run, kinds)
    ]


def elements(seen, kind):
    return sum(sum(sizes) for name, sizes in seen if name == kind)


def peak_bytes(run):
    """The most that `run` had allocated on the CPU at once."""
    events = sorted(_profile(run, profile_memory=True).events(), key=lambda e: e.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
