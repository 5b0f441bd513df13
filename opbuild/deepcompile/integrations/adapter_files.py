"""Checks a folder of peft's adapters against a sharded model, and then reads them into it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from opbuild import _torch
from opbuild.deepcompile.integrations.hub_files import HubFiles, mapped
from opbuild.deepcompile.integrations.saving import adapter_params
from opbuild.deepcompile.integrations.weight_files import Loaded, listed
from opbuild.deepcompile.sharding.lending import blank, lent, overwrite, params_in
from opbuild.deepcompile.sharding.params import Param
from opbuild.errors import InputError

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")  # no shape shows that these differ


def find_adapters(model: nn.Module, files: HubFiles) -> dict[str, HubFiles]:
    """Where each adapter of the model is. peft puts all but "default" in folders of their own."""
    names = list(getattr(model, "peft_config", ()))
    below = {
        name: dataclasses.replace(files, subfolder=os.path.join(files.subfolder, name))
        for name in names
        if name != "default"
    }
    found = {name: place for name, place in below.items() if place.find(_CONFIG)}
    if files.find(_CONFIG):
        if names:
            found.setdefault("default" if "default" in names else names[0], files)
        elif not files.find("config.json"):
            raise InputError(
                f"'{files}' holds an adapter, and this {type(model).__name__} has none.\n"
                "  Before sharding, add one with get_peft_model() and that folder's PeftConfig."
            )
    return found


class Adapters:
    """peft's own loader fills stand-ins, so that the model is untouched if it fails."""

    def __init__(self, model: Any, sources: Mapping[str, HubFiles], strict: bool) -> None:
        from peft import set_peft_model_state_dict

        params, saved = params_in(model), adapter_params(model)
        unexpected: list[str] = []
        with lent({p: blank(p, "cpu" if p in saved else "meta") for p in params}) as stand_ins:
            before = {param: _torch.version_of(tensor) for param, tensor in stand_ins.items()}
            for name, files in sources.items():
                _check_scales(model.peft_config[name], files)
                result: Any = set_peft_model_state_dict(model, _tensors(files), adapter_name=name)
                unexpected += result.unexpected_keys
        self.values: dict[Param, Tensor] = {
            param: tensor
            for param, tensor in stand_ins.items()
            if _torch.version_of(tensor) != before[param]
        }
        lacking = [
            param.name
            for param in params
            if param not in self.values
            and not sources.keys().isdisjoint(param.name.split("."))
            and "prompt_encoder" not in param.name  # only its output is saved
        ]
        self.loaded = Loaded(lacking, unexpected)
        if strict and (lacking or unexpected):
            raise InputError(
                f"'{next(iter(sources.values()))}' holds another adapter. It lacks "
                f"{listed(lacking) or 'nothing'}, and the model lacks "
                f"{listed(unexpected) or 'nothing'}.\n"
                "  Nothing was loaded. Build the adapter from that folder's PeftConfig."
            )

    def load(self) -> Loaded:
        for param, whole in self.values.items():
            overwrite(param, whole)
        return self.loaded


def _check_scales(config: Any, files: HubFiles) -> None:
    saved = files.json(_CONFIG)
    for key in saved.keys() & _SCALES:
        if saved[key] != (ours := getattr(config, key, None)):
            raise InputError(
                f"The adapter in '{files}' has {key}={saved[key]}, and the model's has {ours}.\n"
                "  Nothing was loaded. Build the adapter from that folder's PeftConfig."
            )


def _tensors(files: HubFiles) -> dict[str, Tensor]:
    if path := next(filter(None, map(files.find, _WEIGHTS)), None):
        return mapped(path)
    raise InputError(f"'{files}' has {_CONFIG} but no {_WEIGHTS[0]}.\n  Copy it there.")
