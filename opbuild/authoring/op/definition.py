"""One definition of an op, and how it runs below autograd: a plan for each kind of call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.authoring.op import results as judge
from opbuild.authoring.op.arguments import (
    NAMES,
    Arguments,
    are_plain,
    check_types,
    dense,
    device_of,
    key_source,
    mapped,
    resolved,
    template_source,
    tensors_in,
    tensors_source,
    unshared,
)
from opbuild.authoring.op.kernels import Kernels
from opbuild.authoring.op.rehearsal import Rehearsal, rehearse
from opbuild.authoring.op.symbolic import Family, family_of
from opbuild.errors import InputError, KernelError
from opbuild.ops import overlap
from opbuild.ops.signature import Signature

_log = logging.getLogger("opbuild.op")

# Shapes may change at every call, so a table is emptied when it holds this many keys.
_MAX_KEYS = 4096


def remember(table: dict[Hashable, Any], key: Hashable | None, value: object) -> None:
    if len(table) >= _MAX_KEYS:
        table.clear()
    if key is not None:
        table[key] = value


@dataclass(slots=True)
class Plan:
    """How to run the calls that have one key."""

    launch: Callable[..., Any]
    device: torch.device
    has_kernel: bool
    requires_grad: bool
    is_plain: bool
    rehearsal: Rehearsal | None
    outline: Any = NotImplemented
    """That of the last results that were found right."""
    is_direct: bool = False
    """Whether a call may go straight to `launch`: its tensors are plain, and it has run before."""


class Definition:
    """What a decorator was told. A notebook that runs it again makes another."""

    def __init__(
        self, name: str, signature: Signature, kernels: Kernels, strided: bool, autocast: bool
    ) -> None:
        self.name = name
        self.signature = signature
        self.kernels = kernels
        self.strided = strided
        self.autocast = autocast
        self.written = any(parameter.written for parameter in signature.parameters)
        self.defaults = tuple(parameter.default for parameter in signature.parameters)
        self.prepare = resolved if strided else dense
        self.backwards: dict[str | None, Any] = {}
        self.custom_fake: Callable[..., Any] | None = None
        self.revision = ""
        """Changes with the two above. A compiled caller is guarded on it."""
        self.plans: dict[Hashable, Plan] = {}
        self.shortcuts: dict[Hashable, tuple[Any, ...]] = {}
        self._families: dict[Hashable, Family] = {}
        self.casts: dict[Hashable, Any] = {}
        self._key = self._function_of(key_source(signature.parameters, strided))
        self.written_and_read = self._function_of(tensors_source(signature.parameters))
        self.without_tensors = self._function_of(template_source(signature.parameters))
        passed = [
            name if index < signature.positional else f"{name}={name}"
            for index, name in enumerate(signature.names)
        ]
        self.by_position = self._function_of(f"_function({', '.join(passed)})", "_function")
        self._warned = False

    def _function_of(self, expression: str, *leading: str) -> Any:
        parameters = ", ".join([*leading, *self.signature.names])
        return eval(f"lambda {parameters}: ({expression})", dict(NAMES))

    def revise(self) -> None:
        self.revision += "+"
        self.plans.clear()
        self.shortcuts.clear()
        self._families.clear()

    def key(self, arguments: Arguments) -> Hashable | None:
        """None for wrong arguments, and for symbolic sizes."""
        try:
            key: Hashable = self._key(*arguments)
            hash(key)
        except (AttributeError, TypeError, RuntimeError):
            return None
        return key

    def device(self, arguments: Arguments) -> torch.device:
        return device_of(self.name, self.signature.parameters, arguments)

    def has_kernel(self, device: torch.device, arguments: Arguments) -> bool:
        """A kernel is spared empty tensors, for which a GPU refuses the launch."""
        empty = any(isinstance(n := x.numel(), int) and n == 0 for x in tensors_in(arguments))
        return not empty and self.kernels.builder(device) is not None

    def reference(self, *arguments: Any) -> Any:
        """The body, with results laid out as the op's are."""
        return unshared(self.laid_out(self.signature.function, arguments), arguments)

    def fake(self, *arguments: Any) -> Any:
        self.device(arguments)
        with torch.no_grad(), _torch.without_autocast():
            results = self.laid_out(self.custom_fake or self.signature.function, arguments)
            return mapped(torch.empty_like, results)

    def laid_out(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        if self.written:  # Copies would lose the writes, and how the arguments overlap.
            results = mapped(dense, self.signature.apply(function, arguments))
        else:
            results = self.signature.apply(function, mapped(self.prepare, arguments))
        if not self.signature.admits(results):
            raise InputError(
                f"{self.name} is annotated to return {self.signature.returns}, and "
                f"{function.__name__} returned a {type(results).__name__}. Make them agree."
            )
        return tuple(results) if isinstance(results, tuple) else results

    def run(self, *arguments: Any) -> Any:
        return self.follow(self.plan(arguments), *arguments)

    def follow(self, plan: Plan, *arguments: Any) -> Any:
        return self.checked(plan, plan.launch(*arguments), arguments)

    def plan(self, arguments: Arguments) -> Plan:
        key = self.key(arguments)
        plan = self.plans.get(key)
        if plan is None:
            plan = self._new_plan(arguments)
            remember(self.plans, key, plan)
        return plan

    def checked(self, plan: Plan, results: Any, arguments: Arguments) -> Any:
        """The results, if they are what the reference would give. Else it raises."""
        if judge.outline(results) == plan.outline:
            return results
        if plan.has_kernel and plan.rehearsal is not None:
            any_size = plan.rehearsal.reads_values and plan.outline is not NotImplemented
            if fault := judge.difference(results, plan.rehearsal.results, any_size):
                # A float is not in the key, and may decide a shape.
                fault = judge.difference(results, self._rehearse(arguments).results, any_size)
            if fault := fault or judge.misplacement(results, arguments, plan.device):
                raise KernelError(f"{self.name}: the {plan.device.type} kernel {fault}")
        plan.outline, plan.is_direct = judge.outline(results), plan.is_plain
        return results

    def _rehearse(self, arguments: Arguments) -> Rehearsal:
        return rehearse(self.name, self.signature, arguments, self.fake, self.reference)

    def _foresee(self, arguments: Arguments) -> Rehearsal:
        key, values = family_of(arguments, self.strided)
        if (family := self._families.get(key)) is None:
            remember(self._families, key, family := Family())
        if (rehearsal := family.predict(values)) is None:
            rehearsal = self._rehearse(arguments)
            family.learn(self.name, self.signature, arguments, self.fake, self.strided)
        return rehearsal

    def _new_plan(self, arguments: Arguments) -> Plan:
        check_types(self.name, self.signature.parameters, arguments)
        device, tensors = self.device(arguments), tensors_in(arguments)
        rehearsal = None if device.type == "meta" else self._foresee(arguments)
        has_kernel = self.has_kernel(device, arguments)
        return Plan(
            self._launcher(device, tensors) if has_kernel else self.reference,
            device,
            has_kernel,
            requires_grad=any(tensor.requires_grad for tensor in tensors),
            is_plain=are_plain(tensors),
            rehearsal=rehearsal,
        )

    def _launcher(self, device: torch.device, tensors: list[Tensor]) -> Callable[..., Any]:
        kernel, prepare = self.kernels.load(device).function, self.prepare
        ready = all(
            (self.strided or x.is_contiguous()) and not x.is_neg() and not x.is_complex()
            for x in tensors
        )
        if self.written:
            return lambda *arguments: self._write(kernel, ready, arguments)
        return kernel if ready else lambda *arguments: kernel(*mapped(prepare, arguments))

    def _write(self, kernel: Callable[..., Any], ready: bool, arguments: Arguments) -> Any:
        written, read = self.written_and_read(*arguments)
        if overlap.any_overlap(written, read, overlap.in_memory):
            self._warn_of_overlap()
            return self.reference(*arguments)
        given = arguments if ready else mapped(self.prepare, arguments)
        results = kernel(*given)
        if not ready:
            copies, _ = self.written_and_read(*given)
            for tensor, copy in zip(written, copies, strict=True):
                if copy is not tensor:
                    tensor.copy_(copy)
        torch.autograd.graph.increment_version(written)  # Only the light binding does it itself.
        return results

    def _warn_of_overlap(self) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "%s writes to a tensor that overlaps another argument. A kernel could read what it "
                "has just written, so such calls run the reference, which is right but slow.",
                self.name,
            )
