"""Building one small CUDA kernel: opbuild beside bare nvcc, tvm-ffi and torch's cpp_extension.

    python benchmarks/build.py [--repeats 3] [--cpp-extension]

Every measurement is a new process that has imported torch and initialised CUDA.
  cold    empty cache to first result
  warm    full cache to a callable: importing the loader, then loading
  first   the first call after that
  call    host time of one launch: the median of 500-call batches
"""

from __future__ import annotations

import argparse
import compileall
import importlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

KERNEL = """
#include <cstdint>
__global__ void kernel(const float* x, float* out, float by, int64_t n) {
  const int64_t i = blockIdx.x * int64_t{256} + threadIdx.x;
  if (i < n) out[i] = x[i] * by;
}
static void launch(const void* x, void* out, double by, int64_t n, void* stream) {
  kernel<<<(n + 255) / 256, 256, 0, (cudaStream_t)stream>>>((const float*)x, (float*)out, by, n);
}
"""
BINDINGS = {
    "opbuild": """
#include <opbuild/op.h>
void scale(opbuild::Tensor x, opbuild::MutableTensor out, double by) {
  launch(x.data<float>(), out.data<float>(), by, x.numel(), opbuild::current_stream());
}
OPBUILD_EXPORT(scale);
""",
    "nvcc": """
extern "C" void scale(const void* x, void* out, double by, int64_t n, void* stream) {
  launch(x, out, by, n, stream);
}
""",
    "tvm-ffi": """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
void scale(tvm::ffi::TensorView x, tvm::ffi::TensorView out, double by) {
  void* stream = TVMFFIEnvGetStream(x.device().device_type, x.device().device_id);
  launch(x.data_ptr(), out.data_ptr(), by, x.numel(), stream);
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, scale);
""",
    "cpp_extension": """
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>
void scale(torch::Tensor x, torch::Tensor out, double by) {
  launch(x.data_ptr<float>(), out.data_ptr<float>(), by, x.numel(),
         c10::cuda::getCurrentCUDAStream().stream());
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", &scale); }
""",
}
IMPORTS = {
    "opbuild": "opbuild.authoring.builder",
    "nvcc": "ctypes",
    "tvm-ffi": "tvm_ffi.cpp",
    "cpp_extension": "torch.utils.cpp_extension",
}


def load(way: str, module: Any, source: Path) -> Callable[..., object]:
    if way == "opbuild":

        class ScaleBuilder(module.CUDAOpBuilder):
            NAME = "scale"

            def sources(self) -> list[Path]:
                return [source]

        return ScaleBuilder().load().scale
    if way == "tvm-ffi":
        return module.load(name="scale", cuda_files=[str(source)]).scale
    if way == "cpp_extension":
        return module.load(name="scale", sources=[str(source)]).scale

    import torch

    library = source.with_suffix(".so")
    if not library.exists():
        arch = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
        command = ["nvcc", arch, "-shared", "-Xcompiler=-fPIC", source, "-o", library]
        subprocess.run(command, check=True)
    scale = module.CDLL(str(library)).scale
    pointer = module.c_void_p
    scale.argtypes = [pointer, pointer, module.c_double, module.c_int64, pointer]
    stream = torch._C._cuda_getCurrentRawStream
    return lambda x, out, by: scale(x.data_ptr(), out.data_ptr(), by, x.numel(), stream(0))


def measure(way: str, source: Path) -> dict[str, float]:
    """Seconds, in this process."""
    import torch

    x = torch.randn(1024, device="cuda")
    out, expected = torch.empty_like(x), (x * 3).cpu()
    began = time.perf_counter()
    module = importlib.import_module(IMPORTS[way])
    imported = time.perf_counter()
    scale = load(way, module, source)
    loaded = time.perf_counter()
    scale(x, out, 3.0)
    torch.cuda.synchronize()
    ready = time.perf_counter()
    if not torch.equal(out.cpu(), expected):
        raise SystemExit(f"{way} gave a wrong result")
    batches = []
    for _ in range(61):
        start = time.perf_counter()
        for _ in range(500):
            scale(x, out, 3.0)
        batches.append((time.perf_counter() - start) / 500)
        torch.cuda.synchronize()
    return {
        "import": imported - began,
        "load": loaded - imported,
        "first": ready - loaded,
        "call": statistics.median(batches),
    }


def measure_in_new_process(way: str, folder: Path) -> dict[str, float]:
    source = folder / "scale.cu"
    if not source.exists():
        source.write_text(KERNEL + BINDINGS[way])
    caches = ("OPBUILD_CACHE_DIR", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    environment = os.environ | dict.fromkeys(caches, str(folder / "cache"))
    command = [sys.executable, __file__, "--measure", way, str(source)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(ways: list[str], repeats: int) -> None:
    for package in ("opbuild", "tvm_ffi"):
        # As pip does on installing, so that no import is timed compiling Python.
        if (found := importlib.util.find_spec(package)) and found.origin:
            compileall.compile_dir(Path(found.origin).parent, quiet=2)
    runs: dict[str, list[tuple[float, ...]]] = {way: [] for way in ways}
    for repeat in range(repeats):
        for way in ways:
            if repeat and way == "cpp_extension":
                continue  # It takes most of a minute.
            with tempfile.TemporaryDirectory() as name:
                cold, warm = (measure_in_new_process(way, Path(name)) for _ in range(2))
            steps = [warm["import"], warm["load"], warm["import"] + warm["load"], warm["first"]]
            row = (cold["import"] + cold["load"] + cold["first"], *(s * 1e3 for s in steps))
            runs[way].append((*row, min(cold["call"], warm["call"]) * 1e6))
    medians = {w: [statistics.median(c) for c in zip(*runs[w], strict=True)] for w in ways}
    heads = ("cold s", "import ms", "load ms", "= warm ms", "first ms", "call µs")
    print(f"{'':14}" + "".join(f"{head:>18}" for head in heads))
    for way, row in medians.items():
        pairs = zip(row, medians["opbuild"], strict=True)
        print(f"{way:14}" + "".join(f"{f'{v:.2f} ({v / ours:.2f}x)':>18}" for v, ours in pairs))
    print(f"Medians of {repeats}. In brackets: the time as a multiple of opbuild's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpp-extension", action="store_true", help="add torch's loader (slow)")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure[0], Path(options.measure[1]))))
        return
    ways = ["opbuild", "nvcc"]
    if importlib.util.find_spec("tvm_ffi"):
        ways.append("tvm-ffi")
    else:
        print('tvm-ffi is left out. To include it: pip install ".[bench]"')
    compare(ways + ["cpp_extension"] * options.cpp_extension, options.repeats)


if __name__ == "__main__":
    main()
