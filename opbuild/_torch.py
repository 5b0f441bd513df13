"""Every private name of torch that opbuild uses, and what happens when one is gone.

A name with a stand-in keeps its feature working, more slowly. One without raises UnsupportedError
when the feature that needs it is used, and never when opbuild is imported.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opbuild.errors import UnsupportedError


def _find(path: str, stand_in: Any = None) -> Any:
    """The object at "module:attribute.attribute", or else the stand-in."""
    module, _, attribute = path.partition(":")
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return stand_in


# Who watches a call. Where torch cannot say, somebody does: the call then takes the general path.


def _assume_so() -> bool:
    return True


dispatch_modes: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack", _assume_so)
function_modes: Callable[[], int] = _find("torch._C:_len_torch_function_stack", _assume_so)
transforms_active: Callable[[], bool] = _find(
    "torch._C:_are_functorch_transforms_active", _assume_so
)
is_tracing: Callable[[], bool] = _find("torch._C:_is_tracing", _assume_so)
is_profiling: Callable[[], bool] = _find("torch.autograd:_profiler_enabled", lambda: False)
_function_mode_stack = _find("torch.overrides:_get_current_function_mode_stack", lambda: [None])
_DeviceContext = _find("torch.utils._device:DeviceContext")
_forward_ad = vars(torch.autograd.forward_ad)
_module_globals = vars(torch.nn.modules.module)


def in_forward_ad() -> bool:
    return bool(_forward_ad.get("_current_level", 0) >= 0)


def is_observed() -> bool:
    """Whether a tracer, a transform, a mode or a global hook has to see each operation."""
    return bool(
        dispatch_modes()
        or transforms_active()
        or is_tracing()
        or in_forward_ad()
        or _module_globals.get("_global_forward_hooks", True)
        or _module_globals.get("_global_forward_pre_hooks", True)
        or (function_modes() and any(type(m) is not _DeviceContext for m in _function_mode_stack()))
    )


# Quick spellings of what torch also offers in public.

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "ipu", "xla", "hpu", "mtia", "privateuseone")


def _autocast_devices() -> list[str]:
    return [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in _autocast_devices():
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


any_autocast: Callable[[], bool] = _find(
    "torch._C:_is_any_autocast_enabled", lambda: bool(_autocast_devices())
)
without_autocast: Callable[[], contextlib.AbstractContextManager[Any]] = _find(
    "torch._C:_DisableAutocast", _without_autocast
)
current_raw_stream: Callable[[int], int] = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

# cuBLASLt's GELU epilogue, which is the tanh approximation. Without it, GELU is a pass of its own.
_addmm_activation = _find("torch:_addmm_activation")
addmm_gelu = _addmm_activation and functools.partial(_addmm_activation, use_gelu=True)

# The getter in torch._C -> the public setting, which takes ten times as long to read.
_SWITCHES = {
    "deterministic_algorithms": "are_deterministic_algorithms_enabled",
    "cudnn_enabled": "backends.cudnn.enabled",
    "cudnn_benchmark": "backends.cudnn.benchmark",
    "cudnn_deterministic": "backends.cudnn.deterministic",
    **{
        f"{kind}_sdp_enabled": f"backends.cuda.{kind}_sdp_enabled"
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"cublas_allow_{what}": f"backends.cuda.matmul.allow_{what}"
        for what in (
            "fp16_accumulation",
            "fp16_reduced_precision_reduction",
            "bf16_reduced_precision_reduction",
        )
    },
}
_PRECISIONS = {"matmul": "cuda.matmul", "conv": "cudnn.conv", "rnn": "cudnn.rnn"}


def _public_setting(name: str) -> object:
    value = _find(f"torch:{name}")  # None for a setting that torch has dropped.
    return value() if callable(value) else value


_precision = _find(
    "torch._C:_get_fp32_precision_getter",
    lambda _, op: _public_setting(f"backends.{_PRECISIONS[op]}.fp32_precision"),
)
BACKEND_SETTINGS: tuple[Callable[[], object], ...] = (
    *(
        _find(f"torch._C:_get_{getter}", functools.partial(_public_setting, public))
        for getter, public in _SWITCHES.items()
    ),
    *(functools.partial(_precision, "cuda", op) for op in _PRECISIONS),
)
"""Readers of the switches that choose kernels and precision."""

stock_sdpa = _find("torch._C:_nn.scaled_dot_product_attention")
"""torch's own attention, whatever replaces the public name. None makes every one look replaced."""

TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards")
"""Compares a tensor with an earlier one in a single call. Without it, attributes are compared."""

_use_count = _find("torch._C:_storage_Use_Count")


def storage_owners(storage: torch.UntypedStorage) -> int | None:
    """How many tensors and storage objects hold this memory, or None where torch cannot say."""
    handle = getattr(storage, "_cdata", None)
    return None if _use_count is None or handle is None else int(_use_count(handle))


increment_version: Callable[[tuple[torch.Tensor, ...]], None] = _find(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)
empty_strided_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu")
empty_strided_cuda = _find("torch._C:_dynamo.guards._empty_strided_cuda")
"""Inductor's allocators, of (sizes, strides, dtype). With None, torch.empty_strided serves."""
_current_gpu = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    """The quickest `empty_strided(sizes, strides, dtype)` for a device, below every tracer."""
    index = device.index if device.type == "cuda" and empty_strided_cuda else None

    def allocate(sizes: Any, strides: Any, dtype: torch.dtype) -> Any:
        if index is not None and index == _current_gpu():
            return empty_strided_cuda(sizes, strides, dtype)
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    return allocate


def tensor_internals(tensor: torch.Tensor) -> tuple[int, int, int] | None:
    """Its TensorImpl's address, its dispatch keys, and the keys of a negated or conjugated view.

    None where torch cannot say.
    """
    try:
        keys, key = torch._C.DispatchKeySet, torch._C.DispatchKey
        lazy = keys(key.Negative) | keys(key.Conjugate)
        return tensor._cdata, torch._C._dispatch_keys(tensor).raw_repr(), lazy.raw_repr()
    except AttributeError:
        return None


def writes(op: Any) -> bool:
    """Whether an op writes to an argument. Where torch cannot say, its name does."""
    schema = getattr(op, "_schema", None)
    return bool(schema.is_mutable) if schema else op.__name__.partition(".")[0].endswith("_")


def graph_may_break() -> bool:
    """Whether the trace in progress was asked for without `fullgraph`. No, if torch cannot say."""
    current = _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    try:
        return not (current().one_graph or getattr(current(), "error_on_graph_break", False))
    except (AttributeError, TypeError):
        return False


def warm_compile_workers() -> None:
    """Without it, or the next, inductor does the same when it first needs to."""
    _find("torch._inductor.async_compile:maybe_warm_pool", lambda: None)()


def triton_hasher() -> Callable[[], object]:
    return _find("torch._inductor.runtime.triton_compat:triton_key", lambda: None)  # type: ignore[no-any-return]


# The rest have no stand-in. They are looked up at first use, since some take seconds to import.

_REQUIRED = {
    "Registering an op": {
        "parse_schema": "torch._C:parse_schema",
    },
    "Loading a library that registers torch ops": {
        "destroy_library": "torch.library:Library._destroy",
    },
    "opbuild.op": {
        "DisableTorchFunction": "torch._C:DisableTorchFunction",
        "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
        "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
        "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
        "disable_dynamo": "torch:_disable_dynamo",
        "is_alias_of": "torch._C:_is_alias_of",
        "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    },
    "Walking nested tensors": {
        name: f"torch.utils._pytree:{name}" for name in ("tree_leaves", "tree_map", "tree_map_only")
    },
    "Masks for transformers": {
        "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    },
    "Noticing a write to a tensor": {
        "version_of": "torch:Tensor._version.__get__",
    },
    "Sharded training": {
        "BackendCompilerFailed": "torch._dynamo.exc:BackendCompilerFailed",
        "BoxedCodeGen": "torch.fx.graph:_BoxedCodeGen",
        "CustomPartitionerFn": "torch._inductor.custom_graph_pass:CustomPartitionerFn",
        "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
        "GlooOptions": "torch.distributed:ProcessGroupGloo._Options",
        "OpOverload": "torch._ops:OpOverload",
        "OpOverloadPacket": "torch._ops:OpOverloadPacket",
        "OptimizedModule": "torch._dynamo:OptimizedModule",
        "TracingContext": "torch._guards:TracingContext",
        "all_op_names": "torch._C:_dispatch_get_all_op_names",
        "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
        "backend_of_group": "torch.distributed:ProcessGroup._get_backend",
        "base_of": "torch:Tensor._base.__get__",
        "compile_fx": "torch._inductor.compile_fx:compile_fx",
        "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
        "current_graph_task_id": "torch._C:_current_graph_task_id",
        "detect_fake_mode": "torch._guards:detect_fake_mode",
        "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
        "dynamo_config": "torch._dynamo:config",
        "foreach_mul_": "torch:_foreach_mul_",
        "foreach_norm": "torch:_foreach_norm",
        "functional_collectives": "torch:ops._c10d_functional",
        "patch_functorch_config": "torch._functorch.config:patch",
        "has_kernel": "torch._C:_dispatch_has_kernel",
        "has_kernel_for_key": "torch._C:_dispatch_has_kernel_for_dispatch_key",
        "is_checkpoint_valid": "torch.autograd:_is_checkpoint_valid",
        "is_dynamo_supported": "torch._dynamo.eval_frame:is_dynamo_supported",
        "is_fake": "torch._subclasses.fake_tensor:is_fake",
        "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
        "queue_callback": "torch.autograd:Variable._execution_engine.queue_callback",
        "skip_code": "torch._dynamo.eval_frame:skip_code",
        "store_of_group": "torch.distributed.distributed_c10d:_get_process_group_store",
        "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
        "will_execute_node": "torch._C:_will_engine_execute_node",
    },
}


def __getattr__(name: str) -> Any:
    for feature, paths in _REQUIRED.items():
        if name in paths:
            found = _find(paths[name])
            if found is None:
                raise UnsupportedError(
                    f"{feature} needs {paths[name].replace(':', '.')}, which torch "
                    f"{torch.__version__} does not have.\n"
                    "  Upgrade opbuild, or install an earlier torch."
                )
            globals()[name] = found
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
