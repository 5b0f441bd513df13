"""The one launcher, for kernels from NVRTC and from Triton: a call of the driver through ctypes.

All that is known beforehand is packed once. A launch fills in the rest with one `struct` call.
"""

from __future__ import annotations

import ctypes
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
        layout, end = "<32sQ", 0
        template: list[object] = [before, None]
        for offset, form in (*late, (self.size, "")):
            gap = after + fixed[end:offset]
            layout += f"{len(gap)}s{form}"
            template += [gap, None]
            after, end = b"", offset + struct.calcsize(form)
        template.pop()
        fill, memory, stream = (
            struct.Struct(layout).pack_into,
            self._memory,
            _torch.current_raw_stream,
        )
        library, index = driver.library(), function.index
        get_context, launch_kernel = library.cuCtxGetCurrent, library.cuLaunchKernelEx
        wanted, handle = cubin.primary_context(index).value, function.handle

        def launch(*values: object) -> None:
            view, context, context_pointer, config, parameters = memory.parts
            items = template.copy()
            items[1], items[3::2] = stream(index), values
            fill(view, 0, *items)
            get_context(context_pointer)
            if context.value == wanted:
                code = launch_kernel(config, handle, parameters, None)
            else:
                with cubin.current(index):
                    code = launch_kernel(config, handle, parameters, None)
            if code:
                raise driver.failure(code, f"Launching {name}")

        return launch
