"""Building and calling one small CUDA kernel: opbuild beside bare nvcc, tvm-ffi and cpp_extension.

    python benchmarks/build.py [builds] [calls] [--repeats 3] [--cpp-extension]

builds: each measurement is a new process that has imported torch and initialised CUDA.
  cold    empty cache to first result, for a kernel that returns a tensor
  warm    full cache to a callable: importing the loader, then loading
  first   the first call after that
calls: host time of one launch. All take turns in one process, in batches of 500.
  into    the result is an argument
  new     the function allocates its result
  op      the same, as a torch op: through @opbuild.op, and through torch.library.custom_op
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
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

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
void scale_into(opbuild::Tensor x, opbuild::MutableTensor out, double by) {
  launch(x.data<float>(), out.data<float>(), by, x.numel(), opbuild::current_stream());
}
opbuild::NewTensor scale(opbuild::Tensor x, double by) {
  auto out = opbuild::empty_like(x);
  scale_into(x, out, by);
  return out;
}
OPBUILD_EXPORT(scale_into);
OPBUILD_EXPORT(scale);
""",
    "nvcc": """
extern "C" void scale_into(const void* x, void* out, double by, int64_t n, void* stream) {
  launch(x, out, by, n, stream);
}
""",
    "tvm-ffi": """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
using tvm::ffi::Tensor, tvm::ffi::TensorView;
void scale_into(TensorView x, TensorView out, double by) {
  void* stream = TVMFFIEnvGetStream(x.device().device_type, x.device().device_id);
  launch(x.data_ptr(), out.data_ptr(), by, x.numel(), stream);
}
Tensor scale(TensorView x, double by) {
  Tensor out = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  scale_into(x, out, by);
  return out;
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale_into, scale_into);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, scale);
""",
    "cpp_extension": """
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>
void scale_into(const torch::Tensor& x, const torch::Tensor& out, double by) {
  launch(x.data_ptr<float>(), out.data_ptr<float>(), by, x.numel(),
         c10::cuda::getCurrentCUDAStream().stream());
}
torch::Tensor scale(const torch::Tensor& x, double by) {
  auto out = at::empty_like(x);
  scale_into(x, out, by);
  return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale_into", &scale_into);
  m.def("scale", &scale);
}
""",
}
IMPORTS = {
    "opbuild": "opbuild.authoring.builder",
    "nvcc": "ctypes",
    "tvm-ffi": "tvm_ffi.cpp",
    "cpp_extension": "torch.utils.cpp_extension",
}
CACHES = {
    "OPBUILD_CACHE_DIR": "opbuild",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "TORCH_EXTENSIONS_DIR": "cpp_extension",
}
BATCH = 500


def source_of(way: str, folder: Path) -> Path:
    source = folder / way / "scale.cu"
    if not source.exists():
        source.parent.mkdir()
        source.write_text(KERNEL + BINDINGS[way])
    return source


def load(way: str, source: Path) -> Any:
    """Something with the functions `scale_into` and `scale`."""
    module = importlib.import_module(IMPORTS[way])
    if way == "opbuild":

        class ScaleBuilder(module.CUDAOpBuilder):
            NAME = "scale"

            def sources(self) -> list[Path]:
                return [source]

        return ScaleBuilder().load()
    if way == "tvm-ffi":
        return module.load(name="scale", cuda_files=[str(source)])
    if way == "cpp_extension":
        return module.load(name="scale", sources=[str(source)])

    library = source.with_suffix(".so")
    if not library.exists():
        arch = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
        command = ["nvcc", arch, "-shared", "-Xcompiler=-fPIC", source, "-o", library]
        subprocess.run(command, check=True)
    launch = module.CDLL(str(library)).scale_into
    pointer = module.c_void_p
    launch.argtypes = [pointer, pointer, module.c_double, module.c_int64, pointer]
    stream = torch._C._cuda_getCurrentRawStream

    def scale_into(x, out, by):
        launch(x.data_ptr(), out.data_ptr(), by, x.numel(), stream(0))

    def scale(x, by):
        out = torch.empty_like(x)
        launch(x.data_ptr(), out.data_ptr(), by, x.numel(), stream(0))
        return out

    return SimpleNamespace(scale_into=scale_into, scale=scale)


def check(way: str, x: torch.Tensor, out: torch.Tensor) -> None:
    if not torch.equal(out.cpu(), x.cpu() * 3):
        raise SystemExit(f"{way} gave a wrong result")


def time_load(way: str, source: Path) -> list[float]:
    """Seconds to import, to load and to make the first call, from when stdin closes."""
    x = torch.randn(1024, device="cuda")
    print("ready", flush=True)
    sys.stdin.read()
    began = time.perf_counter()
    importlib.import_module(IMPORTS[way])
    imported = time.perf_counter()
    op = load(way, source)
    loaded = time.perf_counter()
    out = op.scale(x, 3.0)
    torch.cuda.synchronize()
    ready = time.perf_counter()
    check(way, x, out)
    return [imported - began, loaded - imported, ready - loaded]


def start(way: str, folder: Path) -> Callable[[], list[float]]:
    """Gets a new process ready, and returns a function that has it run `time_load`."""
    environment = os.environ | dict.fromkeys(CACHES, str(folder / way / "cache"))
    command = [sys.executable, __file__, "--measure", way, str(source_of(way, folder))]
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    process.stdout.readline()

    def measure() -> list[float]:
        output, _ = process.communicate()
        if process.returncode:
            raise SystemExit(f"{way} failed")
        return json.loads(output.splitlines()[-1])

    return measure


def side_by_side(function: Callable[[str], Any], ways: list[str]) -> list[Any]:
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        return list(pool.map(function, ways))


def print_table(heads: list[str], rows: dict[str, list[float]], note: str) -> None:
    first, ours = next(iter(rows.items()))
    print(f"{'':24}" + "".join(f"{head:>18}" for head in heads))
    for name, row in rows.items():
        cells = (
            f"{value:.2f} ({value / base:.2f}x)" for value, base in zip(row, ours, strict=True)
        )
        print(f"{name:24}" + "".join(f"{cell:>18}" for cell in cells))
    print(f"{note} In brackets: the time as a multiple of {first}'s.\n", flush=True)


def compare_builds(ways: list[str], repeats: int, folder: Path) -> None:
    """Leaves the first build of each in `folder`."""
    for package in ("opbuild", "tvm_ffi"):
        # As pip does on installing, so that no import is timed compiling Python.
        if (found := importlib.util.find_spec(package)) and found.origin:
            compileall.compile_dir(Path(found.origin).parent, quiet=2)
    runs: dict[str, list[tuple[float, ...]]] = {way: [] for way in ways}
    for repeat in range(repeats):
        place = Path(tempfile.mkdtemp(dir=folder)) if repeat else folder
        now = [way for way in ways if not repeat or way != "cpp_extension"]  # It takes a minute.
        for way in now:
            source_of(way, place)
        # Importing torch takes longer than most builds. So all start at once, and then take turns.
        waiting = side_by_side(partial(start, folder=place), now * 2)
        for way, cold, warm in zip(now, waiting, waiting[len(now) :], strict=False):
            seconds = sum(cold())
            imported, loaded, first = (step * 1e3 for step in warm())
            runs[way].append((seconds, imported, loaded, imported + loaded, first))
    medians = {w: [statistics.median(c) for c in zip(*runs[w], strict=True)] for w in ways}
    heads = ["cold s", "import ms", "load ms", "= warm ms", "first ms"]
    print_table(heads, medians, f"Medians of {repeats}.")
    print(f"A cold build takes {medians['opbuild'][0] / medians['nvcc'][0]:.2f}x bare nvcc's.\n")


def torch_ops(source: Path, kernel: Callable[..., torch.Tensor]) -> dict[str, Any]:
    """The same kernel as a torch op, with a fake, in two ways."""
    import opbuild

    @opbuild.op("benchmark::scale", cuda=source)
    def scale(x: torch.Tensor, by: float) -> torch.Tensor:
        return x * by

    @torch.library.custom_op("benchmark::custom_scale", mutates_args=(), device_types="cuda")
    def custom_scale(x: torch.Tensor, by: float) -> torch.Tensor:
        return kernel(x, by)

    custom_scale.register_fake(lambda x, by: torch.empty_like(x))
    return {"@opbuild.op": scale, "torch.library.custom_op": custom_scale}


def microseconds(calls: list[Callable[[], object]]) -> list[float]:
    # Late, since it imports opbuild, which a measuring process must time.
    if __package__:
        from .timing import host_seconds, take_turns
    else:
        from timing import host_seconds, take_turns

    times = take_turns(calls, rounds=101, watch=partial(host_seconds, repeats=BATCH))
    return [statistics.median(spans) * 1e6 for spans in times]


def compare_calls(ways: list[str], folder: Path) -> None:
    missing = [way for way in reversed(ways) if not (folder / way).exists()]  # Slowest first.
    side_by_side(lambda way: start(way, folder)(), missing)
    os.environ.update({name: str(folder / way / "cache") for name, way in CACHES.items()})
    ops = {way: load(way, source_of(way, folder)) for way in ways}
    wrapped = torch_ops(source_of("opbuild", folder), ops["opbuild"].scale)
    x = torch.randn(1024, device="cuda")
    out = torch.empty_like(x)
    for way, op in ops.items():
        op.scale_into(x, out.zero_(), 3.0)
        check(way, x, out)
    new = {way: op.scale for way, op in ops.items()} | wrapped
    for way, scale in new.items():
        check(way, x, scale(x, 3.0))

    into = microseconds([partial(op.scale_into, x, out, 3.0) for op in ops.values()])
    allocating = dict(
        zip(new, microseconds([partial(f, x, 3.0) for f in new.values()]), strict=True)
    )
    rows = {way: [spent, allocating[way]] for way, spent in zip(ways, into, strict=True)}
    print_table(["into µs", "new µs"], rows, "Medians of 101 batches.")
    print_table(["op µs"], {way: [allocating[way]] for way in wrapped}, "The same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="builds, calls, or by default both")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpp-extension", action="store_true", help="add torch's loader (slow)")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(time_load(options.measure[0], Path(options.measure[1]))))
        return
    parts = set(options.parts or ("builds", "calls"))
    if unknown := parts - {"builds", "calls"}:
        parser.error(f"{unknown.pop()!r} is no part. Choose from builds and calls.")
    ways = ["opbuild", "nvcc"]
    if importlib.util.find_spec("tvm_ffi"):
        ways.append("tvm-ffi")
    else:
        print('tvm-ffi is left out. To include it: pip install ".[bench]"')
    ways += ["cpp_extension"] * options.cpp_extension
    with tempfile.TemporaryDirectory() as folder:
        if "builds" in parts:
            compare_builds(ways, options.repeats, Path(folder))
        if "calls" in parts:
            compare_calls(ways, Path(folder))


if __name__ == "__main__":
    main()
