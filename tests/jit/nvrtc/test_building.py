"""NVRTC behind the engine: the cache, headers, bundles and errors. None of it needs a GPU."""

import copy
import json
import pickle
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import opbuild
from opbuild.errors import BuildError, CompileError, NotPrebuiltError, ToolchainError
from opbuild.jit.nvrtc import installs
from opbuild.jit.shipping import bundle
from tests.jit.project import is_running, wait_until

ANSWER = 'extern "C" __constant__ const int kAnswer = VALUE;\n__global__ void work(float* x) {}\n'


@pytest.fixture(autouse=True)
def environment(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def builder(*sources, **members):
    members = {"sources": sources, **members}
    methods = {name: lambda self, value=value, **_: value for name, value in members.items()}
    return type("AnswerBuilder", (opbuild.NVRTCOpBuilder,), methods)("answer")


def answer(builder, **variant):
    return copy.copy(builder).kernels(**variant).constants["kAnswer"]


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(installs, "_installed", lambda: iter(()))


def test_a_header_that_changes_or_comes_to_hide_another_causes_a_rebuild(tmp_path):
    root = tmp_path / 'a "b" $c é'
    write(root, {"src/k.cu": '#define NAME "deep/value.h"\n#include NAME\n' + ANSWER})
    write(root, {"late/deep/value.h": '#include "inner.h"\n', "late/inner.h": "#define VALUE 1"})
    op = builder(root / "src/k.cu", include_paths=[root / "early", root / "late"])
    assert answer(op) == 1
    for value, name in enumerate(["late/inner.h", "late/deep/inner.h", "early/deep/value.h"], 2):
        write(root, {name: f"#define VALUE {value}"})
        assert answer(op) == value


def test_a_header_that_comes_to_hide_one_of_the_toolkits_causes_a_rebuild(tmp_path):
    text = "#include <cuda_fp16.h>\n#ifndef VALUE\n#define VALUE 1\n#endif\n"
    write(tmp_path, {"k.cu": text + ANSWER})
    op = builder(tmp_path / "k.cu", include_paths=[tmp_path / "own"])
    assert answer(op) == 1
    write(tmp_path, {"own/cuda_fp16.h": "#define VALUE 2"})
    assert answer(op) == 2


def test_variants_and_options_reach_the_compiler_and_the_key(tmp_path):
    write(tmp_path, {"k.cu": ANSWER, "first.h": "#define VALUE 5"})
    source = tmp_path / "k.cu"
    assert [answer(builder(source), VALUE=value) for value in (1, "2 + 2")] == [1, 4]
    assert answer(builder(source, nvrtc_args=["-DVALUE=3", "-std=c++20"])) == 3
    assert answer(builder(source, nvrtc_args=["-include", tmp_path / "first.h"])) == 5


def test_a_bundle_serves_a_moved_tree_with_no_nvrtc(tmp_path, monkeypatch):
    write(
        tmp_path, {"a/k.cu": '#include "../a/value.h"\n' + ANSWER, "a/value.h": "#define VALUE 1"}
    )
    with bundle.targeting("8.0;9.0a+PTX"):
        units = bundle.units_of([builder(tmp_path / "a/k.cu")])
        (outcome,) = bundle.build_units(units, tmp_path / "bundle")
    files = [image["file"] for image in json.loads(outcome.artifact.read_text())]
    assert files == ["0-80.cubin", "0-90a.cubin", "0-90a.ptx"]
    (tmp_path / "moved").mkdir()
    shutil.move(tmp_path / "a", tmp_path / "moved")
    forbid_compiling(monkeypatch)
    monkeypatch.setenv("OPBUILD_PREBUILT", str(tmp_path / "bundle"))
    op = builder(tmp_path / "moved/a/k.cu")
    assert answer(op) == 1
    write(tmp_path, {"moved/a/value.h": "#define VALUE 2"})
    with pytest.raises(ToolchainError, match=r"(?s)needs NVRTC.*pip install"):
        answer(op)
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    with pytest.raises(NotPrebuiltError, match=r"value\.h"):
        answer(op)


def test_a_first_call_compiles_for_the_gpus_that_are_there(tmp_path, monkeypatch):
    write(tmp_path, {"k.cu": ANSWER})
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 8.6 9.0 12.0+PTX")
    monkeypatch.setattr("opbuild.jit.targets.visible_gpus", lambda: [(8, 9)])
    assert answer(builder(tmp_path / "k.cu"), VALUE="__CUDA_ARCH__") == 860
    assert [file.name for file in tmp_path.glob("cache/entries/*/*.cubin")] == ["0-86.cubin"]


def test_each_instance_goes_to_the_source_that_declares_it(tmp_path):
    template = "template <class T> __global__ void {}(T* x) {{}}\n"
    write(tmp_path, {"a.cu": "// Runs before b().\n" + template.format("a")})
    write(tmp_path, {"b.cu": template.format("b")})
    module = builder(tmp_path / "a.cu", tmp_path / "b.cu", instances=["b<int>"]).load()
    assert repr(module).endswith(": b<int>>")
    assert module["a<unsigned>"] is module["a<unsigned>"]
    with pytest.raises(CompileError, match=r"(?s)Lost.*template instances: b<Lost>"):
        module["b<Lost>"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"// caf\xe9\n{text}".encode("latin-1"),
    ],
    ids=["BOM", "CRLF", "Latin-1"],
)
def test_files_as_editors_save_them_compile(tmp_path, saved):
    write(tmp_path, {"k.cu": saved('#include "v.h"\n' + ANSWER), "v.h": "#define VALUE 1\r\n"})
    assert answer(builder(tmp_path / "k.cu")) == 1


def test_a_byte_order_mark_in_a_header_is_named(tmp_path):
    write(tmp_path, {"k.cu": '#include "v.h"\n' + ANSWER, "v.h": "\ufeff#define VALUE 1\n"})
    with pytest.raises(CompileError, match=r"(?s)v\.h:1.*byte order mark"):
        answer(builder(tmp_path / "k.cu"))


@pytest.mark.parametrize(
    ("text", "members", "error", "words"),
    [
        (
            "\n__global__ void k() { lost(); }",
            {},
            CompileError,
            r"(?s)^\S+k\.cu:2: error.*Full log",
        ),
        ("#include <torch/extension.h>", {}, CompileError, "use a CUDAOpBuilder"),
        (
            "__global__ void k() {}\nvoid run() { k<<<1, 1>>>(); }",
            {},
            CompileError,
            "CUDAOpBuilder",
        ),
        ('__global__ void k() { asm("lost;"); }', {}, CompileError, "ptxas.*lost"),
        ("__global__ void k() {}".encode("utf-16"), {}, CompileError, "Save it as UTF-8"),
        ("", {"nvrtc_args": ["-O3"]}, CompileError, r"(?s)-O3.*nvrtc_args"),
        ("", {"nvcc_args": ["-DX"]}, BuildError, "nvrtc_args"),
        ("", {"cuda_archs": ["3.5"]}, ToolchainError, r"cannot build 'answer' for 3\.5"),
    ],
)
def test_a_failure_leads_with_its_cause(tmp_path, text, members, error, words):
    write(tmp_path, {"k.cu": text})
    with pytest.raises(error, match=words):
        builder(tmp_path / "k.cu", **members).load()


def test_the_usual_headers_are_there():
    headers = "cassert cfloat climits cmath cstddef cstdint cstdio cuda.h cuda_bf16.h cuda_fp16.h"
    headers += " cuda_fp8.h cuda_runtime.h limits math.h stdint.h stdio.h type_traits"
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    source += """
    using std::numeric_limits;
    static_assert(numeric_limits<int>::min() == INT_MIN && numeric_limits<uint8_t>::max() == 255);
    static_assert(numeric_limits<int64_t>::max() == INT64_MAX && INFINITY > FLT_MAX);
    static_assert(1 + FLT_EPSILON > 1 && 1 + FLT_EPSILON / 2 == 1 && sizeof(CUtensorMap) == 128);
    static_assert(std::is_same_v<std::conditional_t<std::is_integral_v<float>, int, bool>, bool>);
    float twice(float x) { return 2 * std::exp(x); }
    __global__ void k(float* x) { assert(x); printf("%f", twice(*x) + NAN); }
    """
    assert opbuild.cuda_kernel(source, "k").name == "k"


def test_a_kernel_from_a_string_is_compiled_once_and_can_be_pickled(monkeypatch):
    source = "template <class T> __global__ void k(T* x) {}"
    kernel = opbuild.cuda_kernel(source, "k<float>")
    forbid_compiling(monkeypatch)
    assert opbuild.cuda_kernel(source, "k<float>") is kernel
    assert pickle.loads(pickle.dumps(kernel)) is copy.deepcopy(kernel) is kernel


def test_ctrl_c_does_not_wait_for_the_compiler():
    source = "template <int N, int M> struct S : S<N - 1, 2 * M>, S<N - 1, 2 * M + 1> {};"
    source += "template <int M> struct S<0, M> {}; __global__ void k() { S<24, 1> s; }"
    code = "import opbuild, sys; opbuild.cuda_kernel(sys.argv[1], 'k')"
    process = subprocess.Popen([sys.executable, "-c", code, source], stderr=subprocess.PIPE)

    def workers():
        family = psutil.Process(process.pid).children(recursive=True)
        return [each for each in family if "-I" in each.cmdline()[:2]]

    try:
        wait_until(workers)
        running = workers()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    wait_until(lambda: not any(map(is_running, running)), 30)
