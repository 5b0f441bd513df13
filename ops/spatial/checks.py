"""What makes a call of a spatial op valid."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.checks import FLOATS, check_count, check_dense
from opbuild.ops.spatial.reference import ACTIVATIONS, Shortcut


def check_input(op: str, x: object, *, image: bool) -> None:
    """The first argument: an `[N, C, H, W]` image, or anything with a last dimension."""
    check_dense("x", x, op)
    assert isinstance(x, Tensor)
    if x.dtype not in FLOATS:
        raise InputError(
            f"{op}: the dtype must be float16, bfloat16 or float32, and it is {x.dtype}. "
            "Convert the tensors with .to(dtype)."
        )
    if x.dim() != 4 if image else x.dim() == 0:
        wanted = "[batch, channels, height, width]" if image else "[..., features]"
        raise InputError(f"{op}: x must be {wanted}, and it is {list(x.shape)}.")


def check_like(
    op: str, name: str, tensor: Tensor | None, x: Tensor, shape: Sequence[int | None]
) -> None:
    """An optional argument: on x's device, of its dtype, and of `shape` (None is any size)."""
    if tensor is None:
        return
    check_dense(name, tensor, op)
    if tensor.dtype != x.dtype or tensor.device != x.device:
        raise InputError(
            f"{op}: {name} is {tensor.dtype} on {tensor.device}, and x is {x.dtype} on "
            f"{x.device}. Make them agree with {name}.to(x)."
        )
    if tensor.shape != shape and not _matches(tensor.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(
            f"{op}: for x of shape {list(x.shape)}, {name} must be [{wanted}], and it is "
            f"{list(tensor.shape)}."
        )


def _matches(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(want is None or have == want for have, want in pairs)


def check_affine(
    op: str, x: Tensor, width: int, weight: Tensor | None, bias: Tensor | None, eps: object
) -> None:
    check_like(op, "weight", weight, x, (width,))
    check_like(op, "bias", bias, x, (width,))
    if not isinstance(eps, (int, float)) or not eps >= 0:
        raise InputError(f"{op}: eps must be a number that is not negative, not {eps!r}.")


def activated_width(op: str, width: int, activation: str | None) -> int:
    if activation not in ACTIVATIONS:
        raise InputError(f"{op}: the activation must be one of {ACTIVATIONS}, not {activation!r}.")
    if activation != "geglu":
        return width
    if width % 2:
        raise InputError(
            f"{op}: GEGLU takes values and as many gates, so it needs an even width, not {width}."
        )
    return width // 2


def check_layer(op: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_dense("weight", weight, op)
    check_like(op, "weight", weight, x, (None, x.size(-1)))
    check_like(op, "bias", bias, x, (weight.size(0),))


def convolved_size(
    x: Tensor, weight: Tensor, stride: int, padding: Sequence[int], upsample: bool
) -> tuple[int, int]:
    scale, added = 2 if upsample else 1, padding[0] + padding[1]
    height = (x.size(2) * scale + added - weight.size(2)) // stride + 1
    return height, (x.size(3) * scale + added - weight.size(3)) // stride + 1


def check_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: tuple[int, int],
    upsample: bool,
    residual: Tensor | None,
    shortcut: Shortcut | None,
) -> None:
    op = "conv2d"
    check_input(op, x, image=True)
    check_dense("weight", weight, op)
    check_like(op, "weight", weight, x, (None, x.size(1), None, None))
    check_like(op, "bias", bias, x, (weight.size(0),))
    check_count("stride", stride, op=op)
    check_count("padding", padding[0], 0, op=op)
    check_count("padding", padding[1], 0, op=op)
    size = convolved_size(x, weight, stride, padding, upsample)
    if min(*size, *x.shape[1:], *weight.shape) < 1:
        raise InputError(
            f"conv2d: a weight of shape {list(weight.shape)} does not fit into x of shape "
            f"{list(x.shape)} with padding {padding}. Use a larger image or more padding."
        )
    check_like(op, "residual", residual, x, (x.size(0), weight.size(0), *size))
    if shortcut is None:
        return
    if residual is not None:
        raise InputError("conv2d: pass a residual or a shortcut, not both.")
    check_dense("shortcut.x", shortcut.x, op)
    check_dense("shortcut.weight", shortcut.weight, op)
    check_like(op, "shortcut.x", shortcut.x, x, (x.size(0), None, *size))
    check_like(op, "shortcut.skip", shortcut.skip, x, (x.size(0), None, *size))
    channels = shortcut.x.size(1) + (0 if shortcut.skip is None else shortcut.skip.size(1))
    check_like(op, "shortcut.weight", shortcut.weight, x, (weight.size(0), channels, 1, 1))
    check_like(op, "shortcut.bias", shortcut.bias, x, (weight.size(0),))
