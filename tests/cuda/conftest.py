import pytest

from opbuild import NVRTCOpBuilder


class SampleBuilder(NVRTCOpBuilder):
    NAME = "sample_kernels"

    def sources(self):
        return ["kernels.cu"]

    def cuda_archs(self):
        return ["8.0+PTX", "9.0"]

    def instances(self):
        return ["fill<__half, 2>"]


@pytest.fixture(scope="session")
def kernels(nvrtc):
    return SampleBuilder().load()
