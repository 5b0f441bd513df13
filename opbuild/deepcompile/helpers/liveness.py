"""How long the values of an FX graph live. A view keeps its base alive and adds no memory."""

from __future__ import annotations

import csv
import operator
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from opbuild.deepcompile.helpers.nodes import aliased_input, tensor_meta_size, value_of


def positions(graph: Graph) -> dict[Node, int]:
    return {node: index for index, node in enumerate(graph.nodes)}


def base_of(node: Node) -> Node:
    """The node that owns the storage behind a chain of views."""
    while (source := aliased_input(node)) is not None:
        node = source
    return node


def last_uses_through(graph: Graph, transparent: Callable[[Node, Node], bool]) -> dict[Node, Node]:
    """Each used node's last reader, where a `transparent(node, user)` passes its own on."""
    order = positions(graph)
    last: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        readers = [last.get(user, user) if transparent(node, user) else user for user in node.users]
        if readers:
            last[node] = max(readers, key=order.__getitem__)
    return last


def get_last_uses(graph: Graph) -> tuple[dict[Node, Node], dict[Node, list[Node]]]:
    """Return `(node_to_last_use, user_to_last_uses)`. Using a view counts as using its base."""
    node_to_last_use = last_uses_through(graph, lambda node, user: aliased_input(user) is node)
    user_to_last_uses: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node in node_to_last_use:
            user_to_last_uses.setdefault(node_to_last_use[node], []).append(node)
    return node_to_last_use, user_to_last_uses


def get_real_uses(graph: Graph) -> dict[Node, list[Node]]:
    """Map each node to the nodes that read its data, directly or through views, in order."""
    order = positions(graph)
    uses: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        found: set[Node] = set()
        for user in node.users:
            if aliased_input(user) is node:
                found.update(uses[user])
            elif user.op != "output":
                found.add(user)
        uses[node] = sorted(found, key=order.__getitem__)
    return dict(reversed(uses.items()))


@dataclass(frozen=True)
class Storage:
    """Memory that is live from one position in a graph to another, both included."""

    node: Node
    value: Any
    start: int
    end: int


def find_storages(graph: Graph, fused: Collection[Node] = ()) -> list[Storage]:
    """Every allocation in a graph. A `fused` value takes no memory and keeps its inputs alive."""
    order = positions(graph)
    last = last_uses_through(graph, lambda node, user: user in fused or aliased_input(user) is node)
    storages = []
    for node in graph.nodes:
        if node in fused or node.op == "output" or aliased_input(node) is not None:
            continue
        value, start = value_of(node), order[node]
        if _is_item(node):
            start = order[node.all_input_nodes[0]]
        elif _is_tuple(value) and node.users and all(map(_is_item, node.users)):
            # Each item that is read has a life of its own. The rest die at once.
            read = {user.args[1] for user in node.users}
            rest = [item for index, item in enumerate(value) if index not in read]
            storages.append(Storage(node, rest, start, start))
            continue
        storages.append(Storage(node, value, start, order[last.get(node, node)]))
    return storages


def _is_tuple(value: object) -> bool:
    return isinstance(value, (tuple, list)) and not hasattr(value, "dtype")


def _is_item(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and _is_tuple(value_of(source))


def count_inflight_values(graph: Graph, file_path: str | os.PathLike[str]) -> None:
    """Write a CSV of the bytes that are live at each node, its inputs and result included."""
    nodes = list(graph.nodes)
    order = positions(graph)
    node_to_last_use, user_to_last_uses = get_last_uses(graph)
    sized = [(storage, _size(storage)) for storage in find_storages(graph)]
    own = {storage.node: size for storage, size in sized}
    rows: list[Iterable[object]] = []
    for index, node in enumerate(nodes):
        live = {s.node: (size, s.end) for s, size in sized if size and s.start <= index <= s.end}
        last = node_to_last_use.get(node, node)
        returned = [size for size, end in live.values() if nodes[end].op == "output"]
        row = {
            "Node": node.name,
            "tensor_size": own.get(node, 0),
            "inflight_size": sum(size for size, _ in live.values()),
            "inflight_size_in_output": sum(returned),
            "args": [source.name for source in node.all_input_nodes],
            "users": [user.name for user in node.users],
            "node_to_last_use": last.name if last is not node else "NA",
            "lifetime": order[last] - index,
            "user_to_last_uses": [freed.name for freed in user_to_last_uses.get(node, [])],
            "inflight_values": [owner.name for owner in live],
        }
        rows += [row.values()] if index else [row.keys(), row.values()]
    with open(file_path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def _size(storage: Storage) -> int:
    noted = storage.node.meta.get("tensor_size")
    unknown = storage.value is None and isinstance(noted, (int, torch.SymInt))
    return int(noted or 0) if unknown else tensor_meta_size(storage.value)
