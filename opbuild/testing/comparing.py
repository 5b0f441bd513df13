"""Loading an op, making its inputs and judging its outputs."""

from __future__ import annotations

from typing import Any

import torch

from opbuild import _torch
from opbuild.plugin.accelerator import Accelerator
from opbuild.testing.verdicts import Failed, blaming, expect, expect_equal

__all__: list[str] = []

# Of the largest value expected: a few roundings to the type, or a long sum in float32.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def loaded(a: Accelerator, name: str) -> tuple[Any, str, str]:
    """Return a built-in op, its builder's name, and where the builder comes from."""
    builder = a.create_op_builder(name)
    if builder is None:
        raise Failed("create_op_builder", f"gave None for the built-in op {name!r}")
    kind = type(builder)
    with blaming(kind.__name__):
        return builder.load(), kind.__name__, kind.__module__


class Inputs:
    """Makes the same random tensors on every device."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    @classmethod
    def for_each_dtype(cls, a: Accelerator) -> list[Inputs]:
        """Return a maker for each floating type that an accelerator claims."""
        dtypes = [dtype for dtype in a.supported_dtypes() if dtype in _TOLERANCE]
        return [cls(a.current_device_name(), dtype) for dtype in dtypes]

    def __call__(self, *shape: int) -> torch.Tensor:
        """Return normal random numbers."""
        drawn = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        return drawn.to(self.device, self.dtype)

    def image(self, *shape: int) -> torch.Tensor:
        """Return normal random numbers, laid out channels-last."""
        return self(*shape).contiguous(memory_format=torch.channels_last)

    @staticmethod
    def widened(value: Any, dtype: torch.dtype = torch.float64) -> Any:
        """Return a host copy of a tensor, in `dtype` if it is floating; anything else as it is."""
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.to("cpu", copy=True)
        return copy.to(dtype) if copy.is_floating_point() else copy


def expect_close(
    got: object, wanted: Any, new: Inputs, member: str, what: str, slack: float = 1.0
) -> None:
    """Fail unless an op's output is the reference's, up to rounding."""
    case = f"for {what} in {new.dtype}"
    if isinstance(wanted, list | tuple):
        if not isinstance(got, list | tuple) or len(got) != len(wanted):
            raise Failed(member, f"did not give {len(wanted)} tensors {case}")
        for one, its_reference in zip(got, wanted, strict=True):
            expect_close(one, its_reference, new, member, what, slack)
        return
    if not isinstance(got, torch.Tensor):
        raise Failed(member, f"gave {got!r}, not a tensor, {case}")
    form = (tuple(wanted.shape), new.dtype, new.device.type)
    expect_equal((tuple(got.shape), got.dtype, got.device.type), form, member, case)
    if wanted.numel():
        error = (new.widened(got) - wanted).abs().max().item()
        allowed = slack * _TOLERANCE[new.dtype] * wanted.abs().max().item()
        problem = f"is {error:.3g} from the reference, where {allowed:.3g} is allowed, {case}"
        expect(error <= allowed, member, problem)


def expect_like_portable(
    ops: tuple[Any, Any], method: str, call: dict[str, Any], new: Inputs, member: str
) -> None:
    """Fail unless a method of an op gives what the portable op gives on the host, in float32."""
    op, portable = ops
    wide = _torch.tree_map(lambda value: new.widened(value, torch.float32), call)
    with blaming(member):
        got = getattr(op, method)(**call)
    # torch lets float32 convolutions round their inputs to TF32 by default.
    slack = 100 if (method, new.dtype) == ("conv2d", torch.float32) else 1
    what = f"{method}({', '.join(call)})"
    expect_close(got, getattr(portable, method)(**wide), new, member, what, slack)
