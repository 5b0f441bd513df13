"""The CUDA back end: against stand-ins for the driver anywhere, and for real on a GPU."""

import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch

from opbuild.accelerators import _cuda_driver
from opbuild.accelerators.cuda import CudaAccelerator
from opbuild.cuda import devices, driver
from opbuild.errors import AcceleratorError


@pytest.fixture
def pretend(monkeypatch):
    """A CUDA 13 build of torch, on a machine with a matching driver, before CUDA has started."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(driver, "version", lambda: (13, 0))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return monkeypatch


def test_each_obstacle_is_named(pretend):
    cuda = CudaAccelerator()
    assert (cuda.is_available(), cuda.device_count()) == (True, 2)
    pretend.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES=''" in cuda.unavailable_reason()
    pretend.setattr(driver, "version", lambda: (12, 8))
    assert "up to 12.8, and torch was built for 13.0" in cuda.unavailable_reason()
    pretend.setattr(driver, "version", lambda: None)
    assert "no NVIDIA driver" in cuda.unavailable_reason()
    pretend.setattr(torch.version, "cuda", None)
    assert "without CUDA" in cuda.unavailable_reason()
    assert (cuda.is_available(), cuda.device_count(), cuda.is_capturing()) == (False, 0, False)


def nvml_fails(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)


@pytest.mark.parametrize("why", ["mig", "no nvml"])
def test_where_torch_would_start_cuda_to_count_a_child_counts(pretend, why):
    if why == "mig":
        pretend.setenv("CUDA_VISIBLE_DEVICES", "MIG-0b5c")
    else:
        pretend.setattr(pynvml, "nvmlInit", nvml_fails)
    pretend.setattr(torch.cuda, "device_count", lambda: pytest.fail("this would call cuInit"))
    pretend.setattr(devices, "as_cuda_sees_them", lambda: [(9, 0)] * 3)
    assert CudaAccelerator().device_count() == 3


@pytest.mark.parametrize(
    ("visible", "free"), [("3,1", 11), ("GPU-0b,GPU-77", 11), ("MIG-0b5c", 22)]
)
def test_free_memory_is_looked_up_by_uuid(pretend, visible, free):
    pretend.setenv("CUDA_VISIBLE_DEVICES", visible)
    pretend.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="0b5c"))
    pretend.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-0b5c": 11, "MIG-0b5c": 22}.get)
    pretend.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(free=handle))
    assert CudaAccelerator().available_memory(0) == free
    pretend.setattr(pynvml, "nvmlDeviceGetMemoryInfo", nvml_fails)
    pretend.setattr(torch.cuda, "mem_get_info", lambda _: (33, 44))
    assert CudaAccelerator().available_memory(0) == 33


@pytest.mark.parametrize(
    ("major", "allow", "fp16", "modern"),
    [(5, "1", False, False), (6, "", False, False), (6, "1", True, False), (7, "0", True, False),
     (8, "", True, True)],
)  # fmt: skip
def test_types_follow_the_capability(pretend, major, allow, fp16, modern):
    pretend.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    pretend.setenv("DS_ALLOW_DEPRECATED_FP16", allow)
    cuda = CudaAccelerator()
    assert cuda.is_fp16_supported() == fp16
    assert cuda.is_bf16_supported() == cuda.is_triton_supported() == modern


SELECT_THEN_FORK = """
import json, os, opbuild, torch
a = opbuild.get_accelerator()
a.device_count(), a.is_capturing(), a.supports("graphs"), a.create_op_builder("attention")
if os.fork() == 0:
    value = torch.ones(2, device=a.device_name()).sum().item()
    print(json.dumps([a.name, value, 0 < a.available_memory() <= a.total_memory()]), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("visible", "chosen"),
    [(None, "cuda"), ("GPU-{}", "cuda"), ("GPU-{:.8}", "cuda"), ("", "cpu"), ("-1", "cpu"),
     ("MIG-00000000-0000-0000-0000-000000000000", "cpu"), ("no nvml", "cuda")],
)  # fmt: skip
def test_a_child_forked_after_selection_can_use_the_device(visible, chosen):
    env = {k: v for k, v in os.environ.items() if not k.endswith("_ACCELERATOR")}
    script = SELECT_THEN_FORK
    if visible == "no nvml":
        script = "import sys; sys.modules['pynvml'] = None" + script
    elif visible is not None:
        env["CUDA_VISIBLE_DEVICES"] = visible.format(str(torch.cuda.get_device_properties(0).uuid))
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout, done.stderr
    assert json.loads(done.stdout) == [chosen, 2, True]


@pytest.mark.gpu
def test_nvml_knows_the_gpu_by_torchs_uuid():
    assert _cuda_driver.free_memory(str(torch.cuda.get_device_properties(0).uuid)) > 0


def read_a_value(x):
    x.sum().item()


def read_a_value_and_hide_the_error(x):
    with pytest.raises(RuntimeError):
        x.sum().item()


def leave_a_stream_unjoined(x):
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        x.add_(1)


def nest_a_capture(x):
    with CudaAccelerator().capture_to_graph(torch.cuda.CUDAGraph()):
        x.add_(1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "misdeed",
    [read_a_value, read_a_value_and_hide_the_error, leave_a_stream_unjoined, nest_a_capture],
)
def test_a_failed_capture_leaks_nothing_and_leaves_the_pool_usable(misdeed):
    cuda, x = CudaAccelerator(), torch.zeros(4, device="cuda")
    pool, stream = cuda.graph_pool_handle(), cuda.current_stream()
    cuda.empty_cache()
    reserved = cuda.memory_reserved()
    with pytest.raises(RuntimeError), cuda.capture_to_graph(cuda.create_graph(), pool):
        torch.rand(1 << 26, device="cuda")
        misdeed(x)
    assert cuda.current_stream() == stream
    assert torch.rand(4, device="cuda").lt(1).all()
    graph = cuda.create_graph()
    with cuda.capture_to_graph(graph, pool):
        y = x + 2
    cuda.replay_graph(graph)
    assert y.tolist() == [2] * 4
    del graph, y, pool
    cuda.empty_cache()
    assert cuda.memory_reserved() - reserved < 1 << 26


@pytest.mark.gpu
def test_a_hidden_capture_error_is_reported():
    cuda, x = CudaAccelerator(), torch.zeros(4, device="cuda")
    with (
        pytest.raises(AcceleratorError, match="caught"),
        cuda.capture_to_graph(cuda.create_graph()),
    ):
        read_a_value_and_hide_the_error(x)


@pytest.mark.gpu
def test_a_pool_outlives_its_graphs():
    cuda, x = CudaAccelerator(), torch.zeros(4, device="cuda")
    pool, outputs = cuda.graph_pool_handle(), []
    for value in range(3):
        graph = cuda.create_graph()
        with cuda.capture_to_graph(graph, pool):
            outputs.append(x + value)
        cuda.replay_graph(graph)
        del graph
    assert [y[0].item() for y in outputs] == [0, 1, 2]


@pytest.mark.gpu
def test_another_threads_allocation_does_not_spoil_a_capture():
    cuda, x = CudaAccelerator(), torch.zeros(4, device="cuda")
    graph, made = cuda.create_graph(), []
    worker = threading.Thread(target=lambda: made.append(torch.empty(1 << 22).pin_memory()))
    with cuda.capture_to_graph(graph):
        y = x + 1
        worker.start()
        worker.join()
    cuda.replay_graph(graph)
    assert y.tolist() == [1] * 4
    assert made[0].is_pinned()
