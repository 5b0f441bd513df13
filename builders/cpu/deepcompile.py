"""DeepCompile's runtime on the CPU."""

from opbuild.builders.portable import deepcompile


class DeepCompileBuilder(deepcompile.DeepCompileBuilder):
    """The `torch.ops.dc` ops. Collectives go through gloo, and offloaded tensors to files."""

    NAME = "deepcompile"
