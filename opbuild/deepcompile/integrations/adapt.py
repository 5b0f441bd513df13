"""Stock methods that would take a shard for a whole tensor either work, or refuse.

None of these libraries has a hook for that. So, as FSDP does, a module that has such methods gets
a subclass of the same name.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from opbuild.deepcompile.integrations import accelerate, libraries
from opbuild.deepcompile.integrations.saving import embeddings_of, whole_on_first_rank
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.lending import editable, engine_in, lent
from opbuild.deepcompile.sharding.registry import is_shard, param_of
from opbuild.deepcompile.sharding.weight_reads import same_name_subclass
from opbuild.errors import UnsupportedError

Method = Callable[..., Any]

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel)


def adapt(model: nn.Module) -> None:
    """Call it on a model that has just been sharded."""
    _refuse_wrappers()
    for module in model.modules():
        module.__class__ = _adapted(cast(Any, type(module)), module is model)


@functools.cache
def _refuse_wrappers() -> None:
    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        # Each of them stores its module before it broadcasts any parameter.
        if isinstance(parent, _WRAPPERS) and child is not None and engine_in(child):
            raise UnsupportedError(
                f"{type(parent).__name__} would copy rank 0's shards over the other ranks'.\n"
                "  Use the sharded model as it is: it averages its own gradients."
            )

    register_module_module_registration_hook(check)


@functools.cache
def _adapted(base: Any, is_root: bool) -> type[nn.Module]:
    members: dict[str, Any] = {accelerate.PREPARED: accelerate.prepared} if is_root else {}
    for kind in libraries.lineage(base).intersection(_OVERRIDES):
        for name, override in _OVERRIDES[kind].items():
            if stock := getattr(base, name, None):
                members[name] = _while_sharded(stock, override)
    return same_name_subclass(base, **members) if members else cast(type[nn.Module], base)


def _while_sharded(stock: Method, override: Method) -> Method:
    @functools.wraps(stock)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (engine := engine_in(self)) is None:
            return stock(self, *args, **kwargs)
        return override(engine, stock, self, *args, **kwargs)

    return method


def _save(engine: Engine, stock: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Programs often call this on rank 0 alone, so it cannot gather."""
    offered = (*args, kwargs.get("state_dict"))
    given = next((value for value in offered if isinstance(value, Mapping)), None)
    state = model.state_dict(keep_vars=True)
    params = {name: param_of(value) for name, value in state.items() if is_shard(value)}
    if given is None and engine.peers.world == 1:
        with whole_on_first_rank(engine, model):
            return stock(model, *args, **kwargs)
    if given is not None and all(
        _is_whole(given[name], param.shape) for name, param in params.items() if name in given
    ):
        if libraries.lineage(type(model)) & {libraries.PRETRAINED, libraries.PEFT_MODEL}:
            return stock(model, *args, **kwargs)
        if params.keys() <= given.keys():  # the others accept a state dict, and ignore it
            with lent({param: given[name] for name, param in params.items()}):
                return stock(model, *args, **kwargs)
    raise UnsupportedError(
        f"{type(model).__name__}.{stock.__name__}() would write only this rank's shards.\n"
        "  Call opbuild.deepcompile.save_pretrained(model, folder) on every rank, or pass "
        "state_dict=full_state_dict(model)."
    )


def _is_whole(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return not isinstance(tensor, DTensor) and tensor.shape == shape


def _save_adapter(engine: Engine, stock: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """diffusers' `save_lora_adapter`, which every rank must call."""
    with whole_on_first_rank(engine, model, adapters_only=True):
        engine.peers.on_first_rank("save an adapter", lambda: stock(model, *args, **kwargs))


def _state_dict(engine: Engine, stock: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # peft gathers DTensors by itself, and knows nothing of flat shards.
    if engine.peers.world > 1 and engine.split.mesh is None:
        frames = libraries.frames_in("peft.utils.save_and_load")
        if any(frame.f_code.co_name == "get_peft_model_state_dict" for frame in frames):
            raise UnsupportedError(
                "get_peft_model_state_dict() would return only this rank's shards.\n"
                "  Pass it state_dict=opbuild.deepcompile.full_state_dict(model)."
            )
    return stock(model, *args, **kwargs)


def _generate(engine: Engine, stock: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A rank that has finished must go on gathering weights for the others."""
    if engine.peers.world > 1:
        with contextlib.suppress(TypeError):  # a model's own generate() may not take it
            inspect.signature(stock).bind(model, *args, **{**kwargs, "synced_gpus": True})
            kwargs["synced_gpus"] = True
    return stock(model, *args, **kwargs)


def _any_unfinished(
    engine: Engine, stock: Method, model: nn.Module, finished: Any, *args: Any, **kwargs: Any
) -> bool:
    """transformers would ask all ranks of the world, where a model may have fewer."""
    return not engine.peers.agree("a step of generate()", least_of=[bool(finished)])[0]


def _merge(engine: Engine, stock: Method, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with editable(f"an adapter's {stock.__name__}()", layer):
        return stock(layer, *args, **kwargs)


def _unload(engine: Engine, stock: Method, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """peft unties the embeddings in the config if two reads of them give different memory."""
    with editable(f"{stock.__name__}()", *embeddings_of(tuner.model)):
        return stock(tuner, *args, **kwargs)


def _refuse(engine: Engine, stock: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError(
        f"{stock.__name__}() replaces parameters, and this {type(model).__name__} is sharded.\n"
        "  Call it before sharding the model."
    )


_OVERRIDES: dict[str, dict[str, Method]] = {
    libraries.PRETRAINED: {
        "save_pretrained": _save,
        "state_dict": _state_dict,
        "resize_token_embeddings": _refuse,
    },
    "transformers.GenerationMixin": {
        "generate": _generate,
        "_has_unfinished_sequences": _any_unfinished,
    },
    libraries.DIFFUSION: {
        "save_pretrained": _save,
        "save_lora_adapter": _save_adapter,
        "state_dict": _state_dict,
        "fuse_qkv_projections": _refuse,
    },
    "huggingface_hub.ModelHubMixin": {"save_pretrained": _save},
    libraries.PEFT_MODEL: {"save_pretrained": _save, "state_dict": _state_dict},
    libraries.ADAPTER_LAYER: {"merge": _merge, "unmerge": _merge},
    "peft.BaseTuner": {"merge_and_unload": _unload},
}
