"""The process's OpenCL device, and moving host tensors to and from it."""

from __future__ import annotations

import functools
import os
from typing import Any

import pyopencl as cl
import torch

from opbuild.errors import AcceleratorError


@functools.cache
def queue() -> cl.CommandQueue:
    """Return the one in-order queue. The device starts on the first call."""
    # Otherwise PoCL compiles a cached binary again at launch, for the size of that grid.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    try:
        device = cl.choose_devices(interactive=False)[0]
    except (cl.Error, RuntimeError) as error:
        raise AcceleratorError(
            f"No OpenCL device can be used: {error}\n"
            "  Install a driver (Debian's pocl-opencl-icd runs on any CPU), and check PYOPENCL_CTX."
        ) from error
    return cl.CommandQueue(cl.Context([device]))


def memory_of(tensor: torch.Tensor) -> Any:
    """Return a view of the bytes from a tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy()


def upload(tensor: torch.Tensor) -> cl.Buffer:
    """Copy a tensor to the device, keeping its strides."""
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(queue().context, flags, hostbuf=memory_of(tensor))
