"""`check` and `benchmark`: a decorated op against its own body."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.authoring.op.arguments import Arguments, mapped, tensors_in
from opbuild.authoring.op.definition import Definition
from opbuild.authoring.op.eager import call_plainly
from opbuild.authoring.op.gradients import backward_for
from opbuild.errors import KernelError, UnsupportedError

# Rounding differs with the order of a sum, so a kernel may err this many times as much as the body.
_SLACK = 4
_WIDENED = (torch.float16, torch.bfloat16, torch.float32)


class MismatchError(KernelError, AssertionError):
    """A kernel's values are not the reference's."""


@dataclass(frozen=True, repr=False)
class Timing:
    """Median seconds for one call."""

    kernel: float
    reference: float

    @property
    def speedup(self) -> float:
        return self.reference / self.kernel

    def __repr__(self) -> str:
        return (
            f"kernel {self.kernel * 1e6:.1f} us, reference {self.reference * 1e6:.1f} us: "
            f"{self.speedup:.2f}x"
        )


def check(
    definition: Definition, arguments: Arguments, rtol: float | None, atol: float | None
) -> None:
    device = _require_kernel(definition, arguments, or_backward=True)
    differentiate = backward_for(definition, device, definition.has_kernel(device, arguments))

    def outcome(run: Callable[..., Any], given: Arguments, like: Any = None) -> dict[str, Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), _torch.without_autocast():
            return _outcome(definition, run, given, bool(differentiate), like)

    wanted = outcome(definition.reference, arguments)
    found = outcome(lambda *given: call_plainly(definition, *given), arguments)
    precise: dict[str, Tensor] = {}
    for name, want in wanted.items():
        fault = _mismatch(found[name], want, rtol, atol)
        if fault and rtol is None and atol is None and want.dtype in _WIDENED and name[0] != "_":
            try:
                widened = mapped(lambda x: x.double() if x.dtype in _WIDENED else x, arguments)
                precise = precise or outcome(definition.reference, widened, wanted)
            except (
                RuntimeError,
                TypeError,
                ValueError,
            ):  # The body, or the device, has no float64.
                pass
            else:
                fault = fault * (not _within_rounding(found[name], want, precise[name]))
        if fault:
            raise MismatchError(
                f"{definition.name} on {device} differs from its reference in {name.lstrip('_')}.\n"
                f"{fault}"
            )


def _outcome(
    definition: Definition,
    run: Callable[..., Any],
    arguments: Arguments,
    differentiate: bool,
    like: dict[str, Tensor] | None,
) -> dict[str, Tensor]:
    """Everything that a call decides, by name. Its gradients' seeds are rounded as in `like`."""
    arguments = _copied(arguments)
    inputs = {
        f"{parameter.name}[{index}]" if parameter.is_list else parameter.name: (parameter, tensor)
        for parameter, value in zip(definition.signature.parameters, arguments, strict=True)
        for index, tensor in enumerate(tensors_in([value]))
    }
    leaves = {
        name: x.requires_grad_()
        for name, (_, x) in inputs.items()
        if differentiate and (x.is_floating_point() or x.is_complex()) and x.itemsize > 1
    }
    results = tensors_in([run(*arguments)])
    found = {
        f"result {index}" if len(results) > 1 else "its result": result
        for index, result in enumerate(results)
    }
    generator, seeds = torch.Generator().manual_seed(0), []
    for name, result in found.items():
        # One seed for each result, used or not, so that every run draws the same.
        seed = torch.randn(result.shape, generator=generator, device="cpu")
        if result.requires_grad:
            seeds.append((result, seed.to((like or found)[name].dtype).to(result)))
    grads: Any = [None] * len(leaves)
    if seeds and leaves:
        outputs, weights = zip(*seeds, strict=True)
        grads = torch.autograd.grad(outputs, [*leaves.values()], weights, allow_unused=True)
    for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
        found[f"the gradient of {name}"] = torch.zeros_like(leaf) if grad is None else grad
    for name, (parameter, x) in inputs.items():
        found[f"the argument {name}" if parameter.written else f"_{name}, which it only reads"] = x
    return {name: tensor.detach() for name, tensor in found.items()}


def _copied(arguments: Arguments) -> Arguments:
    """With their strides, and the memory that they share."""
    copies: Arguments = copy.deepcopy(mapped(Tensor.detach, arguments))
    return copies


def _mismatch(found: Tensor, wanted: Tensor, rtol: float | None, atol: float | None) -> str:
    if rtol is not None or atol is not None:
        rtol, atol = rtol or 0.0, atol or 0.0
    try:
        torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return ""


def _within_rounding(found: Tensor, wanted: Tensor, precise: Tensor) -> bool:
    """Whether the kernel is about as near to the float64 values as the body is."""
    if not found.shape == wanted.shape == precise.shape:
        return False
    error = (wanted.double() - precise).nan_to_num(0, 0, 0).abs().max().item()
    near = torch.isclose(found.double(), precise.double(), 0, _SLACK * error, equal_nan=True)
    return bool((near | (found == wanted)).all())


def benchmark(definition: Definition, op: Callable[..., Any], arguments: Arguments) -> Timing:
    from torch.utils.benchmark import Timer

    _require_kernel(definition, arguments, or_backward=False)
    signature = definition.signature
    copies = _copied(arguments) if definition.written else arguments
    named = dict(zip(signature.names, copies, strict=True))
    positional = [named.pop(name) for name in signature.names[: signature.positional]]

    def median(function: Callable[..., Any]) -> float:
        scope = {"function": function, "positional": positional, "named": named}
        timer = Timer(
            "function(*positional, **named)", globals=scope, num_threads=torch.get_num_threads()
        )
        with torch.no_grad():
            function(*positional, **named)
            return float(timer.blocked_autorange(min_run_time=0.2).median)

    return Timing(median(op), median(signature.function))


def _require_kernel(
    definition: Definition, arguments: Arguments, or_backward: bool
) -> torch.device:
    with _torch.without_autocast():
        device = definition.plan(arguments).device
    if definition.kernels.builder(device) is None and not (
        or_backward and backward_for(definition, device, has_kernel=False)
    ):
        raise UnsupportedError(
            f"{definition.name} has no kernel for {device.type}, so there is nothing to compare. "
            f"It has sources for: {', '.join(definition.kernels.builders) or 'no device'}."
        )
    return device
