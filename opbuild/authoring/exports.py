"""What a loaded light module says about its functions."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from opbuild import _binding


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """As Python would annotate it, such as "int", "list[Tensor]" or "MutableTensor | None"."""
    default: object
    """`inspect.Parameter.empty` if it has none."""
    kind: inspect._ParameterKind

    @property
    def written(self) -> bool:
        return "MutableTensor" in self.type


@dataclass(frozen=True)
class Export:
    name: str
    parameters: tuple[Parameter, ...]
    result: str
    doc: str
    device: str
    """Where its tensors are: "cpu", "cuda" or "other"."""
    named: bool
    """Whether the source gave it a signature."""


def exports_of(module: object) -> dict[str, Export]:
    """A module's light functions. A library built by opbuild 0.1 does not list them."""
    return {name: _export(name, row) for name, row in sorted(_table(module).items())}


def describe(function: object) -> Export | None:
    """A light function's description, or None for anything that `exports_of` would not list."""
    name = getattr(function, "__name__", "")
    row = _table(getattr(function, "__self__", None)).get(name)
    return None if row is None else _export(name, row)


def _table(module: object) -> dict[str, tuple[Any, ...]]:
    # Not getattr, which has torch.ops invent a namespace.
    return dict(getattr(module, "__dict__", {}).get("__opbuild_exports__", {}))


def _export(name: str, row: tuple[Any, ...]) -> Export:
    types, text, doc, device = row[:4]
    signature = _binding.signature_of(name, types, text)
    parameters = signature.parameters.values()
    return Export(
        name=name,
        parameters=tuple(
            Parameter(p.name, f"{p.annotation}", p.default, p.kind) for p in parameters
        ),
        result=f"{signature.return_annotation}",
        doc=inspect.cleandoc(doc),
        device=device if device in ("cpu", "cuda") else "other",
        named=text is not None,
    )
