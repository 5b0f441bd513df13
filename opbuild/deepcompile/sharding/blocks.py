"""Compile a deep model block by block, so that like blocks share one graph.

A module that holds a stack of like blocks runs as plain Python. Each of its children that has
parameters is compiled by itself, and so is whatever calls the stack.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from opbuild import _torch
from opbuild.deepcompile.sharding.backend import Backend
from opbuild.deepcompile.sharding.calls import call_compiled
from opbuild.deepcompile.sharding.registry import ENGINE
from opbuild.deepcompile.sharding.weight_reads import same_name_subclass

_STACK = 4  # with fewer like blocks, one graph of the whole model compiles about as quickly
_COMPILED = "_deepcompile_call"
_RAN_COMPILED = "_deepcompile_ran_compiled"


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """The children that have parameters, seen through containers that cannot be called."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _members(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _kind(module: nn.Module) -> str:
    """Equal for modules of one class whose parameters are alike."""
    shapes = [(name, tuple(param.shape)) for name, param in module.named_parameters()]
    digest = hashlib.sha256(repr((type(module).__module__, shapes)).encode()).hexdigest()
    return f"{type(module).__name__}_{digest[:8]}"


def find_blocks(module: nn.Module) -> tuple[list[nn.Module], dict[nn.Module, str]]:
    """The modules that hold a stack, and the kind of each that is compiled by itself."""
    kinds = {member: _kind(member) for member in _members(module)}
    counts = Counter(kind for member, kind in kinds.items() if not _is_leaf(member))
    stacked = max(counts.values(), default=0) >= _STACK
    stacks, blocks = ([module], kinds.copy()) if stacked else ([], {})
    for member, kind in kinds.items():
        if counts[kind] < _STACK:
            inner_stacks, inner_blocks = find_blocks(member)
            stacks += inner_stacks
            blocks |= inner_blocks
    return stacks, {block: kind for block, kind in blocks.items() if block not in stacks}


def compile_blocks(
    stacks: Sequence[nn.Module], blocks: dict[nn.Module, str], backend: Backend, trains_bare: bool
) -> None:
    """With `trains_bare`, a transformers model fills a KV cache in training only if asked to."""
    for module in dict.fromkeys(stacks):
        module.__class__ = _stack_class(type(module), trains_bare)  # type: ignore[arg-type]
    for module, kind in blocks.items():
        module.__class__ = _block_class(type(module))  # type: ignore[arg-type]
        # One op of torch's, such as an embedding, gains nothing that would repay generating code.
        chosen = replace(backend, compiler="eager") if _is_leaf(module) else backend
        vars(module)[_COMPILED] = _compiled_call(kind, chosen)


def is_stack(module: nn.Module) -> bool:
    return hasattr(module, "_deepcompile_stack")


def _call(module: Any, args: Any, kwargs: Any) -> Any:
    return module._deepcompile_plain_call(*args, **kwargs)


@functools.cache
def _compiled_call(kind: str, backend: Backend) -> Callable[..., Any]:
    # Dynamo keeps graphs, and learns which sizes vary, by code object. Each kind needs its own.
    call = types.FunctionType(_call.__code__.replace(co_name=kind), globals())
    return torch.compile(call, backend=backend)


def _is_kv_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


@functools.cache
def _block_class(base: Any) -> type[nn.Module]:
    """The whole call is compiled, hooks and a transformers layer's checkpointing included."""

    def plain_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super(subclass, module).__call__(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        state = vars(module)
        # A checkpoint's second run of the block must save what the first did.
        if _torch.current_graph_task_id() == -1:
            # A KV cache is indexed by layer, so no two blocks would share a graph.
            decodes = not torch.is_grad_enabled() and any(
                map(_is_kv_cache, (*args, *kwargs.values()))
            )
            state[_RAN_COMPILED] = state[ENGINE].is_running() and not decodes
        if state.get(_RAN_COMPILED):
            return call_compiled(state[_COMPILED], (module, args, kwargs), {})
        return plain_call(module, *args, **kwargs)

    subclass: Any = same_name_subclass(base, __call__=call, _deepcompile_plain_call=plain_call)
    return subclass  # type: ignore[no-any-return]


@functools.cache
def _stack_class(base: Any, trains_bare: bool) -> type[nn.Module]:
    caches = trains_bare and "use_cache" in inspect.signature(base.forward).parameters

    @functools.wraps(base.forward, updated=())
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        unasked = caches and kwargs.get("use_cache", False) is None
        trains = module.training and torch.is_grad_enabled()
        if unasked and trains and not any(map(_is_kv_cache, (*args, *kwargs.values()))):
            kwargs["use_cache"] = False
        return base.forward(module, *args, **kwargs)

    return same_name_subclass(
        base, forward=torch.compiler.disable(forward), _deepcompile_stack=True
    )
