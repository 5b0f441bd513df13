"""Installs the fused forwards on one model, and takes them off again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from opbuild.errors import InputError
from opbuild.models.fused import catalogue
from opbuild.models.fused.forward import FusedForward, stock_name

_ATTRIBUTE = "_opbuild_fusion"
# Where accelerate's and diffusers' hooks keep the forward that they wrap.
_WRAPPED = "_old_forward"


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

    def undo(self) -> None:
        """Give back the stock code and the weights' layout, keeping the user's changes since."""
        for forward in self._forwards:
            forward.fused, forward.keeps_layout = None, False
            module = forward.module()
            if module is None:
                continue
            if module.__dict__.get("forward") is forward:
                del module.__dict__["forward"]
            elif module.__dict__.get(_WRAPPED) is forward:
                module.__dict__[_WRAPPED] = forward.__wrapped__
        for conv in self._reordered:
            _reorder(conv, torch.contiguous_format)
        self._forwards, self._reordered, self.active = [], [], False


@dataclass(frozen=True)
class _Site:
    path: str
    module: nn.Module
    owner: _Site | None
    """The nearest ancestor that is not a mere list."""
    slot: str
    """The owner's attribute under which it lies."""

    @property
    def name(self) -> str:
        return stock_name(type(self.module)) or ""

    @property
    def known(self) -> bool:
        return self.name in catalogue.BLOCKS or self.name in catalogue.CONTAINERS

    def ancestors(self) -> Iterator[_Site]:
        """Those that see the images that this module makes."""
        if self.owner is not None and self.name not in catalogue.ROW_MAJOR_MODELS:
            yield self.owner
            yield from self.owner.ancestors()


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
    fusion = model.__dict__[_ATTRIBUTE] = Fusion()
    sites = list(_walk(_Site("", model, None, ""), set()))
    chosen = []
    for site in sites:
        block = catalogue.BLOCKS.get(site.name)
        if site.owner is not None and site.owner.name in catalogue.LAYER_OWNERS:
            block = block or catalogue.LONE_LAYERS.get(site.name)
        reason = _why_unknown(site) if block is None else _why_not(site, block)
        if reason:
            fusion.left[site.path] = reason
        elif block is not None:
            chosen.append((site, block))

    # Code that we do not know may call .view() on an image, which channels-last would break.
    strangers = any(site.slot in catalogue.IMAGE_SLOTS and not site.known for site in sites) or any(
        not ancestor.known
        for site, block in chosen
        if block.makes_images or site.slot in catalogue.IMAGE_SLOTS
        for ancestor in site.ancestors()
    )
    for site, block in chosen:
        if strangers and site.name in catalogue.VAE_HALVES:
            fusion.left[site.path] = "it would hand a channels-last image to unknown code"
            continue
        is_last = site.slot in catalogue.OUTPUT_SLOTS or site.name in catalogue.ROW_MAJOR_MODELS
        keeps_layout = strangers or is_last
        forward = FusedForward(site.module, block.fused, site.name, keeps_layout)
        site.module.__dict__["forward"] = forward
        fusion._forwards.append(forward)
        fusion.replaced[site.path] = block.kind
        if block.makes_images:
            fusion._reordered += [
                c for c in _convs(site.module) if _reorder(c, torch.channels_last)
            ]
    return fusion


def _walk(site: _Site, seen: set[nn.Module]) -> Iterator[_Site]:
    is_list = isinstance(site.module, nn.ModuleList)
    if not is_list:
        yield site
    for name, child in site.module.named_children():
        if child not in seen:
            seen.add(child)
            owner, slot = (site.owner, site.slot) if is_list else (site, name)
            yield from _walk(_Site(f"{site.path}.{name}".lstrip("."), child, owner, slot), seen)


def _why_not(site: _Site, block: catalogue.Block) -> str | None:
    forward = site.module.__dict__.get("forward")
    if isinstance(forward, FusedForward):
        if forward.fused is not None:
            return "it was fused already, as a part of another model"
    elif (
        forward is not None and getattr(forward, "__func__", None) is not type(site.module).forward
    ):
        return "its forward has been replaced, as by an offload hook"
    return block.why_not(site.module)


def _why_unknown(site: _Site) -> str | None:
    """A reason for the outermost unknown blocks; mere layers of a known block need none."""
    cls = type(site.module)
    subclassed = any(stock_name(base) in catalogue.BLOCKS for base in cls.__mro__[1:])
    if site.known or not (subclassed or site.owner is None or site.slot in catalogue.IMAGE_SLOTS):
        return None
    return f"{cls.__name__} is not a class that we know exactly"


def _convs(module: nn.Module) -> list[nn.Module]:
    layers = [getattr(layer, "base_layer", layer) for layer in (module, *module.children())]
    return [layer for layer in layers if type(layer) is nn.Conv2d]


def _reorder(conv: nn.Module, layout: torch.memory_format) -> bool:
    weight = conv._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.is_contiguous(memory_format=layout):
        return False
    with torch.inference_mode(weight.is_inference()):
        weight.data = weight.data.contiguous(memory_format=layout)
    return True
