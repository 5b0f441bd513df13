"""The spatial op's public methods: they check a call and hand it to a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import InputError
from opbuild.ops.checks import FLOATS, check_count
from opbuild.ops.library import Op, define, needs_dispatcher
from opbuild.ops.spatial import checks, reference
from opbuild.ops.spatial.checks import check_affine, check_input, check_like
from opbuild.ops.spatial.layout import new_image
from opbuild.ops.spatial.reference import ReferenceKernels, Shortcut

_REFERENCE = ReferenceKernels()


class SpatialInference(Op[ReferenceKernels]):
    """Fused pieces of UNets, VAEs and text encoders, for inference in fp16, bf16 and fp32.

    Images are `[N, C, H, W]` and come back channels-last. Inputs may have any strides, but are
    copied unless they are channels-last (images) or contiguous (everything else).
    """

    Shortcut = Shortcut

    def build_jobs(self, dtype: torch.dtype, device: torch.device) -> list[Callable[[], object]]:
        """The builds that calls with this dtype would start. They may run in parallel threads."""
        return self.kernels.build_jobs(dtype, device) if dtype in FLOATS else []

    def has_epilogues(self, x: Tensor) -> bool:
        """Whether `linear` and `conv2d` of such a tensor add a residual without a pass for it."""
        return self.kernels.has_epilogues(x.dtype, x.device)

    def group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        *,
        skip: Tensor | None = None,
        input_bias: Tensor | None = None,
        shift: Tensor | None = None,
        silu: bool = False,
    ) -> Tensor:
        """GroupNorm of `cat([x, skip], 1) + input_bias + shift`, then SiLU if asked.

        `input_bias` is `[C]`, as a convolution's; `shift` is `[N or 1, C]`, as a time embedding.
        """
        op = "group_norm"
        check_input(op, x, image=True)
        check_like(op, "skip", skip, x, (x.size(0), None, x.size(2), x.size(3)))
        channels = x.size(1) if skip is None else x.size(1) + skip.size(1)
        check_count("groups", groups, op=op)
        if channels % groups:
            raise InputError(f"group_norm: {groups} groups do not divide {channels} channels.")
        check_affine(op, x, channels, weight, bias, eps)
        check_like(op, "input_bias", input_bias, x, (channels,))
        shared = isinstance(shift, Tensor) and shift.shape[:1] == (1,)
        check_like(op, "shift", shift, x, (1 if shared else x.size(0), channels))
        arguments = x, groups, weight, bias, float(eps), skip, input_bias, shift, bool(silu)
        out: Tensor = self._run(op, *arguments)
        return out

    def layer_norm(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        """LayerNorm over the last dimension."""
        check_input("layer_norm", x, image=False)
        check_affine("layer_norm", x, x.size(-1), weight, bias, eps)
        out: Tensor = self._run("layer_norm", x, weight, bias, float(eps))
        return out

    def add_layer_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> tuple[Tensor, Tensor]:
        """`x + residual`, and the LayerNorm of that sum."""
        op = "add_layer_norm"
        check_input(op, x, image=False)
        if residual is None:
            raise InputError("add_layer_norm: residual is None. Without one, call layer_norm.")
        check_like(op, "residual", residual, x, x.shape)
        check_affine(op, x, x.size(-1), weight, bias, eps)
        total, out = self._run(op, x, residual, weight, bias, float(eps))
        return total, out

    def activation(self, x: Tensor, name: str) -> Tensor:
        """One of "silu", "gelu", "quick_gelu" and "geglu"."""
        check_input("activation", x, image=False)
        checks.activated_width("activation", x.size(-1), name or "")
        out: Tensor = self._run("activation", x, name)
        return out

    def geglu(self, x: Tensor) -> Tensor:
        """The first half of the last dimension times the exact GELU of the second half."""
        return self.activation(x, "geglu")

    def bias_add(
        self,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        residual_bias: Tensor | None = None,
    ) -> Tensor:
        """`x + bias + residual + residual_bias`.

        Biases run along the channels when `x` has four dimensions, and else along the last.
        """
        op = "bias_add"
        check_input(op, x, image=False)
        width = x.size(1 if x.dim() == 4 else -1)
        check_like(op, "bias", bias, x, (width,))
        check_like(op, "residual", residual, x, x.shape)
        check_like(op, "residual_bias", residual_bias, x, (width,))
        out: Tensor = self._run(op, x, bias, residual, residual_bias)
        return out

    def upsample_nearest(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Nearest-neighbour resampling to `(height, width)`; twice the size by default."""
        op = "upsample_nearest"
        check_input(op, x, image=True)
        size = (2 * x.size(2), 2 * x.size(3)) if size is None else size
        if not isinstance(size, (tuple, list)) or len(size) != 2:
            raise InputError(f"{op}: size must be (height, width), not {size!r}.")
        for length in (*size, *x.shape[1:]):
            check_count("each size", length, op=op)
        out: Tensor = self._run(op, x, *size)
        return out

    def timestep_embedding(
        self,
        timesteps: Tensor,
        width: int,
        *,
        cos_first: bool = False,
        shift: float = 1.0,
        scale: float = 1.0,
    ) -> Tensor:
        """Sines and cosines of `[N]` timesteps, as `[N, width]` in float32.

        Frequency `i` of `width / 2` is `scale * 10000 ** (-i / (width / 2 - shift))`.
        """
        op = "timestep_embedding"
        if not isinstance(timesteps, Tensor) or timesteps.dim() != 1:
            raise InputError(f"{op}: timesteps must be a tensor of one dimension.")
        check_count("width", width, 2, op=op)
        if width % 2 or width // 2 == shift:
            raise InputError(f"{op}: width must be even and not twice the shift, and is {width}.")
        arguments = timesteps.float(), width, bool(cos_first), float(shift), float(scale)
        out: Tensor = self._run(op, *arguments)
        return out

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`x @ weight.T + bias`, then an activation or a residual add."""
        check_input("linear", x, image=False)
        checks.check_layer("linear", x, weight, bias)
        width = checks.activated_width("linear", weight.size(0), activation)
        check_like("linear", "residual", residual, x, (*x.shape[:-1], width))
        if activation is not None and residual is not None:
            raise InputError("linear: pass an activation or a residual, not both.")
        out: Tensor = self._run("linear", x, weight, bias, activation, residual)
        return out

    def linears(
        self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
    ) -> list[Tensor]:
        """Several linear layers of one input. The results may be columns of one matrix."""
        check_input("linears", x, image=False)
        biases = [None] * len(weights) if biases is None else biases
        if len(biases) != len(weights):
            raise InputError(f"linears: {len(weights)} weights came with {len(biases)} biases.")
        for weight, bias in zip(weights, biases, strict=True):
            checks.check_layer("linears", x, weight, bias)
        if needs_dispatcher(x, *weights, *biases) or not (weights and _filled(x, *weights)):
            return [self.linear(x, w, b) for w, b in zip(weights, biases, strict=True)]
        outs: list[Tensor] = _compute(self.kernels, "linears", (x, weights, biases))
        return outs

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        stride: int = 1,
        padding: int | tuple[int, int] = 0,
        upsample: bool = False,
        residual: Tensor | None = None,
        shortcut: reference.Shortcut | None = None,
    ) -> Tensor:
        """A convolution, plus a residual or a 1x1 `Shortcut` convolution of another input.

        `padding` is the zeros `(before, after)` along both axes. `upsample` doubles the size of
        `x` first, by nearest neighbours.
        """
        if not isinstance(padding, tuple) or len(padding) != 2:
            padding = (padding, padding)
        if shortcut is not None and not isinstance(shortcut, Shortcut):
            raise InputError("conv2d: shortcut must be an op.Shortcut(x, weight, bias).")
        arguments = x, weight, bias, stride, padding, bool(upsample), residual
        checks.check_convolution(*arguments, shortcut)
        second = (None,) * 4 if shortcut is None else tuple(shortcut)
        out: Tensor = self._run("conv2d", *arguments, *second)
        return out

    def _run(self, name: str, *arguments: Any) -> Any:
        tensors = [a for a in arguments if isinstance(a, Tensor)]
        if needs_dispatcher(*tensors):
            return _OPS[name](*arguments, self.backend)
        return _compute(self.kernels if _filled(*tensors) else _REFERENCE, name, arguments)


def _filled(*tensors: Tensor) -> bool:
    return all(map(Tensor.numel, tensors))


def _compute(kernels: ReferenceKernels, name: str, arguments: Sequence[Any]) -> Any:
    if name == "conv2d":
        x, weight, bias, stride, padding, upsample, residual, *second = arguments
        shortcut = None if second[0] is None else Shortcut(*second)
        arguments = x, weight, bias, stride, tuple(padding), upsample, residual, shortcut
    if _torch.any_autocast():
        # A back end's torch calls would change dtype, and its kernels would not.
        with torch.autocast(arguments[0].device.type, enabled=False):
            return getattr(kernels, name)(*arguments)
    return getattr(kernels, name)(*arguments)


def _define(name: str, fake: Callable[..., Any]) -> Any:
    def run(*arguments: Any) -> Any:
        filled = _filled(*[a for a in arguments if isinstance(a, Tensor)])
        kernels = SpatialInference.of(arguments[-1]).kernels if filled else _REFERENCE
        return _compute(kernels, name, arguments[:-1])

    method = getattr(_REFERENCE, name)
    schema = _CONV2D if name == "conv2d" else torch.library.infer_schema(method, mutates_args=())
    return define(f"spatial_{name}" + schema.replace(") ->", ", str backend) ->"), run, fake)


def _like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _normed(x: Tensor, *rest: Any) -> Tensor:
    more = 0 if rest[4] is None else rest[4].size(1)
    return new_image(x, x.size(0), x.size(1) + more, x.size(2), x.size(3))


def _activated(x: Tensor, width: int, activation: str | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], width // 2 if activation == "geglu" else width))


def _convolved(x: Tensor, weight: Tensor, _: object, *rest: Any) -> Tensor:
    return new_image(x, x.size(0), weight.size(0), *checks.convolved_size(x, weight, *rest[:3]))


_CONV2D = (
    "(Tensor x, Tensor weight, Tensor? bias, int stride, int[] padding, bool upsample, "
    "Tensor? residual, Tensor? shortcut, Tensor? shortcut_weight, Tensor? shortcut_bias, "
    "Tensor? skip) -> Tensor"
)
_FAKES: dict[str, Callable[..., Any]] = {
    "group_norm": _normed,
    "layer_norm": _like,
    "add_layer_norm": lambda x, *_: (_like(x), _like(x)),
    "activation": lambda x, name, _: _activated(x, x.size(-1), name),
    "bias_add": lambda x, *_: new_image(x, *x.shape) if x.dim() == 4 else _like(x),
    "upsample_nearest": lambda x, h, w, _: new_image(x, x.size(0), x.size(1), h, w),
    "timestep_embedding": lambda t, width, *_: t.new_empty((t.size(0), width)),
    "linear": lambda x, weight, _, activation, *__: _activated(x, weight.size(0), activation),
    "conv2d": _convolved,
}
_OPS = {name: _define(name, fake) for name, fake in _FAKES.items()}
