"""What makes a call of the video op valid."""

from __future__ import annotations

from torch import Tensor

from opbuild.errors import InputError
from opbuild.ops.checks import FLOATS, check_count, check_dense, shown
from opbuild.ops.library import Call
from opbuild.ops.spatial.checks import check_like
from opbuild.ops.video import layout


def rms_norm(call: Call) -> None:
    _check_video(op := "rms_norm", x := call.x)
    check_like(op, "gamma", call.gamma, x, x.shape[1:2], optional=False)


def conv3d(call: Call) -> None:
    _check_video(op := "conv3d", x := call.x)
    batch, channels, frames, height, width = x.shape
    check_like(op, "weight", call.weight, x, (None, channels, None, None, None), optional=False)
    outputs, _, times, down, across = call.weight.shape
    check_count("stride", call.stride, op=op)
    check_count("time_stride", call.time_stride, op=op)
    if not outputs or down != across or down < call.stride or times < call.time_stride:
        raise InputError(
            f"{op}: the weight needs outputs, and a window that is square and no smaller than the "
            f"strides ({call.time_stride} in time, {call.stride} in space). It is "
            f"{list(call.weight.shape)}."
        )
    if frames < call.time_stride or min(height, width) < call.stride:
        raise InputError(f"{op}: x is {list(x.shape)}, which is smaller than one stride.")
    if call.upsample and (times, down, call.stride) != (1, 3, 1):
        raise InputError(f"{op}: upsample takes a window of 1 x 3 x 3 and a stride of 1.")
    check_like(op, "history", call.history, x, (batch, channels, None, height, width))
    if layout.past(call) > (reach := layout.reach(call)):
        raise InputError(
            f"{op}: history has {layout.past(call)} frames, and this window reaches back {reach}. "
            "Pass the history that the last call returned."
        )
    check_like(op, "bias", call.bias, x, (outputs,))
    check_like(op, "input_bias", call.input_bias, x, (channels,))
    check_like(op, "gamma", call.gamma, x, (channels,))
    check_like(op, "residual", call.residual, x, layout.out_shape(call))
    check_like(op, "next_gamma", call.next_gamma, x, (outputs,))
    if call.only_normed and call.next_gamma is None:
        raise InputError(f"{op}: only_normed leaves no result without next_gamma. Pass one.")


def _check_video(op: str, x: Tensor) -> None:
    check_dense("x", x, op)
    if x.dtype not in FLOATS or x.dim() != 5 or not x.shape[1]:
        raise InputError(
            f"{op}: x must be [batch, channels, frames, height, width] in float16, bfloat16 or "
            f"float32, and it is {shown(x)}."
        )
