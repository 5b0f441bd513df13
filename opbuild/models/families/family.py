"""The record of a family. It names classes by their import paths, and so imports no library."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Model:
    """A class that `optimize` looks for, subclasses included."""

    graphed: tuple[str, ...] | None = ("",)
    """The submodules whose calls are graphed; "" is the model. None leaves it to the wrappers."""
    adapt: Callable[..., Arguments] = lambda args, kwargs: (args, kwargs)
    """Gives equivalent arguments that suit a graph better."""
    suits_graphs: Callable[..., bool] = lambda model, args, kwargs: True
    """Whether this call may be graphed. Others run eagerly, with no warning."""
    ops: tuple[str, ...] = ("spatial_inference",)
    """What its blocks request besides attention, so that `optimize` builds them all at once."""


@dataclass(frozen=True)
class Block:
    """How one exact class is fused. `Block()` only hands tensors on, in any memory layout."""

    kind: str = ""
    """What the report calls it."""
    fused: Callable[..., Any] | None = None
    """Takes the module and `forward`'s arguments. Others, or NotImplemented, run stock."""
    children: str | None = None
    """The names that its submodules may have; None for any."""
    objection: Callable[[Any], str | None] = lambda module: None
    aside: Callable[[Any], str | None] = lambda module: None
    """For the report: what the user has set that makes `fused` leave its calls to stock code."""
    head_size: Callable[[Any], int] | None = None
    """For an attention block, so that its kernels are built with the rest."""
    masks_keys: bool = False
    """Its attention usually has a padding mask, whose kernels are built as well."""
    build_jobs: Callable[..., Iterable[Callable[[], object]]] | None = None
    """Takes the module, a dtype and a device, and gives the builds that depend on its layers."""
    layers: Mapping[str, Block] = field(default_factory=dict)
    """Classes that are fused only as its children."""
    makes_images: bool = False
    """Its results are channels-last."""
    returns_row_major: bool = False


@dataclass(frozen=True)
class Family:
    models: Mapping[str, Model]
    blocks: Mapping[str, Block]
    """These alone are fused in its models, so two families may fuse one class differently."""
    image_slots: Collection[str] = ()
    """A child under one of these names is handed the image that flows through the model."""
    output_slots: Collection[str] = ()
    """What these children return leaves the model or enters another, so it is row-major."""
    fallback: Callable[[Any], Model | None] = lambda module: None
    """Claims a model that no family names."""
    block_for: Callable[[Any], Block | None] = lambda module: None
    """Fuses a module of such a model whose class `blocks` does not name."""
