"""A decorated op in torch's dispatcher, which tracers, modes and tensor subclasses go through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library

from opbuild import _torch
from opbuild.authoring.op import autocast, gradients
from opbuild.authoring.op.arguments import tensors_in
from opbuild.authoring.op.definition import Definition
from opbuild.errors import InputError
from opbuild.ops import overlap

_AUTOCAST_DEVICES = ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1")

registered: dict[str, Registration] = {}


class Registration:
    """The torch op of one name and schema. It runs the latest definition."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.schema = definition.signature.schema()
        namespace, _, name = definition.name.partition("::")
        opaque = name + gradients.OPAQUE_SUFFIX
        self.library = library = Library(namespace, "FRAGMENT")
        try:
            library.define(name + self.schema, tags=[torch.Tag.pt2_compliant_tag])
        except RuntimeError as error:
            raise InputError(
                f"torch refuses to define {definition.name}{self.schema}. If another library has "
                f"that name, choose another.\n  {str(error).strip().splitlines()[0]}"
            ) from None
        library.define(opaque + gradients.opaque_schema(definition))
        self.overload = getattr(getattr(torch.ops, namespace), name).default
        implementations = {
            "CompositeExplicitAutograd": Definition.run,
            "Autograd": self._autograd,
            # vmap, grad and jvp know the ops of the body, and cannot look into a kernel.
            "FuncTorchDynamicLayerFrontMode": _body,
            **{f"Autocast{device}": self._autocast for device in _AUTOCAST_DEVICES},
        }
        for key, implementation in implementations.items():
            library.impl(name, self._kernel(implementation), key)
        torch.library.register_fake(definition.name, self._kernel(_fake), lib=library)
        library.impl(opaque, self._kernel(gradients.run_opaque), "CompositeExplicitAutograd")
        fake = self._kernel(gradients.fake_opaque)
        torch.library.register_fake(f"{namespace}::{opaque}", fake, lib=library)

    def _kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of the latest definition, and of every argument."""

        def kernel(*arguments: Any) -> Any:
            # The dispatcher drops the last arguments where they equal the schema's defaults.
            definition = self.definition
            return function(definition, *arguments, *definition.defaults[len(arguments) :])

        hidden: Callable[..., Any] = _torch.disable_dynamo(kernel)
        return hidden

    def _autocast(self, definition: Definition, *arguments: Any) -> Any:
        return autocast.call(definition, self.overload, arguments)

    def _autograd(self, definition: Definition, *arguments: Any) -> Any:
        if _torch.in_forward_ad():
            return _body(definition, *arguments)
        # Compiled code comes this way at every step, and nothing below has to see it.
        plan = None if _torch.dispatch_modes() else definition.plans.get(definition.key(arguments))
        if plan and plan.is_direct and not (plan.requires_grad and torch.is_grad_enabled()):
            return definition.follow(plan, *arguments)
        # A compiler gives a writing op copies, which would no longer overlap.
        written, read = definition.written_and_read(*arguments)
        if overlap.any_overlap(written, read, overlap.in_trace):
            return _body(definition, *arguments)
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors_in(arguments)):
            return self._below_autograd(*arguments)
        if definition.written:
            return definition.reference(*arguments)
        device = definition.device(arguments)
        backward = None
        if definition.backwards:
            has_kernel = definition.has_kernel(device, arguments)
            backward = gradients.backward_for(definition, device, has_kernel)
        return gradients.differentiable(definition, backward, self._below_autograd, arguments)

    def _below_autograd(self, *arguments: Any) -> Any:
        with _torch.below_autograd():
            return self.overload(*arguments)


def register(definition: Definition) -> Any:
    """The op's `OpOverload`. Graphs that were traced before keep working if its schema stands."""
    earlier = registered.get(definition.name)
    if earlier is not None and earlier.schema == definition.signature.schema():
        earlier.definition = definition
        return earlier.overload
    if earlier is not None:
        _torch.destroy_library(registered.pop(definition.name).library)
    registered[definition.name] = Registration(definition)
    return registered[definition.name].overload


def _fake(definition: Definition, *arguments: Any) -> Any:
    modes = [getattr(x, "fake_mode", None) for x in tensors_in(arguments)]
    shapes = next((mode.shape_env for mode in modes if mode is not None), None)
    pending = getattr(shapes, "pending_fresh_unbacked_symbols", [])
    before = len(pending)
    results = definition.fake(*arguments)
    if len(pending) > before:
        # A value that the body read, as by .item(), matters to the graph only as a result's size.
        sizes: list[Any] = [
            size for x in tensors_in([results]) for size in x.shape if type(size) is not int
        ]
        shown = {symbol for size in sizes for symbol in size.node.expr.free_symbols}
        pending[before:] = [symbol for symbol in pending[before:] if symbol in shown]
    return results


def _body(definition: Definition, *arguments: Any) -> Any:
    return definition.laid_out(definition.signature.function, arguments)
