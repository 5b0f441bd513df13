"""Finding ops on an accelerator that has DeepSpeed's own `get_op_builder`.

That method knows class names only, and may answer every other name with a builder that is "not
implemented". What it does not know comes from libraries and from the portable builders.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from opbuild import cpp_extension
from opbuild.plugin import builder_lookup

_NOBODYS = "NobodyHasThisBuilder"
# DeepSpeed asks for these and expects its own ops, whose functions are not ours.
_DEEPSPEEDS = ("DeepCompileBuilder", "InferenceBuilder", "SpatialInferenceBuilder")

_Lookup = Callable[[Any, str], Any]


class _WithoutBuilders:
    """The accelerator less its own package, for `builder_lookup`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def op_builder_dir(self) -> None:
        return None


def _rest(accelerator: Any) -> _WithoutBuilders:
    rest: _WithoutBuilders = vars(accelerator).setdefault(
        "_without_builders", _WithoutBuilders(accelerator.name)
    )
    return rest


def _known(accelerator: Any, own: _Lookup, name: str) -> Any:
    """The accelerator's own answer, or None if that is what it says to any name."""

    def ask(asked: str) -> Any:
        try:
            return own(accelerator, asked)
        except (KeyError, ValueError, NotImplementedError):
            return None

    answers = ask(name), ask(_NOBODYS)
    found, placeholder = (a if isinstance(a, type | None) else type(a) for a in answers)
    return None if found is None or found is placeholder else answers[0]


def _wrapped(own: _Lookup, made: bool) -> _Lookup:
    @functools.wraps(own)
    def lookup(self: Any, *args: Any, **options: Any) -> Any:
        (name,) = (*args, *options.values())
        if name == _NOBODYS or name in _DEEPSPEEDS:
            return own(self, name)
        if (found := _known(self, own, name)) is not None:
            return found
        if (kind := builder_lookup.find(_rest(self), name)) is not None:
            return kind() if made else kind
        if name.endswith("Builder"):
            return own(self, name)
        # Last, since DeepSpeed asks by class name while that package is still being imported.
        classes = (e.builder.__name__ for e in builder_lookup.entries(self) if e.name == name)
        return next(filter(None, (_known(self, own, each) for each in classes)), None)

    return lookup


def _our_build_extension(own: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """torch's would leave no record of what it built, and `load()` would not trust the module."""

    @functools.wraps(own)
    def build_extension(self: Any) -> Any:
        command = own(self)
        is_torchs = getattr(command, "__module__", "") == "torch.utils.cpp_extension"
        is_plain = is_torchs and command.__name__ == "BuildExtension"
        return cpp_extension.BuildExtension if is_plain else command

    return build_extension


WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "get_op_builder": functools.partial(_wrapped, made=False),
    "create_op_builder": functools.partial(_wrapped, made=True),
    "build_extension": _our_build_extension,
}


def entries(accelerator: Any) -> list[builder_lookup.BuilderEntry]:
    """Return the builders that the accelerator really gives: its package may hold others' too."""
    given = [
        dataclasses.replace(entry, shadowed_by=None)
        for entry in builder_lookup.entries(accelerator)
        if entry.origin == "accelerator" and accelerator.get_op_builder(entry.name) is entry.builder
    ]
    winners = {entry.name: entry for entry in given}
    return given + [
        dataclasses.replace(entry, shadowed_by=winners.get(entry.name, entry.shadowed_by))
        for entry in builder_lookup.entries(_rest(accelerator))
    ]
