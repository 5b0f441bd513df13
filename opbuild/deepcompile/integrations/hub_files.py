"""The files of a Hugging Face model, in a folder or on the hub."""

from __future__ import annotations

import json
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opbuild.errors import InputError

_WEIGHTS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)


@dataclass(frozen=True)
class HubFiles:
    source: str
    subfolder: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        return os.path.join(self.source, self.subfolder) if self.subfolder else self.source

    def find(self, name: str) -> Path | None:
        if os.path.isdir(self.source):
            path = Path(self.source, self.subfolder, name)
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            options: dict[str, Any] = {"subfolder": self.subfolder, "revision": self.revision}
            return Path(hf_hub_download(self.source, name, **options))
        except errors.EntryNotFoundError:  # offline, this also stands for "not in the cache"
            return None
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise InputError(
                f"'{self.source}' is neither a folder nor a model that the hub gives to you.\n"
                "  Check the name. For a private or gated model, run: hf auth login"
            ) from error

    def json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return dict(json.loads(path.read_bytes())) if path else {}

    def tensors(self, variant: str | None) -> dict[str, Tensor]:
        """The model's weights, mapped from their files: only what is used gets read."""
        names = [
            _varied(name + index, variant) for name in _WEIGHTS for index in ("", ".index.json")
        ]
        for name in names:
            if not name.endswith(".json"):
                if path := self.find(name):
                    return mapped(path)
            elif index := self.json(name):
                parts = sorted(set(index["weight_map"].values()))
                return {k: v for part in parts for k, v in mapped(self._part(part)).items()}
        offline = "" if os.path.isdir(self.source) else ", or the hub cannot be reached"
        raise InputError(
            f"Found no weights in '{self}'{offline}.\n  Looked for: {', '.join(names)}.\n"
            "  A pipeline's models need subfolder=, and files such as *.fp16.safetensors variant=."
        )

    def _part(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise InputError(f"The index of '{self}' lists {name}, which is missing.\n  Copy it there.")


def _varied(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def mapped(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # each reader has errors of its own
        raise InputError(
            f"{path} cannot be read: {error}.\n"
            "  It may be cut short, or a Git LFS pointer. Download it again."
        ) from error
