"""Checks a model's files against a sharded model, and then reads them into it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from opbuild.deepcompile.integrations.conversions import converted
from opbuild.deepcompile.integrations.hub_files import HubFiles
from opbuild.deepcompile.integrations.libraries import PRETRAINED, is_a, stock_modules
from opbuild.deepcompile.sharding.lending import overwrite
from opbuild.deepcompile.sharding.registry import is_shard, param_of
from opbuild.errors import InputError, UnsupportedError

_SHOWN = 4


class Loaded(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return param_of(tensor).shape if is_shard(tensor) else tuple(tensor.shape)


def _check_shapes(files: HubFiles, pairs: Iterable[tuple[str, Tensor, Tensor]]) -> None:
    wrong = [
        f"  {name}: {tuple(theirs.shape)} {theirs.dtype} there, {_shape(ours)} {ours.dtype} here\n"
        for name, theirs, ours in pairs
        if theirs.shape != _shape(ours) or theirs.is_floating_point() != ours.is_floating_point()
    ]
    if wrong:
        raise InputError(
            f"'{files}' is another model: {len(wrong)} tensors differ.\n{''.join(wrong[:_SHOWN])}"
            "  Nothing was loaded. Build the model from that folder's config."
        )


class Weights:
    """A whole model's files, checked against the model."""

    def __init__(self, model: Any, files: HubFiles, variant: str | None, strict: bool) -> None:
        self.model, self.files, self.targets = model, files, _targets(model)
        if files.json("config.json").get("quantization_config"):
            raise UnsupportedError(
                f"'{files}' is quantized, and only plain tensors can be sharded.\n"
                "  Load the model that it was made from."
            )
        self.stored = files.tensors(variant)
        self.generation = files.json("generation_config.json")
        sketches = {key: tensor.to("meta") for key, tensor in self.stored.items()}
        found = dict(converted(model, sketches, self.targets))
        pairs = [(n, found[n], t) for n in found if n in self.targets for t in self.targets[n]]
        _check_shapes(files, pairs)
        self._check_ties(pairs)
        filled = {id(ours) for *_, ours in pairs}
        missing = [n for n, all_ours in self.targets.items() if id(all_ours[0]) not in filled]
        self.loaded = Loaded(
            _without(missing, model, "_keys_to_ignore_on_load_missing"),
            _without(
                found.keys() - self.targets.keys(), model, "_keys_to_ignore_on_load_unexpected"
            ),
        )
        if strict and (lacking := [n for n in self.loaded.missing_keys if not _is_head(model, n)]):
            unused = listed(self.loaded.unexpected_keys) or "none"
            raise InputError(
                f"'{files}' lacks {listed(lacking)}.\n"
                f"  Its tensors that the model lacks: {unused}.\n"
                "  Nothing was loaded. To load the rest, pass strict=False."
            )

    def _check_ties(self, pairs: list[tuple[str, Tensor, Tensor]]) -> None:
        first: dict[int, str] = {}
        for name, _, ours in pairs:
            other = first.setdefault(id(ours), name)
            one, two = self.stored.get(name), self.stored.get(other)
            if other != name and one is not None and two is not None and not one.equal(two):
                raise InputError(
                    f"The model ties {name} to {other}, and in '{self.files}' they differ.\n"
                    "  Nothing was loaded. Build the model with tie_word_embeddings=False."
                )

    def load(self) -> Loaded:
        for name, tensor in converted(self.model, self.stored, self.targets):
            for ours in self.targets.get(name, ()):
                if is_shard(ours):
                    overwrite(param_of(ours), tensor)
                else:
                    ours.detach().copy_(tensor)
        if is_a(self.model, PRETRAINED):
            # An adapter's config names its base model by this.
            self.model.name_or_path = self.model.name_or_path or self.files.source
            if self.generation and (config := getattr(self.model, "generation_config", None)):
                self.model.generation_config = type(config).from_dict(self.generation)
        return self.loaded


def _targets(model: nn.Module) -> dict[str, list[Tensor]]:
    """The tensors that each key fills. There are two where peft trains a copy of a module."""
    targets: dict[str, list[Tensor]] = {}
    for path, module in stock_modules(model):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                targets.setdefault(f"{path}.{name}".lstrip("."), []).append(tensor)
    return targets


def _without(names: Iterable[str], model: nn.Module, attribute: str) -> list[str]:
    patterns = getattr(model, attribute, None) or ()
    return sorted(name for name in names if not any(re.search(p, name) for p in patterns))


def _is_head(model: nn.Module, name: str) -> bool:
    prefix = getattr(model, "base_model_prefix", "")
    return prefix in model._modules and not name.startswith(f"{prefix}.")
