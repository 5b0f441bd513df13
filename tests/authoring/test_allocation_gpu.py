"""A tensor that a CUDA op allocates is an ordinary one of torch's."""

import threading

import pytest
import torch

import opbuild
from opbuild.errors import InputError

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <opbuild/float8.h>
using namespace opbuild;

template <class From, class To>
__global__ void kernel(const From* x, To* out, float by, int64_t n) {
  const int64_t i = blockIdx.x * int64_t{256} + threadIdx.x;
  if (i < n) out[i] = To(float(x[i]) * by);
}
template <class From, class To>
void launch(Tensor x, MutableTensor out, double by) {
  kernel<<<(x.numel() + 255) / 256, 256, 0, current_stream()>>>(x.data<From>(), out.data<To>(), by,
                                                                x.numel());
}
NewTensor scale(Tensor x, double by, std::optional<DType> dtype) {
  auto out = empty_like(x, dtype.value_or(x.dtype()));
  dispatch<float, Half, BFloat16, Float8_e5m2>(x.dtype(), [&](auto from) {
    dispatch<float, Half, BFloat16, Float8_e5m2>(
        out.dtype(), [&](auto to) { launch<decltype(from), decltype(to)>(x, out, by); });
  });
  return out;
}
OPBUILD_EXPORT(scale, "x, by=1, dtype=None");
OPBUILD_EXPORT_AS(with_cudas_types, launch<__nv_bfloat16, __nv_fp8_e4m3>, "x, out, by=1");
std::tuple<NewTensor, int64_t> twice(std::vector<Tensor> xs) {
  return {scale(scale(xs.back(), 2, {}), 2, {}), xs.size()};
}
NewTensor make(int64_t count) { return empty({count}, DType::UInt8); }
NewTensor on_host() { return empty({2}, DType::Int32); }
OPBUILD_EXPORT_HOST(on_host);
"""


def load():
    return opbuild.load_inline("allocation", None, SOURCE, ["twice", "make"])


@pytest.fixture(scope="module")
def op():
    return load()


def test_a_cuda_op_compiles_with_all_of_the_binding(nvcc, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert load().on_host().device.type == "cpu"


@pytest.mark.gpu
def test_the_result_is_torchs_own_memory(op):
    x = torch.randn(2, 8, 4, 4, device="cuda").to(memory_format=torch.channels_last)
    before = torch.cuda.memory_allocated()
    out, count = op.twice([x, x])
    assert torch.cuda.memory_allocated() - before == x.nbytes  # The first product was freed.
    assert torch.equal(out, x * 4) and (out.stride(), count) == (x.stride(), 2)
    assert out.resize_(1 << 20)[0] == x[0, 0, 0, 0] * 4
    del out
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_a_function_with_no_tensors_allocates_on_the_current_device(op):
    assert op.make(3).device == torch.empty(3, device="cuda").device
    with pytest.raises(torch.OutOfMemoryError):
        op.make(1 << 50)
    with pytest.raises(torch.OutOfMemoryError):
        op.scale(torch.ones(1, device="cuda").expand(1 << 48))


@pytest.mark.gpu
@pytest.mark.parametrize("recorded", [False, True])
def test_record_stream_holds_the_memory_back(op, recorded):
    own, side = torch.cuda.Stream(), torch.cuda.Stream()
    x = torch.ones(30 << 20, device="cuda")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(own):
        out = op.scale(x)
        address = out.data_ptr()
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000_000)
        if recorded:
            out.record_stream(side)
        del out
        assert (op.scale(x).data_ptr() != address) == recorded
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_graph_keeps_the_memory_that_its_capture_allocated(op):
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = op.twice([x])
    others = [torch.full_like(x, 7) for _ in range(20)]
    x.fill_(3)
    graph.replay()
    assert out.eq(12).all() and all(other.eq(7).all() for other in others)


@pytest.mark.gpu
def test_a_fresh_thread_can_allocate(op):
    x, results = torch.ones(8, device="cuda"), []
    thread = threading.Thread(target=lambda: results.append(op.scale(x, 5)))
    thread.start()
    thread.join()
    assert results[0].eq(5).all()


@pytest.mark.gpu
def test_a_shrunk_storage_is_refused(op):
    x = torch.ones(1000, device="cuda")
    x.untyped_storage().resize_(3996)
    with pytest.raises(InputError, match="shrunk to 3996"):
        op.scale(x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_narrow_floats_convert_in_device_code(op, dtype):
    seeded = torch.Generator().manual_seed(0)
    x = torch.randint(-(2**31), 2**31, (500_000,), generator=seeded).int().view(torch.float32)
    narrowed = op.scale(x.cuda(), dtype=dtype)
    for got in (narrowed.float(), op.scale(narrowed, dtype=torch.float32)):
        torch.testing.assert_close(got.cpu(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_cudas_own_types_name_their_dtypes(op):
    x = torch.linspace(-400, 400, 999, device="cuda").bfloat16()
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    op.with_cudas_types(x, out)
    assert torch.equal(out.float(), x.to(out.dtype).float())
