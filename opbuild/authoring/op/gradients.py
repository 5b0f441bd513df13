"""A decorated op's gradient: autograd of its body, or the function that `backward` was given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.authoring.op.arguments import Arguments, Slot, dense, mapped, tensors_in, unshared
from opbuild.authoring.op.definition import Definition
from opbuild.errors import InputError, KernelError, UnsupportedError
from opbuild.ops.library import needs_dispatcher

Gradients = list[Tensor | None]

_EXTRAS = ("kernels", "result", "needed")


class Backward:
    """A function given to `backward`, and the extras that it asks for by keyword."""

    def __init__(self, definition: Definition, function: Callable[..., Any]) -> None:
        op, signature = definition.name, definition.signature
        if definition.written:
            raise UnsupportedError(
                f"{op} writes to its arguments, so only autograd of its body can differentiate it. "
                "For a backward of your own, return the new values instead."
            )
        self.function = function
        declared = inspect.signature(function)
        keywords = [p.name for p in declared.parameters.values() if p.kind is p.KEYWORD_ONLY]
        self.extras = [name for name in keywords if name in _EXTRAS and name not in signature.names]
        self.by_name = [name for name in keywords if name in signature.names]
        grads = ["grad"] * signature.returns.count("Tensor")
        positional = [*grads, *(name for name in signature.names if name not in self.by_name)]
        try:
            declared.bind(*positional, **dict.fromkeys(self.extras + self.by_name))
            if set(_EXTRAS) & set(declared.parameters) - {*keywords, *signature.names}:
                raise TypeError("an extra is not keyword-only")
        except TypeError as error:
            raise InputError(
                f"The backward of {op} must take ({', '.join(positional)}): a gradient for each "
                f"result, then the op's arguments ({error}). After a *, it may also take any of "
                f"{', '.join(_EXTRAS)}."
            ) from None


def backward_for(definition: Definition, device: torch.device, has_kernel: bool) -> Backward | None:
    """The given function that can serve this call, if there is one."""
    for place in (device.type, None):
        found: Backward | None = definition.backwards.get(place)
        if found is not None and (
            "kernels" not in found.extras or (has_kernel and definition.kernels.are_own(device))
        ):
            return found
    return None


def differentiable(
    definition: Definition,
    backward: Backward | None,
    run: Callable[..., Any],
    arguments: Arguments,
) -> Any:
    """`run(*arguments)`, recorded for autograd."""
    _, tensors = definition.written_and_read(*arguments)
    results = _apply((definition, backward, run, arguments), *tensors)
    return list(results) if definition.signature.returns == "Tensor[]" else results


def _filled(template: Arguments, tensors: Sequence[Tensor]) -> Arguments:
    rest = iter(tensors)
    arguments: Arguments = mapped(lambda _: next(rest), template, Slot)
    return arguments


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (tuple, list)) else [results]


class DecoratedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        definition, backward, run, arguments = call
        results = run(*arguments)
        # Only `save_for_backward` may keep a tensor, or checkpointing would free none.
        ctx.call = definition, backward, definition.without_tensors(*arguments)
        if backward is None:
            ctx.set_materialize_grads(False)
        elif "result" in backward.extras:
            tensors = (*tensors, *_listed(results))
        ctx.save_for_backward(*tensors)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        definition, backward, template = ctx.call
        needed, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        tensors, results = saved[: len(needed)], saved[len(needed) :]
        with _torch.without_autocast():
            # A given function is not known to have a gradient itself, as create_graph needs.
            if backward is None or torch.is_grad_enabled():
                return None, *_of_body(definition, template, tensors, grads, needed)
            call = grads, results, needed, *_filled(template, tensors)
            if "kernels" in backward.extras and needs_dispatcher(*grads, *saved):
                found = iter(_opaque_op(definition)(*call))
                return None, *(next(found) if wanted else None for wanted in needed)
            return None, *_of_function(definition, backward, *call)


_apply: Callable[..., Any] = DecoratedOp.apply


def _of_body(
    definition: Definition,
    template: Arguments,
    tensors: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> Gradients:
    """Runs the body again, so that the forward pass keeps nothing but the arguments."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a node of its own: one tensor may be two arguments, or lead to another.
        inputs = [
            x.view_as(x) if create_graph else x.detach().requires_grad_(wanted)
            for x, wanted in zip(tensors, needed, strict=True)
        ]
        signature = definition.signature
        results = _listed(signature.apply(signature.function, _filled(template, inputs)))
    pairs = zip(results, grads, strict=True)
    live = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
    if not live:
        return [None] * len(needed)
    outputs, weights = zip(*live, strict=True)
    sources = [x for x, wanted in zip(inputs, needed, strict=True) if wanted]
    found = iter(
        torch.autograd.grad(outputs, sources, weights, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if wanted else None for wanted in needed]


def _of_function(
    definition: Definition,
    backward: Backward,
    grads: Sequence[Any],
    results: Sequence[Tensor],
    needed: Sequence[bool],
    *arguments: Any,
) -> Gradients:
    signature, extras = definition.signature, dict[str, Any]()
    if "kernels" in backward.extras:
        grads, arguments = mapped(dense, grads), mapped(definition.prepare, arguments)
        extras["kernels"] = definition.kernels.load(tensors_in(grads)[0].device).library
    if "result" in backward.extras:
        extras["result"] = results[0] if signature.returns == "Tensor" else tuple(results)
    given = dict(zip(signature.names, arguments, strict=True))
    if "needed" in backward.extras:
        owners = [name for name, value in given.items() for _ in tensors_in([value])]
        extras["needed"] = {name for name, wanted in zip(owners, needed, strict=True) if wanted}
    extras |= {name: given.pop(name) for name in backward.by_name}
    grads = [list(grads)] if signature.returns == "Tensor[]" else grads
    found = _one_a_tensor(
        definition, backward.function(*grads, *given.values(), **extras), arguments
    )
    return [grad if wanted else None for grad, wanted in zip(found, needed, strict=True)]


def _one_a_tensor(definition: Definition, returned: Any, arguments: Arguments) -> Gradients:
    """What a backward returned, in the order of the call's tensors, checked against them."""
    parameters = definition.signature.parameters
    pairs = [(p, value) for p, value in zip(parameters, arguments, strict=True) if p.holds_tensors]
    only_a_list = len(pairs) == 1 and pairs[0][0].is_list and isinstance(returned, list)
    items = returned if isinstance(returned, tuple | list) and not only_a_list else [returned]
    if len(items) == len(parameters):  # As torch.autograd.Function has it.
        items = [item for item, p in zip(items, parameters, strict=True) if p.holds_tensors]
    if len(items) != len(pairs):
        raise KernelError(
            f"The backward of {definition.name} returned {len(items)} gradients. Return one, or "
            f"None, for each of {', '.join(parameter.name for parameter, _ in pairs)}."
        )
    found: Gradients = []
    for (parameter, value), item in zip(pairs, items, strict=True):
        values = value if parameter.is_list and value is not None else [value]
        each = item if isinstance(item, tuple | list) else [item] * len(values)
        if len(each) != len(values) or (parameter.is_list and isinstance(item, Tensor)):
            raise KernelError(
                f"The backward of {definition.name} must give {parameter.name} {len(values)} "
                "gradients, one for each of its tensors."
            )
        for tensor, grad in zip(values, each, strict=True):
            if tensor is None:
                continue
            if grad is not None and not (isinstance(grad, Tensor) and grad.shape == tensor.shape):
                raise KernelError(
                    f"The backward of {definition.name} gave {parameter.name}, of shape "
                    f"{list(tensor.shape)}, a gradient of shape {list(getattr(grad, 'shape', ()))}."
                )
            found.append(grad)
    return found


# A tracer cannot see into kernels, so to it a backward that calls them is one op.

OPAQUE_SUFFIX = "__gradients"


def opaque_schema(definition: Definition) -> str:
    parameters = "".join(f", {p.type} {p.name}" for p in definition.signature.parameters)
    return f"(Tensor?[] _grads, Tensor?[] _results, bool[] _needed{parameters}) -> Tensor[]"


def _opaque_op(definition: Definition) -> Any:
    namespace, _, name = definition.name.partition("::")
    return getattr(getattr(torch.ops, namespace), name + OPAQUE_SUFFIX).default


def run_opaque(definition: Definition, *call: Any) -> Any:
    grads, _, needed, *arguments = call
    backward = backward_for(definition, tensors_in(grads)[0].device, has_kernel=True)
    if backward is None:
        raise UnsupportedError(
            f"This graph was traced with a backward that {definition.name} no longer has. "
            "Trace it again."
        )
    found = _of_function(definition, backward, *call)
    gradients = [
        x.new_zeros(x.shape) if grad is None else grad.to(x.dtype).contiguous()
        for x, grad, wanted in zip(tensors_in(arguments), found, needed, strict=True)
        if wanted
    ]
    return unshared(gradients, call)


def fake_opaque(definition: Definition, *call: Any) -> list[Tensor]:
    _, _, needed, *arguments = call
    pairs = zip(tensors_in(arguments), needed, strict=True)
    return [x.new_empty(x.shape) for x, wanted in pairs if wanted]
