"""Launching a declared kernel: on a GPU, and against a stand-in for the driver's library."""

import ctypes
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opbuild.cuda import cubin
from opbuild.errors import InputError, KernelError, UnsupportedError
from tests.jit.triton import example
from tests.jit.triton.example import ScaleBuilder

GPU = torch.device("cuda", 0)

# It records a launch, and like the real driver it refuses one without a current context.
DRIVER = """
#include <cstdint>
#include <cstring>
struct Config { unsigned grid[3], block[3], shared; void *stream, *attributes; unsigned count; };
static thread_local void* context;
extern "C" {
uint64_t seen[16];
int shared_limit = 1 << 16;
int cuInit(int) { return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int, int) { *value = shared_limit; return 0; }
int cuDevicePrimaryCtxRetain(void** out, int) { *out = seen; return 0; }
int cuCtxGetCurrent(void** out) { *out = context; return 0; }
int cuCtxPushCurrent_v2(void* next) { context = next; return 0; }
int cuCtxPopCurrent_v2(void**) { context = nullptr; return 0; }
int cuModuleLoadData(void**, const char* image) { return memcmp(image + 1, "ELF", 3) || !context; }
int cuModuleGetFunction(void**, void*, const char* name) { return strcmp(name, "scale"); }
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuGetErrorString(int, const char** text) { *text = "too many blocks"; return 0; }
int cuLaunchKernelEx(const Config* c, void*, uint64_t** parameters, void*) {
  if (!context || c->count || c->grid[1] > 65535) return 1;
  seen[0] = c->grid[0], seen[1] = c->grid[1], seen[2] = c->block[0], seen[3] = uint64_t(c->stream);
  for (int i = 0; i < 6; ++i) seen[4 + i] = *parameters[i];
  return 0;
}
}
"""


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return ScaleBuilder(example.write(tmp_path_factory.mktemp("scale")))


@pytest.fixture(scope="module")
def kernel(builder):
    return builder.kernels(arch="8.0", dtype="fp32")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=DRIVER.encode(), check=True)
    return path


@pytest.fixture
def driver(library, monkeypatch):
    def forget():
        for name in ("_device", "primary_context", "load_function"):
            getattr(cubin, name).cache_clear()

    driver = ctypes.CDLL(str(library))
    monkeypatch.setattr("opbuild.cuda.driver.library", lambda: driver)
    monkeypatch.setattr("opbuild._torch.current_raw_stream", lambda index: 77)
    forget()
    yield driver
    ctypes.c_int.in_dll(driver, "shared_limit").value = 1 << 16
    forget()


def test_the_driver_gets_parameters_in_order_then_null_scratch_from_any_thread(kernel, driver):
    launch = kernel.prepare(GPU, (3, 2), count=600, by=1.5)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch.unchecked, 2**40, 2**41).result()
    (by,) = struct.unpack("I", struct.pack("f", 1.5))
    seen = list((ctypes.c_uint64 * 10).in_dll(driver, "seen"))
    assert seen == [3, 2, 64, 77, 2**40, 600, 2**41, by, 0, 0]


def test_a_refused_launch_raises_with_the_drivers_reason(kernel, driver):
    with pytest.raises(KernelError, match="scale failed: too many blocks"):
        kernel.prepare(GPU, (1, 70000), count=4, by=1.0).unchecked(16, 16)


def test_a_kernel_that_needs_too_much_shared_memory_is_refused(kernel, driver):
    ctypes.c_int.in_dll(driver, "shared_limit").value = -1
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
