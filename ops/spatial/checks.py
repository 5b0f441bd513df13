"""What makes a call of a spatial op valid: a function for each method, then what they share."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.checks import FLOATS, check_count, check_dense
from opbuild.ops.library import Call
from opbuild.ops.spatial.layout import ACTIVATIONS, Shortcut, convolved_size, new_size

Shape = Sequence[int | None]


def group_norm(call: Call) -> None:
    op, x, skip, shift = "group_norm", call.x, call.skip, call.shift
    _check_input(op, x, image=True)
    images, channels, height, width = x.shape
    if skip is not None:
        check_like(op, "skip", skip, x, (images, None, height, width))
        channels += skip.shape[1]
    check_count("groups", call.groups, op=op)
    if channels % call.groups:
        raise InputError(f"{op}: {call.groups} groups do not divide {channels} channels.")
    _check_affine(op, call, channels)
    check_like(op, "input_bias", call.input_bias, x, (channels,))
    shared = isinstance(shift, Tensor) and shift.shape[:1] == (1,)
    check_like(op, "shift", shift, x, (1 if shared else images, channels))


def layer_norm(call: Call, op: str = "layer_norm") -> None:
    _check_input(op, call.x)
    _check_affine(op, call, call.x.shape[-1])


def add_layer_norm(call: Call) -> None:
    layer_norm(call, op := "add_layer_norm")
    if call.residual is None:
        raise InputError(f"{op}: residual is None. Without one, call layer_norm.")
    check_like(op, "residual", call.residual, call.x, call.x.shape)


def activation(call: Call) -> None:
    _check_input("activation", call.x)
    _check_activation("activation", call.x.shape[-1], call.name or "")


def bias_add(call: Call) -> None:
    op, x = "bias_add", call.x
    _check_input(op, x)
    width = x.shape[1 if x.dim() == 4 else -1]
    check_like(op, "bias", call.bias, x, (width,))
    check_like(op, "residual", call.residual, x, x.shape)
    check_like(op, "residual_bias", call.residual_bias, x, (width,))


def upsample_nearest(call: Call) -> None:
    _check_input(op := "upsample_nearest", call.x, image=True)
    size = new_size(call.x, call.size)
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        raise InputError(f"{op}: size must be (height, width), not {size!r}.")
    for length in (*size, *call.x.shape[1:]):
        check_count("each size", length, op=op)


def timestep_embedding(call: Call) -> Call:
    op, timesteps, width = "timestep_embedding", call.timesteps, call.width
    check_dense("timesteps", timesteps, op)
    if timesteps.dim() != 1:
        raise InputError(f"{op}: timesteps must be a tensor of one dimension.")
    check_count("width", width, 2, op)
    if width % 2 or width // 2 == call.shift:
        raise InputError(f"{op}: width must be even and not twice the shift, and is {width}.")
    numbers = {"shift": float(call.shift), "scale": float(call.scale)}
    checked: Call = call._replace(timesteps=timesteps.float(), **numbers)
    return checked


def linear(call: Call) -> None:
    _check_input(op := "linear", x := call.x)
    outputs = _check_layer(op, x, call.weight, call.bias, (x.shape[-1],))
    if call.activation is not None:
        _check_activation(op, outputs, call.activation)
    if call.residual is not None:
        if call.activation is not None:
            raise InputError("linear: pass an activation or a residual, not both.")
        check_like(op, "residual", call.residual, x, (*x.shape[:-1], outputs))


def linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
    _check_input("linears", x)
    if len(biases) != len(weights):
        raise InputError(f"linears: {len(weights)} weights came with {len(biases)} biases.")
    depth = (x.shape[-1],)
    for weight, bias in zip(weights, biases, strict=True):
        _check_layer("linears", x, weight, bias, depth)


def conv2d(call: Call) -> Call:
    op, x, weight, shortcut = "conv2d", call.x, call.weight, call.shortcut
    if not isinstance(call.padding, tuple) or len(call.padding) != 2:
        call = call._replace(padding=(call.padding, call.padding))
    _check_input(op, x, image=True)
    images, channels, height, width = x.shape
    outputs = _check_layer(op, x, weight, call.bias, (channels, None, None))
    check_count("stride", call.stride, 1, op)
    check_count("padding", call.padding[0], 0, op)
    check_count("padding", call.padding[1], 0, op)
    size = convolved_size(call)
    if min(*size, height, width, *weight.shape) < 1:
        raise InputError(
            f"conv2d: a weight of shape {list(weight.shape)} does not fit into x of shape "
            f"{list(x.shape)} with padding {call.padding}. Use a larger image or more padding."
        )
    check_like(op, "residual", call.residual, x, (images, outputs, *size))
    if shortcut is None:
        return call
    if not isinstance(shortcut, Shortcut):
        raise InputError("conv2d: shortcut must be an op.Shortcut(x, weight, bias).")
    if call.residual is not None:
        raise InputError("conv2d: pass a residual or a shortcut, not both.")
    check_like(op, "shortcut.x", shortcut.x, x, (images, None, *size), optional=False)
    check_like(op, "shortcut.skip", shortcut.skip, x, (images, None, *size))
    depth = shortcut.x.shape[1] + (0 if shortcut.skip is None else shortcut.skip.shape[1])
    check_like(op, "shortcut.weight", shortcut.weight, x, (outputs, depth, 1, 1), optional=False)
    check_like(op, "shortcut.bias", shortcut.bias, x, (outputs,))
    return call


def _check_input(op: str, x: Tensor, *, image: bool = False) -> None:
    """The first argument: an `[N, C, H, W]` image, or anything with a last dimension."""
    check_dense("x", x, op)
    if x.dtype not in FLOATS:
        raise InputError(
            f"{op}: the dtype must be float16, bfloat16 or float32, and it is {x.dtype}. "
            "Convert the tensors with .to(dtype)."
        )
    if x.dim() != 4 if image else x.dim() == 0:
        wanted = "[batch, channels, height, width]" if image else "[..., features]"
        raise InputError(f"{op}: x must be {wanted}, and it is {list(x.shape)}.")


def check_like(
    op: str, name: str, tensor: Tensor | None, x: Tensor, shape: Shape, optional: bool = True
) -> None:
    """On x's device, of its dtype, and of `shape`, in which None is any size."""
    if tensor is None and optional:
        return
    check_dense(name, tensor, op)
    assert tensor is not None
    if tensor.dtype != x.dtype or tensor.device != x.device:
        raise InputError(
            f"{op}: {name} is {tensor.dtype} on {tensor.device}, and x is {x.dtype} on "
            f"{x.device}. Make them agree with {name}.to(x)."
        )
    if (found := tensor.shape) != shape and not _matches(found, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(
            f"{op}: for x of shape {list(x.shape)}, {name} must be [{wanted}], and it is "
            f"{list(tensor.shape)}."
        )


def _matches(shape: Sequence[int], pattern: Shape) -> bool:
    if len(shape) != len(pattern):
        return False
    for axis, want in enumerate(pattern):  # noqa: SIM110 (all() of a generator is twice as slow)
        if want is not None and shape[axis] != want:
            return False
    return True


def _check_affine(op: str, call: Call, width: int) -> None:
    check_like(op, "weight", call.weight, call.x, (width,))
    check_like(op, "bias", call.bias, call.x, (width,))
    if not isinstance(call.eps, (int, float)) or not call.eps >= 0:
        raise InputError(f"{op}: eps must be a number that is not negative, not {call.eps!r}.")


def _check_activation(op: str, width: int, name: str) -> None:
    if name not in ACTIVATIONS:
        raise InputError(f"{op}: the activation must be one of {ACTIVATIONS}, not {name!r}.")
    if name == "geglu" and width % 2:
        raise InputError(
            f"{op}: GEGLU takes values and as many gates, so it needs an even width, not {width}."
        )


def _check_layer(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, row: Shape) -> int:
    """A weight whose rows have this shape, and its bias. Returns the number of outputs."""
    check_like(op, "weight", weight, x, (None, *row), optional=False)
    check_like(op, "bias", bias, x, (outputs := weight.shape[0],))
    return outputs
