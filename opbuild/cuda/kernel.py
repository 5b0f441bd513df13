"""A `__global__` function as Python calls it: `kernel[grid, block](x, out, 2.0, n)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opbuild import _torch
from opbuild.cuda import cubin, quick_check
from opbuild.cuda.geometry import Geometry, Sizes, geometry_of
from opbuild.cuda.launch import Frame
from opbuild.cuda.parameters import Packed, Parameters, tensors_in
from opbuild.errors import InputError, UnsupportedError

_SHAPES_KEPT = 1024


class Entry(NamedTuple):
    """A kernel in the code for one kind of GPU."""

    image: bytes
    capability: tuple[int, int]
    """What the code was compiled for. A later GPU may run it."""
    symbol: str
    parameters: Parameters
    waits: bool
    """Whether it can wait for the kernel ahead of it. If not, an early start would be a race."""


class _Loaded:
    """A kernel on one device."""

    def __init__(self, entry: Entry, index: int) -> None:
        self.entry = entry
        self.function = cubin.load_function(entry.image, entry.symbol, index)
        self.frame = Frame([kind["size"] for _, kind in entry.parameters])
        self.quick_check = functools.cache(
            functools.partial(quick_check.QuickCheck, entry.parameters, index)
        )

    def launcher(
        self, name: str, geometry: Geometry, fixed: bytes, late: Sequence[tuple[int, str]]
    ) -> Callable[..., None]:
        if geometry.dependent and not self.entry.waits:
            geometry = geometry._replace(dependent=False)
        if geometry.cluster != (1, 1, 1) and self.entry.capability < (9, 0):
            raise UnsupportedError(
                "{}: clusters need code for 9.0 or later, and this is for {}.{}. Launch it "
                "without, or build it for such a GPU.".format(name, *self.entry.capability)
            )
        return self.frame.launcher(name, self.function, geometry, fixed, late)


class Kernel:
    """Launches on torch's current stream, on the device of its tensors."""

    def __init__(self, name: str, entry_for: Callable[[tuple[int, int]], Entry]) -> None:
        self.name = name
        self._entry_for = entry_for
        self._loaded: dict[int, _Loaded] = {}
        self._shapes: dict[Any, Configured] = {}

    def __repr__(self) -> str:
        return f"<CUDA kernel {self.name}>"

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise InputError(f"{self.name} needs a grid and a block: write kernel[grid, block](...).")

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., None]:
        """`[grid, block]` or `[grid, block, bytes of dynamic shared memory]`."""
        try:
            return self._shapes[shape].call
        except (KeyError, TypeError):
            pass
        if not isinstance(shape, tuple) or len(shape) not in (2, 3):
            raise InputError(
                f"{self.name}[{shape!r}]: write [grid, block] or [grid, block, shared_bytes]."
            )
        shape = tuple(tuple(sizes) if isinstance(sizes, list) else sizes for sizes in shape)
        configured = Configured(self, geometry_of(self.name, *shape), strided=False)
        if len(self._shapes) >= _SHAPES_KEPT:
            self._shapes.clear()
        return self._shapes.setdefault(shape, configured).call

    def configure(
        self,
        grid: Sizes,
        block: Sizes,
        shared: int = 0,
        *,
        cluster: Sizes = 1,
        dependent: bool = False,
        cooperative: bool = False,
        strided: bool = False,
    ) -> Configured:
        """`kernel[grid, block]` with every option. Keep the result: calling it is the cheap part.

        `dependent` lets the kernel start before the one ahead of it has ended, from compute
        capability 9.0 on. `cooperative` allows a barrier over the grid. `strided` lets tensors
        pass that are not contiguous.
        """
        geometry = geometry_of(self.name, grid, block, shared, cluster, dependent, cooperative)
        return Configured(self, geometry, strided)

    def capability(self, device: torch.device) -> tuple[int, int]:
        """What the code that runs on a device was compiled for."""
        return self._on(_index_of(self.name, device)).entry.capability

    def _on(self, index: int) -> _Loaded:
        if index not in self._loaded:
            self._loaded[index] = self._load(index)
        return self._loaded[index]

    def _load(self, index: int) -> _Loaded:
        return _Loaded(self._entry_for(cubin.capability(index)), index)


class Configured:
    """A kernel with the shape of its launch."""

    __slots__ = ("_geometry", "_kernel", "_strided", "call")

    def __init__(self, kernel: Kernel, geometry: Geometry, strided: bool) -> None:
        self._kernel, self._geometry, self._strided = kernel, geometry, strided
        self.call: Callable[..., None] = self._first_call

    def __call__(self, *arguments: object) -> None:
        self.call(*arguments)

    def bind(self, device: torch.device, *arguments: object) -> Callable[..., None]:
        """For the built-in ops: a function of the arguments that are LATE, which checks nothing.

        It takes them in the order of their declaration, and addresses in place of tensors.
        """
        loaded = self._kernel._on(_index_of(self._kernel.name, device))
        launch = self._packed(loaded, arguments, strided=True)[0]
        launch.__dict__["holds"] = list(tensors_in(arguments))
        return launch

    def _packed(
        self, loaded: _Loaded, arguments: Sequence[object], strided: bool
    ) -> tuple[Callable[..., None], Packed]:
        name, index = self._kernel.name, loaded.function.device
        packed = Packed(name, loaded.entry.parameters, loaded.frame, arguments, index, strided)
        return loaded.launcher(name, self._geometry, bytes(packed.fixed), packed.late), packed

    def _first_call(self, *arguments: object) -> None:
        """Once a call has passed the full check, put a quick one before that."""
        if self.call != self._first_call:  # The caller has kept this method.
            self.call(*arguments)
            return
        self._checked(*arguments)
        loaded = self._kernel._on(_device_of(arguments))
        if not quick_check.takes(loaded.entry.parameters):
            self.call = self._checked
            return
        nulls = tuple(i for i, argument in enumerate(arguments) if argument is None)
        quick = loaded.quick_check(self._strided, nulls)
        zeros = bytes(loaded.frame.size)
        launch = loaded.launcher(self._kernel.name, self._geometry, zeros, quick.late)
        self.call = quick.around(launch, self._checked, arguments)

    def _checked(self, *arguments: object) -> None:
        loaded = self._kernel._on(_device_of(arguments))
        launch, packed = self._packed(loaded, arguments, self._strided)
        launch()
        _torch.increment_version(tuple(packed.written))


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _index_of(name: str, device: torch.device) -> int:
    if not is_gpu(device):
        raise InputError(
            f"{name} runs on a GPU, and its tensors are on {device}. Move them with .to('cuda'), "
            "or load the op for their device."
        )
    return torch.cuda.current_device() if device.index is None else device.index


def _device_of(arguments: Sequence[object]) -> int:
    on_gpus = (tensor.get_device() for tensor in tensors_in(arguments) if tensor.is_cuda)
    index = next(on_gpus, None)
    return torch.cuda.current_device() if index is None else index
