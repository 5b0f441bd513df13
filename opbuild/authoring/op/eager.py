"""An op's `__call__`. A call like an earlier one goes from a few guards straight to the kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.authoring.op import autocast, gradients
from opbuild.authoring.op.arguments import NAMES, Arguments, are_plain, key_source, tensors_in
from opbuild.authoring.op.definition import Definition, Plan, remember

Guard = Callable[[Any], bool]

# How many kinds of call are kept that agree in their first tensor's shape and their other values.
_MAX_ALIKE = 16

# It is generated, since a loop over the arguments would double its cost. A guard also fails when
# autocast or a transform has begun, which changes the dispatch keys that it compares.
_CALL = """
if _is_dynamo_compiling():
    from opbuild.authoring.op.tracing import mark as _mark

    _mark(_definition.name, _definition.revision)
    return _overload({arguments})
if _dispatch_modes() or _function_modes() or _is_tracing() or _in_forward_ad() or _is_profiling():
    return _call_with_care(self, None, ({arguments}))
try:
    _key = {key}
    _alike = _shortcuts.get(_key, ())
except (AttributeError, TypeError, RuntimeError):
    _key, _alike = None, ()
for _plan, _gives, {guards} in _alike:
    if {guards_pass}:
        if _plan.requires_grad and _is_grad_enabled():
            return _record(_definition, _plan, ({arguments}))
        _results = _plan.launch({arguments})
        return _results if _gives(_results) else _definition.checked(_plan, _results, ({arguments}))
return _call_with_care(self, _key, ({arguments}))
"""


def caller(definition: Definition, overload: Any) -> Callable[..., Any]:
    """A method with the op's signature."""
    parameters = definition.signature.parameters
    tensors = [p.name for p in parameters if p.holds_tensors]
    shapes = [f"{p.name}.shape, " for p in parameters if p.type == "Tensor"]
    others = key_source([p for p in parameters if not p.holds_tensors], strided=False)
    source = _CALL.format(
        arguments="".join(f"{p.name}, " for p in parameters),
        key="".join([*shapes[:1], others]) or "()",
        guards="".join(f"_takes_{name}, " for name in tensors),
        guards_pass=" and ".join(f"_takes_{name}({name})" for name in tensors) or "False",
    )
    names = {
        **NAMES,
        "_definition": definition,
        "_shortcuts": definition.shortcuts,
        "_overload": overload,
        "_call_with_care": functools.partial(_call_with_care, definition, overload),
        "_record": _record,
        "_is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
        "_is_grad_enabled": torch.is_grad_enabled,
        "_dispatch_modes": _torch.dispatch_modes,
        "_function_modes": _torch.function_modes,
        "_is_tracing": _torch.is_tracing,
        "_in_forward_ad": _torch.in_forward_ad,
        "_is_profiling": _torch.is_profiling,
    }
    return definition.signature.method(source, names)


def call_plainly(definition: Definition, *arguments: Any) -> Any:
    """What the dispatcher would do for plain tensors that nothing watches, without autocast."""
    plan = definition.plan(arguments)
    if plan.requires_grad and torch.is_grad_enabled():
        return _record(definition, plan, arguments)
    return definition.follow(plan, *arguments)


def _call_with_care(
    definition: Definition, overload: Any, op: Any, key: Hashable | None, arguments: Arguments
) -> Any:
    """A call that is new, or that something may want to see."""
    if _torch.is_observed() or _torch.is_profiling() or not are_plain(arguments):
        return overload(*arguments)
    if _torch.any_autocast():
        return autocast.call(definition, functools.partial(definition.by_position, op), arguments)
    results = call_plainly(definition, *arguments)
    if key is not None and _torch.TensorGuards is not None and tensors_in(arguments):
        pairs = zip(definition.signature.parameters, arguments, strict=True)
        guards = [_guard(value) for parameter, value in pairs if parameter.holds_tensors]
        shortcut = definition.plan(arguments), _guard(results), *guards
        alike = definition.shortcuts.get(key, ())[: _MAX_ALIKE - 1]
        remember(definition.shortcuts, key, (shortcut, *alike))
    return results


def _guard(like: Any) -> Guard:
    """A test for tensors of the same types, dispatch keys, dtypes, devices and layouts."""
    if isinstance(like, Tensor):
        guard: Guard = _torch.TensorGuards(
            like, dynamic_dims_sizes=[[*like.shape]], dynamic_dims_strides=[[*like.stride()]]
        ).check
        return guard
    if like is None:
        return lambda value: value is None
    guards = [*map(_guard, like)]

    def passes(values: Any) -> bool:
        if not isinstance(values, (list, tuple)) or len(values) != len(guards):
            return False
        return all([guard(value) for guard, value in zip(guards, values, strict=True)])  # noqa: C419

    return passes


def _record(definition: Definition, plan: Plan, arguments: Arguments) -> Any:
    """A call that autograd has to know of."""
    backward = None
    if definition.backwards:
        backward = gradients.backward_for(definition, plan.device, plan.has_kernel)
    if definition.written or not (plan.has_kernel or backward):
        return definition.reference(*arguments)
    run = functools.partial(definition.follow, plan)
    return gradients.differentiable(definition, backward, run, arguments)
