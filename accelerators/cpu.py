"""The CPU back end. Its device behaviour is the default for host tensors."""

from __future__ import annotations

from opbuild.plugin.accelerator import Accelerator

__all__ = ["CpuAccelerator"]


class CpuAccelerator(Accelerator):
    """The host's cores, with C++ kernels."""

    name = "cpu"
    device_type = "cpu"
    priority = 0

    def op_builder_dir(self) -> str:
        """Return the package of the C++ builders."""
        return "opbuild.builders.cpu"
