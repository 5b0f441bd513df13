"""The kernel for many linear layers of one short input."""

import pytest
import torch
import torch.nn.functional as F

from opbuild.builders.cuda._modulation import ModulationBuilder
from opbuild.ops.gpu import Gpu
from opbuild.ops.transformer.modulation import launch
from opbuild.ops.transformer.modulation.launch import ModulationGemms
from tests.cuda.fake_driver import recording
from tests.ops.spatial.exact import Draw, assert_exact, wide


def problem(draw, rows, depth, widths):
    weights = [draw(width, depth, scale=depth**-0.5) for width in widths]
    return draw(rows, depth), weights, [draw(n) if i % 3 else None for i, n in enumerate(widths)]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 1536, (96, 48)), (2, 8, (1, 7, 33) * 45), (11, 1064, (40, 16, 129))], ids=repr
)
@pytest.mark.parametrize("archs", ["", "8.0+PTX"])
def test_each_layer_gets_its_own_result(device, dtype, sizes, archs, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", archs)
    x, weights, biases = problem(Draw(device, dtype), *sizes)
    outs = ModulationGemms(ModulationBuilder().kernels).run(x, weights, biases)
    expected = [F.linear(*wide(x, *layer)) for layer in zip(weights, biases, strict=True)]
    assert [out.shape for out in outs] == [each.shape for each in expected]
    assert_exact(torch.cat(outs, 1), torch.cat(expected, 1))


@pytest.mark.parametrize("arch", ["8.0", "8.9", "9.0a", "10.0", "12.0"])
def test_it_compiles_and_launches_for_every_gpu(arch, monkeypatch):
    major, minor = map(int, arch.rstrip("a").split("."))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch)
    monkeypatch.setattr(launch, "gpu_of", lambda device: Gpu(10 * major + minor, 100))
    gemms = ModulationGemms(ModulationBuilder().kernels)
    gemms.libraries[torch.bfloat16]
    with recording((major, minor)) as launches:
        gemms.run(*problem(Draw("cpu", torch.bfloat16), 9, 16, [17] * 65))
    assert [each.grid[0] for each in launches] == [64 * 4, 4]


@pytest.mark.parametrize(
    ("capability", "dtype", "rows", "depth"),
    [
        (75, torch.half, 1, 8),
        (90, torch.float, 1, 8),
        (90, torch.half, 17, 8),
        (90, torch.half, 1, 9),
    ],
)
def test_other_cases_are_left_to_cublas(capability, dtype, rows, depth, monkeypatch):
    monkeypatch.setattr(launch, "gpu_of", lambda device: Gpu(capability, 100))
    assert ModulationGemms(None).run(*problem(Draw("cpu", dtype), rows, depth, [16])) is None
