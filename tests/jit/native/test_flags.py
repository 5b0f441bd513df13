"""Flags and variables as real projects, images and clusters spell them."""

import subprocess

import pytest

from opbuild.errors import InputError, ToolchainError
from opbuild.jit import targets
from opbuild.jit.native import diagnosis, toolchain
from opbuild.jit.native.commands import Commands
from tests import tools
from tests.jit.cache.test_key import lacking
from tests.jit.project import script


@pytest.fixture
def commands(cuda_project, monkeypatch, tmp_path):
    def of(**members):
        spec = cuda_project.builder(monkeypatch, **members).spec()
        (tmp_path / "work").mkdir()
        return Commands(spec, toolchain.toolchain_for(spec), tmp_path / "work")

    return of


def test_common_spellings_of_nvcc_flags_build(cuda_project, tmp_path):
    far = script(tmp_path / "far/far.h", "#define VALUE sizeof(uint16_t)\n")
    cuda_project.header.write_text("#include <far.h>\n")
    given = [
        "-Xcompiler",
        f"-I{far.parent}",
        "-include",
        "cstdint",
        "--compiler-options",
        "'-fPIC'",
    ]
    given += ["-gencode", 'arch=compute_80,code="sm_80,compute_80"']
    assert cuda_project.load(nvcc_args=given, extra_ldflags=["-lcudart"]) == 2


def test_a_header_that_is_included_by_a_flag_and_by_name_is_in_the_key(project, tmp_path):
    project.header.write_text("")
    for name, value in (("a.h", 1), ("b.h", 2), ("b.h", 3)):
        far = script(tmp_path / "far" / name, f"#define VALUE {value}\n")
        assert project.load(include_paths=[far.parent], cxx_args=["-include", name]) == value


def test_a_level_for_ptxas_leaves_host_code_optimised(commands, cuda_project):
    assert "-O2" in commands(nvcc_args=["-Xptxas", "-O3"]).compile(0, cuda_project.source)


def test_a_path_or_a_macro_names_no_target():
    assert targets.named_in(["-I", "/kernels/arch/sm_80", "-Darch=sm_75"]) == ()
    assert targets.named_in(["-I", "/arch/sm_80", "-arch", "sm_90a"]) == ("9.0a",)
    with pytest.raises(InputError, match="other GPUs with each toolkit"):
        targets.named_in(["-arch=all-major"])


def test_a_library_of_the_pip_wheels_links_by_its_plain_name(commands, tmp_path, monkeypatch):
    real, home = toolchain.find_toolkit(), tmp_path / "wheels"
    for name in ("libcublas.so.13", "libcurand.so", "libcurand.so.10"):
        script(home / name, "")
    wheels = toolchain.Toolkit(real.nvcc, real.version, "wheels", real.include_dir, home)
    monkeypatch.setattr(toolchain, "find_toolkit", lambda *arguments: wheels)
    link = commands(extra_ldflags=["-lcublas", "-lcurand"]).link(["0.o"])
    assert {"-l:libcublas.so.13", "-lcurand"} <= set(link)


def test_a_bundle_outlives_the_variables_of_conda_and_of_cluster_modules(cuda_project, tmp_path):
    project, toolkit = cuda_project, toolchain.find_toolkit()
    conda = {"CXX": project.cxx, "NVCC_PREPEND_FLAGS": f" -ccbin={project.cxx}"}
    assert project.load(conda | {"LD_RUN_PATH": "/modules/gcc/lib64"}) == 1
    compiles, bundle = project.compiles, project.cache.rename(tmp_path / "bundle")
    for env in ({}, {"CPATH": toolkit.include_dir, "CXX": "g++"}):
        assert project.load(env | {"OPBUILD_PREBUILT": bundle}) == 1
    assert (project.compiles, project.entries) == (compiles, [])


def test_another_run_path_is_a_miss_in_the_cache(project):
    assert (project.load(), project.load({"LD_RUN_PATH": "/lib"}), project.compiles) == (1, 1, 2)


def test_the_host_compiler_that_a_flag_names_is_the_one_judged(project, monkeypatch):
    monkeypatch.delenv("NVCC_CCBIN", raising=False)
    tools = toolchain.find_toolchain(cuda=True, nvcc_args=["-ccbin", str(project.cxx)])
    assert tools.nvcc_host.command == (str(project.cxx),) != tools.host.command


def test_an_archive_on_the_library_path_is_in_the_key(project, tmp_path):
    project.header.write_text('extern "C" int value();\n#define VALUE value()\n')
    for value in (1, 2):
        (tmp_path / "v.c").write_text(f"int value(void) {{ return {value}; }}")
        for command in ("gcc -fPIC -c v.c", "ar rcs libv.a v.o"):
            subprocess.run(command.split(), cwd=tmp_path, check=True)
        assert project.load({"LIBRARY_PATH": tmp_path}, extra_ldflags=["-lv"]) == value


@pytest.mark.skipif("avx2" not in targets.cpu_features(), reason="needs AVX2")
def test_instructions_from_an_options_file_are_judged(project, tmp_path):
    given = [f"@{script(tmp_path / 'options', '-mavx2')}"]
    assert "it uses avx2" in project.error(cxx_args=given, before=lacking("avx2"))


def test_a_quoted_line_of_source_is_not_taken_for_the_cause(project):
    project.header.write_text('auto text = misspelt("No space left on device");\n')
    assert project.error().startswith(f"CompileError: {project.header}:1:")


def test_two_flags_in_one_item_get_a_hint(project):
    assert "No shell splits '-O3 -g'" in project.error(cxx_args=["-O3 -g"])


def test_clang_builds_and_names_the_openmp_that_it_lacks(project):
    clang = tools.program("clang++", "clang")
    assert project.load({"CXX": clang}) == 1
    # What a clang without its OpenMP package says.
    lacks = script(project.tools / "lacks", f'#!/bin/sh\nexec {clang} -nobuiltininc "$@"\n')
    project.source.write_text("#include <omp.h>\n")
    assert "apt install libomp-" in project.error({"CXX": lacks})


def test_parts_of_two_cuda_releases_are_not_blamed_on_the_source(commands):
    said = "ptxas k.ptx, line 9; fatal   : Unsupported .version 9.2; current version is '9.0'\n"
    error = diagnosis.failure(said, commands(), 1)
    assert isinstance(error, ToolchainError)
    assert "writes PTX 9.2, and its ptxas reads up to 9.0" in str(error)
