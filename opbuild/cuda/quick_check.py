"""The usual call's checks as one generated expression: a loop would cost as much as the launch.

It passes only what `parameters.Packed` would, and leaves it the rest, to say what is wrong.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opbuild import _torch
from opbuild.cuda.parameters import FORMATS, Parameters, alignment_of, dtypes_of
from opbuild.errors import OpBuildError

# A tensor whose storage was freed has its offset for an address, and a GPU's memory lies far above.
_LOWEST_ADDRESS = 1 << 40

_SOURCE = """
def around(launch, otherwise):
    def call(*arguments):
        try:
            [{names}] = arguments
            if {conditions}:
                launch({values})
                {after}
                return
        except (AttributeError, ValueError, OverflowError, RuntimeError, error) as failure:
            if isinstance(failure, OpBuildError):
                raise
        otherwise(*arguments)
    return call
"""


class QuickCheck(NamedTuple):
    late: list[tuple[int, str]]
    around: Callable[[Callable[..., None], Callable[..., None]], Callable[..., None]]
    """Joins a launch that takes every parameter late to the function for any other call."""


def quick_check(parameters: Parameters, index: int) -> QuickCheck | None:
    """For a kernel of numbers and typed pointers, on one device."""
    scope: dict[str, Any] = {"bump": _torch.increment_version, "error": struct.error}
    scope |= {"OpBuildError": OpBuildError, "plain": (torch.Tensor, torch.nn.Parameter)}
    conditions, values, formats, written = ["True"], [], [], ""
    for i, (_, kind) in enumerate(parameters):
        if kind["kind"] == "pointer":
            dtypes = scope[f"dtypes{i}"] = dtypes_of(kind["to"])
            conditions += [f"type(a{i}) in plain", *[f"a{i}.dtype in dtypes{i}"] * bool(dtypes)]
            conditions += [f"a{i}.is_cuda", f"a{i}.get_device() == {index}"]
            conditions += [
                f"a{i}.is_contiguous()",
                f"(p{i} := a{i}.data_ptr()) > {_LOWEST_ADDRESS}",
            ]
            conditions += [f"not p{i} % {alignment_of(kind['to'])}", f"not a{i}.is_neg()"]
            conditions += [f"not a{i}.is_conj()"] * (not dtypes)
            written += "" if kind["to"].get("const") else f"a{i}, "
            values.append(f"p{i}")
            formats.append("Q")
        elif kind.get("dtype") in FORMATS:
            types = {"b": "(bool,)", "f": "(float, int)"}.get(kind["dtype"][0], "(int,)")
            conditions.append(f"type(a{i}) in {types}")
            values.append(f"a{i}")
            formats.append(FORMATS[kind["dtype"]])
        else:
            return None
    source = _SOURCE.format(
        names=", ".join(f"a{i}" for i in range(len(parameters))),
        conditions=" and ".join(conditions),
        values=", ".join(values),
        after=f"bump(({written}))" * bool(written),
    )
    exec(source, scope)
    return QuickCheck([(8 * i, form) for i, form in enumerate(formats)], scope["around"])
