"""The CLIP text models of transformers."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused import layers
from opbuild.models.fused.forward import inlines, is_inlined, is_untouched, wraps_stock
from opbuild.models.fused.layers import Module
from opbuild.models.fused.library_code import code_of
from opbuild.models.fused.ops import are_plain, attend, build_in_parallel

_CLIP = "transformers.models.clip.modeling_clip.CLIP"
_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
# These two take the same masks and return no attention weights.
_IMPLEMENTATIONS = (_SDPA, "opbuild.models.transformers_attention._attend")
# transformers hands a model's keyword arguments down to its attention, which ignores these.
_IGNORED = {"output_hidden_states", "output_attentions", "return_dict", "use_cache"}

_unpadded: ContextVar[bool] = ContextVar("unpadded", default=False)


def _attends_plainly(module: Module) -> bool:
    """Anyone may register another function under a name such as "sdpa"."""
    functions = sys.modules[type(module).__module__].ALL_ATTENTION_FUNCTIONS
    function = functions.get(module.config._attn_implementation)
    home = getattr(function, "__globals__", {}).get("__name__")
    return f"{home}.{getattr(function, '__name__', '')}" in _IMPLEMENTATIONS


@wraps_stock
def text_model(model: Module, *args: Any, **kwargs: Any) -> Any:
    build_in_parallel(model, next(model.parameters(), None))
    padding = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    token = _unpadded.set(padding is None and code_of(type(model)).is_checked)
    try:
        return type(model).forward(model, *args, **kwargs)
    finally:
        _unpadded.reset(token)


@wraps_stock
def encoder(module: Module, *args: Any, **kwargs: Any) -> Any:
    """Drops a mask that only says "causal", which some versions build while a graph is captured."""
    if (
        _unpadded.get()
        and kwargs.get("is_causal")
        and kwargs.get("attention_mask") is not None
        and getattr(module.config, "is_causal", True)
        and _attends_plainly(module)
        and is_untouched(module)
    ):
        return type(module).forward(module, *args, **kwargs | {"attention_mask": None})
    return NotImplemented


@inlines(_SDPA)
def attention(
    block: Module, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any
) -> Any:
    causal = kwargs.pop("is_causal", None)
    if (
        kwargs.keys() - _IGNORED
        or kwargs.get("output_attentions")
        or not _attends_plainly(block)
        or (block.training and block.dropout > 0)
        or not are_plain(hidden_states)
        or hidden_states.dim() != 3
    ):
        return NotImplemented
    # A mask, if there is one, already holds the causal triangle.
    causal = attention_mask is None and bool(block.is_causal if causal is None else causal)
    q, k, v = layers.linears((block.q_proj, block.k_proj, block.v_proj), hidden_states)
    out = attend(q, k, v, q.size(-1) // block.head_dim, attention_mask, causal, block.scale)
    return layers.linear(block.out_proj, out), None


@inlines(f"{_CLIP}MLP.forward")
def encoder_layer(layer: Module, hidden_states: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    normed = layers.layer_norm(layer.layer_norm1, hidden_states)
    change, _ = layer.self_attn(hidden_states=normed, attention_mask=attention_mask, **kwargs)
    x, normed = layers.add_layer_norm(layer.layer_norm2, change, hidden_states)
    mlp = layer.mlp
    if not is_inlined(mlp, f"{_CLIP}MLP"):
        return x + mlp(normed)
    return layers.linear(mlp.fc2, layers.activated_linear(mlp.fc1, mlp.activation_fn, normed), x)


FAMILY = Family(
    models={f"{_CLIP}TextModel": Model(), f"{_CLIP}TextModelWithProjection": Model()},
    blocks={
        f"{_CLIP}TextModelWithProjection": Block(),
        f"{_CLIP}TextModel": Block("CLIP text model", text_model),
        f"{_CLIP}TextTransformer": Block("CLIP text model", text_model),
        f"{_CLIP}Encoder": Block("CLIP encoder", encoder, "layers"),
        f"{_CLIP}EncoderLayer": Block(
            "CLIP layer", encoder_layer, "self_attn layer_norm1 mlp layer_norm2"
        ),
        f"{_CLIP}Attention": Block(
            "attention", attention, "k_proj v_proj q_proj out_proj", head_size=lambda b: b.head_dim
        ),
    },
)
