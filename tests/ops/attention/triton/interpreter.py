"""Runs attention's real dispatch and Triton kernels on the CPU, in Triton's interpreter.

Triton chooses between compiling and interpreting when it is imported, so this runs in a
process of its own that has TRITON_INTERPRET=1.
"""

import ctypes
import dataclasses
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from opbuild.ops.attention import Attention
from opbuild.ops.attention.triton.dispatch import TritonKernels
from opbuild.ops.attention.triton.kernels import entries
from opbuild.ops.attention.triton.variants import MASK_DTYPES, declare
from opbuild.ops.gpu import Gpu
from tests.ops.attention import harness

POINTEES = {name: dtype for dtype, name in MASK_DTYPES.items()} | {
    "u8": torch.uint8,
    "i32": torch.int32,
}
SCALARS = {
    "i32": (np.int32, tl.int32),
    "u32": (np.uint32, tl.uint32),
    "i64": (np.int64, tl.int64),
    "fp32": (np.float32, tl.float32),
}
NOWHERE = torch.empty(16)


def typed(value, kind):
    """A value of its declared type. The interpreter alone would type an integer by its size."""
    if kind.startswith("*"):
        memory = (ctypes.c_char * 8).from_address(value or NOWHERE.data_ptr())
        return torch.frombuffer(memory, dtype=POINTEES[kind[1:]])
    ours, tritons = SCALARS[kind]
    return tl.tensor(TensorHandle(np.array([value], ours), tritons), tritons)


class Interpreted:
    """Stands in for a compiled kernel, and holds each launch to what its variant declares."""

    def __init__(self, function, signature, constants, options):
        self.function = getattr(entries, function)
        self.signature, self.constants = signature, constants
        if "DEPENDENT" in constants:  # The interpreter has no PTX, and runs one kernel at a time.
            constants["DEPENDENT"] = 0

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
                arguments[name] = typed(value, kind)
            self.function[grid](**arguments)

        return SimpleNamespace(unchecked=launch)


def interpreted_attention(capability=90, multiprocessors=132):
    back_end = TritonKernels(
        lambda capability, variant: Interpreted(*declare(variant)),
        lambda device: Gpu(capability, multiprocessors),
    )
    return Attention("interpreter", back_end)


def spread_out(tensor, dimension):
    """A copy in which one dimension's steps reach past 2^31 elements. Untouched pages are free."""
    strides = [4096, 1024, 64, 1]
    strides[dimension] = 2**30
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


def mend_loop_bounds():
    """Triton 3.6 reads a bound as int() of an array of one element, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def accept_any_precision():
    """The interpreter multiplies in float32 whatever it is told, but refuses some names."""
    builder = interpreter.interpreter_builder
    names = (*builder.options.allowed_dot_input_precisions, "bf16x6")
    builder.options = dataclasses.replace(builder.options, allowed_dot_input_precisions=names)


def patch_once_a_launch():
    """The interpreter patches all of Triton's language again at each call of a device function."""
    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            return patch(function)

    def afresh(*arguments, **named):
        done.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once, afresh


def main(path):
    """Replace a file's {name: (call, capability, far dimension)} by {name: (kernel, result)}.

    For a `Case`, those are the kernels of both directions, and the results with their gradients.
    """
    results = {}
    for name, (call, capability, far) in torch.load(path, weights_only=False).items():
        op = interpreted_attention(capability)
        if isinstance(call, harness.Case):
            got = harness.results(partial(harness.call, op), call)
            results[name] = " ".join(plan.kernel.name for plan in op._plans.values()), got
            continue
        if far is not None:
            call = [spread_out(x, far) if isinstance(x, torch.Tensor) else x for x in call]
        results[name] = op.kernel_name(*call), op.attention(*call)
    torch.save(results, path)


if __name__ == "__main__":
    mend_loop_bounds()
    accept_any_precision()
    patch_once_a_launch()
    main(sys.argv[1])
