"""Makes whole, on rank 0, as much of a model as its library's own methods will save."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from opbuild.deepcompile.integrations.libraries import PEFT_MODEL, base_model, is_a
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.lending import blank, gather_whole, lent, params_in
from opbuild.deepcompile.sharding.params import Param


@contextlib.contextmanager
def whole_on_first_rank(
    engine: Engine, model: nn.Module, adapters_only: bool = False
) -> Iterator[None]:
    """On rank 0, what the model saves is whole and on the CPU. Every rank must enter."""
    engine.lost_writes.check()
    params = params_in(model)
    saved = adapter_params(model) if adapters_only or is_a(model, PEFT_MODEL) else set(params)
    engine.agree("save_pretrained()", [param.name for param in params if param in saved])
    wholes = {}
    for param in params:
        whole = gather_whole(param) if param in saved else blank(param, "meta")
        if engine.peers.rank == 0:
            wholes[param] = whole if whole.is_meta else whole.to("cpu", copy=True)
    with lent(wholes):
        yield


def adapter_params(model: Any) -> set[Param]:
    """Beside its adapters, peft may save biases and embeddings, but no other frozen weight."""
    adapters = getattr(model, "peft_config", ())
    return {
        param
        for param in params_in(model)
        if param.parameter.requires_grad
        or len(param.shape) < 2
        or not set(param.name.split(".")).isdisjoint(adapters)
    }.union(params_in(*embeddings_of(base_model(model))))


def embeddings_of(model: nn.Module) -> list[nn.Module]:
    found = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, getter)())
    return [module for module in found if isinstance(module, nn.Module)]
