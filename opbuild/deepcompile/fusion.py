"""Which values inductor never writes to memory."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from opbuild.deepcompile.liveness import base_of, get_real_uses
from opbuild.deepcompile.nodes import aliased_input, op_name

_ELEMENTWISE = {
    *(f"prims::{name}" for name in ("convert_element_type", "iota", "inductor_random", "rev")),
    *(
        f"aten::{name}"
        for name in ["_to_copy", "_unsafe_index", "cat", "clone", "constant_pad_nd", "copy", "embedding", "full", "gather", "index", "repeat", "scalar_tensor", "select_scatter", "slice_scatter"]
    ),
}
# These write their result, and compute their inputs on the fly.
_CONSUMERS = {
    "prims::prepare_softmax_online",
    *(
        f"aten::{name}"
        for name in ["amax", "amin", "any", "argmax", "argmin", "index_put", "max", "mean", "min", "prod", "scatter", "scatter_add", "sum", "var", "var_mean"]
    ),
}
_MOST_READS = 4  # inductor stores a shared value that reads more buffers than this


def _is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or op_name(node) in _ELEMENTWISE


def fused_nodes(graph: Graph) -> set[Node]:
    """The element-wise nodes that only feed other generated kernels."""
    uses = get_real_uses(graph)
    returned = {base_of(node) for node in graph.output_node().all_input_nodes}
    reads: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        if not _is_elementwise(node) or node in returned or aliased_input(node) is not None:
            continue
        if all(_is_elementwise(user) or op_name(user) in _CONSUMERS for user in uses[node]):
            bases = map(base_of, node.all_input_nodes)
            buffers = set().union(*(reads.get(base, {base}) for base in bases))
            if len(uses[node]) < 2 or len(buffers) <= _MOST_READS:
                reads[node] = buffers
    return set(reads)
