"""Every tile of the Hopper convolution, and cuDNN's path beside it."""

import pytest
import torch

import opbuild
from opbuild.jit import pool
from tests.ops.spatial.exact import DTYPES
from tests.ops.video.cases import EPSILON, assert_exact, check, draw_call, expected

pytestmark = pytest.mark.gpu

OUTPUTS = (24, 96, 128, 152, 192, 256, 384)


@pytest.fixture
def op(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    return opbuild.load_op("video", device="cuda")


def epsilon(dtype):
    return EPSILON[torch.float16 if dtype == torch.float32 else dtype]  # TF32 has its 10 bits.


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tile(op, dtype):
    pool.run_all(lambda job: job(), op.build_jobs(dtype, torch.device("cuda", 0), OUTPUTS))
    for seed in range(12 * len(OUTPUTS)):
        outputs = [OUTPUTS[seed % len(OUTPUTS)]]
        check(op, draw_call(seed, dtype, "cuda", outputs, (3, 16, 40, 96), size=20), epsilon(dtype))


@pytest.mark.parametrize("outputs", [96, 384])
def test_blocks_that_take_many_tiles_in_turn(op, outputs):
    for seed in range(8):
        call = draw_call(seed, torch.bfloat16, "cuda", [outputs], [40], size=200)
        check(op, call)
        torch.testing.assert_close(op.conv3d(**call), op.conv3d(**call), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_path_of_other_gpus(op, dtype, monkeypatch):
    monkeypatch.setenv("OPBUILD_NO_HOPPER", "1")
    for seed in range(20):
        check(op, draw_call(seed, dtype, "cuda", outputs=(8, 96)), epsilon(dtype))


def test_tf32_is_rounded_and_not_cut(op):
    x = torch.rand(1, 64, 1, 16, 32, device="cuda") + 1
    weight = torch.rand(96, 64, 1, 3, 3, device="cuda") + 1
    assert abs((op.conv3d(x, weight)[0] / expected(x, weight)[0]).mean() - 1) < 5e-5


def test_a_graph_replays_with_new_values(op):
    x = torch.randn(1, 32, 2, 20, 40, device="cuda").bfloat16()
    call = {"x": x, "weight": torch.randn(96, 32, 3, 3, 3).to(x), "gamma": torch.randn(32).to(x)}
    op.conv3d(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = op.conv3d(**call)
    for tensor in call.values():
        tensor.normal_()
    graph.replay()
    for out, wanted in zip(results, expected(**call), strict=True):
        assert_exact(out, wanted)


def test_more_than_two_billion_elements(op):
    x = torch.randn(1, 6, 1024, 4096, 96, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)
    weight, gamma = torch.randn(96, 96, 3, 3, 3).to(x) / 50, torch.randn(96).to(x)
    ends = x[:, :, -3:, -9:, -9:]
    out = op.conv3d(x, weight, residual=x)[0][:, :, -1:, -8:, -8:].clone()
    torch.testing.assert_close(out, op.conv3d(ends, weight, residual=ends)[0][:, :, -1:, 1:, 1:])
    torch.testing.assert_close(op.rms_norm(x, gamma)[:, :, -3:, -9:, -9:], op.rms_norm(ends, gamma))
