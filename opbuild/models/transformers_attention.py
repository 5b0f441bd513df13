"""opbuild's attention as an `attn_implementation` of transformers."""

from __future__ import annotations

import inspect
import logging
import math
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import UnsupportedError
from opbuild.models.transformers_masks import Pattern, Rule, mask_of, pattern_of, plain, read_rule
from opbuild.plugin.selection import get_accelerator, load_op

__all__ = ["register_transformers"]

_NAME = "opbuild"

# Arguments that change the result and that no mask can express.
_REFUSED = {
    "indices": "attention to selected keys",
    "block_indices": "attention to selected keys",
    "head_mask": "a head mask",
    "cache": "a paged cache",
}
_TESTS_FOR_SDPA = re.compile(r"_attn_implementation\s*(?:[=!]=|in|not in)[^\n]*[\"']sdpa[\"']")

_log = logging.getLogger("opbuild.transformers")
_ops: dict[str, Any] = {}
_owners: dict[str, object] = {}
_habits: dict[type, _Habits] = {}


class _Habits(NamedTuple):
    """What the models of a configuration class can be given for a mask."""

    sdpa_masks: bool
    """Boolean masks, and none where a causal flag would do."""
    rules: bool
    """A mask that keeps its rule, since they pass it on to attention untouched."""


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
    _refuse_what_would_be_lost(module, others)
    device_type = query.device.type
    _load(device_type)
    op, mask = _ops[device_type], attention_mask
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": others.get("softcap") or None,
        "sinks": others.get("s_aux", others.get("sinks")),
        "dropout": dropout if module.training else 0.0,
    }
    bounds, longest = None, 0
    pattern = pattern_of(mask)
    if pattern is not None and _fits(pattern, query, key, position_bias):
        causal = pattern.causal
        options["causal"] = "lower_right" if causal else False
        if pattern.left is not None or pattern.right is not None:
            options["window"] = pattern.left, pattern.right
        bounds, longest = pattern.bounds, pattern.extent.size(4)
        mask = None if pattern.keys is None else pattern.keys[:, None, None]
    else:
        # A mask holds the causal rule already, and a lone query is the newest, so it sees all keys.
        causal = False
        if mask is None and query.size(2) > 1 and _is_causal(module, is_causal):
            causal = True
        options["causal"], mask = causal, plain(mask)
    mask = _with_bias(mask, position_bias)
    whole_row = causal and mask is None and query.size(0) == 1 and query.size(2) == key.size(2)
    if bounds is None and whole_row and others.get("cu_seq_lens_q") is not None:
        # A collator's bounds, which hold even where a cache keeps transformers from finding them.
        bounds, longest = others["cu_seq_lens_q"].to(query.device), query.size(2)
    if bounds is not None:
        rows = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
        out = op.attention_varlen(*rows, bounds, bounds, longest, longest, **options)
        return out.unflatten(0, (query.size(0), query.size(2))), None
    if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
        mask = mask.float()
    return op.attention(query, key, value, mask, **options).transpose(1, 2), None


def _is_causal(module: torch.nn.Module, given: bool | None) -> bool:
    if given is None:
        given = getattr(module, "is_causal", None)
    return _takes_sdpa_masks(type(getattr(module, "config", None))) if given is None else given


def _fits(pattern: Pattern, query: Tensor, key: Tensor, bias: Tensor | None) -> bool:
    batch, q_len, kv_len = pattern.extent.shape[1:4]
    if q_len != query.size(2) or kv_len != key.size(2):
        return False
    return pattern.bounds is None or (bias is None and batch == query.size(0) == key.size(0))


def _refuse_what_would_be_lost(module: torch.nn.Module, others: dict[str, Any]) -> None:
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
        return bias.where(mask, -math.inf)
    return bias + mask


# torch.compile runs the marked functions while it traces, instead of tracing into them.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _load(device_type: str) -> None:
    accelerator = get_accelerator(device_type)
    if _owners.get(device_type) is not accelerator:
        _ops[device_type] = load_op("attention", device=device_type)
        _owners[device_type] = accelerator


def _make_mask(*args: Any, **kwargs: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    config = type(kwargs.get("config"))
    lean = _takes_sdpa_masks(config)
    # One query's mask is over the keys anyway. A static cache's offsets are tensors.
    offsets = kwargs.get("q_offset"), kwargs.get("kv_offset")
    if (
        _takes_rules(config)
        and all(isinstance(offset, int) for offset in offsets)
        and kwargs["q_length"] > 1
        and not (_is_exporting() or kwargs.get("use_vmap"))
    ):
        if not torch.compiler.is_compiling():
            rule = None if _torch.is_tracing() else read_rule(kwargs["mask_function"])
        elif (rule := _evident_rule(kwargs)) is None and _graph_may_break():
            return _make_mask_outside_the_graph(*args, **kwargs)
        if rule is not None and _is_aligned(rule, kwargs):
            return _mask_by_rule(rule, lean, kwargs)
    return (sdpa_mask if lean else eager_mask)(*args, **kwargs)


# While tracing, transformers takes every row for packed. A break costs less than a dense mask.
_make_mask_outside_the_graph = torch.compiler.disable(_make_mask)


def _evident_rule(call: dict[str, Any]) -> Rule | None:
    """The rule, where it can be told without looking into the mask function."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if call["mask_function"] is causal_mask_function:
        return Rule(causal=True)
    if call["mask_function"] is bidirectional_mask_function:
        return Rule()
    size, config = call.get("local_size"), call["config"]
    if not size or size != getattr(config, "sliding_window", None):
        return None
    if getattr(config, "attention_chunk_size", None) is not None:
        return None
    # Leave to skip the mask is given only where nothing has been laid over the window.
    if call.get("allow_is_causal_skip"):
        return Rule(causal=True, left=size - 1)
    return Rule(left=size, right=size) if call.get("allow_is_bidirectional_skip") else None


def _is_aligned(rule: Rule, call: dict[str, Any]) -> bool:
    """Whether the queries stand among the keys where attention's options would put them."""
    shift, spare = call["q_offset"] - call["kv_offset"], call["kv_length"] - call["q_length"]
    if rule.sequences is not None:
        return bool(shift == spare == 0 and call["attention_mask"] is None)
    if rule.causal:
        return bool(shift == spare)
    return bool(shift == 0 or (rule.left is None and rule.right is None))


def _mask_by_rule(rule: Rule, lean: bool, call: dict[str, Any]) -> Tensor | None:
    from transformers.masking_utils import prepare_padding_mask

    first, count = call["kv_offset"], call["kv_length"]
    keys = prepare_padding_mask(call["attention_mask"], count, first)
    if keys is not None:
        keys = keys[:, first : first + count].bool().contiguous()
        if not _is_traced(keys) and keys.all():
            keys = None
    if keys is None and rule.left is None and rule.right is None and rule.sequences is None:
        if rule.causal and lean and call.get("allow_is_causal_skip") and call["q_length"] == count:
            return None
        if not rule.causal and call.get("allow_is_bidirectional_skip"):
            return None
    sizes = call["batch_size"], call["q_length"], count
    return mask_of(rule, sizes, keys, torch.bool if lean else call["dtype"], call["device"])


def _is_traced(x: Tensor) -> bool:
    from transformers.utils.import_utils import is_tracing

    return bool(is_tracing(x)) or x.is_meta


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # If traced, it is always true in torch 2.11.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _graph_may_break() -> bool:
    return _torch.graph_may_break()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_sdpa_masks(config: type) -> bool:
    return _habits_of(config).sdpa_masks


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_rules(config: type) -> bool:
    return _habits_of(config).rules


def _habits_of(config: type) -> _Habits:
    """transformers lets any model name a registered attention.

    One that has its own attention code, or that treats "sdpa" specially, takes its eager branch for
    us, and would silently lose its causal mask. Such models, and those that we cannot read, get the
    additive masks of "eager". One that supports flex or flash attention expects no dense mask.
    """
    if config not in _habits:
        from transformers import PreTrainedModel

        models = [m for m in _subclasses(PreTrainedModel) if m.config_class is config]
        source = "\n".join(map(_source, {model.__module__ for model in models}))
        calls_us = "ALL_ATTENTION_FUNCTIONS" in source
        if source and not calls_us:
            _log.warning(
                'Models of %s have their own attention code, so attn_implementation="%s" leaves '
                "them as they are.", config.__name__, _NAME,
            )  # fmt: skip
        _habits[config] = _Habits(
            calls_us
            and all(m._supports_sdpa for m in models)
            and not _TESTS_FOR_SDPA.search(source),
            calls_us and all(m._supports_flex_attn or m._supports_flash_attn for m in models),
        )
    return _habits[config]


def _subclasses(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _subclasses(child)


def _source(module: str) -> str:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return ""
