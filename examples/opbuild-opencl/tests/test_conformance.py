"""opbuild's conformance kit, one test a check."""

from opbuild.testing import AcceleratorConformance


class TestOpenCL(AcceleratorConformance):
    accelerator = "opencl"
