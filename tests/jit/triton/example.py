"""A small Triton op, written to a folder as its author would."""

from opbuild import TritonKernel, TritonOpBuilder

KERNELS = """\
import triton
import triton.language as tl

from .helpers import shift


@triton.jit
def scale(x, count, out, by, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, shift(tl.load(x + at, at < count) * by), at < count)
"""
HELPERS = """\
import triton

OFFSET = 1


@triton.jit
def shift(x):
    return x + 1
"""


def write(folder):
    folder.mkdir(exist_ok=True)
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "helpers.py").write_text(HELPERS)
    return folder


class ScaleBuilder(TritonOpBuilder):
    NAME = "scale"

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def sources(self):
        return [f"{self.folder}/kernels.py"]

    def variants_for(self, arch):
        return [{"dtype": "fp32"}]

    def declare(self, dtype):
        signature = {"x": f"*{dtype}:16", "out": f"*{dtype}", "count": "i32:4", "by": "fp32"}
        return TritonKernel("scale", signature, {"BLOCK": 256}, {"num_warps": 2})
