"""The front of the workspace. Its memory belongs to the process, however often it is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.checks import require_positive
from opbuild.ops.library import Op, needs_dispatcher, operator
from opbuild.ops.workspace import blocks, scratch
from opbuild.ops.workspace.cache import KVCache, caches_on
from opbuild.ops.workspace.checks import check_counter, check_outside_capture
from opbuild.ops.workspace.reference import ReferenceKernels

Device = torch.device | str
MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


class Workspace(Op[ReferenceKernels]):
    """What a `WorkspaceBuilder` loads.

    `device_type`, if given, is the default device and the only one that the kernels can write.
    """

    def __init__(
        self, backend: str, kernels: ReferenceKernels, device_type: str | None = None
    ) -> None:
        super().__init__(backend, kernels)
        self._device_type = device_type

    def scratch(
        self, shape: Sequence[int], dtype: torch.dtype, device: Device | None = None
    ) -> Tensor:
        """An uninitialised, contiguous, aligned tensor for work on the current stream.

        Its memory is handed out again only after it and all its views are gone.
        """
        if needs_dispatcher():
            # A compiler plans memory for itself.
            return torch.empty(shape, dtype=dtype, device=device or self._device_type)
        try:
            valid = all(isinstance(size, int) and size >= 0 for size in shape)
        except TypeError:
            valid = False
        if not valid:
            raise InputError(f"scratch: shape must be a sequence of sizes, and it is {shape!r}.")
        return scratch.take(shape, _checked_dtype(dtype), self._device(device))

    def kv_cache(
        self,
        *,
        layers: int,
        batch: int,
        heads: int,
        max_tokens: int,
        head_size: int,
        dtype: torch.dtype,
        device: Device | None = None,
    ) -> KVCache:
        """An empty KV cache. Its memory goes with it, or with `release`."""
        place = self._device(device)
        check_outside_capture("allocate a KV cache", place)
        if self._device_type not in (None, place.type):
            raise InputError(
                f"This workspace was loaded for {self._device_type}, and a cache on {place} was "
                f"asked for. Use opbuild.load_op('workspace', device={place.type!r})."
            )
        sizes = {"batch": batch, "heads": heads, "max_tokens": max_tokens, "head_size": head_size}
        require_positive(layers=layers, **sizes)
        return KVCache(self, layers, tuple(sizes.values()), _checked_dtype(dtype), place)

    def release(self, device: Device | None = None) -> None:
        """Give torch back the arenas and KV caches of one device, or of all.

        Memory that a view or a captured graph uses stays valid for as long as they live.
        """
        place = _parsed(device)
        scratch.release(place)
        for cache in caches_on(place):
            cache.release()
        blocks.collect()

    def retake(self, device: Device | None = None) -> None:
        """Allocate again what was released. KV caches come back empty."""
        place = _parsed(device)
        check_outside_capture("retake the workspace", self._device(place))
        for cache in caches_on(place):
            cache.retake()
        scratch.retake(place)

    def nbytes(self, device: Device | None = None) -> int:
        """The memory held on one device, or on all, with what is kept for live graphs."""
        blocks.collect()
        return scratch.nbytes(_parsed(device)) + blocks.nbytes(_parsed(device))

    @operator("cache_append", fake=lambda call: None, mutates_args=("block",), has_kernel=False)
    def _append(
        self, block: Tensor, key: Tensor, value: Tensor, end: int, counter: Tensor | None
    ) -> None:
        check_counter(counter, key.size(2), block)
        blocks.protect(block)
        key, value = apart(dense_rows(key), block), apart(dense_rows(value), block)
        self.kernels.append(block, key, value, end, apart(counter, block))

    def _device(self, device: Device | None) -> torch.device:
        return _parsed(device or self._device_type) or torch.get_default_device()


def dense_rows(tensor: Tensor) -> Tensor:
    """The tensor, copied only if its last dimension has gaps, which the kernels cannot read."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def apart(source: MaybeTensor, block: Tensor) -> MaybeTensor:
    """A kernel's input, copied if it lies in the block that the kernel writes."""
    if source is not None and 0 <= source.data_ptr() - block.data_ptr() < block.nbytes:
        return source.clone()
    return source


def _parsed(device: Device | None) -> torch.device | None:
    if device is None or isinstance(device, torch.device):
        return device
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device. Pass one such as 'cuda:0'.") from error


def _checked_dtype(dtype: torch.dtype) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"dtype must be a torch.dtype such as torch.float16, not {dtype!r}.")
    return dtype
