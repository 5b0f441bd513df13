"""A stand-in for NVIDIA's driver, so that launches can be planned and made without a GPU.

It refuses what the real one would: a launch without a context, too much static shared memory.
CPU tensors pass for a GPU's.
"""

import contextlib
import ctypes
import io
import math
import struct
import threading
from typing import NamedTuple
from unittest import mock

from elftools.elf.elffile import ELFFile

from opbuild.cuda import cubin, kernel, tensor_map

# What a block may opt into, from the CUDA programming guide.
SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
STREAM = 77
_MAX_THREADS, _PARAMETER = 0x05, 0x17  # EIATTR_*
_functions = [None]  # By handle. Kernels that are already loaded keep theirs between recordings.


class Launched(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    shared: int
    stream: int
    attributes: dict
    parameters: list
    """The bytes of each."""


class _Function(NamedTuple):
    name: str
    most_threads: int
    static_shared: int
    sizes: list


def _read_function(image, name, capability):
    elf = ELFFile(io.BytesIO(image))
    sections = {section.name: section for section in elf.iter_sections()}
    if f".text.{name}" not in sections:
        return None
    info, at, threads, sizes = sections[f".nv.info.{name}"].data(), 0, 1024, {}
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        value = info[at + 4 : at + 4 + length] if form == 4 else b""
        at += 4 + len(value)
        if attribute == _MAX_THREADS:
            threads = math.prod(struct.unpack("<3I", value))
        elif attribute == _PARAMETER:
            _, ordinal, _, packed = struct.unpack("<IHHI", value)
            sizes[ordinal] = packed >> 18
    shared = sections.get(f".nv.shared.{name}")
    # From 9.0 on, the section counts the KiB that the system reserves.
    static = max(0, shared["sh_size"] - 1024 * (capability >= (9, 0))) if shared else 0
    return _Function(name, threads, static, [sizes[i] for i in sorted(sizes)])


class Driver:
    def __init__(self, capability):
        self.capability, self.launches, self.failure = capability, [], 0
        self._images, self._thread = [None], threading.local()

    def __getattr__(self, name):
        """Each function returns its status, or None for success."""
        function = object.__getattribute__(self, f"_{name}")
        return lambda *arguments: function(*(getattr(a, "_obj", a) for a in arguments)) or 0

    def _cuInit(self, flags):
        pass

    def _cuDriverGetVersion(self, out):
        out.value = 13000

    def _cuGetErrorString(self, code, out):
        out.value = b"the stand-in refused"

    def _cuDeviceGet(self, out, index):
        out.value = index

    def _cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = self.capability
        out.value = {75: major, 76: minor, 97: 1024 * SHARED_KIB[major, minor]}[attribute]

    def _cuDevicePrimaryCtxRetain(self, out, device):
        out.value = 100 + device.value

    def _cuCtxGetCurrent(self, out):
        out.value = getattr(self._thread, "context", None)

    def _cuCtxPushCurrent_v2(self, context):
        self._thread.context = context.value

    def _cuCtxPopCurrent_v2(self, out):
        self._thread.context = None

    def _cuModuleLoadData(self, out, image):
        out.value = len(self._images)
        self._images.append(image)

    def _cuModuleGetFunction(self, out, module, name):
        function = _read_function(self._images[module.value], name.decode(), self.capability)
        out.value = len(_functions)
        _functions.append(function)
        return function is None or function.static_shared > 48 * 1024

    def _cuFuncGetAttribute(self, out, attribute, handle):
        function = _functions[handle.value]
        out.value = {0: function.most_threads, 1: function.static_shared}[attribute]

    def _cuFuncSetAttribute(self, handle, attribute, value):
        pass

    def _cuTensorMapEncodeTiled(self, memory, dtype, rank, address, sizes, *more):
        start = -ctypes.addressof(memory) % 128
        struct.pack_into(f"<Q8x{rank}Q", memory, start, address.value, *sizes)

    def _cuLaunchKernelEx(self, config, handle, parameters, extra):
        if self.failure or not getattr(self._thread, "context", None):
            return self.failure or 201
        function = _functions[ctypes.cast(handle, ctypes.c_void_p).value]
        *sizes, stream, address, count = struct.unpack_from("<7I4xQQI", config)
        listed = struct.iter_unpack("<I4x3I52x", ctypes.string_at(address, 72 * count))
        attributes = {key: tuple(value) for key, *value in listed}
        values = [ctypes.string_at(*pair) for pair in zip(parameters, function.sizes, strict=True)]
        grid, block = tuple(sizes[:3]), tuple(sizes[3:6])
        self.launches.append(
            Launched(function.name, grid, block, sizes[6], stream, attributes, values)
        )


def _forget():
    cubin._modules.clear()
    for cached in (cubin._device, cubin.capability, cubin.primary_context, cubin.load_function):
        cached.cache_clear()
    tensor_map._require_plain_address.cache_clear()


@contextlib.contextmanager
def driving(capability=(9, 0)):
    driver = Driver(capability)
    # A kernel remembers what it loaded by device, and cuda:0 is another GPU in each recording.
    on = mock.patch.object(kernel.Kernel, "_on", kernel.Kernel._load)
    with (
        on,
        mock.patch("opbuild.cuda.driver.library", lambda: driver),
        mock.patch("opbuild._torch.current_raw_stream", lambda index: STREAM),
        mock.patch("opbuild.cuda.parameters.is_on", lambda tensor, index: not tensor.is_meta),
        mock.patch.object(kernel, "is_gpu", lambda device: device.type != "meta"),
        mock.patch("torch.cuda.current_device", lambda: 0),
    ):
        _forget()
        try:
            yield driver
        finally:
            _forget()


@contextlib.contextmanager
def recording(capability=(9, 0)):
    """Gives the list of the launches that are made meanwhile."""
    with driving(capability) as driver:
        yield driver.launches
