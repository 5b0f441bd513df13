"""Let saved activations wait on the host between the forward and backward passes."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from opbuild.deepcompile.helpers.liveness import base_of, get_last_uses, positions
from opbuild.deepcompile.helpers.nodes import (
    get_activation_node_names,
    get_input_nodes,
    hint,
    is_comm_op,
    tensor_meta_size,
)
from opbuild.deepcompile.passes.editing import add_call, first_step

dc = torch.ops.dc

_IN_FLIGHT = 2  # copies that may overlap compute, in each direction
_WORTHWHILE = 1 / 8  # of the mean size: smaller tensors cost more in calls than they free


def _dim_order(value: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, if the tensor has no gaps or overlaps."""
    order = sorted(range(value.dim()), key=lambda dim: -hint(value.stride()[dim]))
    expected = 1
    for dim in reversed(order):
        size = value.size(dim)
        if not (
            statically_known_true(size == 1) or statically_known_true(value.stride(dim) == expected)
        ):
            return None
        expected *= size
    return order if statically_known_true(value.storage_offset() == 0) else None


def _candidates(forward: Graph, backward: Graph, outputs: int, device: torch.device) -> list[Node]:
    """Saved tensors whose storage nothing else holds, in the order they are made."""
    results: Any = forward.output_node().args[0]
    holders = Counter(base_of(node) for node in results if isinstance(node, Node))
    saved: dict[str, Node] = {node.name: node for node in results[outputs:]}
    found = []
    for name in get_activation_node_names(backward, [], saved):
        node = saved[name]
        base, value = base_of(node), node.meta.get("val")
        if (
            isinstance(value, Tensor)
            and value.device == device
            and value.layout == torch.strided
            and value.dim() > 0
            and base.op == "call_function"
            and not is_comm_op(base)
            and holders[base] == 1
            and not free_unbacked_symbols(value)
            and tensor_meta_size(value) == tensor_meta_size(base.meta["val"]) > 0
            and _dim_order(value) is not None
        ):
            found.append(node)
    sizes = {node: tensor_meta_size(node.meta["val"]) for node in found}
    floor = _WORTHWHILE * sum(sizes.values()) / max(1, len(sizes))
    return sorted(
        (node for node in found if sizes[node] >= floor), key=positions(forward).__getitem__
    )


def add_offload(forward: Graph, backward: Graph, outputs: int, device: torch.device) -> None:
    """Save tickets in place of activations. The runtime moves as many as the plan says."""
    activations = _candidates(forward, backward, outputs, device)
    tickets = _add_sends(forward, activations)
    inputs = {node.name: node for node in get_input_nodes(backward)}
    _add_returns(backward, {inputs[node.name]: ticket for node, ticket in tickets.items()})


def _add_sends(graph: Graph, activations: list[Node]) -> dict[Node, Node]:
    output = graph.output_node()
    sends = {
        node: add_call(node.next, dc.offload_tensor.default, node, index, None)
        for index, node in enumerate(activations)
    }
    for node, send in sends.items():
        output.replace_input_with(node, send)
    last_use, _ = get_last_uses(graph)
    order = positions(graph)
    later = [*list(sends.values())[_IN_FLIGHT:], *[output.prev] * _IN_FLIGHT]
    tickets = {}
    for (node, send), follower in zip(sends.items(), later, strict=False):
        after = max(last_use[base_of(node)], follower, key=order.__getitem__)
        ticket = tickets[node] = add_call(after.next, dc.wait_offload.default, send)
        ticket.meta = {**node.meta, **ticket.meta, "saved_as": node.name}
        ticket.meta.pop("tensor_meta", None)
        output.replace_input_with(send, ticket)
    return tickets


def _add_returns(graph: Graph, tickets: dict[Node, Node]) -> None:
    order = positions(graph)
    output = graph.output_node()
    need = {node: min(node.users, key=order.__getitem__, default=output) for node in tickets}
    needed = sorted(tickets, key=lambda node: order[need[node]])
    starts = [first_step(graph)] * _IN_FLIGHT + [need[node] for node in needed]
    for node, start in zip(needed, starts, strict=False):
        dims = _dim_order(node.meta["val"])
        users = list(node.users)
        node.meta["val"] = tickets[node].meta["val"]
        node.meta.pop("tensor_meta", None)
        coming = add_call(start, dc.reload_tensor.default, node)
        value = add_call(need[node], dc.wait_reload.default, coming, dims)
        for user in users:
            user.replace_input_with(node, value)
