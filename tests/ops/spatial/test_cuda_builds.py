"""The CUDA sources compile without a GPU."""

from opbuild.builders.cuda.spatial_inference import SpatialInferenceBuilder


def test_a_bundle_for_other_gpus_leaves_the_hopper_gemms_out(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;8.9")
    assert SpatialInferenceBuilder().parts() == []
