"""opbuild's attention as an `attn_implementation` of transformers."""

from __future__ import annotations

import inspect
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opbuild.errors import UnsupportedError
from opbuild.plugin.selection import get_accelerator, load_op

__all__ = ["register_transformers"]

_NAME = "opbuild"

# Arguments that change the result and that no mask can express.
_REFUSED = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "attention to selected keys",
    "block_indices": "attention to selected keys",
    "head_mask": "a head mask",
    "cache": "a paged cache",
}
_TESTS_FOR_SDPA = re.compile(r"_attn_implementation\s*(?:[=!]=|in|not in)[^\n]*[\"']sdpa[\"']")

_log = logging.getLogger("opbuild.transformers")
_ops: dict[str, Any] = {}
_owners: dict[str, object] = {}
_takes_sdpa_masks_by_config: dict[type, bool] = {}


def register_transformers() -> None:
    """Make `attn_implementation="opbuild"` available to the models of transformers.

    Nothing is compiled until a model runs. Calling this again does no harm.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise UnsupportedError(
            f"register_transformers() needs transformers 5 or later ({error}). "
            'Install it with: pip install "transformers>=5"'
        ) from error
    AttentionInterface.register(_NAME, _attend)
    # Without a mask function of the same name, transformers passes no mask at all.
    AttentionMaskInterface.register(_NAME, _make_mask)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_what_would_be_lost(module, dropout, others)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:
        is_causal = _takes_sdpa_masks(type(getattr(module, "config", None)))
    # A mask already holds the causal rule, and a lone query is the newest, so it sees every key.
    causal = False
    if is_causal and attention_mask is None and query.size(2) > 1:
        causal = True
    mask = _with_bias(attention_mask, position_bias)
    if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
        mask = mask.float()
    device_type = query.device.type
    _load(device_type)
    out: Tensor = _ops[device_type].attention(query, key, value, mask, causal, scaling)
    return out.transpose(1, 2), None


def _refuse_what_would_be_lost(
    module: torch.nn.Module, dropout: float, others: dict[str, Any]
) -> None:
    if dropout and module.training:
        raise UnsupportedError(
            f"{type(module).__name__} is in training mode with attention dropout {dropout}, and "
            "opbuild's attention is for inference. Call model.eval(), or train after "
            'model.set_attn_implementation("sdpa").'
        )
    wanted = "the attention weights" if others.get("output_attentions") else None
    for name, meaning in _REFUSED.items():
        if others.get(name) is not None:
            wanted = f"{meaning} ({name})"
    if wanted:
        raise UnsupportedError(
            f"{type(module).__name__} asks for {wanted}, which opbuild's attention does not have. "
            'Use model.set_attn_implementation("eager").'
        )


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    if mask.dtype == torch.bool:
        return bias.where(mask, torch.finfo(bias.dtype).min)
    return bias + mask


# torch.compile runs the two marked functions while it traces, instead of tracing into them.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _load(device_type: str) -> None:
    accelerator = get_accelerator(device_type)
    if _owners.get(device_type) is not accelerator:
        _ops[device_type] = load_op("attention", device=device_type)
        _owners[device_type] = accelerator


def _make_mask(*args: Any, **kwargs: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    lean = _takes_sdpa_masks(type(kwargs.get("config")))
    return (sdpa_mask if lean else eager_mask)(*args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_sdpa_masks(config: type) -> bool:
    """Whether a model may be given boolean masks, and none where a causal flag would do.

    transformers lets any model name a registered attention. One that has its own attention code,
    or that treats "sdpa" specially, takes its eager branch for us, and would silently lose its
    causal mask. Such models, and those that we cannot read, get the additive masks of "eager".
    """
    if config not in _takes_sdpa_masks_by_config:
        from transformers import PreTrainedModel

        models = [m for m in _subclasses(PreTrainedModel) if m.config_class is config]
        source = "\n".join(map(_source, {model.__module__ for model in models}))
        calls_us = "ALL_ATTENTION_FUNCTIONS" in source
        if source and not calls_us:
            _log.warning(
                'Models of %s have their own attention code, so attn_implementation="%s" leaves '
                "them as they are.", config.__name__, _NAME,
            )  # fmt: skip
        _takes_sdpa_masks_by_config[config] = (
            calls_us
            and all(model._supports_sdpa for model in models)
            and not _TESTS_FOR_SDPA.search(source)
        )
    return _takes_sdpa_masks_by_config[config]


def _subclasses(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _subclasses(child)


def _source(module: str) -> str:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return ""
