"""The CUDA kernels compile for every GPU, and their launches fit it. None is needed."""

import itertools

import pytest
import torch

from opbuild.builders.cuda.video import VideoBuilder
from opbuild.ops.video.hopper import tiles
from tests.ops.test_cuda_launches import assert_launched, gpu  # noqa: F401


def test_any_gpu_has_a_pass_on_either_side_of_cudnn(gpu):  # noqa: F811
    op, draw = VideoBuilder().bind(), gpu.draw
    x, gamma = draw(2, 16, 2, 5, 7), draw(16)
    op.conv3d(x, draw(16, 16, 3, 3, 3), gamma, history=x, gamma=gamma, residual=x)
    assert_launched(gpu, "stage_kernel", "stage_kernel")


@pytest.mark.parametrize("gpu", ["9.0a"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "outputs"),
    [(torch.float16, 8), (torch.bfloat16, 96), (torch.float32, 160), (torch.bfloat16, 256)],
)
def test_hopper_does_a_layer_and_the_next_norm_at_once(gpu, dtype, outputs, monkeypatch):  # noqa: F811
    monkeypatch.delenv("OPBUILD_NO_HOPPER")
    op, x = VideoBuilder().bind(), torch.zeros(2, 16, 2, 5, 7, dtype=dtype)
    weight, gamma = x.new_zeros(outputs, 16, 3, 3, 3), x.new_zeros(outputs)
    assert op.norms_in_epilogue(weight)
    op.conv3d(x, weight, gamma, history=x, next_gamma=gamma)
    assert_launched(gpu, "pack_kernel", "conv_kernel")


def test_a_tile_follows_from_the_outputs_and_holds_them_all_if_any_can():
    sizes = itertools.product([1, 4, 16], [1, 60, 480], [3, 104, 832])
    for outputs, size in itertools.product(range(8, 1200, 8), sizes):
        tile = tiles.choose(outputs, *size, processors=132)
        assert tile in tiles.tiles_for(outputs)
        assert tile.outputs >= outputs or outputs > tiles.WIDEST
