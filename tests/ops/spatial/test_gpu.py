"""What only a GPU can show: overlapping launches, threads, streams and older architectures."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import opbuild
from tests.ops.spatial.exact import Draw
from tests.ops.spatial.test_gemm import CONVOLUTIONS, check_conv, check_linear
from tests.ops.spatial.test_norms import IMAGES, LARGE_IMAGES, check_group_norm

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def layers(op, draw):
    """A chain in which every kernel reads what the one before wrote, weights included."""
    x, weight, vector = draw(2, 320, 24, 24), draw(320, 320, 3, 3, scale=0.02), draw(320)

    def run(wait=lambda: None):
        y = x
        for _ in range(4):
            y = op.group_norm(y, 32, vector, vector, silu=True)
            wait()
            y = op.conv2d(y, weight, vector, padding=1, upsample=True)
            wait()
            y = op.conv2d(y, weight, vector, padding=1, stride=2)
            wait()
            rows = op.layer_norm(y.permute(0, 2, 3, 1).flatten(0, 2))
            wait()
            y = op.linear(rows, rows[:320], residual=rows).view(2, 24, 24, 320).permute(0, 3, 1, 2)
            wait()
        return y

    return x, run


def test_overlapping_launches_give_what_separate_ones_do(device):
    x, run = layers(opbuild.load_op("spatial_inference"), Draw(device, torch.float16))
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(out, run(torch.cuda.synchronize))


def test_a_new_thread_can_start_with_a_gemm_on_a_stream_of_its_own(device):
    op, draw = opbuild.load_op("spatial_inference"), Draw(device, torch.float16)
    x, weight, stream = draw(300, 64), draw(64, 64), torch.cuda.Stream()
    expected = op.linear(x, weight)
    op.linear(x, weight)  # Leaves a free block, so that the thread makes no CUDA call before ours.
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(op.linear, x, weight).result(), expected)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)
        out = op.linear(x.neg(), weight)
    stream.synchronize()
    assert torch.equal(out, -expected)


def test_code_built_for_ampere_gives_the_same_results(device, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0+PTX")
    monkeypatch.setenv("OPBUILD_NO_HOPPER", "1")
    op, draw = opbuild.load_op("spatial_inference"), Draw(device, torch.float16)
    assert op.kernels.libraries[torch.float16].max_cluster(draw(1).device) == 1
    for sizes in IMAGES + LARGE_IMAGES[:1]:
        check_group_norm(op, draw, *sizes)
    for case in CONVOLUTIONS.values():
        check_conv(op, draw, **case)()
    check_linear(op, draw, (77,), 64, 128, "geglu")()


def test_a_unet_gets_its_kernels_with_no_toolkit_and_no_cache(device):
    """The script starts no compiler but NVRTC, and fails if `optimize` warns that it fell back."""
    root = Path(__file__).parents[3]
    command = [sys.executable, "-m", "benchmarks.first_result"]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "the first result in" in run.stdout
