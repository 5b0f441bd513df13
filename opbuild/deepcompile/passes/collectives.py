"""Lower gathers and their gradients to the runtime's ops."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from opbuild.deepcompile.helpers.liveness import get_last_uses, positions
from opbuild.deepcompile.helpers.nodes import op_name, tensor_meta_size
from opbuild.deepcompile.passes.editing import (
    GATHER,
    PREFETCH,
    REDUCE,
    SCATTER,
    add_call,
    argument,
    calls,
    first_step,
    is_small,
)
from opbuild.errors import UnsupportedError

dc = torch.ops.dc


def _buckets(gathers: Sequence[Node], bucket_bytes: int) -> list[list[Node]]:
    """Runs of gathers that fill a bucket. The small ones all join the first."""
    buckets = [[node for node in gathers if is_small(node)]]
    size = 0
    for node in gathers:
        if not is_small(node):
            more = tensor_meta_size(node.meta["val"])
            if size and size + more > bucket_bytes:
                buckets.append([])
                size = 0
            buckets[-1].append(node)
            size += more
    return [bucket for bucket in buckets if bucket]


def _sink(graph: Graph) -> None:
    """Move each gather down to its first use."""
    order = positions(graph)
    for node in calls(graph, GATHER):
        if node.users:
            min(node.users, key=order.__getitem__).prepend(node)
        else:
            graph.erase_node(node)


def lower_gathers(graph: Graph, bucket_bytes: int) -> None:
    """Gather a bucket before its first use; wait for each weight then, and release it after."""
    _sink(graph)
    last_use, _ = get_last_uses(graph)
    order = positions(graph)
    # Found first, because a last use may be a view that is about to be given another input.
    after_last = {node: last_use[node] for node in calls(graph, GATHER)}
    for number, bucket in enumerate(_buckets(list(after_last), bucket_bytes)):
        start = min(bucket, key=order.__getitem__) if number else first_step(graph)
        shards = [argument(node, 0) for node in bucket]
        token = add_call(start, dc.prefetch_params_fused.default, shards, False, None, comm=True)
        for node, shard in zip(bucket, shards, strict=True):
            weight = add_call(node, dc.allgather_param.default, *node.args, token, comm=True)
            weight = add_call(node, dc.wait_allgather.default, weight, shard, comm=True)
            node.replace_all_uses_with(weight)
            last = after_last[node]
            end = last if last.op == "output" else last.next
            add_call(end, dc.release_param.default, weight, shard, comm=True)
    for node in after_last:
        graph.erase_node(node)


def lower_gradients(graph: Graph) -> None:
    """Hand each weight's gradient to the runtime, which fills in `shard.grad` by itself."""
    order = positions(graph)
    scatters = calls(graph, SCATTER)
    final = {argument(node, 1): node for node in scatters}
    # Autograd's order is the same on every rank. Moving a node up must not change it.
    floor = None
    for node in scatters:
        grad, shard = argument(node, 0), argument(node, 1)
        place = max(filter(None, (grad, floor)), key=order.__getitem__).next
        while place.op == "placeholder" or op_name(place) == REDUCE:
            place = place.next
        floor = max(filter(None, (grad, floor)), key=order.__getitem__)
        add_call(place, dc.reduce_grad.default, grad, shard, final[shard] is node, None, comm=True)
    for node in scatters:
        _remove_zero(node)


def _remove_zero(node: Node) -> None:
    """Erase a term of a shard's gradient, leaving any terms that come from the shard itself."""
    for user in list(node.users):
        if user.op == "output":
            user.args = torch.fx.node.map_arg(user.args, lambda arg: None if arg is node else arg)
        elif op_name(user) != "aten::add":
            raise UnsupportedError(
                f"A shard's gradient is passed to {user.target} inside a compiled graph.\n"
                "  Remove the hook on that parameter, and read its .grad after backward()."
            )
        elif others := [source for source in user.all_input_nodes if source is not node]:
            user.replace_all_uses_with(others[0])
            node.graph.erase_node(user)
        else:
            _remove_zero(user)
    node.graph.erase_node(node)


def chain(graph: Graph, token: Node) -> None:
    """Make each op that can start a collective depend on the one before it."""
    for node in calls(graph, PREFETCH, REDUCE):
        node.update_arg(len(node.args) - 1, token)
        token = node
