"""Computes the many small GEMMs of one UNet call together.

Every resnet projects the same time embedding, and every cross-attention projects the same prompt.
The first to ask triggers them all, in a launch or two. The results last for that one call.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from torch import Tensor

from opbuild.models.families.stable_diffusion import images
from opbuild.models.fused import layers
from opbuild.models.fused.forward import is_untouched, stock_name, wraps_stock
from opbuild.models.fused.layers import Module
from opbuild.models.fused.ops import build_in_parallel

RESNET = "diffusers.models.resnet.ResnetBlock2D"
ATTENTION = "diffusers.models.attention_processor.Attention"
PROCESSOR = "diffusers.models.attention_processor.AttnProcessor2_0"
_MAX_ROWS = 1024  # Larger GEMMs fill the device by themselves, and their results are large.


class _Batch:
    """Layers that expect the same input."""

    def __init__(self) -> None:
        self.layers: list[Module] = []
        self.input: Tensor | None = None
        self.results: dict[Module, Tensor] = {}

    def take(self, layer: Module, x: Tensor, silu: bool) -> Tensor | None:
        if self.input is None and (op := layers.linear_op(layer, x)):
            self.input = x
            ready = [
                each
                for each in self.layers
                if layers.linear_op(each, x) and each.weight.size(1) == x.size(-1)
            ]
            if ready and x.numel() <= _MAX_ROWS * x.size(-1):
                source = op.activation(x, "silu") if silu else x
                outputs = op.linears(source, [e.weight for e in ready], [e.bias for e in ready])
                self.results = dict(zip(ready, outputs, strict=True))
        return self.results.pop(layer, None) if x is self.input else None


_current: ContextVar[tuple[_Batch, _Batch] | None] = ContextVar("batches", default=None)


def has_stock_processor(attention: Module) -> bool:
    return stock_name(type(attention.processor), "__call__") == PROCESSOR


def _batches_of(model: Module) -> tuple[_Batch, _Batch] | None:
    time, prompt = _Batch(), _Batch()
    waiting = [model]
    while waiting:  # Several times faster than modules(), which also builds every path.
        module = waiting.pop()
        waiting += [child for child in reversed(module._modules.values()) if child is not None]
        name = stock_name(type(module))
        # A hook or a processor may change a weight, or still be fetching it, during the call.
        if module is not model and not is_untouched(module):
            return None
        if name == RESNET and module.time_emb_proj is not None:
            time.layers.append(module.time_emb_proj)
        elif name == ATTENTION:
            if not has_stock_processor(module):
                return None
            if module.is_cross_attention and module.to_k is not None:
                prompt.layers += module.to_k, module.to_v
    return time, prompt


@wraps_stock
def batched_model(model: Module, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a UNet or a ControlNet."""
    sample = args[0] if args else kwargs.get("sample")
    build_in_parallel(model, sample)
    worthwhile = isinstance(sample, Tensor) and layers.fuses_gemms(sample)
    token = _current.set(_batches_of(model) if worthwhile else None)
    try:
        with images.guarded(model):
            return type(model).forward(model, *args, **kwargs)
    finally:
        _current.reset(token)


def time_projection(resnet: Module, embedding: Tensor) -> Tensor:
    """For a resnet whose activation is a stock SiLU."""
    layer, batches = resnet.time_emb_proj, _current.get()
    if resnet.skip_time_act:
        return layers.linear(layer, embedding)
    found = batches[0].take(layer, embedding, silu=True) if batches else None
    return layers.linear(layer, resnet.nonlinearity(embedding)) if found is None else found


def keys_and_values(attention: Module, prompt: Tensor) -> list[Tensor]:
    both, batches = (attention.to_k, attention.to_v), _current.get()
    if batches is None:
        return layers.linears(both, prompt)
    found = [batches[1].take(layer, prompt, silu=False) for layer in both]
    return [
        layers.linear(layer, prompt) if result is None else result
        for layer, result in zip(both, found, strict=True)
    ]
