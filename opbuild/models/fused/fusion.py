"""Installs the fused forwards on one model, and takes them off again."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from opbuild.errors import InputError
from opbuild.models.families import block_named, families_of
from opbuild.models.families.family import Block, Family
from opbuild.models.fused import layers, layout
from opbuild.models.fused.forward import FusedForward, class_path, own_forward, stock_name

_ATTRIBUTE = "_opbuild_fusion"


@dataclass(eq=False)
class Fusion:
    """What `fuse` did to one model. Paths are those of `named_modules`."""

    replaced: dict[str, str] = field(default_factory=dict)
    """Path to the kind of block."""
    left: dict[str, str] = field(default_factory=dict)
    """Path to the reason why it stays stock."""
    active: bool = True
    _forwards: list[FusedForward] = field(default_factory=list, repr=False)
    _reordered: list[nn.Module] = field(default_factory=list, repr=False)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name not in ("replaced", "left"):
            return value
        # A block steps aside, and comes back, as the library's code is changed.
        blocks = zip(vars(self)["replaced"], self._forwards, strict=False)
        aside = {path: reason for path, forward in blocks if (reason := forward._why_stock())}
        return value | aside if name == "left" else {k: value[k] for k in value if k not in aside}

    def undo(self) -> None:
        """Give back the stock code and the weights' layout, keeping the user's changes since."""
        for forward in self._forwards:
            forward._remove()
        for conv in self._reordered:
            layout.release(conv)
        self._forwards, self._reordered, self.active = [], [], False


@dataclass(frozen=True)
class _Site:
    path: str
    module: nn.Module
    owner: _Site | None
    """The nearest ancestor that is not a mere list."""
    slot: str
    """The owner's attribute under which it lies."""
    block: Block | None
    families: Sequence[Family]

    @property
    def takes_images(self) -> bool:
        return any(self.slot in family.image_slots for family in self.families)

    def has_unknown_reader(self) -> bool:
        """Whether an unknown ancestor sees the images that this module makes."""
        if self.owner is None or (self.block is not None and self.block.returns_row_major):
            return False
        return self.owner.block is None or self.owner.has_unknown_reader()


def fusion_of(model: nn.Module) -> Fusion | None:
    """The fusion that is in force on this model."""
    fusion: Fusion | None = model.__dict__.get(_ATTRIBUTE)
    return fusion if fusion is not None and fusion.active else None


def fuse(model: nn.Module) -> Fusion:
    """Run the blocks that we know on our ops, in place. A second call changes nothing.

    Classes, parameters and state-dict keys stay as they are. Convolution weights of fused blocks
    become channels-last. Nothing is built until the first call of the model.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"fuse takes a torch.nn.Module, not {type(model).__name__}.")
    if fusion := fusion_of(model):
        return fusion
    families = families_of(model)
    sites = list(_walk("", model, None, "", set(), families))
    left = {site.path: reason for site in sites if (reason := _why_not(site))}
    chosen = [
        (site, site.block, site.block.fused)
        for site in sites
        if site.block and site.block.fused and site.path not in left
    ]
    # Code that we do not know may call .view() on an image, which channels-last would break.
    strangers = any(site.takes_images and site.block is None for site in sites) or any(
        (block.makes_images or site.takes_images) and site.has_unknown_reader()
        for site, block, _ in chosen
    )
    replaced: dict[str, str] = {}
    fusion = model.__dict__[_ATTRIBUTE] = Fusion(replaced, left)
    for site, block, fused in chosen:
        module = site.module
        # Such a block runs its own layers, so nothing makes their images row-major.
        if strangers and block.makes_images and block.returns_row_major:
            left[site.path] = "it would hand a channels-last image to unknown code"
            continue
        is_last = block.returns_row_major or any(site.slot in f.output_slots for f in families)
        forward = FusedForward(module, fused, class_path(type(module)), strangers or is_last)
        forward.head_size = block.head_size(module) if block.head_size else None
        forward.masks_keys, forward.aside = block.masks_keys, block.aside
        forward.build_jobs = block.build_jobs
        forward.install()
        fusion._forwards.append(forward)
        replaced[site.path] = block.kind
        if block.makes_images:
            fusion._reordered += _make_channels_last(module)
    return fusion


def _walk(
    path: str,
    module: nn.Module,
    owner: _Site | None,
    slot: str,
    seen: set[nn.Module],
    families: Sequence[Family],
) -> Iterator[_Site]:
    if not (is_list := isinstance(module, nn.ModuleList)):
        name = stock_name(type(module)) or ""
        own = owner.block.layers if owner and owner.block else {}
        block = block_named(name, families) or own.get(name)
        if block is None and len(families) == 1:
            block = families[0].block_for(module)
        yield (owner := _Site(path, module, owner, slot, block, families))
    for name, child in module.named_children():
        if child not in seen:
            seen.add(child)
            below = f"{path}.{name}".lstrip(".")
            yield from _walk(below, child, owner, slot if is_list else name, seen, families)


def _why_not(site: _Site) -> str | None:
    module, block, cls = site.module, site.block, type(site.module)
    if block is None:
        # Only the outermost unknown blocks get a reason, not the mere layers of a known one.
        own, *bases = (block_named(class_path(base), site.families) for base in cls.__mro__)
        if own:
            return f"{cls.__name__}.forward has been replaced"
        matters = site.owner is None or site.takes_images or any(b and b.fused for b in bases)
        return f"{cls.__name__} is not a class that we know exactly" if matters else None
    if block.fused is None:
        return None
    forward = own_forward(module)
    if isinstance(forward, FusedForward) and forward.fused is not None:
        return "it was fused already, as a part of another model"
    # A hook may have put a convolution's weight where it cannot be reordered.
    if forward is None or (block.makes_images and vars(module).get("forward", forward) != forward):
        return "its forward has been replaced, as by an offload hook"
    if _parameters(block.fused) not in ([], _parameters(cls.forward)):
        return "its forward takes other arguments in this version of the library"
    known = None if block.children is None else block.children.split()
    if extra := [n for n, _ in module.named_children() if known is not None and n not in known]:
        return f"it has unknown parts: {', '.join(extra)}"
    return block.objection(module)


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    found = list(inspect.signature(function).parameters.values())[1:]
    return [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]


def _make_channels_last(module: nn.Module) -> list[nn.Module]:
    managed: list[nn.Module] = []
    for layer in (module, *module.children()):
        conv = getattr(layer, "base_layer", layer)
        if type(conv) is nn.Conv2d and layout.manage(conv):
            managed.append(conv)
            if layers.takes_any_layout(layer):
                layout.reorder(conv.weight, torch.channels_last)
    return managed
