"""What one compiled graph needs in memory, for any shapes and before any plan is chosen."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.fx import Graph, Node

from opbuild import _torch
from opbuild.deepcompile.helpers.liveness import Storage, base_of, find_storages, positions
from opbuild.deepcompile.helpers.nodes import hint, op_name
from opbuild.deepcompile.passes.editing import PREFETCH, REDUCE, argument, calls, shards_of
from opbuild.deepcompile.planning.fusion import fused_nodes

_TICKETS = ("dc::offload_tensor", "dc::wait_offload", "dc::reload_tensor")


@dataclass(frozen=True)
class Buffer:
    """Live from row `start` to row `end`, except that offloading frees the rows of `away`."""

    name: str
    size: int  # an index into Footprint.sizes
    start: int
    end: int
    away: tuple[int, int] | None = None


@dataclass(frozen=True)
class Gather:
    """The rows at which a weight must be requested, has arrived with its bucket and is freed."""

    slot: int
    due: int
    ready: int
    end: int


@dataclass(frozen=True)
class Gradient:
    slot: int
    row: int
    last: bool


@dataclass(eq=False)
class Footprint:
    """Rows are the forward graph's nodes, then the backward's. Slots number the graph's shards."""

    ends_call: bool  # no graph break follows
    rows: list[str] = field(default_factory=list)
    forward_rows: int = 0
    symbols: list[sympy.Expr] = field(default_factory=list)
    sizes: list[sympy.Expr] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    offloadable: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)  # also among `buffers`
    loss_inputs: list[int] = field(default_factory=list)  # fp32 sizes of outputs, if none is a loss
    gathers: list[Gather] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    orders: list[list[tuple[str, list[int]]]] = field(default_factory=list)  # for each direction
    hints: dict[sympy.Expr, int] = field(default_factory=dict)

    def key(self) -> str:
        """The same in every process that compiles this graph, so compiler caches still hit."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]

    def evaluate(self, values: Sequence[int]) -> list[int]:
        """The bytes of each size, given the values of `symbols` in one call."""
        known = {**self.hints, **dict(zip(self.symbols, values, strict=True))}
        numbers = {symbol: sympy.Integer(value) for symbol, value in known.items()}
        return [int(size.xreplace(numbers)) for size in self.sizes]


class _Measurer:
    def __init__(
        self, footprint: Footprint, shards: Sequence[Node], device: torch.device, fuses: bool
    ) -> None:
        self.footprint, self.device, self.fuses = footprint, device, fuses
        self.slots = {node.name: slot for slot, node in enumerate(shards)}
        self.indices: dict[sympy.Expr, int] = {}

    def size(self, value: Any, element: int | None = None) -> int:
        total = sympy.Integer(0)
        for leaf in _torch.tree_leaves(value):
            if isinstance(leaf, Tensor) and leaf.device == self.device:
                total += math.prod(map(self._extent, leaf.shape)) * (element or leaf.element_size())
        if total not in self.indices:
            self.indices[total] = len(self.footprint.sizes)
            self.footprint.sizes.append(total)
        return self.indices[total]

    def _extent(self, size: int | torch.SymInt) -> Any:
        if isinstance(size, int):
            return size
        expression, known = size.node.expr, set(self.footprint.symbols)
        for symbol in sorted(expression.free_symbols - known, key=str):
            traced = size.node.shape_env.create_symintnode(symbol, hint=None)
            self.footprint.hints.setdefault(symbol, hint(traced))
        return expression

    def add_graph(self, graph: Graph) -> tuple[dict[Node, Storage], dict[Node, int]]:
        """Record a graph's rows and collectives. Returns its storages and each node's row."""
        footprint = self.footprint
        offset = len(footprint.rows)
        footprint.rows += [node.name for node in graph.nodes]
        row = {node: offset + index for node, index in positions(graph).items()}
        storages = {
            s.node: Storage(s.node, s.value, offset + s.start, offset + s.end)
            for s in find_storages(graph, fused_nodes(graph) if self.fuses else ())
        }
        requests: dict[Node, int] = {}
        order = []
        for node in calls(graph, PREFETCH, REDUCE):
            if op_name(node) == REDUCE:
                slot = self.slots[argument(node, 1).name]
                footprint.gradients.append(Gradient(slot, row[node], bool(node.args[2])))
                order.append(("reduce" if node.args[2] else "stage", [slot]))
                continue
            requests.update(dict.fromkeys(shards_of(node), row[node]))  # the early one comes first
            slots = [self.slots[shard.name] for shard in shards_of(node)]
            order.append(("prefetch" if node.args[1] else "gather", slots))
        footprint.orders.append(order)
        ready: dict[int, int] = {}
        for node in calls(graph, "dc::allgather_param"):
            shard, end = argument(node, 0), storages.pop(node).end
            due = requests[shard]
            ready.setdefault(due, row[node] + 1)
            footprint.gathers.append(Gather(self.slots[shard.name], due, ready[due], end))
        return storages, row


def measure(
    forward: Graph,
    backward: Graph | None,
    footprint: Footprint,
    shards: Sequence[Node],
    outputs: int,
    device: torch.device,
    fuses: bool,
) -> None:
    """Fill in `footprint` from lowered graphs whose first `outputs` results go to the caller."""
    measurer = _Measurer(footprint, shards, device, fuses)
    made, row = measurer.add_graph(forward)
    footprint.forward_rows = len(footprint.rows)
    later, later_row = measurer.add_graph(backward) if backward else ({}, {})
    final = len(footprint.rows) - 1
    results: list[Any] = _torch.tree_leaves(forward.output_node().args)
    inputs = {node.name: storage for node, storage in later.items() if node.op == "placeholder"}

    ends = {node: storage.end for node, storage in made.items()}
    for node in results[outputs:]:
        if node.name in inputs and base_of(node) in ends:
            ends[base_of(node)] = max(ends[base_of(node)], inputs[node.name].end)
    returned = [node for node in results[:outputs] if isinstance(node, Node)]
    for base in dict.fromkeys(map(base_of, returned)):
        if base in made and base.op != "placeholder":
            size = measurer.size(made[base].value)
            footprint.outputs.append(Buffer(base.name, size, made[base].start, ends[base]))
    values = [node.meta.get("val") for node in returned]
    floats = [v for v in values if isinstance(v, Tensor) and v.is_floating_point()]
    if backward and all(value.dim() for value in floats):
        footprint.loss_inputs = [measurer.size(value, element=4) for value in floats]

    # A ticket stands for the activation that it was made from.
    for send in calls(forward, "dc::offload_tensor"):
        (ticket,) = send.users
        base = base_of(argument(send, 0))
        (coming,) = inputs[ticket.meta["saved_as"]].node.users
        (arrived,) = coming.users
        storage = made.pop(base)
        away = (max(storage.end, row[ticket]) + 1, later_row[coming] - 1)
        end = later.pop(arrived).end
        size = measurer.size(storage.value)
        footprint.offloadable.append(Buffer(base.name, size, storage.start, end, away))

    for node, storage in (*made.items(), *later.items()):
        start, end = storage.start, ends.get(node, storage.end)
        if node.op == "placeholder" and node in later and node.name.startswith("tangents"):
            start, end = footprint.forward_rows, final  # autograd holds them throughout
        elif node.op != "call_function" or op_name(node) in _TICKETS:
            continue
        footprint.buffers.append(Buffer(node.name, measurer.size(storage.value), start, end))

    small = {base_of(node) for node in results[outputs:] if node.name in inputs}
    held = {
        measurer.slots[argument(n, 0).name] for n in small if op_name(n) == "dc::allgather_param"
    }
    footprint.gathers[:] = [
        replace(g, end=final) if g.slot in held else g for g in footprint.gathers
    ]
