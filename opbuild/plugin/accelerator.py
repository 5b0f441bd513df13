"""The accelerator interface.

Every member has a default drawn from torch's module for the device type (``torch.cuda``,
``torch.xpu``, ...), so a back end states only what differs. The class keeps no state in
``__init__``: a subclass may define its own without calling this one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, MutableMapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from opbuild.errors import InputError, UnsupportedError
from opbuild.plugin import builder_lookup, host

if TYPE_CHECKING:
    from opbuild.authoring.builder import OpBuilder

__all__ = ["FEATURES", "INTERFACE_VERSION", "Accelerator"]

INTERFACE_VERSION = 1
"""Rises when the interface gains members. New members always have defaults."""

# What the default members of each optional feature call in the device module.
_FEATURE_NEEDS = {
    "random": ("get_rng_state", "set_rng_state", "manual_seed", "initial_seed"),
    "streams": ("Stream", "Event", "stream", "current_stream"),
    "memory_counters": ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"),
    "graphs": ("graph", "graph_pool_handle"),
}
# A back end that overrides this member brings the feature itself.
_FEATURE_MEMBER = {
    "random": "get_rng_state",
    "streams": "Stream",
    "memory_counters": "memory_allocated",
    "graphs": "create_graph",
}
FEATURES = tuple(_FEATURE_NEEDS)
"""The optional parts of the interface: see `Accelerator.supports`."""


def _tensor_type(dtype: torch.dtype) -> property:
    def constructor(self: Accelerator) -> Callable[..., torch.Tensor]:
        return functools.partial(torch.tensor, dtype=dtype, device=self.device_name())

    return property(constructor, doc=f"Makes a {dtype} tensor on the current device from data.")


class Accelerator:
    """A kind of device, and the builders of its ops.

    Subclass it, set `name`, `device_type` and `priority`, and override `is_available` and, to
    bring builders, `op_builder_dir`. A `device_index` of None means the current device.
    """

    name: str
    """What users select it by; the same as its entry point's name."""
    device_type: str
    """Where its tensors live, as in ``torch.device(device_type)``."""
    priority: int = -1
    """The available accelerator of highest priority is the default. cpu has 0 and cuda 100."""
    interface_version: int = 1
    """The oldest `INTERFACE_VERSION` that has all the back end relies on."""
    lacks: Collection[str] = ()
    """The `FEATURES` that the back end does not have, whatever its device module offers."""

    _compile_backend = "inductor"
    _written_for_deepspeed = False
    """Its overrides may have DeepSpeed's arguments in place of ours, which the kit allows for."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', '?')!r}>"

    def device_module(self) -> Any:
        """Return the object behind the defaults, shaped like ``torch.cuda``."""
        if self.device_type == "cpu":
            return host
        return getattr(torch, self.device_type, None)

    def _need(self, member: str) -> Any:
        found = getattr(self.device_module(), member, None)
        if found is None:
            raise UnsupportedError(
                f"Accelerator '{self.name}' cannot do this: the module of device type "
                f"'{self.device_type}' has no '{member}'.\n"
                f"  Its back end, {type(self).__qualname__}, can override the member."
            )
        return found

    def _ask(self, member: str, device_index: int | None) -> Any:
        function = self._need(member)
        return function() if device_index is None else function(device_index)

    # Traits

    def supports(self, feature: str) -> bool:
        """Tell whether one of `FEATURES` works: provided, and not listed in `lacks`."""
        if feature not in _FEATURE_NEEDS:
            raise InputError(f"Unknown feature {feature!r}. Choose from: {', '.join(FEATURES)}.")
        if feature in self.lacks:
            return False
        member = _FEATURE_MEMBER[feature]
        if getattr(type(self), member) is not getattr(Accelerator, member):
            return True
        module = self.device_module()
        return all(hasattr(module, needed) for needed in _FEATURE_NEEDS[feature])

    def is_synchronized_device(self) -> bool:
        """Tell whether work is finished when the call that started it returns."""
        return self.device_type == "cpu"

    def use_host_timers(self) -> bool:
        """Tell whether to time work with the host's clock, not with events."""
        return self.is_synchronized_device()

    def resolves_data_dependency(self) -> bool:
        """Tell whether work on different streams is ordered without events."""
        return self.is_synchronized_device()

    def handles_memory_backpressure(self) -> bool:
        """Tell whether queued work is kept from piling up memory without the caller's help."""
        return self.is_synchronized_device()

    # Device

    def is_available(self) -> bool:
        """Tell whether a device is present. Selection calls it, so keep it cheap and fork-safe."""
        probe = getattr(self.device_module(), "is_available", None)
        return probe is not None and bool(probe())

    def unavailable_reason(self) -> str:
        """Say why `is_available` is false, and what would make it true."""
        return "it found no device"

    def device_name(self, device_index: int | None = None) -> str:
        """Return the string that ``torch.device`` takes for a device."""
        if device_index is None or self.device_type == "cpu":
            return self.device_type
        return f"{self.device_type}:{device_index}"

    def device(self, device_index: int | None = None) -> AbstractContextManager[Any]:
        """Return a context in which a device is the current one."""
        if device_index is None or not hasattr(self.device_module(), "device"):
            return contextlib.nullcontext()
        context: AbstractContextManager[Any] = self._need("device")(device_index)
        return context

    def set_device(self, device_index: int) -> None:
        """Make a device the current one."""
        self._need("set_device")(device_index)

    def current_device(self) -> int:
        """Return the current device's index."""
        return int(getattr(self.device_module(), "current_device", lambda: 0)())

    def current_device_name(self) -> str:
        """Return the current device's `device_name`."""
        return self.device_name(self.current_device())

    def device_count(self) -> int:
        """Return the number of visible devices."""
        return int(self._need("device_count")())

    def synchronize(self, device_index: int | None = None) -> None:
        """Wait for all work on a device."""
        self._ask("synchronize", device_index)

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor lives on this kind of device."""
        return tensor.device.type == self.device_type

    # Random numbers

    def random(self) -> ModuleType:
        """Return ``torch.random``."""
        return torch.random

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        """Restore a state that `get_rng_state` returned."""
        self._need("set_rng_state")(new_state, *(() if device_index is None else (device_index,)))

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        """Return the state of a device's default generator."""
        state: torch.Tensor = self._ask("get_rng_state", device_index)
        return state

    def manual_seed(self, seed: int) -> None:
        """Seed the current device's generator."""
        self._need("manual_seed")(seed)

    def manual_seed_all(self, seed: int) -> None:
        """Seed every device's generator."""
        self._need("manual_seed_all")(seed)

    def initial_seed(self) -> int:
        """Return the current device's last seed."""
        return int(self._need("initial_seed")())

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        """Return a device's default generator."""
        current = self.current_device()  # Also starts the runtime, which fills the table.
        generators: list[torch.Generator] = self._need("default_generators")
        host_only = self.device_type == "cpu"
        return generators[0 if host_only else current if device_index is None else device_index]

    # Streams and events

    @property
    def Stream(self) -> Any:
        """The stream class."""
        return self._need("Stream")

    @property
    def Event(self) -> Any:
        """The event class."""
        return self._need("Event")

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        """Return a context in which a stream is the current one. None changes nothing."""
        context: AbstractContextManager[Any] = self._need("stream")(stream)
        return context

    def current_stream(self, device_index: int | None = None) -> Any:
        """Return the stream that new work on a device goes to."""
        return self._ask("current_stream", device_index)

    def default_stream(self, device_index: int | None = None) -> Any:
        """Return the stream that is current until another is chosen."""
        return self._ask("default_stream", device_index)

    # Memory, in bytes

    def empty_cache(self) -> None:
        """Give the allocator's unused memory back to the device."""
        getattr(self.device_module(), "empty_cache", lambda: None)()

    def memory_allocated(self, device_index: int | None = None) -> int:
        """Return the memory in use."""
        return int(self._ask("memory_allocated", device_index))

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        """Return the peak of `memory_allocated` since the last reset."""
        return int(self._ask("max_memory_allocated", device_index))

    def memory_reserved(self, device_index: int | None = None) -> int:
        """Return the memory that the allocator holds, used or not."""
        return int(self._ask("memory_reserved", device_index))

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        """Return the peak of `memory_reserved` since the last reset."""
        return int(self._ask("max_memory_reserved", device_index))

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        """Start every peak again from its current value."""
        self._ask("reset_peak_memory_stats", device_index)

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        """Return the allocator's counters, under the keys of ``torch.cuda.memory_stats``."""
        return dict(self._ask("memory_stats", device_index))

    def memory_cached(self, device_index: int | None = None) -> int:
        """Return `memory_reserved`, by its older name."""
        return self.memory_reserved(device_index)

    def max_memory_cached(self, device_index: int | None = None) -> int:
        """Return `max_memory_reserved`, by its older name."""
        return self.max_memory_reserved(device_index)

    def reset_max_memory_allocated(self, device_index: int | None = None) -> None:
        """Call `reset_peak_memory_stats`: torch resets all peaks together."""
        self.reset_peak_memory_stats(device_index)

    def reset_max_memory_cached(self, device_index: int | None = None) -> None:
        """Call `reset_peak_memory_stats`: torch resets all peaks together."""
        self.reset_peak_memory_stats(device_index)

    def total_memory(self, device_index: int | None = None) -> int:
        """Return the size of a device's memory."""
        return int(self._ask("mem_get_info", device_index)[1])

    def available_memory(self, device_index: int | None = None) -> int:
        """Return the memory that no process holds."""
        return int(self._ask("mem_get_info", device_index)[0])

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        """Return a host tensor's values in memory that the device can copy from asynchronously.

        The data starts at a multiple of `align_bytes`; 0 means a page.
        """
        return host.placed(tensor, align_bytes, pinned=self.device_type != "cpu")

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor is as `pin_memory` would leave it."""
        return tensor.device.type == "cpu" and (self.device_type == "cpu" or tensor.is_pinned())

    # Types

    def is_bf16_supported(self) -> bool:
        """Tell whether the device computes in bfloat16."""
        return bool(getattr(self.device_module(), "is_bf16_supported", lambda: False)())

    def is_fp16_supported(self) -> bool:
        """Tell whether the device computes in float16."""
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        """Return the floating types that the device computes in."""
        halves = {torch.float16: self.is_fp16_supported(), torch.bfloat16: self.is_bf16_supported()}
        return [torch.float32, *(dtype for dtype, works in halves.items() if works)]

    def amp(self) -> ModuleType:
        """Return the device's mixed-precision module."""
        return getattr(self.device_module(), "amp", torch.amp)

    BFloat16Tensor = _tensor_type(torch.bfloat16)
    ByteTensor = _tensor_type(torch.uint8)
    DoubleTensor = _tensor_type(torch.float64)
    FloatTensor = _tensor_type(torch.float32)
    HalfTensor = _tensor_type(torch.float16)
    IntTensor = _tensor_type(torch.int32)
    LongTensor = _tensor_type(torch.int64)

    # Tools

    def range_push(self, msg: str) -> None:
        """Open a named range in the profiler's timeline."""
        host.range_push(msg)

    def range_pop(self) -> None:
        """Close this thread's innermost open range."""
        host.range_pop()

    def lazy_call(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the device's runtime has started: at once, if it has."""
        getattr(self.device_module(), "_lazy_call", lambda function: function())(callback)

    def communication_backend_name(self) -> str:
        """Return the ``torch.distributed`` back end for this device's tensors."""
        backends = getattr(torch.distributed, "Backend", None)
        return str(
            getattr(backends, "default_device_backend_map", {}).get(self.device_type, "gloo")
        )

    def is_triton_supported(self) -> bool:
        """Tell whether Triton kernels run on the device."""
        return False

    # Graphs

    def _need_graphs(self, member: str) -> Any:
        if not self.supports("graphs"):
            raise UnsupportedError(
                f"Accelerator '{self.name}' cannot capture graphs.\n"
                "  Ask supports('graphs') first, and run the code eagerly when it is false."
            )
        return self._need(member)

    def create_graph(self) -> Any:
        """Return an empty graph, good for one capture."""
        return self._need_graphs(f"{self.device_type.upper()}Graph")()

    def graph_pool_handle(self) -> Any:
        """Return a token for `capture_to_graph`: graphs captured with it share their memory."""
        if self.supports("graphs") and not hasattr(self.device_module(), "graph_pool_handle"):
            return None
        return self._need_graphs("graph_pool_handle")()

    def capture_to_graph(
        self, graph: Any, pool: Any = None, stream: Any = None
    ) -> AbstractContextManager[Any]:
        """Return a context whose device work is recorded into `graph`, not run.

        A capture that fails raises, and must leave the device and the pool usable.
        """
        context: AbstractContextManager[Any] = self._need_graphs("graph")(graph, pool, stream)
        return context

    def replay_graph(self, graph: Any) -> None:
        """Run a captured graph on the current stream."""
        if graph is None:
            self._need_graphs("graph")
        graph.replay()

    def is_capturing(self) -> bool:
        """Tell whether the current stream is being captured."""
        return bool(getattr(self.device_module(), "is_current_stream_capturing", lambda: False)())

    # Builders

    def op_builder_dir(self) -> str | None:
        """Return the name of the package that holds this accelerator's builders."""
        return None

    def get_op_builder(self, class_name: str) -> type[OpBuilder] | None:
        """Return the builder class with this class name or ``NAME``, or None."""
        return builder_lookup.find(self, class_name)

    def create_op_builder(self, class_name: str) -> OpBuilder | None:
        """Return a new instance of `get_op_builder`'s class, or None."""
        builder = self.get_op_builder(class_name)
        return None if builder is None else builder()

    def op_builders(self) -> list[builder_lookup.BuilderEntry]:
        """Return every builder on offer in order of precedence, those that lose a clash too."""
        return builder_lookup.entries(self)

    def build_extension(self) -> type[Any]:
        """Return the setuptools ``build_ext`` command that builds ops ahead of time."""
        from opbuild.jit.shipping.setuptools_build import BuildExtension

        return BuildExtension

    # Launching

    def export_envs(self) -> list[str]:
        """Return the prefixes of the variables that a launcher passes to other hosts."""
        return []

    def visible_devices_envs(self) -> list[str]:
        """Return the variables that limit which devices a process sees."""
        return []

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        """Limit a process started with `current_env` to the given devices."""
        visible = ",".join(map(str, local_accelerator_ids))
        for variable in self.visible_devices_envs():
            current_env[variable] = visible

    # torch.compile

    def get_compile_backend(self) -> str:
        """Return the name of the ``torch.compile`` back end for this device."""
        return self._compile_backend

    def set_compile_backend(self, backend: str) -> None:
        """Choose the ``torch.compile`` back end; an unknown name is a ``ValueError``."""
        known = torch.compiler.list_backends(exclude_tags=())
        if backend not in known:
            raise InputError(
                f"torch.compile has no back end {backend!r}. Choose from: {', '.join(known)}."
            )
        self._compile_backend = backend
