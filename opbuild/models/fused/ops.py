"""Finds the ops for a tensor's device and dtype, and says once when there are none."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opbuild import _torch
from opbuild.errors import OpBuildError
from opbuild.jit import pool
from opbuild.models.fused.forward import FusedForward, own_forward
from opbuild.models.fused.trial import on_trial
from opbuild.plugin.selection import get_accelerator, load_op

if TYPE_CHECKING:
    from opbuild.ops.attention import Attention
    from opbuild.ops.spatial import SpatialInference
    from opbuild.ops.transformer.front import DiffusionTransformer
    from opbuild.plugin.accelerator import Accelerator

_log = logging.getLogger("opbuild.models.fused")

SPATIAL = "spatial_inference"
TRANSFORMER = "diffusion_transformer"
# A build for other GPUs loads, and fails only when it runs.
_PROBES: dict[str, Callable[[Any, Tensor], object]] = {
    SPATIAL: lambda op, x: op.layer_norm(x[0]),
    TRANSFORMER: lambda op, x: op.norms([op.Norm(x)]),
}
_PLAIN = (Tensor, torch.nn.Parameter)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MAX_HEAD_SIZE = 512

_built: WeakKeyDictionary[nn.Module, tuple[torch.device, torch.dtype]] = WeakKeyDictionary()
_working: dict[tuple[str, Accelerator | None, torch.device], Any] = {}


def are_plain(x: Tensor, *others: Tensor | None) -> bool:
    """Whether these are ordinary tensors of one dtype and device, which need no gradient."""
    if type(x) not in _PLAIN or x.dtype not in _DTYPES:
        return False
    dtype, device, grad = x.dtype, x.device, torch.is_grad_enabled()
    for tensor in (x, *others):
        if tensor is not None and (
            type(tensor) not in _PLAIN
            or tensor.dtype != dtype
            or tensor.device != device
            or tensor.layout != torch.strided
            or (grad and tensor.requires_grad)
        ):
            return False
    return True


def find_op(name: str, x: Tensor, *others: Tensor | None) -> Any:
    """The op of this name, built for these tensors, or None if the stock layers must take them."""
    if not are_plain(x, *others):
        return None
    device = x.device
    accelerator = _accelerator(device)
    return None if accelerator is None else _op(name, accelerator, device, x.dtype)


spatial_op: Callable[..., SpatialInference | None] = partial(find_op, SPATIAL)
transformer_op: Callable[..., DiffusionTransformer | None] = partial(find_op, TRANSFORMER)


def loaded_spatial_op(x: Tensor) -> SpatialInference | None:
    """An op that has been built for x's device, in any dtype: for work not worth a build."""
    return _working.get((SPATIAL, _accelerator(x.device), x.device)) if are_plain(x) else None


def sdpa_kernel_was_chosen() -> bool:
    """Whether the user has narrowed torch's choice of attention kernels, as `sdpa_kernel` does."""
    cuda = torch.backends.cuda
    return not (
        cuda.flash_sdp_enabled()
        and cuda.mem_efficient_sdp_enabled()
        and cuda.cudnn_sdp_enabled()
        and cuda.math_sdp_enabled()
    )


def attention_op(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Attention | None:
    """The op that can take these tensors, or None if torch's attention must."""
    fits = (
        are_plain(q, k, v)
        and q.size(-1) <= _MAX_HEAD_SIZE
        and (mask is None or mask.dtype == torch.bool or are_plain(q, mask))
        # Some libraries install their attention by replacing this function.
        and F.scaled_dot_product_attention is _torch.stock_sdpa
    )
    accelerator = _accelerator(q.device) if fits else None
    op = None if accelerator is None else _attention(accelerator, q.device)
    trails_sdpa = getattr(getattr(op, "kernels", None), "trails_sdpa", None)
    return None if trails_sdpa and trails_sdpa(q, k, mask) else op


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    by_torch: bool = False,
) -> Tensor:
    """Attention on `[batch, length, heads * head size]`."""
    q, k, v = (t.view(*t.shape[:2], heads, t.size(2) // heads).transpose(1, 2) for t in (q, k, v))
    if not by_torch and (op := attention_op(q, k, v, mask)):
        out: Tensor = op.attention(q, k, v, mask, causal, scale)
    else:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale)
    return out.transpose(1, 2).flatten(2)


def build_in_parallel(model: Any, x: object, names: Collection[str] = (SPATIAL,)) -> None:
    """Before the first call in x's dtype, build these ops and the model's attention at once."""
    if on_trial() or not isinstance(x, Tensor) or _built.get(model) == (x.device, x.dtype):
        return
    accelerator = _accelerator(x.device) if x.dtype in _DTYPES else None
    if accelerator is None:
        return
    forwards = [each for each in map(own_forward, model.modules()) if type(each) is FusedForward]
    kinds = {(f.head_size, mask) for f in forwards if f.head_size for mask in (False, f.masks_keys)}

    def jobs() -> Iterator[Callable[[], object]]:
        yield from (partial(_build, name, x.device, x.dtype) for name in names)
        for each in model.modules():
            if more := getattr(own_forward(each), "build_jobs", None):
                with suppress(OpBuildError):  # The call that needs the op reports this.
                    yield from more(each, x.dtype, x.device)
        if op := _attention(accelerator, x.device):
            for size, key_mask in kinds:
                yield from op.build_jobs(size, x.dtype, x.device, key_mask=key_mask)

    def attempt(job: Callable[[], object]) -> None:
        # Ctrl-C makes a build fail too, so only the call that needs it may judge it and report.
        with suppress(Exception):
            job()

    pool.run_all(attempt, jobs())
    for name in names:
        _op(name, accelerator, x.device, x.dtype)
    _built[model] = x.device, x.dtype


def _build(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    op = load_op(name, device=device)
    pool.run_all(lambda job: job(), op.build_jobs(dtype, device))
    return op


def _accelerator(device: torch.device) -> Accelerator | None:
    try:
        return None if device.type == "meta" or on_trial() else get_accelerator(device)
    except OpBuildError:
        return None


@cache
def _op(name: str, accelerator: Accelerator, device: torch.device, dtype: torch.dtype) -> Any:
    try:
        op = _build(name, device, dtype)
        if probe := _PROBES.get(name):
            probe(op, torch.zeros(1, 1, 8, dtype=dtype, device=device))
    except OpBuildError as error:
        _log.warning("The stock layers will run on %s in %s, because: %s", device, dtype, error)
        return None
    if op.backend == "portable":  # That one is no faster than stock.
        return None
    _working[name, accelerator, device] = op
    return op


@cache
def _attention(accelerator: Accelerator, device: torch.device) -> Attention | None:
    try:
        op: Attention = load_op("attention", device=device)
    except OpBuildError as error:
        _log.warning("torch's attention will run on %s, because: %s", device, error)
        return None
    return None if op.backend == "portable" else op
