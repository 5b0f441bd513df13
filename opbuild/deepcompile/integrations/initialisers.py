"""Values for meta tensors that a library sets only in a constructor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from opbuild.deepcompile.integrations.libraries import ADAPTER_LAYER, DIFFUSION, is_a, stock_modules
from opbuild.errors import UnsupportedError

Starts = dict[nn.Module, list[Callable[[], object]]]


def adapter_starts(model: nn.Module, unset: set[int], has_init: bool) -> Starts:
    """For each LoRA layer, what gives peft's first values to the adapters that have none."""
    starts: Starts = {}

    def visit(module: Any, path: str, configs: Any) -> None:
        configs = vars(module).get("peft_config", configs)
        for name in _unset_adapters(module, unset) if is_a(module, ADAPTER_LAYER) else ():
            how = getattr(configs.get(name), "init_lora_weights", True)
            plain = is_a(module, "peft.LoraLayer") and not is_a(module, "peft.AdaLoraLayer")
            if plain and how in (True, False, "gaussian") and name not in module.lora_variant:
                start = functools.partial(module.reset_lora_parameters, name, how)
                starts.setdefault(module, []).append(start)
            elif not has_init:
                raise UnsupportedError(
                    f"The adapter '{name}' of '{path}' is on the meta device, where only plain "
                    "LoRA can be started. DoRA and PiSSA, for instance, read the base weights.\n"
                    "  Add it to a model with real weights, which only rank 0 needs, or pass init=."
                )
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".lstrip("."), configs)

    visit(model, "", {})
    return starts


def _unset_adapters(layer: Any, unset: set[int]) -> list[str]:
    """In a fixed order, since starting one draws random numbers."""
    paths = (path.split(".") for path, param in layer.named_parameters() if id(param) in unset)
    return sorted({path[1] for path in paths if path[0] in layer.adapter_layer_names})


class Constructed:
    """diffusers' norms, tables and position embeddings have no `reset_parameters`. Their values
    come from a second model of the same config, in which all other weights are meta."""

    def __init__(self, model: nn.Module) -> None:
        self._places = {
            module: (owner, path)
            for owner in model.modules()
            if is_a(owner, DIFFUSION)
            for path, module in stock_modules(owner)
        }
        self._twin = functools.cache(_hollow_twin)

    def value(self, module: nn.Module, name: str, like: Tensor) -> Tensor | None:
        if module not in self._places:
            return None
        owner, path = self._places[module]
        found: Any = getattr(self._twin(owner).get(path), name, None)
        fits = isinstance(found, Tensor) and not found.is_meta and found.shape == like.shape
        return found.detach().to(like.dtype) if fits else None


def _hollow_twin(model: Any) -> dict[str, nn.Module]:
    def hollow(module: nn.Module, name: str, param: nn.Parameter | None) -> Any:
        if param is None or not hasattr(module, "reset_parameters"):
            return None
        return nn.Parameter(param.to("meta"), param.requires_grad)

    with register_module_parameter_registration_hook(hollow), torch.device("cpu"):
        return dict(type(model).from_config(model.config).named_modules())
