"""Which values inductor never writes to memory."""

from __future__ import annotations

import re

import torch
from torch.fx import Graph, Node

from opbuild.deepcompile.helpers.liveness import base_of, get_real_uses
from opbuild.deepcompile.helpers.nodes import aliased_input, op_name

_ELEMENTWISE = re.compile(
    r"prims::(convert_element_type|iota|inductor_random|rev)"
    r"|aten::(_to_copy|_unsafe_index|cat|clone|constant_pad_nd|copy|embedding|full|gather|index"
    r"|repeat|scalar_tensor|select_scatter|slice_scatter)"
)
# These write their result, and compute their inputs on the fly.
_CONSUMERS = re.compile(
    r"prims::prepare_softmax_online"
    r"|aten::(amax|amin|any|argmax|argmin|index_put|max|mean|min|prod|scatter|scatter_add|sum|var"
    r"|var_mean)"
)
_MOST_READS = 4  # inductor stores a shared value that reads more buffers than this


def _is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or bool(_ELEMENTWISE.fullmatch(op_name(node)))


def fused_nodes(graph: Graph) -> set[Node]:
    """The element-wise nodes that only feed other generated kernels."""
    uses = get_real_uses(graph)
    returned = {base_of(node) for node in graph.output_node().all_input_nodes}
    reads: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        if not _is_elementwise(node) or node in returned or aliased_input(node) is not None:
            continue
        if all(_is_elementwise(user) or _CONSUMERS.fullmatch(op_name(user)) for user in uses[node]):
            bases = map(base_of, node.all_input_nodes)
            buffers = set().union(*(reads.get(base, {base}) for base in bases))
            if len(uses[node]) < 2 or len(buffers) <= _MOST_READS:
                reads[node] = buffers
    return set(reads)
