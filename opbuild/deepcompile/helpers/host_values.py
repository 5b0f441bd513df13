"""Real values for fake ones, and nested values on the host: what profiling a graph needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.deepcompile.helpers.nodes import hint
from opbuild.deepcompile.sharding.registry import is_shard
from opbuild.errors import InputError

Device = torch.device | str


def materialize_fake(v: Any, device: Device | None = None) -> Any:
    """Make nested fake tensors real, in the same layout: random floats, zero integers."""

    def real(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return hint(value)
        if not (isinstance(value, Tensor) and _torch.is_fake(value)):
            return value
        sizes, strides = [hint(n) for n in value.shape], [hint(n) for n in value.stride()]
        offset = hint(value.storage_offset())
        span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        elements = offset + (span if all(sizes) else 0)
        where = value.device if device is None else device
        with _torch.unset_fake_temporarily():
            if value.dtype.is_floating_point or value.dtype.is_complex:
                drawn = value.dtype if value.dtype.itemsize > 1 else torch.float32  # no fp8 randn
                data = torch.randn(elements, dtype=drawn, device=where).to(value.dtype)
            else:
                data = torch.zeros(elements, dtype=value.dtype, device=where)
            result = data.as_strided(sizes, strides, offset).detach()
            return result.requires_grad_(value.requires_grad)

    return _torch.tree_map(real, v)


@dataclass(frozen=True)
class _Away:
    """A tensor that was moved to the host, as opposed to one that lives there."""

    tensor: Tensor


class NodeValueOffloadHelper:
    """Named, nested values whose tensors can wait on the host instead of on `device`."""

    def __init__(self, device: Device) -> None:
        self.device = torch.device(device)
        self._values: dict[str, Any] = {}

    def save(self, name: str, v: Any, offload: bool) -> None:
        """Store a value in place of any other of that name."""
        self._values[name] = _torch.tree_map_only(Tensor, self._send, v) if offload else v

    def load(self, name: str) -> Any:
        """Return the value with its offloaded tensors back on the device."""
        return _torch.tree_map_only(
            _Away, lambda away: away.tensor.to(self.device), self._get(name)
        )

    def get_offloaded_value(self, name: str) -> Any:
        """Return the value as it is stored, moving nothing."""
        return _torch.tree_map_only(_Away, lambda away: away.tensor, self._get(name))

    def has_value(self, name: str) -> bool:
        return name in self._values

    def clear(self) -> None:
        self._values.clear()

    def _send(self, tensor: Tensor) -> Tensor | _Away:
        if tensor.device.type != self.device.type:
            return tensor
        return _Away(tensor.detach().to("cpu").requires_grad_(tensor.requires_grad))

    def _get(self, name: str) -> Any:
        if name not in self._values:
            raise InputError(f"No value was saved as {name!r}. Check with has_value() first.")
        return self._values[name]


class TensorOffloadHelper:
    """Moves the data of a call's arguments to the host, in place, and brings it back."""

    def __init__(self) -> None:
        self._arguments: list[Any] = []
        self._moved: dict[int, tuple[Tensor, torch.device]] = {}

    def offload(self, argument: Any) -> None:
        """Record an argument. Its base tensors move; views and shards stay where they are."""
        self._arguments.append(argument)
        _torch.tree_map_only(Tensor, self._send, argument)

    def reload(self, in_place: bool) -> list[Any]:
        """Return the arguments in order: the originals moved back, or copies on their devices."""
        back = {key: tensor.data.to(device) for key, (tensor, device) in self._moved.items()}
        for key, (tensor, _) in self._moved.items():
            if in_place:
                tensor.data = back[key]
            else:
                back[key].requires_grad_(tensor.requires_grad)
        if in_place:
            self._moved.clear()
            return list(self._arguments)
        return [
            _torch.tree_map_only(Tensor, lambda t: back.get(id(t), t), a) for a in self._arguments
        ]

    def _send(self, tensor: Tensor) -> None:
        if _torch.base_of(tensor) is None and not is_shard(tensor):
            self._moved.setdefault(id(tensor), (tensor, tensor.device))
            tensor.data = tensor.data.to("cpu")
