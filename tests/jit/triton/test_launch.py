"""Launching a declared kernel: on a GPU, and against a stand-in for the driver's library."""

import dataclasses
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opbuild.errors import InputError, KernelError, UnsupportedError
from tests.cuda import fake_driver
from tests.jit.triton import example
from tests.jit.triton.example import ScaleBuilder

GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return ScaleBuilder(example.write(tmp_path_factory.mktemp("scale")))


@pytest.fixture(scope="module")
def kernel(builder):
    return builder.kernels(arch="8.0", dtype="fp32")


@pytest.fixture
def driver():
    with fake_driver.driving((8, 0)) as driver:
        yield driver


def test_the_driver_gets_parameters_in_order_then_null_scratch_from_any_thread(kernel, driver):
    launch = kernel.prepare(GPU, (3, 2), count=600, by=1.5)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch.unchecked, 2**40, 2**41).result()
    (seen,) = driver.launches
    assert (seen.grid, seen.block, seen.stream) == ((3, 2, 1), (64, 1, 1), fake_driver.STREAM)
    assert b"".join(seen.parameters) == struct.pack("<QiQfQQ", 2**40, 600, 2**41, 1.5, 0, 0)


def test_only_a_kernel_declared_with_launch_pdl_is_launched_as_a_dependent(builder):
    class Dependent(ScaleBuilder):
        def declare(self, dtype):
            return dataclasses.replace(super().declare(dtype), options={"launch_pdl": True})

    with fake_driver.driving((9, 0)) as driver:
        for each in (builder, Dependent(builder.folder)):
            kernel = each.kernels(arch="9.0", dtype="fp32")
            kernel.prepare(GPU, (1,), count=4, by=1.0).unchecked(16, 16)
    assert [launch.attributes for launch in driver.launches] == [{}, {6: (1, 0, 0)}]


def test_a_refused_launch_raises_with_the_drivers_reason(kernel, driver):
    driver.failure = 1
    with pytest.raises(KernelError, match="scale failed: the stand-in refused"):
        kernel.prepare(GPU, (1,), count=4, by=1.0).unchecked(16, 16)


def test_a_grid_past_the_limits_is_refused(kernel, driver):
    with pytest.raises(InputError, match="65535"):
        kernel.prepare(GPU, (1, 70000), count=4, by=1.0)


def test_a_kernel_that_needs_too_much_shared_memory_is_refused(kernel, driver, monkeypatch):
    monkeypatch.setattr(kernel, "shared_memory", 200_000)
    with pytest.raises(UnsupportedError, match="shared memory"):
        kernel.prepare(GPU, (1,), count=4, by=1.0)


@pytest.mark.parametrize(
    ("scalars", "words"),
    [
        ({"count": 4}, "needs a value for 'by'"),
        ({"count": 4, "by": 1.0, "size": 3}, "no scalar size"),
        ({"count": 4, "by": 1.0, "BLOCK": 128}, "compiled for BLOCK=256"),
        ({"count": 2**31, "by": 1.0}, "does not fit"),
        ({"count": 6, "by": 1.0}, "count a multiple of 4"),
    ],
)
def test_scalars_are_held_to_the_declaration(kernel, scalars, words):
    with pytest.raises(InputError, match=words):
        kernel.prepare(GPU, (1,), **scalars)


def test_a_tensor_on_the_host_never_reaches_the_kernel(kernel, driver):
    launch = kernel.prepare(GPU, (1,), count=4, by=1.0)
    with pytest.raises(InputError, match=r"x must be torch\.float32 on cuda:0"):
        launch(torch.ones(4), torch.ones(4))
    with pytest.raises(InputError, match="takes the tensors x, out"):
        launch(torch.ones(4))


@pytest.mark.gpu
def test_a_declared_kernel_runs_on_a_new_thread_and_in_a_graph(builder):
    x = torch.randn(1000, device=GPU)
    out = torch.zeros_like(x)
    launch = builder.kernels(dtype="fp32").prepare(GPU, (4,), count=1000, by=2.0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, x, out).result()
    assert torch.equal(out, x * 2 + 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(x, out)
    x.normal_()
    graph.replay()
    assert torch.equal(out, x * 2 + 1)
    with pytest.raises(InputError, match="multiple of 16 bytes"):
        launch(x[1:], out)


@pytest.mark.gpu
def test_the_loaded_module_runs_through_tritons_own_launcher(builder):
    x = torch.randn(1000, device=GPU)
    out = torch.zeros_like(x)
    builder.load().scale[(4,)](x, 1000, out, 2.0, BLOCK=256)
    assert torch.equal(out, x * 2 + 1)
