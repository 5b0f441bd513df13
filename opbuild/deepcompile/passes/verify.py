"""Check a lowered graph before it is compiled. A failure here is a fault in the passes."""

from __future__ import annotations

from torch.fx import Graph, Node

from opbuild.deepcompile.helpers.liveness import get_real_uses, positions
from opbuild.deepcompile.helpers.nodes import is_release_node, op_name
from opbuild.deepcompile.passes.editing import (
    ENTER,
    GATHER,
    PREFETCH,
    REDUCE,
    SCATTER,
    argument,
    calls,
    shards_of,
)
from opbuild.errors import OpBuildError


def _require(condition: bool, node: Node, fault: str) -> None:
    if not condition:
        raise OpBuildError(
            f"DeepCompile's passes made a wrong graph: '{node.name}' {fault}.\n"
            "  Please report this, with the model."
        )


def verify(graph: Graph) -> None:
    """Each weight is gathered, awaited, read and released in turn; collectives are chained."""
    graph.lint()
    order, uses = positions(graph), get_real_uses(graph)
    for node in calls(graph, GATHER, SCATTER):
        _require(False, node, "was not lowered")
    previous = next(iter(calls(graph, ENTER)), None)
    started: dict[Node, Node] = {}
    for node in calls(graph, PREFETCH, REDUCE):
        _require(previous is not None and node.args[-1] is previous, node, "is not chained")
        previous = node
        if op_name(node) == PREFETCH and not node.args[1]:
            started.update(dict.fromkeys(shards_of(node), node))
    for node in calls(graph, "dc::allgather_param"):
        start = started.get(argument(node, 0))
        _require(start is not None and order[start] < order[node], node, "is in no bucket")
        waits = [op_name(user) for user in node.users]
        _require(waits == ["dc::wait_allgather"], node, "is read without a wait")
        releases = [user for user in uses[node] if is_release_node(user)]
        _require(releases == uses[node][-1:] != [], node, "is not released after its last use")
