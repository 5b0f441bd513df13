"""Start each bucket's gather while the one before it is in use."""

from __future__ import annotations

import itertools

import torch
from torch.fx import Graph

from opbuild.deepcompile.passes.editing import PREFETCH, add_call, calls, shards_of


def add_prefetch(graph: Graph) -> None:
    """Add an early gather for each bucket but the first. The plan can switch them off."""
    op = torch.ops.dc.prefetch_params_fused.default
    for current, following in itertools.pairwise(calls(graph, PREFETCH)):
        early = add_call(current.next, op, shards_of(following), True, None, comm=True)
        # The bucket in use waits for this token, so a compiler cannot put the prefetch off.
        current.replace_all_uses_with(early)
