"""Lets a sharded model pass through `Accelerator.prepare`, and the accelerator save it.

accelerate asks a model only one thing before wrapping it in DDP: whether it is already prepared.
The answer is a property, which finds the accelerator that asks among its callers.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from opbuild.deepcompile.integrations.libraries import frames_in, is_a
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.lending import engine_in
from opbuild.deepcompile.sharding.registry import find_engine
from opbuild.deepcompile.sharding.state_dict import full_state_dict
from opbuild.errors import InputError, UnsupportedError

PREPARED = "_is_accelerate_prepared"

_SHARDS_TOO = ("FSDP", "DEEPSPEED", "MEGATRON_LM")
_preparing = ContextVar("preparing", default=False)


def _prepare(model: nn.Module) -> bool:
    caller = next(frames_in("accelerate.accelerator"), None)
    if _preparing.get() or caller is None or (engine := engine_in(model)) is None:
        return bool(vars(model).get(PREPARED))
    accelerator = caller.f_locals["self"]
    _check(accelerator, engine)
    _check_trainer(model, engine)
    if not vars(model).get(PREPARED):
        before = _preparing.set(True)
        try:  # all that accelerate does for a model, autocast included, but the wrapping
            accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        finally:
            _preparing.reset(before)
    _take_over_saving(accelerator)
    return True


prepared = property(_prepare, lambda model, value: vars(model).update({PREPARED: value}))


def _check(accelerator: Any, engine: Engine) -> None:
    if (kind := accelerator.distributed_type.value) in _SHARDS_TOO:
        raise UnsupportedError(
            f"accelerate is set up for {kind}, and this model is sharded already.\n"
            "  Launch it with torchrun, or with accelerate's plain multi-GPU configuration."
        )
    if accelerator.num_processes not in (1, engine.peers.world):
        raise InputError(
            f"accelerate splits the data over {accelerator.num_processes} ranks, and the model "
            f"averages its gradients over {engine.peers.world}.\n  Shard it over all ranks."
        )
    if accelerator.scaler is not None and engine.peers.world > 1:
        raise UnsupportedError(
            "mixed_precision='fp16' needs loss scaling, and GradScaler would see only this rank's "
            "overflows.\n  Use bf16."
        )


def _check_trainer(model: nn.Module, engine: Engine) -> None:
    for frame in frames_in("transformers.trainer") if engine.peers.world > 1 else ():
        trainer = frame.f_locals.get("self")
        if (
            is_a(trainer, "transformers.Trainer")
            and not is_a(trainer, "opbuild.Trainer")
            and (trainer.model, trainer.is_in_train) == (model, True)  # type: ignore[union-attr]
        ):
            raise UnsupportedError(
                f"transformers' {type(trainer).__name__} would save only rank 0's shards of the "
                "model and of the optimizer.\n  Use opbuild.deepcompile.Trainer, which takes the "
                "same arguments, or put it first among your trainer's bases."
            )


def _take_over_saving(accelerator: Any) -> None:
    """The accelerator's own methods write rank 0's state, and give it to every rank."""
    for name, override in {
        "get_state_dict": _get_state_dict,
        "save_state": _save_state,
        "load_state": _load_state,
    }.items():
        stock = getattr(type(accelerator), name).__get__(accelerator)
        vars(accelerator)[name] = functools.partial(override, accelerator, stock)


def _get_state_dict(accelerator: Any, stock: Any, model: nn.Module, unwrap: bool = True) -> Any:
    return full_state_dict(model, rank0_only=True) if engine_in(model) else stock(model, unwrap)


def _save_state(accelerator: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    from opbuild.deepcompile.checkpoint.save_load import save_checkpoint  # slow to import

    with _set_aside(accelerator) as sharded:
        folder = stock(*args, **kwargs)
    for name, (model, optimizers) in sharded.items():
        save_checkpoint(os.path.join(folder, name), model, optimizers)
    return folder


def _load_state(accelerator: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    from opbuild.deepcompile.checkpoint.save_load import load_checkpoint

    def load(_: Any, folder: str) -> None:
        for name, (model, optimizers) in sharded.items():
            load_checkpoint(os.path.join(folder, name), model, optimizers)

    with _set_aside(accelerator) as sharded, accelerator.register_load_state_pre_hook(load):
        return stock(*args, **kwargs)


@contextlib.contextmanager
def _set_aside(accelerator: Any) -> Iterator[dict[str, tuple[nn.Module, list[Any]]]]:
    """Hide the sharded models and their optimizers from accelerate. Gives them by folder name."""
    models, optimizers = accelerator._models, accelerator._optimizers
    sharded = {}
    for number, model in enumerate(models):
        engine = engine_in(model)
        # One rank's flat shards are all there is, so accelerate's own files serve.
        if engine and (engine.peers.world > 1 or engine.split.mesh is not None):
            own = [optimizer for optimizer in optimizers if _steps(optimizer, engine)]
            sharded[f"sharded_model_{number}"] = (model, own)
    taken = [item for model, own in sharded.values() for item in (model, *own)]
    accelerator._models = [model for model in models if model not in taken]
    accelerator._optimizers = [optimizer for optimizer in optimizers if optimizer not in taken]
    try:
        yield sharded
    finally:
        accelerator._models, accelerator._optimizers = models, optimizers


def _steps(optimizer: Any, engine: Engine) -> bool:
    return any(
        find_engine(p) is engine for group in optimizer.param_groups for p in group["params"]
    )
