"""Reads the "contents" of a format 1 save as format 2 has them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from opbuild.deepcompile.checkpoint.model_state import is_object
from opbuild.deepcompile.checkpoint.optimizer_state import on_device


def upgrade(
    contents: dict[str, Any],
    metadata: Metadata,
    model: nn.Module,
    read: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    ours = {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if is_object(name, value)
    }
    layouts = [contents["optimizer"]] if contents["optimizer"] else []
    for layout in layouts:
        states = layout.pop("state")
        layout["elementwise"] = {name: dtypes for name, (dtypes, _, _) in states.items()}
        layout["rest"] = {
            name: {**rest, **{key: on_device(rest[key]) for key in placed}}
            for name, (_, rest, placed) in states.items()
        }
    return {
        "shapes": {name: shape for name, shape in contents["shapes"].items() if name not in ours},
        "objects": _objects(metadata, ours, read),
        "left_out": {},
        "optimizers": layouts,
        "extra": contents["extra"],
    }


def _objects(
    metadata: Metadata, ours: Mapping[str, Any], read: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """Extra state was stored leaf by leaf, each under its path."""
    paths = {
        key: path[1:]
        for key, path in metadata.planner_data.items()
        if path[0] == "model" and path[1] in ours
    }
    leaves: dict[str, Any] = dict.fromkeys(paths)
    for key in paths:
        if isinstance(saved := metadata.state_dict_metadata[key], TensorStorageMetadata):
            leaves[key] = torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
    if leaves:
        read(leaves)
    tree: dict[Any, Any] = {}
    for key, (*parents, last) in paths.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, _Branch())
        node[last] = leaves[key]
    # An empty dict left no trace.
    return {name: _rebuilt(tree.get(name, _Branch()), like) for name, like in ours.items()}


class _Branch(dict[Any, Any]):
    """A dict, whose keys were made strings, or a list, whose keys are its indices."""


def _rebuilt(node: Any, like: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if any(isinstance(key, int) for key in node):
        likes = dict(enumerate(like)) if isinstance(like, list) else {}
        return [_rebuilt(node.get(i, _Branch()), likes.get(i)) for i in range(max(node) + 1)]
    like = like if isinstance(like, Mapping) else {}
    keys = {str(key): key for key in like}
    return {
        keys.get(text, text): _rebuilt(value, like.get(keys.get(text)))
        for text, value in node.items()
    }
