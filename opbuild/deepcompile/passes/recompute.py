"""Keep the partitioner from saving whole weights for the backward pass."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from opbuild.deepcompile.helpers.liveness import base_of
from opbuild.deepcompile.helpers.nodes import aliased_input, get_input_nodes, op_name
from opbuild.deepcompile.passes.editing import GATHER, argument, calls, is_small
from opbuild.errors import UnsupportedError

_COPIES = {
    "aten::_to_copy",
    "aten::cat",
    "aten::clone",
    "aten::constant_pad_nd",
    "prims::convert_element_type",
}
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_IN_PLACE = [
    getattr(operator, name) for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ipow")
]


def _gather_behind(node: object) -> Node | None:
    """The gather whose weight this is, or is a view of."""
    if not isinstance(node, Node):
        return None
    base = base_of(node)
    if getattr(base.target, "__name__", "") == "_get_data_attr":  # dynamo's `.data`
        return _gather_behind(base.args[0])
    return base if op_name(base) == GATHER else None


def returned_weights(graph: Graph) -> dict[int, int]:
    """In dynamo's graph: each output that is a weight, and the input that is its shard."""
    outputs: Any = graph.output_node().args[0]
    gathers = enumerate(map(_gather_behind, outputs))
    inputs = get_input_nodes(graph)
    return {at: inputs.index(argument(gather, 0)) for at, gather in gathers if gather}


def refuse_writes(graph: Graph) -> None:
    """In dynamo's graph: a write to a gathered weight would never reach its shard."""
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target))
        writes = node.target in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        targets = (*node.args[:1] * writes, node.kwargs.get("out"))
        if any(map(_gather_behind, targets)):
            raise UnsupportedError(
                f"The model's forward writes to a parameter ({name}), which sharding would lose.\n"
                "  Make it a buffer, or change it outside forward through model.parameters()."
            )


def merge_gathers(graph: Graph) -> None:
    """Leave one gather for each shard."""
    first: dict[Node, Node] = {}
    for node in calls(graph, GATHER):
        kept = first.setdefault(argument(node, 0), node)
        if kept is not node:
            node.replace_all_uses_with(kept)
            graph.erase_node(node)


def tag_weights(graph: Graph) -> None:
    """Have large weights, and their views and copies, gathered again in the backward pass.

    What else reads them is not recomputed, unless the user asked for it. Otherwise the weights
    that the backward pass gathers would depend on the partitioner's view of the input's shape.
    """
    weights: set[Node] = set()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if op_name(node) == GATHER:
            small = is_small(node)
            _tag(node, CheckpointPolicy.MUST_SAVE if small else CheckpointPolicy.MUST_RECOMPUTE)
            if not small:
                weights.add(node)
        elif node.op == "call_function" and weights.intersection(inputs):
            copied = op_name(node) in _COPIES and weights.issuperset(inputs)
            if copied or aliased_input(node) in weights:
                _tag(node, CheckpointPolicy.MUST_RECOMPUTE)
                weights.add(node)
            elif node.meta.get("recompute") not in _RECOMPUTED:
                _tag(node, CheckpointPolicy.MUST_SAVE)


def _tag(node: Node, policy: CheckpointPolicy) -> None:
    node.meta["recompute"] = policy
    # Between two checkpointed regions, a node with this id is saved whatever its policy.
    node.meta.pop("ac_graph_id", None)
