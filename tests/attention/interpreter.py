"""Runs attention's real dispatch and Triton kernels on the CPU, in Triton's interpreter.

Triton chooses between compiling and interpreting when it is imported, so import this only in a
process of its own that has TRITON_INTERPRET=1.
"""

import ctypes
from types import SimpleNamespace

import torch

from opbuild.ops.attention import Attention
from opbuild.ops.attention.gpu import Gpu
from opbuild.ops.attention.triton import kernels
from opbuild.ops.attention.triton.dispatch import TritonKernels
from opbuild.ops.attention.triton.variants import MASK_DTYPES, declare_attend, declare_combine

POINTEES = {name: dtype for dtype, name in MASK_DTYPES.items()} | {"u8": torch.uint8}
NOWHERE = torch.empty(16)


def pointer(address, dtype):
    memory = (ctypes.c_char * 8).from_address(address or NOWHERE.data_ptr())
    return torch.frombuffer(memory, dtype=dtype)


class Interpreted:
    """Stands in for a compiled kernel, and holds each launch to what its variant declares."""

    def __init__(self, function, signature, constants, options):
        self.function = getattr(kernels, function)
        self.signature, self.constants = signature, constants

    def prepare(self, device, grid, **scalars):
        pointers = [n for n in self.function.arg_names if self.signature.get(n, "")[:1] == "*"]

        def launch(*addresses):
            arguments = dict(self.constants)
            for name, value in [*zip(pointers, addresses, strict=True), *scalars.items()]:
                if name in self.constants:
                    assert value == self.constants[name], name
                    continue
                kind, _, multiple = self.signature[name].partition(":")
                assert value % int(multiple) == 0 if multiple else True, name
                assert kind != "i32" or value < 2**31, name
                arguments[name] = pointer(value, POINTEES[kind[1:]]) if name in pointers else value
            self.function[grid](**arguments)

        return SimpleNamespace(unchecked=launch)


def interpreted_attention(capability=90, multiprocessors=132):
    back_end = TritonKernels(
        lambda capability, variant: Interpreted(**declare_attend(variant)),
        lambda capability, dtype: Interpreted(**declare_combine(dtype)),
        lambda device: Gpu(capability, multiprocessors),
    )
    return Attention("interpreter", back_end)
