"""Save and resume a sharded model and its optimizer, through `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import Optimizer

from opbuild.deepcompile.checkpoint import folder
from opbuild.deepcompile.checkpoint.pieces import Pieces
from opbuild.deepcompile.optim.state import elementwise_keys
from opbuild.deepcompile.optim.step import can_step_in_chunks
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.params import Param
from opbuild.deepcompile.sharding.registry import engine_of, param_of
from opbuild.errors import InputError, OpBuildError

_UNSET = 1 << 62


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
) -> None:
    """Write a checkpoint into a folder that all ranks share, replacing the one there.

    Every rank must call it. Until it has finished, the previous checkpoint stays whole. `extra`
    is anything that pickles, such as a step count and a scheduler's state; rank 0's is stored.
    """
    engine, root = engine_of(model), Path(path)
    state: dict[str, Any] = {"model": _model_entries(engine, model)}
    contents = {"shapes": _shapes(state["model"]), "optimizer": None, "extra": extra}
    if optimizer is not None:
        state["optimizer"], contents["optimizer"] = _optimizer_entries(engine, optimizer)

    def unpicklable(cause: object) -> InputError:
        return InputError(
            f"Rank 0 could not pickle `extra` or the optimizer's settings: {cause}.\n"
            "  Nothing was written. Pass plain values, such as a scheduler's state_dict()."
        )

    def unwritable(cause: object) -> OpBuildError:
        return OpBuildError(
            f"Rank 0 could not write a checkpoint to {root}: {cause}.\n"
            "  Choose a folder that can be written."
        )

    pickled = io.BytesIO()
    _on_first_rank(engine, lambda: torch.save(contents, pickled), unpicklable)
    if engine.peers.rank == 0:
        state["contents"] = pickled.getvalue()
    number = _on_first_rank(engine, lambda: folder.reserve(root), unwritable)
    with _transfer(f"write a checkpoint to {root}"):
        save(state, checkpoint_id=folder.save_folder(root, number), **_ranks(engine))
    _on_first_rank(engine, lambda: folder.publish(root, number), unwritable)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Restore a checkpoint, written by any number of ranks, and return its `extra`.

    Every rank must call it. Checkpoints hold pickles, so load only those that you trust.
    """
    engine = engine_of(model)
    engine.agree("load_checkpoint()")
    saved_in = folder.current(Path(path))
    header: dict[str, Any] = {"contents": b""}
    with _transfer(f"read the checkpoint in {saved_in}"):
        load(header, checkpoint_id=saved_in, **_ranks(engine))
    contents = torch.load(io.BytesIO(header["contents"]), map_location="cpu", weights_only=False)

    state: dict[str, Any] = {"model": _model_entries(engine, model)}
    _check_shapes(contents["shapes"], _shapes(state["model"]))
    restored: dict[Tensor, dict[str, Any]] = {}
    if optimizer is not None:
        state["optimizer"], restored = _blank_optimizer_state(
            engine, optimizer, contents["optimizer"]
        )
    with _transfer(f"read the checkpoint in {saved_in}"):
        load(state, checkpoint_id=saved_in, **_ranks(engine))
    engine.handle.reset(engine.id)
    # Tensors were filled in place. This delivers the rest, such as a module's extra state.
    others = {
        name: value for name, value in state["model"].items() if not isinstance(value, Pieces)
    }
    model.load_state_dict(others, strict=False)
    if optimizer is not None:
        optimizer.state.clear()
        optimizer.state.update(restored)
        for group, saved in zip(
            optimizer.param_groups, contents["optimizer"]["groups"], strict=True
        ):
            group.update({key: value for key, value in saved.items() if key != "params"})
        engine.states.observe(optimizer, [])
    return contents["extra"]


def _ranks(engine: Engine) -> dict[str, Any]:
    return {"process_group": engine.peers.group, "no_dist": engine.peers.world == 1}


@contextlib.contextmanager
def _transfer(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:  # a BaseException
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OpBuildError(
            f"Rank {rank} could not {what}: {cause!r}.\n"
            "  Check that every rank sees the folder, and that it is whole and has room."
        ) from error


def _on_first_rank(
    engine: Engine, action: Callable[[], int | None], error: Callable[[object], OpBuildError]
) -> int:
    """Do something once, and give every rank its result or its failure."""
    result, failure = _UNSET, None
    if engine.peers.rank == 0:
        try:
            result = action() or 0
        except Exception as caught:  # an object's own __reduce__ may raise anything
            result, failure = -1, caught
    (result,) = engine.peers.agree("save_checkpoint()", least_of=[result])
    if result < 0:
        raise error(failure or "see its output") from failure
    return result


def _model_entries(engine: Engine, model: nn.Module) -> dict[str, Any]:
    """The state dict with shards as Pieces, and each tied weight once."""
    entries: dict[str, Any] = {}
    seen = set()
    for name, value in model.state_dict(keep_vars=True).items():
        if (index := engine.index_of.get(id(value))) is None:
            entries[name] = value
        elif index not in seen and engine.params[index].numel:
            entries[name] = Pieces.of(value, engine.params[index].shape, engine.peers.rank)
            seen.add(index)
    return entries


def _shapes(entries: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(value.shape) for name, value in entries.items() if isinstance(value, Tensor)
    }


def _check_shapes(saved: dict[str, tuple[int, ...]], ours: dict[str, tuple[int, ...]]) -> None:
    if wrong := [name for name in {**ours, **saved} if saved.get(name) != ours.get(name)]:
        lines = "".join(
            f"  {name}: {saved.get(name, 'absent')} there, {ours.get(name, 'absent')} here\n"
            for name in wrong[:4]
        )
        raise InputError(
            f"The checkpoint is of another model: {len(wrong)} tensors differ.\n{lines}"
            "  Nothing was loaded. Build the model as it was when it was saved."
        )


def _groups(engine: Engine, optimizer: Optimizer) -> list[list[Param]]:
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(shard) not in engine.index_of for group in groups for shard in group):
        raise InputError(
            "The optimizer has parameters that are not this model's.\n"
            "  Give them an optimizer of their own, and save its state_dict() as `extra`."
        )
    return [[param_of(shard) for shard in group] for group in groups]


def _optimizer_entries(
    engine: Engine, optimizer: Optimizer
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sharded state by parameter name, and a description of it with everything else."""
    entries: dict[str, Any] = {}
    layout: dict[str, Any] = {"kind": type(optimizer).__name__, "groups": [], "state": {}}
    for group, params in zip(optimizer.param_groups, _groups(engine, optimizer), strict=True):
        layout["groups"].append({**group, "params": [param.name for param in params]})
        for param in params:
            if not (state := optimizer.state.get(param.shard)) or not param.numel:
                continue
            keys = elementwise_keys(optimizer, param.shard)
            if keys:
                entries[param.name] = {
                    key: Pieces.of(state[key], param.shape, engine.peers.rank) for key in keys
                }
            rest = {key: value for key, value in state.items() if key not in keys}
            on_device = [key for key, value in rest.items() if not getattr(value, "is_cpu", True)]
            layout["state"][param.name] = ({key: state[key].dtype for key in keys}, rest, on_device)
    return entries, layout


def _blank_optimizer_state(
    engine: Engine, optimizer: Optimizer, layout: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[Tensor, dict[str, Any]]]:
    """Tensors to load into, as checkpoint entries and as the optimizer's state."""
    groups = _groups(engine, optimizer)
    if layout is None:
        raise InputError("The checkpoint was saved without an optimizer. Load it without one.")
    names = [[param.name for param in params] for params in groups]
    saved = [group["params"] for group in layout["groups"]]
    if layout["kind"] != type(optimizer).__name__ or saved != names:
        raise InputError(
            f"The checkpoint's {layout['kind']} has groups of "
            f"{[len(group) for group in saved]} parameters, and this "
            f"{type(optimizer).__name__} has {[len(group) for group in names]}, or other ones.\n"
            "  Nothing was loaded. Build the optimizer as it was when it was saved."
        )
    # Under a budget, state starts off the device. The next step brings in what has room.
    offload = engine.planner.strict and can_step_in_chunks(optimizer)
    entries: dict[str, Any] = {}
    states: dict[Tensor, dict[str, Any]] = {}
    for param in (param for params in groups for param in params if param.name in layout["state"]):
        dtypes, rest, on_device = layout["state"][param.name]
        state = states[param.shard] = dict(rest)
        state.update({key: rest[key].to(param.shard.device) for key in on_device})
        for key, dtype in dtypes.items():
            blank = torch.zeros_like(param.shard, dtype=dtype)
            state[key] = engine.states.host_buffer(blank).zero_() if offload else blank
            piece = Pieces.of(state[key], param.shape, engine.peers.rank)
            entries.setdefault(param.name, {})[key] = piece
    return entries, states
