"""The runner beside other threads' streams, across a fork, and under torch's other allocators."""

import multiprocessing
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

import opbuild
from opbuild.models import GraphRunner
from opbuild.models.graphs import runner as runner_module
from tests import ROOT
from tests.models.graphs.test_runner import network, replayed
from tests.models.replaying import Pool, ReplayingAccelerator


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["runner", "accelerator"])
@torch.no_grad()
def test_work_on_every_stream_of_torchs_pool_runs_once_during_a_capture(through, monkeypatch):
    cuda, x = opbuild.get_accelerator("cuda"), torch.ones(8, device="cuda")
    counts = torch.zeros(64, device="cuda").add_(0)

    def requests():
        for count in counts:
            with torch.cuda.stream(torch.cuda.Stream()):
                count.add_(1)

    def meanwhile():
        if cuda.is_capturing():
            (thread := threading.Thread(target=requests)).start()
            thread.join()

    # The runner does not watch what is reached through a module.
    monkeypatch.setattr(torch.cuda, "meanwhile", meanwhile, raising=False)
    if through == "runner":
        assert_close(replayed(GraphRunner(lambda x: torch.cuda.meanwhile() or x * 2), x), x * 2)
    else:
        with cuda.capture_to_graph(graph := cuda.create_graph()):
            x.mul_(2)
            meanwhile()
        torch.cuda.synchronize()
        assert counts.tolist() == [1] * 64
        cuda.replay_graph(graph)
    torch.cuda.synchronize()
    assert counts.tolist() == [1] * 64


PROGRAM = """
import torch
from torch.testing import assert_close
from opbuild.models import GraphRunner

torch.set_grad_enabled(False)
# A long inner dimension makes cuBLAS use its workspace.
gram = lambda x: (x.t() @ x, x[:2] + 1)
runner = GraphRunner(gram, max_graphs=2)
for rows in [1 << 16] * 3 + [64] * 2 + [128] * 3 + [1 << 16] * 5:  # One graph never runs.
    x = torch.randn(rows, 128, dtype=torch.bfloat16, device="cuda")
    assert_close(runner(x), gram(x))
assert runner.stats.replays >= 4 and not runner.stats.reasons, runner.stats

def reads(x):
    y = x + 1
    return (y * 2) / y.sum().item()

def waits(x):
    return (x + 1) * (torch.cuda.synchronize() or 2)

small = torch.rand(8, device="cuda")
for function in (reads, waits):
    failing = GraphRunner(function)
    for _ in range(3):
        assert_close(failing(small), function(small))
    assert "its capture failed" in failing.stats.reasons[0]
assert_close(runner(x), gram(x))
runner.release()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_graphs_replay_fail_and_go_under_another_allocator(setting):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "captured allocation" not in done.stderr


@pytest.mark.parametrize("graph_device", ["cpu"], indirect=True)
def test_without_pools_no_result_lies_in_a_graphs_memory(graph_device, monkeypatch):
    monkeypatch.setattr(Pool, "holds_memory", False, raising=False)
    opbuild.set_accelerator(ReplayingAccelerator())
    model, inputs = network("cpu"), torch.randn(2, 3, 8)
    runner = GraphRunner(model)
    assert_close([replayed(runner, x) for x in inputs], [model(x) for x in inputs])
    (recording,) = runner._recordings.values()
    assert id(recording._outputs[0].untyped_storage()) not in recording.graph.scratch


def test_a_forked_child_does_not_wait_for_another_threads_capture():
    held, leave = threading.Event(), threading.Event()

    def hold():
        with runner_module._lock:
            held.set()
            leave.wait()

    threading.Thread(target=hold).start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(target=GraphRunner(abs).release)
    child.start()
    leave.set()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
