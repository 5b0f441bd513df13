"""Hugging Face folders into a sharded model, and out of it."""

from __future__ import annotations

import os
from typing import Any

from torch import nn

from opbuild.deepcompile.checkpoint.storage import StrPath, is_url
from opbuild.deepcompile.integrations.adapter_files import Adapters, find_adapters
from opbuild.deepcompile.integrations.hub_files import HubFiles
from opbuild.deepcompile.integrations.libraries import base_model
from opbuild.deepcompile.integrations.saving import whole_on_first_rank
from opbuild.deepcompile.integrations.weight_files import Loaded, Weights, listed
from opbuild.deepcompile.runtime import logger
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.lending import engine_in
from opbuild.errors import InputError


def save_pretrained(model: nn.Module, folder: StrPath, **options: Any) -> None:
    """Write a folder that stock `from_pretrained` reads. Every rank must call it.

    The weights are gathered one at a time into rank 0's host memory. A peft model writes only its
    adapters. `options`, such as `max_shard_size`, go to the model's own `save_pretrained`.
    """
    engine = _engine(model, "save_pretrained")
    if not callable(stock := getattr(model, "save_pretrained", None)):
        raise InputError(
            f"{type(model).__name__} has no save_pretrained(), so it has no such folder.\n"
            "  Pass the Hugging Face model inside it, or save full_state_dict(model)."
        )
    if is_url(folder):
        raise InputError(
            f"save_pretrained() writes to a local folder, and '{folder}' is a URL.\n"
            "  Save to a folder and upload it, or use save_checkpoint()."
        )
    what, advice = f"save the model to {folder}", "Check that it can be written and has room."
    # Given a file's name, transformers only logs an error.
    engine.peers.on_first_rank(what, lambda: os.makedirs(folder, exist_ok=True), advice)
    with whole_on_first_rank(engine, model):
        engine.peers.on_first_rank(what, lambda: stock(os.fspath(folder), **options), advice)


def load_pretrained(
    model: nn.Module,
    name_or_folder: StrPath,
    *,
    subfolder: str = "",
    revision: str | None = None,
    variant: str | None = None,
    strict: bool = True,
) -> Loaded:
    """Fill a sharded model from a Hugging Face model's files. Every rank must call it.

    Each rank reads its own part of each tensor. Files that do not fit change nothing.

    Args:
        model: A sharded model, or one that is part of it, with or without peft's adapters.
        name_or_folder: A name on the hub, or a folder. It may hold a model, or the adapters.
        subfolder: Such as "transformer", for a model of a diffusers pipeline.
        revision: A branch, tag or commit on the hub.
        variant: Such as "fp16", for files named `*.fp16.safetensors`.
        strict: Refuse files that lack a tensor of the model, other than of a new head.

    Returns:
        The `missing_keys`, which keep their values, and the `unexpected_keys` of the files.
    """
    engine = _engine(model, "load_pretrained")
    engine.agree("load_pretrained()")
    files = HubFiles(os.fspath(name_or_folder), subfolder, revision)
    what = f"load '{files}'"
    opened: list[Adapters | Weights] = []

    def open_files() -> None:
        if sources := find_adapters(model, files):
            opened.append(Adapters(model, sources, strict))
        else:
            opened.append(Weights(base_model(model), files, variant, strict))

    engine.peers.together(what, open_files, "Nothing was loaded.")
    try:
        loaded = engine.peers.together(what, opened[0].load, "It is partly loaded.")[0]
    finally:
        engine.handle.reset(engine.id)
    for keys, meaning in zip(loaded, ("keep their values", "were not used"), strict=True):
        if keys and engine.peers.rank == 0:
            logger.warning("Loading '%s', %s %s.", files, listed(keys), meaning)
    return loaded


def _engine(model: nn.Module, function: str) -> Engine:
    if (engine := engine_in(model)) is None:
        raise InputError(
            f"{function}() takes a sharded model, and this {type(model).__name__} is not one.\n"
            "  Call fully_shard(model) first. It also takes a model on the meta device."
        )
    return engine
