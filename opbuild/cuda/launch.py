"""The one launcher, for kernels from NVRTC and from Triton: a call of the driver through ctypes.

All that is known beforehand is packed once. A launch fills in the rest with one `struct` call.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from opbuild import _torch
from opbuild.cuda import cubin, driver
from opbuild.cuda.geometry import Geometry
from opbuild.cuda.tensor_map import TensorMap

__all__ = ["LATE", "Frame", "TensorMap"]

LATE: Any = type("Late", (), {"__repr__": lambda self: "LATE"})()
"""Stands for a pointer, a number or a tensor map's base that each launch will give."""

_CONFIG_BYTES = 56


class _Memory(threading.local):
    """A thread's memory for a launch: the CUlaunchConfig, then the parameters."""

    def __init__(self, offsets: Sequence[int], size: int) -> None:
        memory = ctypes.create_string_buffer(_CONFIG_BYTES + size)
        first = ctypes.addressof(memory) + _CONFIG_BYTES
        parameters = (ctypes.c_void_p * len(offsets))(*(first + offset for offset in offsets))
        context = ctypes.c_void_p()
        # ctypes passes the result of byref as it is, and converts anything else at each call.
        self.parts = memoryview(memory), context, *map(ctypes.byref, (context, memory, parameters))


class Frame:
    """Where a kernel's parameters lie in one run of bytes, from which the driver copies them."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.offsets: list[int] = []
        self.size = 0
        for size in sizes:
            self.offsets.append(self.size)
            self.size += -(-size // 8) * 8
        self._memory = _Memory(self.offsets, self.size)

    def launcher(
        self,
        name: str,
        function: cubin.Function,
        geometry: Geometry,
        fixed: bytes,
        late: Sequence[tuple[int, str]],
    ) -> Callable[..., None]:
        """A function that launches on torch's current stream, and checks nothing.

        `fixed` has the frame's size. The function takes a value for each of `late`, which are
        rising offsets with their `struct` formats.
        """
        before, after = geometry.config(name, function)
        if 0 in geometry.grid:
            return lambda *values: None
        gaps, layout, end = [], "<32sQ", 0
        for offset, form in (*late, (self.size, "")):
            if gap := after + fixed[end:offset]:
                layout += f"{len(gap)}s"
            gaps.append(gap)
            layout, after, end = layout + form, b"", offset + struct.calcsize(form)
        library, index = driver.library(), function.device

        def in_context(config: object, parameters: object) -> int:
            with cubin.current(index):
                return int(library.cuLaunchKernelEx(config, function.handle, parameters, None))

        return _generated(tuple(map(bool, gaps)))(
            *(self._memory, struct.Struct(layout).pack_into, _torch.current_raw_stream, index),
            *(library.cuCtxGetCurrent, cubin.primary_context(index).value, in_context),
            *(library.cuLaunchKernelEx, function.handle, name, before, *gaps),
        )


# Generated, so that the values go to `fill` as they come.
_LAUNCH = """
def make(memory, fill, stream, index, get_context, wanted, in_context, launch_kernel, handle, name,
         before, {gaps}):
    def launch({values}):
        view, context, context_pointer, config, parameters = memory.parts
        fill(view, 0, before, stream(index), {items})
        get_context(context_pointer)
        if context.value == wanted:
            code = launch_kernel(config, handle, parameters, None)
        else:
            code = in_context(config, parameters)
        if code:
            raise failure(code, "Launching " + name)
    return launch
"""


@functools.cache
def _generated(gaps: tuple[bool, ...]) -> Callable[..., Callable[..., None]]:
    """`gaps` tells whether fixed bytes come before each late value, and after the last."""
    items = [name for i, gap in enumerate(gaps) for name in (*[f"gap{i}"] * gap, f"value{i}")]
    scope: dict[str, Any] = {"failure": driver.failure}
    source = _LAUNCH.format(
        gaps=", ".join(f"gap{i}" for i in range(len(gaps))),
        values=", ".join(f"value{i}" for i in range(len(gaps) - 1)),
        items=", ".join(items[:-1]),
    )
    exec(source, scope)
    make: Callable[..., Callable[..., None]] = scope["make"]
    return make
