"""docs/tutorial.md as printed, and what needs real kernels: graph capture, bundles, pickles."""

import importlib
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from opbuild.jit.shipping import bundle
from tests import ROOT

PAGE = ROOT / "docs/tutorial.md"


def write_files(folder, whole=True):
    blocks = r"```\w+\n(?://|#) (rms_norm\.\w+)(, continued)?\n(.*?)```"
    for name, continued, text in re.findall(blocks, PAGE.read_text(), re.DOTALL):
        if whole or not continued:
            with open(folder / name, "a") as file:
                file.write(text)


def python(folder, *arguments, **variables):
    environment = {**os.environ, **variables}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def rms_norm(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("rms_norm").rms_norm
    del sys.modules["rms_norm"]


def test_the_op_is_differentiable_before_the_last_step(tmp_path, device):
    write_files(tmp_path, whole=False)
    rms_norm = runpy.run_path(str(tmp_path / "rms_norm.py"))["rms_norm"]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        x = torch.tensor([1.0, 7.0], dtype=dtype, device=device)
        weight = torch.ones_like(x, requires_grad=True)
        (out := rms_norm(x, weight)).sum().backward()
        assert_close((out, weight.grad), (x / 5, x / 5))


def test_the_tutorial_runs_as_printed(tmp_path, device):
    write_files(tmp_path)
    assert len((tmp_path / "rms_norm.py").read_text().splitlines()) <= 15
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    said = python(tmp_path, "-m", "doctest", "-v", "-o", "ELLIPSIS", PAGE, **hidden)
    assert "11 passed" in said


@pytest.mark.usefixtures("nvcc")
def test_its_cuda_kernels_compile(rms_norm):
    with bundle.targeting("8.0"):
        assert b"rms_norm_backward" in rms_norm.builders["cuda"]().build().read_bytes()


def test_it_trains_beside_autocast_layers(rms_norm, device):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 64, device=device), torch.randn(8, 64, device=device)
    weight = torch.randn(64, device=device, requires_grad=True)

    def step(norm):
        with torch.autocast(device, torch.bfloat16):
            out = norm(layer(x), weight)
        return out, *torch.autograd.grad(out.float().square().mean(), (weight, layer.bias))

    assert_close(step(rms_norm), step(rms_norm.reference), atol=0.02, rtol=0.02)


def test_a_pickle_and_a_bundle_serve_a_process_that_cannot_compile(rms_norm, tmp_path):
    layer = torch.nn.Module()
    layer.norm = rms_norm
    torch.save(layer, tmp_path / "layer.pt")
    (built,) = bundle.build_units(
        bundle.units_of([rms_norm.builders["cpu"]()]), tmp_path / "opbuild_prebuilt"
    )
    assert built.error is None
    program = (
        "import torch; layer = torch.load('layer.pt', weights_only=False);"
        "print(layer.norm(torch.ones(1), torch.full((1,), 3.0), eps=0).item())"
    )
    empty = {"OPBUILD_CACHE_DIR": str(tmp_path / "empty"), "OPBUILD_NO_JIT": "1"}
    assert python(tmp_path, "-c", program, **empty) == "3.0\n"


@pytest.mark.gpu
def test_a_graph_replays_the_op_and_its_backward(rms_norm):
    def step(norm, x, weight):
        out = norm(x.T, weight)
        return out.detach(), *torch.autograd.grad(out.square().sum(), (x, weight))

    x, weight = (torch.randn(s, device="cuda", requires_grad=True) for s in [(96, 5), (96,)])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(rms_norm, x[:, :2], weight)  # Another shape, so that the capture meets a new one.
    with torch.cuda.graph(graph, stream=stream):
        found = step(rms_norm, x, weight)
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_close(found, step(rms_norm.reference, x, weight), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_inductors_graphs_replay_it(rms_norm):
    compiled = torch.compile(lambda *x: rms_norm(*x) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x, weight = torch.randn(5, 96, device="cuda"), torch.randn(96, device="cuda")
        assert_close(compiled(x, weight), rms_norm.reference(x, weight) + 1)
