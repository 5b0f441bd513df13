"""Bases for accelerators that were written for DeepSpeed."""

from __future__ import annotations

import abc
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from opbuild.accelerators.cuda import CudaAccelerator
from opbuild.compat import op_lookup
from opbuild.errors import InputError
from opbuild.plugin import builder_lookup
from opbuild.plugin.accelerator import Accelerator

__all__ = ["CUDA_Accelerator", "DeepSpeedAccelerator"]


class _Derived:
    """An attribute that is worked out unless a subclass or an instance sets it."""

    def __init__(self, work_out: Callable[[Any], Any]) -> None:
        self._work_out = work_out

    def __get__(self, instance: Any, owner: type) -> Any:
        return self._work_out(owner if instance is None else instance)


def _text(holder: Any, attribute: str) -> str | None:
    value = inspect.getattr_static(holder, attribute, None)
    return value if isinstance(value, str) else None


def _overrides(holder: Any, member: str) -> bool:
    return getattr(type(holder), member) is not getattr(DeepSpeedAccelerator, member)


def _device_type(holder: Any) -> str | None:
    if isinstance(holder, Accelerator) and _overrides(holder, "device_name"):
        return holder.device_name(None).partition(":")[0]
    return _text(holder, "_name") or _text(holder, "name")


def _native_pins() -> Any:
    """DeepSpeed's own page-locked allocator, if DS_PIN_MEMORY_BACKEND has turned it on."""
    if "deepspeed" not in sys.modules:
        return None
    try:
        module = importlib.import_module("deepspeed.utils.pin_memory")
    except ModuleNotFoundError:  # An older DeepSpeed.
        return None
    return module.get_active_native_pinned_memory()


class DeepSpeedAccelerator(Accelerator, metaclass=abc.ABCMeta):
    """`opbuild.Accelerator`, with the members and the habits of DeepSpeed's base class.

    `name` is `_name`, and `device_type` comes from `device_name()`.
    """

    name: Any = _Derived(lambda holder: _text(holder, "_name"))
    _name: Any = _Derived(lambda holder: _text(holder, "name"))
    device_type: Any = _Derived(_device_type)
    supports_nvtx_domain: ClassVar[bool] = False

    _communication_backend_name: str | None = None
    _torch_pins_host_memory: ClassVar[bool] = True
    _written_for_deepspeed = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for member, wrap in op_lookup.WRAPPERS.items():
            if inspect.isfunction(own := vars(cls).get(member)):
                setattr(cls, member, wrap(own))

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        # Every accelerator passes for one, also in DeepSpeed's set_accelerator().
        ours = {DeepSpeedAccelerator: Accelerator, CUDA_Accelerator: CudaAccelerator}.get(cls)
        return True if ours and issubclass(other, ours) else NotImplemented

    def supports(self, feature: str) -> bool:
        """Tell whether a feature works. DeepSpeed's accelerators give None for one they lack."""
        if not super().supports(feature):
            return False
        if feature == "streams":
            return self.Stream is not None and self.Event is not None
        if feature == "graphs" and _overrides(self, "create_graph"):
            if "_makes_graphs" not in vars(self):
                vars(self)["_makes_graphs"] = True  # An override may ask us in turn.
                try:
                    vars(self)["_makes_graphs"] = self.create_graph() is not None
                except Exception:
                    del vars(self)["_makes_graphs"]
                    return False
            return bool(vars(self)["_makes_graphs"])
        return True

    def op_builders(self) -> list[builder_lookup.BuilderEntry]:
        """Return every builder on offer, in order of precedence."""
        return (
            op_lookup.entries(self) if _overrides(self, "get_op_builder") else super().op_builders()
        )

    def communication_backend_name(self) -> str:
        """Return the ``torch.distributed`` back end for this device's tensors."""
        return self._communication_backend_name or super().communication_backend_name()

    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        """Open a named range. The default has no domains."""
        super().range_push(msg)

    def range_pop(self, domain: Any = None) -> None:
        """Close this thread's innermost open range."""
        super().range_pop()

    def is_fp64_supported(self) -> bool:
        """Tell whether the device computes in float64."""
        return True

    def prefer_triton_grouped_mm(self) -> bool:
        """Tell whether DeepSpeed's grouped GEMM in Triton beats torch's here."""
        return False

    def supported_subchannel_quantization_formats(self) -> Sequence[str]:
        """Return the formats for which DeepSpeed's fused quantized GEMMs run here."""
        return ()

    # Graphs

    def is_graph_capture_supported(self) -> bool:
        """Tell whether DeepSpeed may capture graphs. A back end with its own must opt in."""
        return not _overrides(self, "create_graph") and self.supports("graphs")

    def is_current_stream_capturing(self) -> bool:
        """Tell whether the current stream is being captured."""
        return super().is_capturing()

    def is_capturing(self) -> bool:
        """Return `is_current_stream_capturing`."""
        return self.is_current_stream_capturing()

    # Pinned memory

    def pin_memory(
        self,
        tensor: torch.Tensor,
        align_bytes: int = 1,
        match_shape: bool = True,
        *,
        make_copy: bool = True,
    ) -> torch.Tensor:
        """Return a pinned tensor. Without `make_copy` it is uninitialised, and flat unless
        `match_shape`. DeepSpeed has put `make_copy` second, so a bool there means that.
        """
        if isinstance(align_bytes, bool):
            make_copy = align_bytes
            align_bytes = 1
        if (pins := _native_pins()) is not None:
            pinned: torch.Tensor = pins.pin(tensor, make_copy=make_copy, match_shape=match_shape)
            return pinned
        if not make_copy:
            return self._torch_empty_pinned(
                tensor, tensor.shape if match_shape else [tensor.numel()]
            )
        if align_bytes == 1:
            return self._torch_pin_memory(tensor)
        return super().pin_memory(tensor, align_bytes)

    def pin_empty(self, *size: Any, dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
        """Return an uninitialised pinned tensor."""
        if torch.device(device).type != "cpu":
            raise InputError(f"Pinned memory is on the host, and device is {device!r}. Pass 'cpu'.")
        shape = torch.empty(*size or [()], device="meta").shape
        example = torch.empty(0, dtype=dtype, device="cpu")
        if (pins := _native_pins()) is not None:
            pinned: torch.Tensor = pins.pin_empty(example, shape)
            return pinned
        return self._torch_empty_pinned(example, shape)

    def pin_empty_like(
        self, tensor: torch.Tensor, device: Any = "cpu", dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Return an uninitialised pinned tensor of this one's shape."""
        return self.pin_empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor is pinned."""
        pins = _native_pins()
        return (pins is not None and pins.is_pinned(tensor)) or self._torch_is_pinned(tensor)

    def unpin_memory(self, tensor: torch.Tensor) -> Any:
        """Release a tensor of DeepSpeed's own allocator. torch's are released when they die."""
        return None if (pins := _native_pins()) is None else pins.unpin(tensor)

    def register_host_memory(self, address: int, num_bytes: int) -> bool:
        """Make page-locked memory known to the device, and tell whether that was done."""
        return False

    def unregister_host_memory(self, address: int) -> None:
        """Undo `register_host_memory`."""

    def pin_memory_alignment(self) -> int:
        """Return the alignment that `register_host_memory` needs."""
        return 1

    # DeepSpeed's accelerators override these three.

    def _torch_pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return super().pin_memory(tensor)

    def _torch_empty_pinned(self, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        pinned = self.device_type != "cpu"
        return torch.empty(shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)

    def _torch_is_pinned(self, tensor: torch.Tensor) -> bool:
        return super().is_pinned(tensor) if self._torch_pins_host_memory else tensor.is_pinned()


class CUDA_Accelerator(DeepSpeedAccelerator, CudaAccelerator):
    """opbuild's CUDA back end, with the members of DeepSpeed's base class."""

    _name = "cuda"
    device_type = "cuda"

    def communication_backend_version(self) -> Any:
        """Return NCCL's version."""
        return torch.cuda.nccl.version()
