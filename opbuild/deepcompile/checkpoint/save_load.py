"""Save and resume a sharded model and its optimizers, through `torch.distributed.checkpoint`.

A save holds "model", an entry for each optimizer, and "contents": rank 0's pickle of all that is
not a sharded tensor or a buffer.
"""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import Optimizer

from opbuild.deepcompile.checkpoint import folder, format1, model_state, optimizer_state, storage
from opbuild.deepcompile.checkpoint.storage import Location, SaveFiles, StrPath
from opbuild.deepcompile.sharding.peers import Peers
from opbuild.deepcompile.sharding.registry import engine_of
from opbuild.errors import InputError, OpBuildError

Optimizers = Optimizer | Sequence[Optimizer] | None

_WRITE = "write a checkpoint"
_NOT_WRITTEN = "The previous one is untouched. Check that the folder can be written and has room."
_READ = "read the checkpoint"
_NOT_READ = "Nothing was loaded. Check that every rank sees the folder, and that it is whole."


def save_checkpoint(
    path: StrPath,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    trainable_only: bool = False,
) -> None:
    """Write a checkpoint, replacing the one there. Every rank must call it.

    Until it has finished, the previous checkpoint stays whole.

    Args:
        path: A folder that all ranks share, or a URL that fsspec can write to.
        model: The sharded model.
        optimizer: One optimizer, or a list of them.
        extra: Anything that pickles, such as a step count. Rank 0's is stored.
        trainable_only: Leave out frozen parameters. The model must have them before it loads.
    """
    engine = engine_of(model)
    peers = engine.peers
    engine.lost_writes.check()
    engine.agree("save_checkpoint()", (trainable_only, len(_as_list(optimizer))))
    root = Location.of(path)

    left_out = [p.name for p in engine.params if trainable_only and not p.parameter.requires_grad]
    tensors, objects = model_state.entries(engine, model, left_out)
    contents = {
        "shapes": model_state.shapes(tensors),
        "objects": objects,
        "left_out": model_state.fingerprints(engine, left_out),
        "optimizers": [],
        "extra": extra,
    }
    state: dict[str, Any] = {"model": model_state.to_write(tensors, peers.rank)}
    for number, one in enumerate(_as_list(optimizer)):
        state[_key(number)], layout = optimizer_state.describe(engine, one)
        contents["optimizers"].append(layout)
    peers.on_first_rank(_WRITE, lambda: state.update(contents=_pickled(contents)))
    _write(peers, root, state)


def _write(peers: Peers, root: Location, state: dict[str, Any]) -> None:
    number = peers.on_first_rank(_WRITE, lambda: folder.reserve(root), _NOT_WRITTEN)
    files = SaveFiles(folder.save_folder(root, number))
    try:
        with _transfer(f"{_WRITE} to {root}", _NOT_WRITTEN):
            alone = peers.world == 1
            save(state, storage_writer=files.writer(), process_group=peers.group, no_dist=alone)
        written = peers.exchange("save_checkpoint()", files.written)
        checksums = {name: checksum for part in written for name, checksum in part.items()}
        peers.on_first_rank(_WRITE, lambda: folder.draft(root, number, checksums), _NOT_WRITTEN)
    except Exception:
        if peers.rank == 0:
            folder.discard(root, number)
        raise
    peers.on_first_rank("publish a checkpoint", lambda: folder.publish(root, number))


def _pickled(contents: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(contents, buffer)
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise InputError(
            "Rank 0 could not pickle `extra`, a module's extra state or the optimizer's "
            f"settings: {error}.\n"
            "  Nothing was written. Pass plain values, such as a scheduler's state_dict()."
        ) from error
    return buffer.getvalue()


def load_checkpoint(path: StrPath, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore a checkpoint, written by any number of ranks, and return its `extra`.

    Every rank must call it. A checkpoint that is damaged or does not fit changes nothing.
    Checkpoints hold pickles, so load only those that you trust.
    """
    engine, optimizers = engine_of(model), _as_list(optimizer)
    peers = engine.peers
    engine.agree("load_checkpoint()", len(optimizers))
    files, metadata, contents = _open(peers, Location.of(path), model)

    tensors, objects = model_state.entries(engine, model, contents["left_out"])
    model_state.check_fit(contents, metadata, tensors, objects)
    model_state.check_left_out(engine, contents["left_out"])
    layouts = contents["optimizers"]
    if optimizers and len(optimizers) != len(layouts):
        saved = f"with {len(layouts)} optimizers" if layouts else "without an optimizer"
        raise InputError(
            f"The checkpoint was saved {saved}, and {len(optimizers)} were given.\n"
            "  Nothing was loaded. Pass the same ones in the same order, or none."
        )
    restorers = [
        optimizer_state.Restorer(engine, one, layout, metadata)
        for one, layout in zip(optimizers, layouts, strict=False)
    ]
    state = {"model": tensors, **{_key(n): one.entries for n, one in enumerate(restorers)}}
    try:
        peers.together(_READ, lambda: _read(files, state, "The model is partly loaded. Try again."))
    finally:
        engine.handle.reset(engine.id)
    # Tensors were filled in place. Buffers go through torch too, for modules with hooks on them.
    model.load_state_dict({**model_state.buffers(tensors), **contents["objects"]}, strict=False)
    for restorer in restorers:
        restorer.install()
    return contents["extra"]


def _open(
    peers: Peers, root: Location, model: nn.Module
) -> tuple[SaveFiles, Metadata, dict[str, Any]]:
    """The current save, once the ranks have checked all of it between them."""
    current = peers.on_first_rank(_READ, lambda: folder.current(root), _NOT_READ)
    files = SaveFiles(folder.save_folder(root, current.number))
    opened = []

    def check() -> None:
        if current.version == 1:
            metadata = files.reader().read_metadata()
            storage.check_records(files.folder, metadata, peers.rank, peers.world)
        storage.check_files(files.folder, current.checksums, peers.rank, peers.world)

    def read_contents() -> None:
        metadata, header = files.reader().read_metadata(), {"contents": b""}
        _read(files, header, _NOT_READ)
        pickled = io.BytesIO(header["contents"])
        contents = torch.load(pickled, map_location="cpu", weights_only=False)
        if current.version == 1:
            contents = format1.upgrade(
                contents, metadata, model, lambda state: _read(files, state, _NOT_READ)
            )
        opened.append((files, metadata, contents))

    peers.together(_READ, check, _NOT_READ)
    peers.together(_READ, read_contents, _NOT_READ)
    return opened[0]


def _read(files: SaveFiles, state: dict[str, Any], advice: str) -> None:
    with _transfer(f"{_READ} in {files.folder}", advice):
        load(state, storage_reader=files.reader(), no_dist=True)


def _key(number: int) -> str:
    return f"optimizer{number or ''}"


def _as_list(optimizer: Optimizers) -> list[Optimizer]:
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    return [one for one in given if one is not None]


@contextlib.contextmanager
def _transfer(what: str, advice: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:  # a BaseException
        cause, _ = next(iter(error.failures.values()))
        raise OpBuildError(
            f"A rank could not {what}: {type(cause).__name__}: {cause}\n  {advice}"
        ) from error
