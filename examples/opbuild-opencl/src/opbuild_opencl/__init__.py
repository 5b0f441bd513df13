"""An OpenCL accelerator for opbuild. Tensors stay on the host, and kernels get copies."""

from opbuild import Accelerator

__all__ = ["OpenCLAccelerator"]


class OpenCLAccelerator(Accelerator):
    """The OpenCL device that ``PYOPENCL_CTX`` names, or else the first."""

    name = "opencl"
    device_type = "cpu"
    priority = -1  # Used only when named: having an OpenCL driver does not mean wanting it.

    def is_available(self) -> bool:
        """Tell whether an OpenCL driver is installed, without starting its devices."""
        import pyopencl as cl  # Here, because automatic selection imports every plugin.

        try:
            return bool(cl.get_platforms())
        except cl.Error:
            return False

    def unavailable_reason(self) -> str:
        """Say what to install."""
        return "no OpenCL driver was found (Debian's pocl-opencl-icd runs on any CPU)"

    def op_builder_dir(self) -> str:
        """Return the package that holds the builders."""
        return "opbuild_opencl.builders"
