"""The memory-bound kernels compile for every GPU, and their launches fit it. None is needed."""

from types import SimpleNamespace

import pytest
import torch

from opbuild.builders.cuda.diffusion_transformer import DiffusionTransformerBuilder
from opbuild.builders.cuda.inference import InferenceBuilder
from opbuild.builders.cuda.spatial_inference import SpatialInferenceBuilder
from opbuild.builders.cuda.workspace import WorkspaceBuilder
from opbuild.errors import InputError
from opbuild.ops.gpu import gpu_of
from tests.cuda import fake_driver
from tests.ops.spatial.exact import Draw

# The code differs by dtype and by GPU, but never by the two together.
GPUS = {
    "8.0": torch.bfloat16,
    "8.9": torch.float32,
    "9.0a": torch.float16,
    "10.0": torch.bfloat16,
    "12.0": torch.float16,
}


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    major, minor = map(int, request.param.rstrip("a").split("."))
    facts = SimpleNamespace(major=major, minor=minor, multi_processor_count=100)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", request.param)
    monkeypatch.setenv("OPBUILD_NO_HOPPER", "1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    gpu_of.cache_clear()
    with fake_driver.recording((major, minor)) as launches:
        yield SimpleNamespace(launches=launches, draw=Draw("cpu", GPUS[request.param]), major=major)
    gpu_of.cache_clear()


def assert_launched(gpu, *names):
    launched = [launch.name for launch in gpu.launches]
    assert len(launched) == len(names), launched
    assert all(name in symbol for name, symbol in zip(names, launched, strict=True)), launched
    gpu.launches.clear()


def test_spatial_kernels(gpu):
    op, draw = SpatialInferenceBuilder().bind(), gpu.draw
    op.group_norm(draw(2, 320, 16, 16), 32, shift=draw(2, 320), silu=True)
    assert gpu.major >= 9 or not gpu.launches[0].attributes
    op.group_norm(draw(1, 32, 256, 256), 4)
    op.group_norm(draw(1, 9, 5, 5), 3)
    assert_launched(gpu, "group_norm_kernel", "_sums", "_apply", "group_norm_kernel")
    op.add_layer_norm(draw(7, 320), draw(7, 320), draw(320))
    op.layer_norm(draw(7, 33))
    assert_launched(gpu, "layer_norm_kernel", "any_layer_norm_kernel")
    for width in (16, 3):
        op.activation(draw(4, width), "silu")
        op.bias_add(draw(4, width), draw(width))
        op.upsample_nearest(draw(1, width, 2, 3))
        op.timestep_embedding(draw(2), 2 * width)
        assert_launched(gpu, "Activate", "BiasAdd", "Upsample", "Waves")


def test_transformer_kernels_take_the_layers_of_a_call_together(gpu):
    op, draw = DiffusionTransformerBuilder().bind(), gpu.draw
    streams, rotary = [draw(2, 30, 3072), draw(2, 5, 3072)], torch.zeros(30, 64, 2)
    op.norms([op.Norm(x, x[:, :1], x[:1].float()) for x in streams] + [op.Norm(draw(1, 1, 6144))])
    assert_launched(gpu, "modulate_kernel", "modulate_kernel")
    turned = [op.Linear(x, norm=draw(128), rotary=rotary[: x.shape[1]]) for x in streams]
    op.linears(2 * turned + [op.Linear(x, gate=x[:, :1], residual=x) for x in streams])
    assert_launched(gpu, "rms_rotary_kernel", "pointwise_kernel")


def test_cache_and_inference_kernels(gpu):
    workspace, op, draw = WorkspaceBuilder().bind().kernels, InferenceBuilder().bind(), gpu.draw
    for size in (64, 6):
        block, new = draw(2, 2, 3, 9, size), draw(2, 3, 4, size).contiguous()
        workspace.append(block, new, new, 4, None)
        op.split_heads(*[draw(2, 4, 3 * size)] * 3, 3, pad_to=8)
        qkv, places = draw(2, 9, 4, size).contiguous(), torch.zeros(2, 4, dtype=torch.int64)
        op.kernels.rotate_append(qkv, new, block, 0, places[0, 0], places, size, False, 1e4)
        op.dequantize(torch.zeros(5, size, dtype=torch.int8), draw(size))
        assert_launched(gpu, "copy_rows", "copy_rows", "rotate_tokens", "scale_columns")
    # The operators that traced graphs call have no front to check for them.
    with pytest.raises(InputError, match="its KV cache holds 9"):
        workspace.append(block, new, new, 10, None)
    with pytest.raises(InputError, match="match its destination"):
        workspace.append(block, new, new.double(), 4, None)
    with pytest.raises(InputError, match="do not match"):
        op.kernels.rotate_append(qkv, new[:1], block, 4, None, None, 0, False, 1e4)
    assert_launched(gpu)
