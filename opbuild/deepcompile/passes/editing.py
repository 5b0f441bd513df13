"""What the passes share: finding our ops in a graph, and adding nodes that carry fake values."""

from __future__ import annotations

import contextlib
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from opbuild import _torch
from opbuild.deepcompile.helpers.nodes import op_name, tensor_meta_size

GATHER = "opbuild_dc::gather"
SCATTER = "opbuild_dc::scatter"
ENTER = "opbuild_dc::enter"
PREFETCH = "dc::prefetch_params_fused"
REDUCE = "dc::reduce_grad"

_SMALL_BYTES = 1 << 20


def calls(graph: Graph, *names: str) -> list[Node]:
    """The nodes that call any of these ops, in order."""
    return [node for node in graph.nodes if op_name(node) in names]


def argument(node: Node, index: int) -> Node:
    source = node.args[index]
    assert isinstance(source, Node)
    return source


def shards_of(prefetch: Node) -> list[Node]:
    shards: Any = prefetch.args[0]
    return list(shards)


def is_small(gather: Node) -> bool:
    """Biases and norm weights: they travel together, first, and are saved for backward."""
    weight: Tensor = gather.meta["val"]
    return weight.dim() <= 1 and tensor_meta_size(weight) <= _SMALL_BYTES


def first_step(graph: Graph) -> Node:
    """The first node that is not an input."""
    return cast(Node, next(node for node in graph.nodes if node.op != "placeholder"))


def add_call(before: Node, op: Any, *args: Any, comm: bool = False) -> Node:
    """Insert `op(*args)`, with the fake value that the compiler expects of every node."""
    graph = before.graph
    with graph.inserting_before(before):
        node = graph.call_function(op, args)
    values = map_arg(args, lambda source: source.meta["val"])
    with _torch.detect_fake_mode(values) or contextlib.nullcontext():
        node.meta["val"] = op(*values)
    node.meta["comm"] = comm
    return node
