"""Memory as it really is, node by node."""

from __future__ import annotations

import torch
from torch.fx import Graph

from opbuild.deepcompile.runtime import is_rank0, logger
from opbuild.plugin.selection import get_accelerator


@torch.fx.node.has_side_effect
def _report_memory(label: str) -> None:
    if not is_rank0():
        return
    accelerator = get_accelerator()
    allocated, peak = accelerator.memory_allocated(), accelerator.max_memory_allocated()
    logger.info("%s: allocated %d bytes, peak %d", label, allocated, peak)
    accelerator.reset_peak_memory_stats()


def add_mem_profile_nodes(graph: Graph, prefix: str) -> None:
    """Make the graph log, on rank 0, the memory allocated after each node and its peak."""
    for node in list(graph.nodes):
        if node.op not in ("placeholder", "output") and node.target is not _report_memory:
            with graph.inserting_after(node):
                graph.call_function(_report_memory, (f"{prefix} {node.name}",))
