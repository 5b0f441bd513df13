"""The CUDA sources compile without a GPU."""

import pytest
import torch

from opbuild.builders.cuda.spatial_inference import SpatialInferenceBuilder
from opbuild.ops.spatial.native import VARIANTS


@pytest.mark.usefixtures("nvcc")
def test_the_hopper_gemms_compile_and_every_tile_links(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    (gemms,) = SpatialInferenceBuilder().parts()
    assert callable(gemms.kernels(**VARIANTS[torch.float16]).gemm)


def test_a_bundle_for_other_gpus_leaves_the_hopper_gemms_out(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;8.9")
    assert SpatialInferenceBuilder().parts() == []
