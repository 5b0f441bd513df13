"""The Hopper GEMM: its plans, its launches on a stand-in for the driver, and its results."""

import math
import random

import pytest
import torch

import opbuild
from opbuild.builders.cuda._hopper_gemm import HopperGemmBuilder, ReshapeBuilder
from opbuild.ops.gpu import HOPPER, Gpu
from opbuild.ops.spatial import SpatialInference
from opbuild.ops.spatial.hopper import gemm
from opbuild.ops.spatial.hopper.kernels import HopperGemms
from opbuild.ops.spatial.hopper.plan import BUILDS, Plan, Problem, candidates, plan
from tests.cuda.fake_driver import recording
from tests.ops.spatial.exact import Draw
from tests.ops.spatial.test_gemm import CONVOLUTIONS, check_conv, check_linear, check_linears

CASES = {
    "residual": lambda *a: check_linear(*a, (700,), 1096, 352, residual=True),
    "geglu": lambda *a: check_linear(*a, (300,), 200, 704, "geglu"),
    "gelu": lambda *a: check_linear(*a, (77,), 136, 320, "gelu"),
    "three layers": lambda *a: check_linears(*a, (200,), 520, (3840, 3840, 64)),
    "many layers": lambda *a: check_linears(*a, (154,), 128, (320, 160, 640) * 3),
    "convolution": lambda *a: check_conv(*a, (3, 72, 23, 12), 288, residual=True),
    "small images": lambda *a: check_conv(*a, (5, 128, 4, 6), 96, shortcut=(136, 72)),
    "strided": lambda *a: check_conv(*a, (1, 64, 9, 600), 64, stride=2, padding=(0, 1)),
    "folded": lambda *a: check_conv(*a, (2, 72, 21, 18), 96, upsample=True, residual=True),
}


def test_every_gemm_has_a_plan_within_the_limits_of_the_hardware():
    rng = random.Random(0)
    for _ in range(300):
        layers = rng.choice([1, 1, 3, 24])
        problem = Problem(
            *(rng.randint(1, 9), rng.randint(1, 130), rng.randint(1, 700)),
            outputs=32 * layers * rng.randint(1, 40),
            steps=rng.randint(1, 400),
            stride=rng.choice([1, 2]),
            activation=rng.choice([None, "geglu", "gelu"]) if layers == 1 else None,
            upsampled=rng.random() < 0.2,
            layers=layers,
            boundary=0 if layers == 1 else 32 * rng.randint(1, 10),
        )
        processors = rng.choice([16, 114, 132])
        plans = [each for _, each in candidates(problem, processors)]
        assert plan(problem, processors) in plans
        for each in plans:
            tile, box = each.tile, (each.box_images, each.box_height, each.box_width)
            assert 0 < math.prod(box) <= tile.pixels
            assert max(box[1:]) * problem.stride <= 256
            assert problem.boundary % tile.outputs == 0
            assert any(built == tile and most >= layers for built, most in BUILDS)
            assert each.splits == 1 or not (problem.activation or problem.upsampled)


@pytest.fixture
def unplugged(monkeypatch):
    """The op on CPU tensors, with every kernel built, and the launches that it makes."""
    monkeypatch.setattr(gemm, "gpu_of", lambda device: Gpu(HOPPER, 132))
    builds = HopperGemmBuilder().kernels, ReshapeBuilder().kernels
    kernels = HopperGemms(*builds, lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3))
    for job in kernels.build_jobs(torch.float16):
        job()
    assert kernels.build_jobs(torch.float16) == []
    with recording() as launches:
        yield SpatialInference("cuda", kernels), launches


def test_every_tiling_compiles_and_fits_in_shared_memory(unplugged, monkeypatch):
    op, launches = unplugged
    x, weight = torch.zeros(300, 64).half(), torch.zeros(160, 64).half()
    for tile, layers in BUILDS:
        chosen = Plan(tile, 1, 1, tile.pixels, 1, False)
        monkeypatch.setattr(gemm, "plan", lambda *key, chosen=chosen: chosen)
        op.kernels.gemm.bound.cache_clear()
        op.linears(x, [weight] * layers)
    assert [launch.name.count("gemm_kernel") for launch in launches] == [1] * len(BUILDS)


@pytest.mark.parametrize("case", sorted(set(CONVOLUTIONS) - {"ragged"}))
def test_a_convolution_gives_its_kernels_the_arguments_that_they_declare(
    unplugged, case, monkeypatch
):
    op, launches = unplugged
    results = []
    monkeypatch.setattr(
        "tests.ops.spatial.test_gemm.assert_exact", lambda *each: results.extend(each)
    )
    check_conv(op, Draw("cpu", torch.float16), **CONVOLUTIONS[case])()
    out, expected, _ = results
    assert out.shape == expected.shape
    assert out.data_ptr().to_bytes(8, "little") in b"".join(launches[-1].parameters)


def test_a_large_layer_is_left_to_cublas_unless_it_has_an_epilogue(unplugged):
    op, launches = unplugged
    x, weight = torch.zeros(1, 3072).half(), torch.zeros(3072, 3072).half()
    op.linear(x, weight)
    assert launches == []
    op.linear(x, weight, activation="gelu")
    assert len(launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("processors", [6, 132])  # With few, each block walks through many tiles.
@pytest.mark.parametrize("case", CASES)
def test_every_plan_gives_the_same_result(device, dtype, processors, case, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    op = opbuild.load_op("spatial_inference")
    check, problems = CASES[case](op, Draw(device, dtype)), []

    def check_with(planner):
        monkeypatch.setattr(gemm, "plan", planner)
        op.kernels.gemms.gemm.bound.cache_clear()
        try:
            check()
        finally:
            op.kernels.gemms.gemm.bound.cache_clear()

    monkeypatch.setattr(gemm, "gpu_of", lambda device: Gpu(HOPPER, processors))
    check_with(lambda *key: problems.append(key) or plan(*key))
    (key,) = problems
    for _, chosen in candidates(*key):
        try:
            check_with(lambda *key, chosen=chosen: chosen)
        except AssertionError as error:
            raise AssertionError(f"{chosen}: {error}") from None
