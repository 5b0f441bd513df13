"""Speeds up a diffusers pipeline, or one of its models, in place."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch

from opbuild import _torch
from opbuild.errors import InputError
from opbuild.models.families import model_of
from opbuild.models.fused import layout
from opbuild.models.fused.fusion import fuse, fusion_of
from opbuild.models.fused.ops import build_in_parallel
from opbuild.models.graphs.model_runner import ModelRunner, OwnerCall
from opbuild.models.graphs.scan import RUNNER_SLOT
from opbuild.models.report import Report
from opbuild.models.wrappers import GraphedModel
from opbuild.plugin.selection import get_accelerator

__all__ = ["optimization_report", "optimize", "restore"]

_log = logging.getLogger("opbuild.optimize")

_Target = TypeVar("_Target")


def optimize(x: _Target) -> _Target:
    """Give a diffusers pipeline, or one of its models, fused kernels and graphs.

    It changes `x` in place and returns it. Classes, state-dict keys and saved files stay as they
    were, and what it does not recognise stays stock: `optimization_report` says what and why.
    """
    found = []
    for path, component in _components(x, "optimize"):
        for name, model in _known_models(path, component, skip_compiled=True):
            found.append(model)
            fuse(model)
            for label, module in _graphed_modules(name, model):
                if vars(module).get(RUNNER_SLOT) is None:
                    vars(module)[RUNNER_SLOT] = ModelRunner(model, OwnerCall(module), label)
    _build(found)
    if not found:
        _log.warning("optimize() found nothing to speed up.\n%s", optimization_report(x))
    elif _log.isEnabledFor(logging.INFO):
        _log.info("Optimized %s.\n%s", type(x).__name__, optimization_report(x))
    return x


def restore(x: _Target) -> _Target:
    """Undo `optimize`, free the graphs, and return `x`. Changes made since then are kept."""
    for path, component in _components(x, "restore"):
        for name, model in _known_models(path, component, skip_compiled=False):
            for _, module in _graphed_modules(name, model):
                if runner := _runner_of(module):
                    del vars(module)[RUNNER_SLOT]
                    runner.release()
            if fusion := fusion_of(model):
                fusion.undo()
    return x


def optimization_report(x: object) -> Report:
    """Say what `optimize` replaced in `x`, what it left and why, and how the graphs are doing."""
    replaced: dict[str, str] = {}
    left: dict[str, str] = {}
    graphs = {}
    for path, component in _components(x, "optimization_report"):
        models = list(_known_models(path, component, skip_compiled=False))
        if not models:
            left[path] = f"{type(component).__name__} is not a model that optimize() knows"
        for name, model in models:
            fusion = fusion_of(model)
            if fusion is None or _is_compiled(model):
                compiled = _is_compiled(component) or _is_compiled(model)
                left[name] = "torch.compile has it" if compiled else "it is not optimized"
                continue
            replaced |= _under(name, fusion.replaced)
            left |= _under(name, fusion.left)
            if any(map(layout.is_lent, model.modules())):
                left[f"{name} (layout)"] = "a state dict or another tensor shares its weights"
            if _torch.is_observed():
                left[name] = "a mode, tracer or global hook watches it, or this torch cannot say"
            for label, module in _graphed_modules(name, model):
                runner, accelerator = _runner_of(module), get_accelerator()
                if not accelerator.supports("graphs"):
                    left[f"{label} (graphs)"] = f"the {accelerator.name} accelerator has none"
                elif runner is None:
                    left[f"{label} (graphs)"] = "it was copied or compiled after optimize()"
                else:
                    graphs[label] = runner.stats
    return Report(replaced, left, graphs)


def _build(models: list[torch.nn.Module]) -> None:
    """Compile for all the models at once: left to their first calls, they would take turns."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.nn.Module]] = {}
    for model in models:
        # Small parameters may be kept in fp32.
        weight = max(model.parameters(), key=torch.Tensor.numel, default=None)
        # A model that is elsewhere is about to move, and will need other kernels.
        if weight is not None and get_accelerator().on_accelerator(weight):
            groups.setdefault((weight.device, weight.dtype), []).append(model)
    for (device, dtype), group in groups.items():
        names = dict.fromkeys(name for model in group for name in model_of(model).ops)
        like = torch.empty(0, dtype=dtype, device=device)
        build_in_parallel(torch.nn.ModuleList(group), like, names)


def _under(prefix: str, table: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.{path}".rstrip("."): value for path, value in table.items()}


def _components(x: object, caller: str) -> list[tuple[str, torch.nn.Module]]:
    if isinstance(x, torch.nn.Module):
        return [(x.__class__.__name__, x)]
    components = None if isinstance(x, type) else getattr(x, "components", None)
    if not isinstance(components, Mapping):
        raise InputError(
            f"{caller}() takes a diffusers pipeline or a torch.nn.Module; got {x!r:.80}.\n"
            "  Load the pipeline first, as with DiffusionPipeline.from_pretrained(name)."
        )
    return [(name, each) for name, each in components.items() if isinstance(each, torch.nn.Module)]


def _runner_of(module: torch.nn.Module) -> ModelRunner | None:
    runner = vars(module).get(RUNNER_SLOT)
    return runner if isinstance(runner, ModelRunner) else None


def _is_compiled(module: torch.nn.Module) -> bool:
    in_place = vars(module).get(RUNNER_SLOT) is not None and _runner_of(module) is None
    return in_place or "_orig_mod" in module._modules


def _known_models(
    path: str, module: torch.nn.Module, skip_compiled: bool
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield the outermost known models: several ControlNets, for one, come in a container."""
    if isinstance(module, GraphedModel):
        module = module.wrapped
    if skip_compiled and _is_compiled(module):
        return
    if model_of(module).graphed is not None:
        yield path, module
        return
    for name, child in module.named_children():
        yield from _known_models(f"{path}.{name}", child, skip_compiled)


def _graphed_modules(path: str, model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    modules = {"": model, **model._modules}
    parts = [(name, modules.get(name)) for name in model_of(model).graphed or ()]
    return [(f"{path}.{name}".rstrip("."), part) for name, part in parts if part is not None]
