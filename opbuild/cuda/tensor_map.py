"""Tensor maps, which tell Hopper's and later GPUs' copy engine (TMA) how to read a tensor."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from opbuild.cuda import cubin, driver
from opbuild.errors import InputError, UnsupportedError

__all__ = ["TensorMap"]

BYTES = 128
# CUtensorMapDataType. It matters only to reductions, so any other dtype goes by its size.
_DATA_TYPES = {
    torch.int32: 3, torch.int64: 5, torch.float16: 6, torch.float32: 7, torch.float64: 8,
    torch.bfloat16: 9,
}  # fmt: skip
_TFLOAT32 = 11
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES, _PROMOTIONS = (0, 32, 64, 128), (0, 64, 128, 256)
_SOME_ADDRESS, _ANOTHER_ADDRESS = 1 << 40, 0x7F12_3456_7890


@dataclass(frozen=True, eq=False)
class TensorMap:
    """The argument for a `CUtensorMap`. What lies outside the sizes reads as zero.

    Dimensions run innermost first, as in CUDA. `strides` are in bytes, and leave out the innermost.
    `swizzle` and `promotion` (to L2) are spans in bytes, or 0 for none.
    """

    base: Any
    """The tensor at whose first element the map starts."""
    dtype: torch.dtype
    sizes: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    _: KW_ONLY
    steps: Sequence[int] | None = None
    swizzle: int = 0
    promotion: int = 0
    tf32: bool = False
    """Whether loads round float32 to TF32, which the tensor cores would truncate."""

    @classmethod
    def of(
        cls, tensor: torch.Tensor, box: Sequence[int], *, swizzle: int = 0, promotion: int = 0
    ) -> TensorMap:
        """A map of a whole tensor. `box` is the shape of one copy, in torch's order."""
        if tensor.dim() == 0 or (tensor.stride(-1) != 1 and tensor.size(-1) != 1):
            raise InputError(
                f"A tensor map needs a last stride of 1, and the strides are {tensor.stride()}. "
                "Pass tensor.contiguous()."
            )
        sizes = tensor.shape[::-1]
        # The stride of a dimension of size 1 is arbitrary, and the driver checks it all the same.
        strides = [
            16 if size == 1 else stride * tensor.itemsize
            for size, stride in zip(sizes[1:], tensor.stride()[-2::-1], strict=False)
        ]
        return cls(
            tensor, tensor.dtype, sizes, strides, box[::-1], swizzle=swizzle, promotion=promotion
        )

    @property
    def _span(self) -> int:
        """The bytes from its base to the end of its last element."""
        strides = (self.dtype.itemsize, *self.strides)
        return strides[0] + sum((n - 1) * s for n, s in zip(self.sizes, strides, strict=True))

    def _fault(self) -> str | None:
        """Which of the driver's rules it breaks. The driver says only "invalid argument"."""
        rank, steps = len(self.sizes), self.steps or [1] * len(self.sizes)
        if not 1 <= rank <= 5 or {len(self.strides) + 1, len(self.box), len(steps)} != {rank}:
            return "must have 1 to 5 sizes, a box and steps of as many, and one stride fewer"
        if self.dtype.itemsize not in _UNSIGNED:
            return "must have elements of 1, 2, 4 or 8 bytes"
        if self.tf32 and self.dtype != torch.float32:
            return "must have float32 elements to round them to TF32"
        if not all(0 < size <= 2**32 for size in self.sizes):
            return "must have sizes from 1 to 2^32"
        if not all(0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides):
            return "must have strides that are multiples of 16 bytes, under 2^40: pad the rows"
        if not all(0 < size <= 256 for size in self.box) or not all(0 < s <= 8 for s in steps):
            return "must have a box of sizes from 1 to 256, and steps from 1 to 8"
        if self.swizzle not in _SWIZZLES or self.promotion not in _PROMOTIONS:
            return f"must have a swizzle among {_SWIZZLES} and a promotion among {_PROMOTIONS}"
        row = self.box[0] * self.dtype.itemsize
        if row % 16 or row > (self.swizzle or row):
            return "must have a box whose rows are multiples of 16 bytes, and fit the swizzle"
        return None

    def _encoded(self, index: int) -> bytes:
        """The CUtensorMap, but for its first 8 bytes, which are the base's address."""
        _require_plain_address(index)
        data = bytearray(self._encoded_at(_SOME_ADDRESS, index))
        # Drivers up to CUDA 13.1 can set bit 85 for a small tensor, and Blackwell then faults.
        if self._span < 128 * 1024 and (driver.version() or (0, 0)) <= (13, 1):
            data[10] &= ~0x20
        return bytes(data[8:])

    def _encoded_at(self, address: int, index: int) -> bytes:
        rank = len(self.sizes)
        data_type = _DATA_TYPES.get(self.dtype, _UNSIGNED[self.dtype.itemsize])
        memory = ctypes.create_string_buffer(2 * BYTES)
        start = -ctypes.addressof(memory) % BYTES
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        with cubin.current(index):
            driver.call(
                "cuTensorMapEncodeTiled",
                ctypes.byref(memory, start),
                _TFLOAT32 if self.tf32 else data_type,
                rank,
                ctypes.c_void_p(address),
                *(wide(*self.sizes), wide(*self.strides)),
                *(narrow(*self.box), narrow(*self.steps or [1] * rank)),
                0,  # No interleaving.
                *(_SWIZZLES.index(self.swizzle), _PROMOTIONS.index(self.promotion)),
                0,  # Zeros outside, not NaNs.
            )
        return memory.raw[start : start + BYTES]


@functools.cache
def _require_plain_address(index: int) -> None:
    """A launch writes the address itself, which spares a call of the driver for each map."""
    if cubin.capability(index) < (9, 0):
        raise UnsupportedError(
            f"Tensor maps need compute capability 9.0, which cuda:{index} lacks."
        )
    sample = TensorMap(None, torch.float16, (64, 64), (128,), (64, 8))
    first, second = (sample._encoded_at(at, index) for at in (_SOME_ADDRESS, _ANOTHER_ADDRESS))
    if second != _ANOTHER_ADDRESS.to_bytes(8, "little") + first[8:]:
        raise UnsupportedError(
            f"The driver lays out tensor maps for cuda:{index} in a way that this release of "
            "opbuild does not know. Upgrade opbuild."
        )
