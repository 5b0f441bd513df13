"""Under autocast, the kernel sees one floating dtype, and the results have the body's dtypes.

Arguments are rounded to autocast's dtype only if the body would round them all, as a matmul does.
Otherwise they are widened, which loses nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from opbuild import _torch
from opbuild.authoring.op.arguments import Arguments, check_types, mapped, tensors_in
from opbuild.authoring.op.definition import Definition, remember
from opbuild.authoring.op.rehearsal import rehearse
from opbuild.authoring.op.symbolic import family_of

_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)

Casts = tuple[torch.dtype, list[torch.dtype]]
"""The dtype for the floating arguments, and one for each result."""


def call(definition: Definition, run: Callable[..., Any], arguments: Arguments) -> Any:
    """`run(*arguments)` with autocast off, between the casts that it implies."""
    casts = _casts(definition, arguments)
    with _torch.without_autocast():
        if casts is None:
            return run(*arguments)
        inner, outer = casts[0], iter(casts[1])
        results = run(*mapped(lambda x: x.to(inner) if x.dtype in _ELIGIBLE else x, arguments))
        return mapped(lambda x: x.to(next(outer)), results)


def _casts(definition: Definition, arguments: Arguments) -> Casts | None:
    # As with torch's own in-place ops, what is written decides the dtypes.
    if definition.written or not definition.autocast:
        return None
    key = definition.key(arguments)
    if (entry := definition.casts.get(key)) is None:
        check_types(definition.name, definition.signature.parameters, arguments)
        place = definition.device(arguments).type
        eligible = any(x.dtype in _ELIGIBLE for x in tensors_in(arguments))
        applies = eligible and torch.amp.is_autocast_available(place)
        entry = place if applies else None, dict[torch.dtype, Casts | None]()
        if key is not None:  # Sizes decide no dtype, so a new one needs no new rehearsal.
            entry = definition.casts.setdefault(family_of(arguments, strided=False)[0], entry)
        remember(definition.casts, key, entry)
    kind, by_dtype = entry
    if kind is None or not torch.is_autocast_enabled(kind):
        return None
    if (low := torch.get_autocast_dtype(kind)) not in by_dtype:
        by_dtype[low] = _work_out(definition, arguments, low)
    casts: Casts | None = by_dtype[low]
    return casts


def _work_out(definition: Definition, arguments: Arguments, low: torch.dtype) -> Casts | None:
    signature = definition.signature

    def body(*arguments: Any) -> Any:
        return signature.apply(signature.function, arguments)

    rehearsal = rehearse(definition.name, signature, arguments, body, body)
    wanted = _dtypes(rehearsal.results)
    pairs = zip(tensors_in(arguments), rehearsal.casts, strict=True)
    given = [(x.dtype, cast) for x, cast in pairs if x.dtype in _ELIGIBLE]
    dtypes = {dtype for dtype, _ in given}
    if dtypes != {low} and all(low in pair for pair in given):
        return low, wanted
    if len(dtypes) > 1:
        return functools.reduce(torch.promote_types, dtypes), wanted
    with _torch.without_autocast():
        plain = _dtypes(rehearse(definition.name, signature, arguments, body, body).results)
    changed = {new for new, old in zip(wanted, plain, strict=True) if new != old}
    return (functools.reduce(torch.promote_types, dtypes | changed), wanted) if changed else None


def _dtypes(results: Any) -> list[torch.dtype]:
    return [result.dtype for result in tensors_in([results])]
