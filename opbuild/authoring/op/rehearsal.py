"""Running an op's reference on fake tensors, to learn what a call must return."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.authoring.op.arguments import Arguments, mapped, tensors_in
from opbuild.errors import InputError, UnsupportedError
from opbuild.ops.signature import Signature

# torch notes in globals that a mode is active. Two threads' modes that end out of order would
# leave the note for good, and torch.compile would then skip every function.
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Rehearsal:
    results: Any
    """Like the reference's, on the meta device."""
    reads_values: bool
    """Whether the reference needed real tensors, so that other values may give other shapes."""
    casts: list[torch.dtype | None]
    """For each tensor argument, a dtype that the reference converts it to."""


def rehearse(
    op: str,
    signature: Signature,
    arguments: Arguments,
    fake: Callable[..., Any],
    reference: Callable[..., Any],
) -> Rehearsal:
    """Raises what the reference raises for these arguments, and changes none of them."""
    with isolated():
        try:
            with quietly(), _torch.FakeTensorMode(allow_non_fake_inputs=True):
                fakes = mapped(_stand_in, arguments, (Tensor, torch.SymInt))
                results, casts = watched(op, signature, fake, fakes)
            reads_values = False
        except Exception:
            reads_values = True
        if reads_values:
            # Either the reference reads values, or the call is wrong and this gives torch's error.
            copies = [
                mapped(torch.clone, value) if parameter.written else value
                for parameter, value in zip(signature.parameters, arguments, strict=True)
            ]
            results, casts = watched(op, signature, reference, copies)
        return Rehearsal(mapped(lambda x: _stand_in(x, "meta"), results), reads_values, casts)


def _stand_in(value: Any, device: str | None = None) -> Any:
    if isinstance(value, Tensor):
        sizes, strides = [*map(_stand_in, value.shape)], [*map(_stand_in, value.stride())]
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=device or value.device)
    if isinstance(value, torch.SymInt):  # int() would tie a traced graph to this size.
        return 2 if value.node.hint is None else int(value.node.hint)
    return value


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Out of the sight of the caller's tracers, modes and autograd."""
    with _lock, _torch.without_dispatch_modes(), _torch.DisableTorchFunction(), torch.no_grad():
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Fake tensors log each error with its traceback before they raise it."""

    def below_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    log = logging.getLogger(_torch.FakeTensorMode.__module__)
    log.addFilter(below_error)
    try:
        yield
    finally:
        log.removeFilter(below_error)


def watched(
    op: str, signature: Signature, reference: Callable[..., Any], arguments: Arguments
) -> tuple[Any, list[torch.dtype | None]]:
    with _Watcher(op, signature, arguments) as watcher:
        return reference(*arguments), watcher.casts


class _Watcher(_torch.TorchDispatchMode):  # type: ignore[misc]
    """Refuses what would make the op differ from its reference unseen, and notes conversions."""

    def __init__(self, op: str, signature: Signature, arguments: Arguments) -> None:
        super().__init__()
        self._op = op
        self._tensors = [
            (parameter, tensor)
            for parameter, value in zip(signature.parameters, arguments, strict=True)
            for tensor in tensors_in([value])
        ]
        self.casts: list[torch.dtype | None] = [None] * len(self._tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        formal = func._schema.arguments
        given = {argument.name: argument.default_value for argument in formal}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(given):
            raise UnsupportedError(
                f"{self._op} draws random numbers ({func}), so its kernel and its gradient cannot "
                "agree with it. Draw them outside the op, and pass them as a tensor."
            )
        for tensor in tensors_in(given.values()):
            is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
            if is_trained and not self._viewed_by(tensor):
                raise InputError(
                    f"{self._op} reads a parameter that is not one of its arguments, and would "
                    "give it no gradient. Pass it as an argument."
                )
        for argument in formal:
            if argument.alias_info is not None and argument.alias_info.is_write:
                self._allow_write(given[argument.name])
        if func.name().startswith(("aten::_to_copy", "aten::to.")):
            for index in self._viewed_by(args[0]):
                self.casts[index] = self.casts[index] or given.get("dtype")
        return func(*args, **kwargs)

    def _viewed_by(self, value: Any) -> list[int]:
        return [
            index
            for view in tensors_in([value])
            for index, (_, tensor) in enumerate(self._tensors)
            if _torch.is_alias_of(view, tensor)
        ]

    def _allow_write(self, value: Any) -> None:
        for index in self._viewed_by(value):
            if not (parameter := self._tensors[index][0]).written:
                raise InputError(
                    f"{self._op} writes to {parameter.name}, which it does not declare. Pass "
                    f'mutates_args=["{parameter.name}"] to opbuild.op.'
                )


def _draws(given: dict[str, Any]) -> bool:
    """Attention and dropout are tagged as random even when they drop nothing."""
    return given.get("dropout_p") != 0 and given.get("train", given.get("training")) is not False
