"""The settings of torch, per thread or per process, that bear on a call."""

from __future__ import annotations

import functools

import torch
from torch.nn.modules import module as _module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

# The getters behind torch.backends.*, whose properties take ten times as long to read.
_SWITCHES = (
    "_get_deterministic_algorithms",
    "_get_cudnn_enabled",
    "_get_cudnn_benchmark",
    "_get_cudnn_deterministic",
    "_get_flash_sdp_enabled",
    "_get_mem_efficient_sdp_enabled",
    "_get_math_sdp_enabled",
    "_get_cudnn_sdp_enabled",
    "_get_cublas_allow_fp16_accumulation",
    "_get_cublas_allow_fp16_reduced_precision_reduction",
    "_get_cublas_allow_bf16_reduced_precision_reduction",
)
_GETTERS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    *(getattr(torch._C, name) for name in _SWITCHES),
    *(
        functools.partial(torch._C._get_fp32_precision_getter, "cuda", op)
        for op in ("matmul", "conv", "rnn")
    ),
)


def settings(device_type: str) -> tuple[object, ...]:
    """Return the values that choose kernels and precision."""
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return autocast, *[get() for get in _GETTERS]


def is_observed() -> bool:
    """Tell whether a tracer, a transform, a mode or a global hook has to see each operation."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or (
            torch._C._len_torch_function_stack()
            and not all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())
        )
    )
