"""Facts about single nodes of an FX graph. Nothing here loads the runtime."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from opbuild import _torch
from opbuild.errors import InputError

aten = torch.ops.aten

# Their schemas hide that the result shares the input's storage.
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_NEVER_OFFLOADED = {"lt", "le", "gt", "ge", "eq", "ne", "sym_size", "getitem"}


def op_name(node: Node) -> str:
    """The qualified name of the torch op that a node calls, such as "aten::mm", or ""."""
    target = node.target
    if isinstance(target, _torch.OpOverload):
        target = target.overloadpacket
    return target._qualified_op_name if isinstance(target, _torch.OpOverloadPacket) else ""


@functools.cache
def _returns_alias(op: _torch.OpOverload) -> bool:
    declared = any(result.alias_info is not None for result in op._schema.returns)
    return declared or op.overloadpacket in _UNDECLARED_VIEWS


def get_no_copy_ops() -> set[Any]:
    """Return the ops whose output aliases an input, read off their schemas."""
    found = set()
    for name in _torch.all_op_names():
        namespace, _, rest = name.partition("::")
        if namespace in ("aten", "prims", "dc"):
            base, _, overload = rest.partition(".")
            op = getattr(
                getattr(getattr(torch.ops, namespace), base, None), overload or "default", None
            )
            if isinstance(op, _torch.OpOverload) and _returns_alias(op):
                found.add(op)
    return found


def aliased_input(node: Node) -> Node | None:
    """The input whose storage the node's value shares, if any."""
    target: Any = node.target
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if target is operator.getitem:
        sliced = isinstance(value_of(source), torch.Tensor) and _is_basic_index(node.args[1])
        return source if sliced or aliased_input(source) is not None else None
    if node.op == "call_method" or getattr(target, "__module__", None) == "torch":
        # A graph from dynamo or symbolic_trace, which names no overload.
        target = getattr(aten, target if isinstance(target, str) else target.__name__, None)
    if isinstance(target, _torch.OpOverloadPacket):
        overloads = [getattr(target, name) for name in target.overloads() if "out" not in name]
        target = next((op for op in overloads if _takes_tensor_first(op)), None)
    if not (isinstance(target, _torch.OpOverload) and _returns_alias(target)):
        return None
    if isinstance(out := node.kwargs.get("out"), Node):
        return out
    # reshape, contiguous and to may copy; the traced values tell whether they did.
    before, after = value_of(source), value_of(node)
    may_copy = _torch.has_kernel_for_key(target.name(), "CompositeImplicitAutograd")
    if may_copy and isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
        return source if before.untyped_storage() is after.untyped_storage() else None
    return source


def _takes_tensor_first(op: _torch.OpOverload) -> bool:
    arguments = op._schema.arguments
    return (
        bool(arguments)
        and isinstance(arguments[0].type, torch.TensorType)
        and _torch.has_kernel(op.name())
    )


def _is_basic_index(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or isinstance(part, (int, slice)) for part in parts)


def value_of(node: Node) -> Any:
    """What tracing recorded of the node's result: fake tensors, their metadata, or None."""
    for key in ("val", "example_value", "tensor_meta"):
        if key in node.meta:
            return node.meta[key]
    return None


def get_input_nodes(graph: Graph) -> list[Node]:
    """Return the placeholders, in order."""
    return list(graph.find_nodes(op="placeholder"))


def get_param_nodes(graph: Graph, index_to_ds_ids: Iterable[Sequence[Any]]) -> list[Node]:
    """Return the placeholders that the first item of each tuple indexes."""
    inputs = get_input_nodes(graph)
    indices = [entry[0] for entry in index_to_ds_ids]
    if wrong := [index for index in indices if not 0 <= index < len(inputs)]:
        raise InputError(f"The graph has {len(inputs)} inputs, so it has none at {wrong}.")
    return [inputs[index] for index in indices]


def get_activation_node_names(
    graph: Graph, param_nodes_bw: Iterable[Node], fwd_output_names: Iterable[str]
) -> list[str]:
    """Name a backward graph's inputs that are forward outputs and not parameters."""
    wanted = set(fwd_output_names) - {node.name for node in param_nodes_bw}
    return [node.name for node in get_input_nodes(graph) if node.name in wanted]


def get_index_by_graph_id(graph_order: Iterable[Sequence[Any]], target_graph_id: int) -> int:
    """Return the position of an id among `(id, anything)` pairs, or -1."""
    return next((i for i, pair in enumerate(graph_order) if pair[0] == target_graph_id), -1)


def is_comm_op(node: Node) -> bool:
    """Tell whether a pass marked the node as communication."""
    return bool(node.meta.get("comm", False))


def is_release_node(node: Node) -> bool:
    """Tell whether the node calls `dc.release_param`."""
    return op_name(node) == "dc::release_param"


def exclude_from_act_offload(node: Node) -> bool:
    """Tell whether the node is a comparison, a size or an item of a tuple."""
    name = op_name(node).partition("::")[2] or str(getattr(node.target, "__name__", node.target))
    return node.op in ("call_function", "call_method") and name in _NEVER_OFFLOADED


def dtype_to_elem_size(dtype: torch.dtype) -> int:
    """Return the bytes that one element takes."""
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"Expected a torch.dtype such as torch.float32, not {dtype!r}.")
    return dtype.itemsize


def hint(size: int | torch.SymInt) -> int:
    """A size's value in the call that was traced, or 0 if it depends on data. Adds no guard."""
    if isinstance(size, int):
        return size
    return int(size.node.hint or 0)


def tensor_meta_size(meta: Any) -> int:
    """Return the bytes of a tensor, of its metadata, or of any nesting of them."""
    if hasattr(meta, "shape") and hasattr(meta, "dtype"):
        return math.prod(hint(size) for size in meta.shape) * dtype_to_elem_size(meta.dtype)
    if isinstance(meta, dict):
        meta = list(meta.values())
    return sum(map(tensor_meta_size, meta)) if isinstance(meta, (list, tuple)) else 0
