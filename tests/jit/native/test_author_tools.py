"""Warnings, debug builds and compile_commands.json, with the tools that read them."""

import json
import logging
import os
import subprocess
import sys

import pytest

from tests import tools
from tests.jit.project import LOADER, SOURCE, Project, script

KERNEL = """#include <opbuild/op.h>
#include <cuda_fp16.h>
#include "value.h"
__global__ void fill(float* out, __half by) {
  out[threadIdx.x] = __shfl_xor_sync(~0u, __half2float(by), 1) * rsqrtf(VALUE);
}
void launch(opbuild::MutableTensor out) { fill<<<1, 1 << 10>>>(out.data<float>(), 1.f); }
OPBUILD_EXPORT(launch);
"""


def test_warnings_are_shown_under_verbose_even_on_a_hit(project, monkeypatch, caplog):
    project.source.write_text("int f(int x) { if (x) return 1; }\n")
    other = script(project.source.with_name("other.cpp"), "")
    builder = project.builder(monkeypatch, sources=[project.source, other])
    builder.load()
    assert caplog.text == ""
    for edit in ("", "// Only this source is compiled again.\n"):
        other.write_text(edit)
        caplog.clear()
        builder.load(verbose=True)
        assert f"{project.source}:1:33: warning" in caplog.text
    assert project.compiles == 3
    assert all("warning" in log.read_text() for log in project.cache.glob("logs/*"))
    assert any(str(log) in caplog.text for log in project.cache.glob("logs/*"))


def test_a_kernels_registers_are_shown_and_its_lines_are_kept(cuda_project, monkeypatch, caplog):
    cuda_project.source.write_text(KERNEL)
    builder = cuda_project.builder(monkeypatch, nvcc_args=["-O3", "-Xptxas", "-O3"])
    monkeypatch.setenv("OPBUILD_DEBUG", "1")
    with caplog.at_level(logging.INFO, "opbuild"):
        library = builder.build()
    assert "registers" in caplog.text
    assert "warning" not in caplog.text
    assert b".debug_info\0" in library.read_bytes()
    assert b".nv_debug_line_sass\0" in library.read_bytes()


def test_the_switch_takes_names_and_turns_asserts_on(project):
    project.header.write_text("#ifdef NDEBUG\n#define VALUE 1\n#else\n#define VALUE 2\n#endif\n")
    for setting, value in (("other", 1), ("other, answer", 2), ("0", 1), ("1", 2)):
        assert project.load({"OPBUILD_DEBUG": setting}, cxx_args=["-DNDEBUG"]) == value
    assert project.compiles == 2


@pytest.mark.parametrize(("suffix", "folder"), [(".cpp", "src"), (".cu", "a b é")])
def test_gdb_shows_the_source_and_its_variables(tmp_path, suffix, folder):
    gdb = tools.program("gdb")
    if suffix == ".cu":
        tools.nvcc()
    project = Project(tmp_path, suffix, folder)
    body = "{\n  int64_t doubled = 2 * VALUE;\n  return doubled / 2;  // here\n}"
    project.source.write_text(SOURCE.replace("{ return VALUE; }", body))
    flags = {"cxx_args": ["-O3"], "nvcc_args": ["-O3"], "extra_ldflags": ["-s"]}
    assert project.load({"OPBUILD_DEBUG": 1}, **flags) == 1
    steps = ["set breakpoint pending on", f"break answer{suffix}:5", "run", "print doubled"]
    described = json.dumps({"NAME": "answer", "sources": [str(project.source)], **flags})
    command = [gdb, "-nx", "-batch", *(word for step in steps for word in ("-ex", step)), "--args"]
    environment = os.environ | project.environment | {"OPBUILD_DEBUG": "1"}
    said = subprocess.run(
        [*command, sys.executable, LOADER, described], env=environment, capture_output=True
    )
    assert b"// here" in said.stdout, said
    assert b"$1 = 2" in said.stdout, said


@pytest.mark.gpu
def test_compute_sanitizer_names_the_line(cuda_project):
    sanitizer = tools.program("compute-sanitizer", "cuda-sanitizer")
    cuda_project.source.write_text(KERNEL.replace("threadIdx.x", "threadIdx.x + (1ll << 34)"))
    program = f"""
import opbuild, torch
class Fill(opbuild.CUDAOpBuilder):
    NAME = "fill"
    def sources(self): return [{str(cuda_project.source)!r}]
Fill().load().launch(torch.zeros(1, device="cuda"))
torch.cuda.synchronize()
"""
    command = [sanitizer, "--print-limit", "1", sys.executable, "-c", program]
    said = subprocess.run(command, env=os.environ | {"OPBUILD_DEBUG": "1"}, capture_output=True)
    assert b"answer.cu:5" in said.stdout, said


BUILDERS = """
import opbuild
class Host(opbuild.TorchCPUOpBuilder):
    NAME = "host"
    def sources(self): return ["host.cpp"]
    def include_paths(self): return ["in c"]
    def cxx_args(self): return ['-DTEXT="a, b"']
    def variants(self): return [{"WIDTH": 4}]
class Device(opbuild.CUDAOpBuilder):
    NAME = "device"
    def sources(self): return ["device.cu"]
    def nvcc_args(self): return ["-I", "in c", "-D", "ONE=1", "--use_fast_math", "-Xptxas", "-O3"]
"""


def write_database(folder):
    command = [sys.executable, "-m", "opbuild", "compile-commands", "ops.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_clangd_reads_both_languages_without_an_error(tmp_path, nvcc):
    clangd, folder = tools.program("clangd"), tmp_path / "my op"
    script(folder / "ops.py", BUILDERS)
    script(folder / "in c/value.h", "#define VALUE ONE\n")
    script(folder / "device.cu", KERNEL)
    host = "#include <opbuild/parallel.h>\n#include <value.h>\nchar text[WIDTH + 1] = TEXT;\n"
    script(folder / "host.cpp", host)
    theirs = {"directory": "/", "file": "theirs.c", "command": "cc theirs.c"}
    script(folder / "compile_commands.json", json.dumps([theirs]))
    for _ in range(2):
        assert "2 sources" in write_database(folder).stdout
    entries = json.loads((folder / "compile_commands.json").read_text())
    assert (entries[0], len(entries)) == (theirs, 3)

    def check(name):
        command = [clangd, f"--check={folder / name}", "--check-lines=1"]
        return subprocess.run(command, capture_output=True, text=True).stderr

    for name in ("host.cpp", "device.cu"):
        assert "completed, 0 errors" in (said := check(name)), said
    script(folder / "host.cpp", f"{host}int x = misspelt;\n")
    assert "misspelt" in check("host.cpp")


def test_a_file_that_is_no_database_is_left_as_it_is(tmp_path):
    script(tmp_path / "ops.py", BUILDERS)
    theirs = script(tmp_path / "compile_commands.json", '[{"half": ')
    done = write_database(tmp_path)
    assert (done.returncode, theirs.read_text()) == (2, '[{"half": ')
    assert "not a list of compile commands" in done.stderr
