"""One rehearsal for all the sizes of a call, as a growing sequence or a packed batch needs.

A rehearsal takes milliseconds. With symbolic sizes it leaves guards and formulas, which answer for
new sizes in microseconds. They come from the machinery of torch.compile's dynamic shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.authoring.op.arguments import Arguments, mapped
from opbuild.authoring.op.rehearsal import Rehearsal, isolated, quietly, watched
from opbuild.ops.signature import Signature

# A symbolic rehearsal costs as much as many plain ones, so it waits for this many sizes.
_PATIENCE = 6
# A body that ties itself to each size would otherwise pay that for every one.
_MAX_ATTEMPTS = 4


def family_of(arguments: Arguments, strided: bool) -> tuple[Hashable, list[int]]:
    """What calls share that differ only in sizes and integers, and this one's values of those.

    Equal values count as one. As in torch, a value below two is never symbolic.
    """
    places: dict[int, int] = {}

    def of(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.dtype, value.device, of(value.shape), strided and of(value.stride())
        if isinstance(value, (list, tuple)):
            return tuple(map(of, value))
        if type(value) is int and value > 1:
            return f"size {places.setdefault(value, len(places))}"
        return float if isinstance(value, float) else value

    return of(arguments), list(places)


@dataclass(frozen=True)
class _Formula:
    holds: Callable[[list[int]], bool]
    symbols: list[Any]
    results: Any

    def evaluate(self, values: list[int]) -> Rehearsal:
        known = dict(zip(self.symbols, values, strict=True))

        def number(size: Any) -> int:
            return size if isinstance(size, int) else int(size.node.expr.xreplace(known))

        def concrete(x: _Form) -> Tensor:
            sizes, strides = [*map(number, x.shape)], [*map(number, x.strides)]
            return torch.empty_strided(sizes, strides, dtype=x.dtype, device="meta")

        return Rehearsal(mapped(concrete, self.results, _Form), reads_values=False, casts=[])


@dataclass(frozen=True)
class _Form:
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Family:
    """What is known of the calls that `family_of` puts together."""

    formulas: list[_Formula] = field(default_factory=list)
    misses: int = 0

    def predict(self, values: list[int]) -> Rehearsal | None:
        with isolated():
            return next((f.evaluate(values) for f in self.formulas if f.holds(values)), None)

    def learn(
        self,
        op: str,
        signature: Signature,
        arguments: Arguments,
        fake: Callable[..., Any],
        strided: bool,
    ) -> None:
        """Note a call that no formula covered, and that the reference accepts."""
        self.misses += 1
        if self.misses % _PATIENCE or self.misses > _PATIENCE * _MAX_ATTEMPTS:
            return
        with isolated(), quietly():
            try:
                self.formulas.append(_formula(op, signature, arguments, fake, strided))
            except Exception:
                self.misses = _PATIENCE * _MAX_ATTEMPTS  # Plain rehearsals are right too.


def _formula(
    op: str, signature: Signature, arguments: Arguments, fake: Callable[..., Any], strided: bool
) -> _Formula:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # It takes a second to import.

    _, values = family_of(arguments, strided)
    shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode = _torch.FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes)
    rulers = [torch.empty(value, dtype=torch.uint8, device="meta") for value in values]
    sizes = [mode.from_tensor(ruler, static_shapes=False).size(0) for ruler in rulers]
    symbols, size_for = [size.node.expr for size in sizes], dict(zip(values, sizes, strict=True))

    def symbolic(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return size_for.get(value, value)
        shape = [*map(symbolic, value.shape)]
        place: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
        if strided:
            return torch.empty_strided(shape, [*map(symbolic, value.stride())], **place)
        return torch.empty(shape, **place)

    with mode:
        results, _ = watched(op, signature, fake, mapped(symbolic, arguments, (Tensor, int)))
        forms = mapped(lambda x: _Form(x.shape, x.stride(), x.dtype), results)
    guards = shapes.produce_guards_expression(sizes, ignore_static=False)
    code: Any = compile(guards or "True", "<guards>", "eval")
    return _Formula(lambda given: shapes.evaluate_guards_expression(code, given), symbols, forms)
