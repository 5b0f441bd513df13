"""Recognises other libraries' objects without importing the libraries."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

PRETRAINED = "transformers.PreTrainedModel"
DIFFUSION = "diffusers.ModelMixin"
PEFT_MODEL = "peft.PeftModel"
ADAPTER_LAYER = "peft.BaseTunerLayer"
_TRAINED_COPY = "peft.AuxiliaryTrainingWrapper"


def lineage(cls: type) -> set[str]:
    """A class and its bases, each as "library.Class"."""
    return {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__}


def is_a(value: object, kind: str) -> bool:
    return kind in lineage(type(value))


def stock_class(module: nn.Module) -> Any:
    """The class that a module had before sharding gave it subclasses of the same name."""
    ours = type(module)
    names = (ours.__module__, ours.__qualname__)
    return [cls for cls in ours.__mro__ if (cls.__module__, cls.__qualname__) == names][-1]


def frames_in(module: str) -> Iterator[FrameType]:
    """The running calls of a module's functions, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module:
            yield frame


def base_model(model: Any) -> Any:
    """The model that peft has wrapped, if it has."""
    return model.get_base_model() if is_a(model, PEFT_MODEL) else model


def stock_modules(module: Any, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Modules by the paths that they had before peft changed the model. Adapters are left out."""
    if is_a(module, ADAPTER_LAYER):
        yield from stock_modules(module.base_layer, path)
    elif is_a(module, _TRAINED_COPY):
        copies = module._modules.get("modules_to_save") or {}
        for version in (module.original_module, *copies.values()):
            yield from stock_modules(version, path)
    else:
        yield path, module
        for name, child in module._modules.items():
            if child is not None:
                yield from stock_modules(child, f"{path}.{name}".lstrip("."))
