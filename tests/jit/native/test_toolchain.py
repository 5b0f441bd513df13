"""Finding tools, and saying what is wrong with them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opbuild import BuildSpec
from opbuild.errors import InputError, ToolchainError
from opbuild.jit import job_slots, targets, torch_install
from opbuild.jit.native import toolchain
from tests import tools
from tests.jit.project import SOURCE, script

# No toolkit but those that a test puts in sight.
HIDE_TOOLKITS = """
from opbuild.jit.native import toolchain
toolchain.SYSTEM_TOOLKITS = ()
sys.prefix = "/nonexistent"
import filelock, ninja
from opbuild.jit import torch_install
torch_install.folder = lambda folder=torch_install.folder(): folder
sys.path[:] = [p for p in sys.path if not p.endswith("site-packages")]
"""


@pytest.fixture
def bare_path(tmp_path):
    """A PATH with the host's tools and no nvcc."""
    folder = tmp_path / "bare"
    folder.mkdir()
    for name in ("g++", "gcc", "as", "ld", "sh", "rm"):
        (folder / name).symlink_to(shutil.which(name))
    return {"PATH": folder, "CONDA_PREFIX": None}


def test_a_syntax_error_leads_with_file_line_and_cause(either_project):
    either_project.source.write_text(SOURCE.replace("VALUE", "misspelt"))
    error = either_project.error()
    assert re.match(rf"CompileError: {either_project.source}:3:.*misspelt", error)
    assert "misspelt" in Path(re.search("Full log: (.*)", error)[1]).read_text()


def test_a_missing_source_is_named(project):
    project.source.unlink()
    assert f"cannot read {project.source}" in project.error()


def test_an_undefined_symbol_is_named(project):
    project.header.write_text('extern "C" int nowhere();\n#define VALUE nowhere()\n')
    error = project.error()
    assert "undefined symbol: nowhere" in error
    assert "extra_ldflags" in error
    assert (project.error(), project.compiles) == (error, 1)


def test_a_launcher_in_cxx_works(either_project, tmp_path):
    tools.program("ccache")
    env = {"CXX": "ccache g++", "CCACHE_DIR": tmp_path / "cc", "CCACHE_LOGFILE": tmp_path / "log"}
    assert either_project.load(env) == 1
    assert " -c " in (tmp_path / "log").read_text()


def test_ninja_is_found_without_activating_the_venv(project, bare_path):
    assert project.load(bare_path) == 1


def test_no_compiler_says_what_to_install(project):
    error = project.error({"PATH": ""})
    assert error.startswith("ToolchainError: 'answer' needs a C++ compiler")
    assert "apt install g++" in error
    assert "$CXX (nonesuch++: no such program)" in project.error({"CXX": "nonesuch++"})


def test_no_nvcc_lists_where_it_looked_and_what_to_install(cuda_project, bare_path):
    error = cuda_project.error(bare_path, before=HIDE_TOOLKITS)
    for part in ("needs nvcc", "$CUDA_HOME (unset)", "PATH", "conda", "pip wheels", "pip install"):
        assert part in error
    assert "Correct or unset CUDA_HOME" in cuda_project.error({"CUDA_HOME": "/nonexistent"})


def test_nvcc_from_the_pip_wheels_is_enough(cuda_project, bare_path, tmp_path):
    wheels = [path for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    tools.require(wheels, 'nvcc from wheels: pip install ".[cuda]"')
    site = tmp_path / "a site"
    site.mkdir()
    (site / "nvidia").symlink_to(wheels[0].parents[2])
    assert not (wheels[0].parents[1] / "lib64").exists()
    before = f"{HIDE_TOOLKITS}\nsys.path.append({str(site)!r})"
    process = cuda_project.start(bare_path | {"OPBUILD_LOG": "debug"}, before=before)
    output, log = process.communicate()
    assert output == "1\n", log
    assert "NVIDIA's pip wheels" in log


def test_nvcc_from_conda_is_enough(cuda_project, bare_path, tmp_path):
    real, prefix = toolchain.find_toolkit(), tmp_path / "conda"
    target = prefix / f"targets/{os.uname().machine}-linux"
    target.mkdir(parents=True)
    (target / "include").symlink_to(real.include_dir)
    (target / "lib").symlink_to(real.library_dir)
    script(prefix / "bin/nvcc", f'#!/bin/sh\nexec {real.nvcc} "$@"\n')
    (prefix / "bin/nvcc.profile").touch()
    assert cuda_project.load(bare_path | {"CONDA_PREFIX": prefix}, before=HIDE_TOOLKITS) == 1


def test_another_toolkit_in_cuda_home_is_a_miss(cuda_project, tmp_path):
    real = toolchain.find_toolkit().nvcc
    other = script(tmp_path / "other/bin/nvcc", f'#!/bin/sh\nexec {real} -DMORE=1 "$@"\n')
    cuda_project.header.write_text("#ifndef MORE\n#define MORE 0\n#endif\n#define VALUE 1 + MORE\n")
    assert cuda_project.load() == 1
    assert cuda_project.load({"CUDA_HOME": tmp_path / "absent"}) == 1
    assert cuda_project.load({"CUDA_HOME": other.parents[1]}) == 2


@pytest.fixture
def toolkits(tmp_path, monkeypatch):
    """Installs toolkits of several versions: enough of each to be chosen, not to compile."""

    def install(*versions, torch_cuda=None, newest_gcc=99):
        for version in versions:
            home = tmp_path / f"cuda-{version}"
            script(home / "bin/nvcc", f"#!/bin/sh\necho 'Cuda tools, release {version}, V0'\n")
            script(home / "include/crt/host_config.h", f"#if __GNUC__ > {newest_gcc}\n")
            for name in (
                "bin/nvcc.profile",
                "include/cuda_runtime_api.h",
                "lib/libcudart_static.a",
            ):
                script(home / name, "")
        paths = [str(tmp_path / f"cuda-{version}/bin/nvcc") for version in versions]
        monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: [("PATH", paths)])
        monkeypatch.setattr(torch_install, "cuda_version", lambda: torch_cuda)

    for name in ("CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)
    return install


@pytest.mark.parametrize(
    ("versions", "chosen"),
    [(("13.0", "12.4", "12.8"), (12, 8)), (("13.0", "12.4"), (12, 4))],
)
def test_the_toolkit_nearest_to_torch_wins(toolkits, versions, chosen):
    toolkits(*versions, torch_cuda=(12, 8))
    tools = toolchain.find_toolchain(cuda=True)
    assert tools.toolkit.version == chosen
    assert any(line.startswith("passed over: CUDA 13.0") for line in tools.explain())


def test_another_major_version_names_both_and_the_remedy(toolkits, monkeypatch):
    toolkits("11.8", torch_cuda=(13, 0))
    with pytest.raises(ToolchainError, match=r"(?s)CUDA 11\.8.*CUDA 13\.0.*pip install"):
        toolchain.find_toolkit()
    monkeypatch.setenv("DS_SKIP_CUDA_CHECK", "1")
    assert toolchain.find_toolkit().version == (11, 8)


def test_a_host_compiler_too_new_for_nvcc_is_passed_over_or_named(toolkits, tmp_path, monkeypatch):
    real = toolchain.find_toolchain().host
    toolkits("12.4", newest_gcc=real.version[0])
    newer = f'#!/bin/sh\nexec {shutil.which("g++")} -U__GNUC__ -D__GNUC__=98 "$@"\n'
    too_new = script(tmp_path / "bin/c++", newer)
    monkeypatch.setenv("PATH", f"{too_new.parent}:{os.environ['PATH']}")
    assert toolchain.find_toolchain().host.version[0] == 98
    assert toolchain.find_toolchain(cuda=True).host.version == real.version
    monkeypatch.setenv("CXX", str(too_new))
    limit = real.version[0]
    with pytest.raises(ToolchainError, match=rf"(?s)12\.4.*gcc 98.*gcc {limit}.*Install g\+\+-"):
        toolchain.find_toolchain(cuda=True)


def test_a_libstdcxx_older_than_the_compiler_names_both_versions(project, tmp_path):
    for name, version in (("old", "3.4.19"), ("new", "3.4.99")):
        script(tmp_path / name / "map", f"GLIBCXX_{version} {{ global: value; }};")
        script(tmp_path / name / "v.c", "int value(void) { return 1; }")
        build = "gcc -shared -fPIC v.c -Wl,--version-script=map -o libruntime.so"
        subprocess.run(build.split(), cwd=tmp_path / name, check=True)
    project.header.write_text('extern "C" int value();\n#define VALUE value()\n')
    link = [f"-L{tmp_path / 'new'}", "-lruntime"]
    error = project.error({"LD_LIBRARY_PATH": tmp_path / "old"}, extra_ldflags=link)
    assert re.search(r"(?s)needs GLIBCXX_3\.4\.99.*stops at GLIBCXX_3\.4\.19.*CXX.*conda", error)


@pytest.mark.parametrize(
    ("text", "archs"),
    [
        ("8.0;9.0a+PTX", "8.0 9.0a+PTX"),
        ("12.0 10.0", "10.0 12.0"),
        (" 8.6, 7.5;;8.6+ptx ", "7.5 8.6+PTX"),
        ("Ampere;Hopper", "8.0 8.6+PTX 9.0+PTX"),
        ("Ampere+Tegra Turing", "7.5+PTX 8.7"),
        ("Blackwell", "10.0 10.3 12.0 12.1+PTX"),
        ("sm_90a 100f 120", "9.0a 10.0f 12.0"),
        ("'8.0'", "8.0"),
    ],
)
def test_architecture_lists_are_understood(text, archs):
    assert targets.parse_archs(text) == tuple(archs.split())


@pytest.mark.parametrize("word", ["banana", "8", "8.0b", "8.0a", "99.9", "8.0+SASS", "$(id)"])
def test_nonsense_architectures_are_refused_by_name(word):
    with pytest.raises(InputError, match=re.escape(repr(word))):
        targets.parse_archs(f"8.0;{word}")


def test_without_a_gpu_targets_must_be_named(cuda_project):
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    error = cuda_project.error(no_gpu | {"TORCH_CUDA_ARCH_LIST": None})
    assert "Name the targets: TORCH_CUDA_ARCH_LIST" in error
    cuda_project.source.write_text(f"__global__ void kernel() {{}}\n{SOURCE}")
    assert cuda_project.load(no_gpu | {"TORCH_CUDA_ARCH_LIST": "8.0;9.0a+PTX"}) == 1
    binary = next(cuda_project.entries[0].glob("*.so")).read_bytes()
    assert b"sm_80" in binary
    assert b"sm_90a" in binary
    assert "cannot build 'answer' for compute_35" in cuda_project.error(
        {"TORCH_CUDA_ARCH_LIST": 3.5}
    )


def test_a_compiler_killed_for_memory_says_so(either_project):
    either_project.hook("before", "kill -KILL $$")
    error = either_project.error()
    assert "The compiler was killed" in error
    assert "more memory" in error


GIB = 1 << 30
V2 = {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/step/memory.max": "max"}
V1 = {"proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job"}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 16),
        ({"proc/meminfo": f"MemAvailable: {5 * GIB // 1024} kB"}, 5),
        (
            V2 | {"sys/fs/cgroup/job/memory.max": 4 * GIB, "sys/fs/cgroup/job/memory.current": GIB},
            3,
        ),
        (V2 | {"sys/fs/cgroup/memory.max": GIB // 2}, 1),
        (V2 | {"sys/fs/cgroup/job/cpu.max": "250000 100000"}, 3),
        (V1 | {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_the_job_count_respects_memory_and_cgroups(tmp_path, monkeypatch, files, count):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    for name, text in files.items():
        script(tmp_path / name, str(text))
    assert job_slots.job_count(GIB, tmp_path) == count
    monkeypatch.setenv("MAX_JOBS", " 7 ")
    assert job_slots.job_count(GIB, tmp_path) == 7
    monkeypatch.setenv("MAX_JOBS", "lots")
    with pytest.raises(InputError, match="MAX_JOBS='lots'"):
        job_slots.job_count()


def test_a_toolkit_with_another_releases_headers_is_passed_over_or_named(toolkits, tmp_path):
    toolkits("13.0", "13.1", torch_cuda=(13, 0))
    header = "include/cuda_runtime_api.h"
    script(tmp_path / "cuda-13.0" / header, "#define CUDART_VERSION  13020\n")
    script(tmp_path / "cuda-13.1" / header, "#define CUDART_VERSION  13010\n")
    assert toolchain.find_toolkit().version == (13, 1)
    shutil.rmtree(tmp_path / "cuda-13.1")
    with pytest.raises(ToolchainError, match=r"(?s)CUDA 13\.0, and its headers .* 13\.2.*pip"):
        toolchain.find_toolkit()


def test_gcc_9_builds_light_ops_and_is_passed_over_where_torch_needs_cpp20(tmp_path, monkeypatch):
    older = f'#!/bin/sh\nexec {shutil.which("g++")} -U__GNUC__ -D__GNUC__=9 "$@"\n'
    old = script(tmp_path / "c++", older)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(torch_install, "release", lambda: (2, 13))
    heavy = BuildSpec("heavy", links_torch=True)
    assert toolchain.toolchain_for(BuildSpec("light")).host.version[0] == 9
    assert toolchain.toolchain_for(heavy).host.version[0] > 9
    monkeypatch.setenv("CXX", str(old))
    with pytest.raises(ToolchainError, match=r"gcc 9.*older than 10, which C\+\+20 needs"):
        toolchain.toolchain_for(heavy)
