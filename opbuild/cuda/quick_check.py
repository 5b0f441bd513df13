"""The usual call's checks as generated code: a loop would cost as much as the launch.

It passes only what `parameters.Packed` would, and leaves it the rest, to say what is wrong.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opbuild import _torch
from opbuild.cuda.parameters import FORMATS, Parameters, alignment_of, dtypes_of
from opbuild.errors import OpBuildError

Call = Callable[..., None]

# A tensor whose storage was freed has its offset for an address, and a GPU's memory lies far above.
_LOWEST_ADDRESS = 1 << 40

_SOURCE = """
def around(launch, otherwise, are_alike):
    def call(*arguments):
        try:
            [{names}] = arguments
            if (are_alike({tensors}) or {kinds}) and {values_fit}:
                launch({values})
                {after}
                return
        except OpBuildError:
            raise
        except (ValueError, OverflowError, RuntimeError, error):
            pass
        otherwise(*arguments)
    return call
"""


def takes(parameters: Parameters) -> bool:
    """Whether they are all pointers and plain numbers."""
    return all(kind["kind"] == "pointer" or kind.get("dtype") in FORMATS for _, kind in parameters)


class QuickCheck:
    """For calls on one device that have None in the places `nulls`."""

    def __init__(
        self, parameters: Parameters, index: int, strided: bool, nulls: tuple[int, ...]
    ) -> None:
        scope: dict[str, Any] = {"bump": _torch.increment_version, "error": struct.error}
        scope |= {"OpBuildError": OpBuildError, "plain": (torch.Tensor, torch.nn.Parameter)}
        self.late: list[tuple[int, str]] = []
        """What the launch must take, as `Frame.launcher` has it."""
        self._tensors: list[int] = []
        kinds, values_fit, values, written = ["True"], ["True"], [], ""
        for i, (_, kind) in enumerate(parameters):
            a, p = f"a{i}", f"p{i}"
            if i in nulls:
                values_fit.append(f"{a} is None")
            elif kind["kind"] == "pointer":
                dtypes = scope[f"dtypes{i}"] = dtypes_of(kind["to"])
                kinds += [f"type({a}) in plain", f"{a}.is_cuda", f"{a}.get_device() == {index}"]
                kinds.append(f"{a}.dtype in dtypes{i}" if dtypes else f"not {a}.is_conj()")
                kinds += [f"not ({a}.is_neg() or {a}.is_nested)"]
                kinds += [f"{a}.is_contiguous()"] * (not strided)
                values_fit.append(f"({p} := {a}.data_ptr()) > {_LOWEST_ADDRESS}")
                values_fit.append(f"not {p} % {alignment_of(kind['to'])}")
                written += "" if kind["to"].get("const") else f"{a}, "
                values.append(p)
                self._tensors.append(i)
                self.late.append((8 * i, "Q"))
            else:
                types = {"b": ["bool"], "f": ["float", "int"]}.get(kind["dtype"][0], ["int"])
                values_fit.append(f"({' or '.join(f'type({a}) is {t}' for t in types)})")
                values.append(a)
                self.late.append((8 * i, FORMATS[kind["dtype"]]))
        source = _SOURCE.format(
            names=", ".join(f"a{i}" for i in range(len(parameters))),
            tensors=", ".join(f"a{i}" for i in self._tensors),
            kinds=" and ".join(kinds),
            values_fit=" and ".join(values_fit),
            values=", ".join(values),
            after=f"bump(({written}))" * bool(written),
        )
        exec(source, scope)
        self._around: Callable[..., Call] = scope["around"]

    def around(self, launch: Call, otherwise: Call, passed: Sequence[Any]) -> Call:
        """A checked launch. It is quickest for tensors like those of a call that has `passed`."""
        tensors = [passed[i] for i in self._tensors]
        if _torch.TensorGuards is None or not tensors:
            return self._around(launch, otherwise, lambda *tensors: False)
        guards = _torch.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[[*tensor.shape] for tensor in tensors],
            dynamic_dims_strides=[[*tensor.stride()] for tensor in tensors],
        )
        return self._around(launch, otherwise, guards.check)
