"""DeepCompile's runtime on CUDA."""

from opbuild.builders.portable import deepcompile


class DeepCompileBuilder(deepcompile.DeepCompileBuilder):
    """The `torch.ops.dc` ops. They reach streams and NCCL through torch, so no nvcc is needed."""

    NAME = "deepcompile"
