"""Kernels from NVRTC on a real GPU."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

import opbuild
from opbuild import TensorMap
from opbuild.builders.cuda.spatial_inference import SpatialInferenceBuilder
from opbuild.errors import InputError
from tests import ROOT
from tests.cuda.conftest import SampleBuilder

pytestmark = pytest.mark.gpu


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")


@pytest.fixture
def x():
    return torch.randn(1000, device="cuda")


def test_a_kernel_runs_on_a_new_thread_on_the_current_stream_and_in_a_graph(kernels, x):
    out = torch.zeros_like(x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernels.scale[4, 256], x, out, 2.0, 1000).result()
    assert torch.equal(out, x * 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernels.scale[4, 256](x, out, 3, 1000)
    assert torch.equal(out, x * 2)
    x.normal_()
    graph.replay()
    assert torch.equal(out, x * 3)


def test_a_kernel_can_be_built_and_loaded_during_a_capture(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        source = "template <int N> __global__ void put(float* x) { x[threadIdx.x] = N; }"
        opbuild.cuda_kernel(source, "put<7>")[1, 1000](x)
    graph.replay()
    assert x.eq(7).all()


def test_threads_do_not_mix_their_arguments(kernels, x):
    outs = torch.zeros(4, 500, 8, device="cuda")

    def work(i):
        for row in outs[i]:
            kernels.scale[1, 8](x, row, float(i), 8)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert torch.equal(
        outs, (torch.arange(4, device="cuda")[:, None, None] * x[:8]).expand_as(outs)
    )


def test_the_quick_check_passes_nothing_that_the_full_one_refuses(kernels, x):
    launch, out = kernels.scale.configure(4, 256), torch.zeros_like(x)
    for given in (x, x, x.view(10, 100)):
        launch(given, out, 1.0, 1000)
    assert (x._version, out._version) == (0, 3)
    freed = x.clone()
    tail = freed[100:]
    freed.untyped_storage().resize_(0)
    negated = torch.tensor([1j], device="cuda").conj().imag
    for wrong in (x.cpu(), x.half(), x[::2], freed, tail, x.to_sparse(), negated, 4096, "x"):
        with pytest.raises(InputError, match=r"x \(float\*\)"):
            launch(wrong, out, 1.0, 1)
    for wrong in ((1.0, 2**31), (1.0, 2.0), (x[0], 1), (1e39, 1), (1.0,), (1.0, 1, 1)):
        with pytest.raises(InputError):
            launch(x, out, *wrong)
    assert torch.equal(out, x)


def test_numbers_structs_and_instances_arrive(kernels):
    out = torch.zeros(8, dtype=torch.float64, device="cuda")
    given = [True, -3, 65535, -(2**40), 2**63, 1.5, -2.5, 0.1]
    kernels.numbers[1, 1](out, *given)
    assert out.tolist() == given
    total = torch.zeros(1, dtype=torch.int64, device="cuda")
    kernels.by_value[1, 1]({"tag": 5, "weight": 2.0, "ranges": [(1, 20), (300, 4)], "out": total})
    assert total.item() == 645
    for name, dtype in (("__half", torch.float16), ("__nv_bfloat16", torch.bfloat16)):
        y = torch.zeros(4, dtype=dtype, device="cuda")
        kernels[f"fill<{name}, 2>"][1, 2](y, 1.5)
        assert y.tolist() == [1.5, 0, 1.5, 0]


def test_dynamic_shared_memory_may_pass_48_kib(kernels):
    x = torch.randn(20_000, device="cuda")
    expected = x.flip(0)
    kernels.reverse[1, 256, x.nbytes](x, x.numel())
    assert torch.equal(x, expected)


@pytest.mark.parametrize("size", [2, 16])
def test_clusters_and_dependent_launch(kernels, hopper, size):
    out = torch.full((32,), -1, dtype=torch.int32, device="cuda")
    kernels.ranks.configure(32, 1, cluster=size, dependent=True)(out)
    assert out.tolist() == [i % size for i in range(32)]


def test_a_tensor_map_reads_a_box_with_zeros_outside(kernels, hopper):
    x, out = torch.randn(20, 64, device="cuda")[2:, 32:], torch.ones(8, 32, device="cuda")
    kernels.load_box[1, 1](TensorMap.of(x, (8, 32)), out, 13)
    assert torch.equal(out[:5], x[13:]) and not out[5:].any()


def test_ptx_serves_a_later_gpu(x):
    source = "__global__ void one(float* x) { x[threadIdx.x] = 1; }"
    opbuild.cuda_kernel(source, "one", cuda_archs=["7.5+PTX"])[1, 1000](x)
    assert x.eq(1).all()


def launch_scale(x, by):
    out = torch.empty_like(x)
    BUILDER.kernels().scale[-(-x.numel() // 256), 256](x, out, by, x.numel())
    return out


BUILDER = SampleBuilder()


@opbuild.op("nvrtc_tests::scale", cuda=launch_scale)
def scale(x: Tensor, by: float) -> Tensor:
    return x * by


def test_behind_the_decorator_a_kernel_has_a_gradient_and_compiles(x):
    scale.check(x[::2], 2.0)
    x.requires_grad_()
    torch.compile(lambda x: scale(x, 3.0).sum(), fullgraph=True, backend="aot_eager")(x).backward()
    assert x.grad.eq(3).all()


def test_a_bare_launch_keeps_its_place_in_compiled_code(x):
    def work(x):
        return launch_scale(x + 1, 2.0) + 1

    compiled = torch.compile(work, backend="aot_eager")
    for _ in range(2):
        assert torch.equal(compiled(x.normal_()), (x + 1) * 2 + 1)


def test_the_manuals_examples_run_with_no_compiler_in_reach(tmp_path):
    page = (ROOT / "docs/nvrtc.md").read_text()
    (tmp_path / "scale.cu").write_text(page.split('"""')[1])
    examples = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "scale_op.py").write_text(f"{examples}scale.check(x, 2.0)\nprint('right')")
    environment = os.environ | {"PATH": "", "CXX": "none", "CUDA_HOME": "/none"}
    command = [sys.executable, "scale_op.py"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"right\n"


def test_a_built_in_op_for_the_gpu_refuses_tensors_on_the_host():
    x = torch.ones(1, 32, 4, 4)
    with pytest.raises(InputError, match="cpu"):
        SpatialInferenceBuilder().load().group_norm(x, 4)


def test_code_may_use_variables_tables_and_printf(x):
    source = """
        __device__ int calls = 5;
        __constant__ float table[2] = {1, 2};
        __global__ void mix(float* x) {
          x[1] = sinf(x[0]) + table[calls % 2];
          printf("call %d\\n", ++calls);
        }
    """
    x[0] = 1e9  # Such a sine reads a table of the compiler's.
    for added in (2, 1):
        opbuild.cuda_kernel(source, "mix")[1, 1](x)
        torch.testing.assert_close(x[1], x[0].sin() + added)
