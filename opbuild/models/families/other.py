"""Gives our attention to every diffusers transformer that has no family of its own.

The library's processor and dispatcher run as they are. While one attention layer runs, a function
mode hands their call of torch's attention to our op. So no code is restated, and nothing global
changes: the dispatcher's list of back ends is closed, and the older processors do not use it.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from opbuild import _torch
from opbuild.errors import InputError
from opbuild.models.families.dit.step import default_backend_is_native
from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused.forward import class_path, wraps_stock
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import attention_op, sdpa_kernel_was_chosen

_MODEL = "diffusers.models.modeling_utils.ModelMixin"
_TRANSFORMERS, _CONTROLNETS = "diffusers.models.transformers.", "diffusers.models.controlnets."
_UNET_PARTS = (".transformer_2d", ".transformer_temporal")
_CALLS = frozenset({"scaled_dot_product_attention", "dispatch_attention_fn"})
# The mode adds about a fifth to a layer's time on the host. With fewer values in its input, a fast
# GPU is already waiting for the host, and attention is too short to win that back.
_FEWEST_VALUES = 2**23


class _OurAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is _torch.stock_sdpa and (out := _attend(*args, **kwargs)) is not None:
            return out
        return function(*args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: object,
) -> Tensor | None:
    """None leaves the call to torch, which draws the dropout or says what is wrong with it."""
    if unknown or dropout_p or query.dim() != 4 or key.dim() != 4:
        return None
    if (is_causal and attn_mask is not None) or (not enable_gqa and query.size(1) != key.size(1)):
        return None
    if op := attention_op(query, key, value, attn_mask):
        with suppress(InputError):
            out: Tensor = op.attention(query, key, value, attn_mask, is_causal, scale)
            return out
    return None


@wraps_stock
def attention(block: Module, *args: Any, **kwargs: Any) -> Any:
    if not any(map(_hides_the_mode, (*args, *kwargs.values()))) or _why_stock(block):
        return NotImplemented
    with _OurAttention():
        return type(block).forward(block, *args, **kwargs)


def _hides_the_mode(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_cpu or x.numel() >= _FEWEST_VALUES)


def _why_stock(block: Module) -> str | None:
    processor = getattr(block, "processor", None)
    for cls in map(type, (block,) if processor is None else (block, processor)):
        if not cls.__module__.startswith("diffusers."):
            return f"{cls.__name__} is not one of diffusers' own classes"
    if processor is not None and not _attends(processor, "__call__"):
        return f"{type(processor).__name__} does not use torch's attention"
    if getattr(processor, "_parallel_config", None) is not None:
        return "it runs in parallel over the sequence"
    if (
        getattr(processor, "_attention_backend", None) is not None
        or not default_backend_is_native()
    ):
        return "another attention back end was chosen"
    return "torch's kernel was chosen" if sdpa_kernel_was_chosen() else None


def _attends(owner: object, method: str) -> bool:
    cls: type = type(owner)
    return _class_attends(cls, method)


@lru_cache(1024)
def _class_attends(cls: type, method: str) -> bool:
    return not _CALLS.isdisjoint(_names(getattr(cls, method, None), cls, set()))


def _names(function: Any, cls: type, seen: set[object]) -> Iterator[str]:
    """The names in a function, and in the library's methods and functions that it reaches."""
    function = inspect.unwrap(function) if callable(function) else None
    if type(function) is FunctionType and function not in seen:
        seen.add(function)
        if function.__module__.startswith("diffusers."):
            for name in function.__code__.co_names:
                yield name
                yield from _names(function.__globals__.get(name), cls, seen)
                yield from _names(inspect.getattr_static(cls, name, None), cls, seen)


def _is_attention(module: Module) -> bool:
    if hasattr(module, "processor"):
        return True
    # One that holds attention layers would overrule what the user chose for them.
    return _attends(module, "forward") and not any(map(_is_attention, module.children()))


def _head_size(block: Module) -> Any:
    sizes: Mapping[str, Any] = vars(block)
    if _why_stock(block):
        return None
    if "head_dim" not in sizes and {"inner_dim", "heads"} <= sizes.keys():
        return block.inner_dim // block.heads
    return sizes.get("head_dim")


def _is_transformer(cls: type, model: Module) -> bool:
    if cls.__module__.startswith(_CONTROLNETS):
        # The others are halves of UNets, or hold several nets, which are found one by one.
        return not hasattr(model, "down_blocks") and not hasattr(model, "nets")
    return cls.__module__.startswith(_TRANSFORMERS) and not cls.__module__.endswith(_UNET_PARTS)


def _model(module: Module) -> Model | None:
    classes = type(module).__mro__
    if _MODEL in map(class_path, classes) and any(_is_transformer(c, module) for c in classes):
        return Model(graphed=(), ops=()) if any(map(_is_attention, module.modules())) else None
    return None


_ATTENTION = Block("attention", attention, aside=_why_stock, head_size=_head_size)

FAMILY = Family(
    models={},
    blocks={},
    fallback=_model,
    block_for=lambda module: _ATTENTION if _is_attention(module) else Block(),
)
