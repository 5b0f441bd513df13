"""The light binding makes the checks that torch's dispatcher would."""

import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

import opbuild
from opbuild.errors import InputError, KernelError

CPU = r"""
#include <opbuild/half.h>
#include <opbuild/parallel.h>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>
using opbuild::MutableTensor, opbuild::Tensor;

void scale(Tensor x, MutableTensor out, double by) {
  OPBUILD_CHECK(x.size(0) == out.size(-1), "%ld differs from %ld", x.size(0), out.size(0));
  opbuild::parallel_for(x.size(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      out.data<float>()[i * out.stride(0)] = x.data<float>()[i * x.stride(0)] * by;
  });
}
template <class From, class To>
void convert(Tensor x, MutableTensor out) {
  for (int64_t i = 0; i < x.numel(); ++i) out.data<To>()[i] = float(x.data<From>()[i]);
}
OPBUILD_EXPORT_AS(to_float16, convert<float, opbuild::Half>);
OPBUILD_EXPORT_AS(to_bfloat16, convert<float, opbuild::BFloat16>);
OPBUILD_EXPORT_AS(from_float16, convert<opbuild::Half, float>);
OPBUILD_EXPORT_AS(from_bfloat16, convert<opbuild::BFloat16, float>);

int64_t count(std::optional<Tensor> x) { return x ? x->numel() : -1; }
int narrow(int value) noexcept { return value; }
uint64_t wide(uint64_t value) { return value; }
bool negate(bool value) { return !value; }
const char* echo(const char* text) { return text; }
int threads() { return opbuild::num_threads(); }
void fail(bool standard) {
  opbuild::parallel_for(64, 1, [&](int64_t, int64_t end) {
    if (end == 64 && standard) throw std::runtime_error("out of cheese");
    if (end == 64) throw 7;
  });
}
bool meet() {
  static std::atomic<int> here;
  ++here;
  for (int i = 0; i < 20000 && here < 2; ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return here >= 2;
}
"""
CUDA = r"""
__global__ void kernel(const float* x, float* out, float by, int64_t n) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < n) out[i] = x[i] * by;
}
void scale(opbuild::Tensor x, opbuild::MutableTensor out, double by, int block) {
  kernel<<<(x.numel() + block - 1) / block, block, 0, opbuild::current_stream()>>>(
      x.data<float>(), out.data<float>(), by, x.numel());
}
uint64_t stream() { return reinterpret_cast<uint64_t>(opbuild::current_stream()); }
void choose(int device) { OPBUILD_CUDA_CHECK(cudaSetDevice(device)); }
"""


@pytest.fixture(scope="module")
def op():
    names = ["scale", "count", "narrow", "wide", "negate", "echo", "threads", "fail", "meet"]
    strict = ["-Wall", "-Wextra", "-Werror"]
    return opbuild.load_inline("binding", CPU, functions=names, extra_cflags=strict)


@pytest.fixture(scope="module")
def gpu_op():
    return opbuild.load_inline("binding", None, CUDA, ["scale", "stream", "choose"])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [torch.clone, torch.nn.Parameter, Subclass])
def test_strided_views_arrive_without_a_copy(op, wrap):
    x, out = wrap(torch.arange(20.0)), torch.zeros(7, 2)
    op.scale(x[1::3], out[:, 1], 2)
    assert out.T.tolist() == [[0] * 7, [2, 8, 14, 20, 26, 32, 38]]


def test_values_make_the_round_trip(op):
    assert (op.count(None), op.count(torch.ones(2, 3)), op.count(torch.empty(0))) == (-1, 6, 0)
    assert (op.narrow(-(2**31)), op.wide(2**64 - 1)) == (-(2**31), 2**64 - 1)
    assert op.negate(False) is True
    assert op.echo("é %s") == "é %s"


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("narrow", (), "takes 1 arguments, but got 0"),
        ("narrow", (1.5,), "argument 1 must be an integer, not float"),
        ("narrow", (2**31,), "does not fit a signed 32-bit"),
        ("wide", (-1,), "does not fit an unsigned 64-bit"),
        ("negate", ("no",), "must be a bool, not str"),
        ("echo", ("a\0b",), "NUL"),
        ("count", ([1.0],), "must be a tensor, not list"),
        ("scale", (torch.ones(2), torch.ones(2), "x"), "argument 3 must be a number"),
        ("scale", (torch.ones(2), torch.ones(2).double(), 1), "2 must be float32, but is float64"),
        ("scale", (torch.ones(2), torch.ones(3), 1), "2 differs from 3"),
        ("scale", (torch.ones(()), torch.ones(3), 1), "0 dimensions, too few for axis 0"),
        ("scale", (torch.ones(2), torch.ones(1).expand(2), 1), "share memory"),
        ("count", (torch.ones(2, dtype=torch.cfloat).conj().imag,), "lazily negated"),
        ("count", (torch.ones(2, dtype=torch.cfloat).conj(),), "conjugated"),
    ],
)
def test_bad_arguments_are_named(op, name, arguments, message):
    with pytest.raises(InputError, match=rf"{name}\(\): .*{message}"):
        getattr(op, name)(*arguments)


def freed(offset):
    whole = torch.ones(9)
    view = whole[offset:]
    whole.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="meta"),
        lambda: FakeTensorMode().from_tensor(torch.ones(2)),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch._efficientzerotensor(2),
        lambda: freed(0),
        lambda: freed(4),
    ],
)
def test_tensors_without_storage_are_refused(op, make):
    with pytest.raises(InputError, match="no dense storage"):
        op.count(make())


def test_a_batched_tensor_is_refused(op):
    with pytest.raises(InputError, match="no dense storage"):
        torch.vmap(op.count)(torch.ones(2, 3))


@pytest.mark.parametrize(("standard", "message"), [(True, "out of cheese"), (False, "not a std")])
def test_an_exception_on_a_worker_thread_reaches_python(op, standard, message):
    with pytest.raises(KernelError, match=message):
        op.fail(standard)


def test_thread_count_follows_torch(op):
    before = torch.get_num_threads()
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            assert op.threads() == count
    finally:
        torch.set_num_threads(before)


def test_host_work_releases_the_gil(op):
    results = []
    threads = [threading.Thread(target=lambda: results.append(op.meet())) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True, True]


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_types_convert_as_torch_does(op, name):
    dtype = getattr(torch, name)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    widened = torch.empty(every.shape)
    getattr(op, f"from_{name}")(every, widened)
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    seeded = torch.Generator().manual_seed(0)
    noise = torch.randint(-(2**31), 2**31, (200_000,), generator=seeded).int().view(torch.float32)
    ties = (widened[1:] + widened[:-1]) / 2
    x = torch.cat([widened, ties, noise, torch.tensor([65519.9, 65520.0])])
    narrowed = torch.empty(x.shape, dtype=dtype)
    getattr(op, f"to_{name}")(x, narrowed)
    torch.testing.assert_close(narrowed, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_cuda_function_refuses_host_tensors(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    cuda = opbuild.load_inline("binding", None, CUDA, "scale")
    with pytest.raises(InputError, match="argument 1 is on cpu, but this function runs on cuda"):
        cuda.scale(torch.ones(2), torch.ones(2), 1, 32)


@pytest.mark.gpu
def test_a_host_function_refuses_cuda_tensors(op):
    with pytest.raises(InputError, match="is on cuda, but this function runs on cpu"):
        op.count(torch.ones(2, device="cuda"))


@pytest.mark.gpu
def test_launches_follow_the_current_stream_into_a_graph(gpu_op):
    x, out = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        assert gpu_op.stream() == side.cuda_stream
    with torch.cuda.graph(graph):
        gpu_op.scale(x, out, 3, 256)
    assert not out.any()
    x.fill_(2)
    graph.replay()
    assert out.eq(6).all()


@pytest.mark.gpu
def test_cuda_errors_are_raised_and_do_not_linger(gpu_op):
    x, out = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    with pytest.raises(KernelError, match="the launch failed"):
        gpu_op.scale(x, out, 3, 4096)
    with pytest.raises(KernelError, match="cudaSetDevice"):
        gpu_op.choose(999)
    gpu_op.scale(x, out, 3, 32)
    assert out.eq(3).all()


@pytest.mark.gpu
def test_a_fresh_thread_can_launch(gpu_op):
    x, out = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    thread = threading.Thread(target=gpu_op.scale, args=(x, out, 5, 32))
    thread.start()
    thread.join()
    assert out.eq(5).all()
