"""Whatever changes a build's result causes a rebuild, and nothing else does."""

import copy
import os
import shlex
import shutil
import subprocess

import pytest

from opbuild.jit import targets, torch_install
from tests import tools
from tests.jit.project import SOURCE, Project, script


def test_a_header_edit_is_seen_even_with_the_same_size_and_mtime(either_project):
    project = either_project
    assert project.load() == 1
    before = project.header.stat()
    project.header.write_text("#define VALUE 2\n")
    os.utime(project.header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.header.stat().st_size == before.st_size
    assert project.load() == 2


def test_a_header_that_only_device_code_includes_is_watched(cuda_project):
    device = cuda_project.source.with_name("device.h")
    device.write_text("")
    cuda_project.source.write_text(f'#ifdef __CUDA_ARCH__\n#include "device.h"\n#endif\n{SOURCE}')
    assert cuda_project.load() == 1
    device.write_text("#error edited\n")
    assert "device.h:1" in cuda_project.error()


def test_two_versions_share_a_cache_with_one_compile_each(project):
    for value in (1, 2, 1, 2):
        project.set_value(value)
        assert project.load() == value
    assert project.compiles == 2


def test_moved_sources_and_a_moved_cache_need_no_compile(project, tmp_path):
    def flags(folder):
        return {"include_paths": [folder / "a"], "cxx_args": [f"-I{folder / 'b'}"]}

    old, new = project.source.parent, tmp_path / "elsewhere" / "deeper"
    for name, text in {"a/x.h": '#include "../y.h"', "y.h": "#include <z.h>", "b/z.h": ""}.items():
        script(old / name, text)
    project.header.write_text("#include <x.h>\n#define VALUE 1\n")
    assert project.load(**flags(old)) == 1
    shutil.move(old, new)
    project.cache = project.cache.rename(tmp_path / "moved")
    project.source = new / project.source.name
    assert (project.load(**flags(new)), project.compiles) == (1, 1)
    (new / "y.h").write_text("#error edited\n")
    assert "y.h:1" in project.error(**flags(new))


def test_an_edit_takes_effect_in_the_same_process(project, monkeypatch):
    builder = project.builder(monkeypatch)
    template = "inline int& kept() { static int value = %d; return value; }\n"
    project.source.write_text(template % 10 + SOURCE.replace("VALUE", "kept()"))
    first = builder.load()
    project.source.write_text(template % 20 + SOURCE.replace("VALUE", "kept()"))
    assert (builder.load().answer(), first.answer()) == (20, 10)
    assert builder.load() is builder.load() is copy.deepcopy(builder).load()


def test_variants_build_on_first_use_under_their_own_keys(project, monkeypatch):
    project.header.write_text("")
    builder = project.builder(monkeypatch)
    assert [builder.kernels(VALUE=v).answer() for v in (3, "(2 + 2)", 3)] == [3, 4, 3]
    assert project.compiles == 2


@pytest.mark.parametrize("hidden", ["own", "system", "nested", "asked about"])
def test_a_new_header_that_hides_another_is_noticed(project, tmp_path, hidden):
    first, second = tmp_path / "first", tmp_path / "second"
    script(second / "own.h", "")
    script(second / "sub/outer.h", '#include "own.h"\n')
    include, newcomer = {
        "own": ("#include <own.h>", first / "own.h"),
        "system": ("#include <fnmatch.h>", first / "fnmatch.h"),
        "nested": ("#include <sub/outer.h>", second / "sub/own.h"),
        "asked about": ("#if __has_include(<new.h>)\n#define NEW\n#endif", first / "new.h"),
    }[hidden]
    choice = "#ifdef NEW\n#define VALUE 2\n#else\n#define VALUE 1\n#endif\n"
    project.header.write_text(f"{include}\n{choice}")
    assert project.load(include_paths=[first, second]) == 1
    script(newcomer, "#define NEW\n")
    assert project.load(include_paths=[first, second]) == 2


@pytest.mark.parametrize("way", ["-isystem", "-include", "CPATH", "absolute", "options file"])
def test_a_header_is_watched_however_it_is_reached(project, tmp_path, way):
    header, options = tmp_path / "far/far.h", tmp_path / "options"
    text, arguments = {
        "-isystem": ("#include <far.h>", {"cxx_args": ["-isystem", header.parent]}),
        "-include": ("", {"cxx_args": ["-include", header]}),
        "CPATH": ("#include <far.h>", {"env": {"CPATH": header.parent}}),
        "absolute": (f'#include "{header}"', {}),
        "options file": ("", {"cxx_args": [f"@{options}"]}),
    }[way]
    project.header.write_text(text)
    for value in (1, 2):
        script(header, f"#define VALUE {value}\n")
        options.write_text(f"-DVALUE={value}")
        assert project.load(**arguments) == value


def test_a_header_is_watched_through_a_link_that_is_turned(project, tmp_path):
    project.header.write_text("#include <far.h>")
    current = tmp_path / "the-current-release"
    for value in (1, 2):
        current.unlink(missing_ok=True)
        current.symlink_to(script(tmp_path / f"{value}/far.h", f"#define VALUE {value}").parent)
        assert project.load(cxx_args=["-MMD", "-isystem", current]) == value


def test_a_named_folder_inside_a_system_one_is_the_ops_own(project, tmp_path):
    system = tmp_path / "usr/include"
    cxx = script(tmp_path / "cxx", f'#!/bin/sh\nexec {project.cxx} -idirafter {system} "$@"\n')
    project.header.write_text("#include <far.h>")
    for value in (1, 2):
        far = script(system / f"library-{value}/far.h", f"#define VALUE {value}")
        assert project.load({"CXX": cxx}, include_paths=[far.parent]) == value


def test_a_copied_op_still_watches_a_header_that_it_names_in_full(project, tmp_path):
    original = project.header
    project.source.write_text(SOURCE.replace("value.h", str(original)))
    assert project.load() == 1
    project.source = shutil.copytree(original.parent, tmp_path / "copy") / project.source.name
    original.write_text("#define VALUE 2\n")
    assert project.load() == 2


def test_ccache_with_a_base_folder_still_gives_hits(project, tmp_path):
    tools.program("ccache")
    env = {"CXX": "ccache g++", "CCACHE_DIR": tmp_path / "cc", "CCACHE_BASEDIR": tmp_path}
    assert project.load(env) == project.load(env | {"OPBUILD_NO_JIT": 1}) == 1


def test_a_deleted_header_is_an_error_and_not_a_hit(project):
    assert project.load() == 1
    project.header.rename(project.header.with_name("renamed.h"))
    assert "value.h: No such file" in project.error()


def test_a_static_library_is_in_the_key(project, tmp_path):
    project.header.write_text('extern "C" int value();\n#define VALUE value()\n')
    for value in (1, 2):
        (tmp_path / "v.c").write_text(f"int value(void) {{ return {value}; }}")
        subprocess.run(
            "gcc -fPIC -c v.c && ar rcs libv.a v.o", shell=True, cwd=tmp_path, check=True
        )
        assert project.load(extra_ldflags=[f"-L{tmp_path}", "-lv"]) == value


def test_flags_are_in_the_key_wherever_they_come_from(cuda_project):
    cuda_project.header.write_text("")
    for value in (1, 2):
        assert cuda_project.load({"NVCC_APPEND_FLAGS": f"-DVALUE={value}"}) == value


def test_a_chosen_compiler_is_a_miss_and_an_absent_one_is_not(project, tmp_path):
    project.header.write_text("#ifndef VALUE\n#define VALUE 1\n#endif\n")
    other = script(tmp_path / "other", f'#!/bin/sh\nexec {project.cxx} -DVALUE=2 "$@"\n')
    assert project.load({"CXX": other}) == 2
    assert project.load({"PATH": ""}) == 2
    assert project.load() == 1
    assert project.load({"CXX": "c++ -DVALUE=3"}) == 3
    assert (project.load({"CXX": other}), project.load(), project.compiles) == (2, 1, 3)
    assert project.load({"CXX": tmp_path / "gone"}) in (1, 2)


@pytest.mark.parametrize("edited", ["answer.cpp", "value.h"])
def test_an_edit_during_the_compile_is_not_filed_under_the_wrong_key(project, edited):
    path = shlex.quote(str(project.source.with_name(edited)))
    change = "s/return VALUE/return 2/; s/VALUE 1/VALUE 2/"
    # The compiler reads the edited file, which is then put back as it was.
    project.hook("before", f"cp -p {path} {path}.old; sed -i '{change}' {path}")
    project.hook("after", f"cp -p {path}.old {path}")
    assert project.load() == 1
    assert (project.load(), len(project.entries)) == (1, 1)


def other_torch(folder):
    """An installed torch of another version, as far as a build can tell."""
    real = torch_install.folder()
    script(folder / "torch/__init__.py", "import sys; sys.modules['opbuild._torch'] = sys\n")
    script(folder / "torch/library.py", "Library = None\n")
    script(folder / "torch/version.py", "__version__ = '2.99.0'\ncuda = None\n")
    for name in ("include", "lib"):
        (folder / "torch" / name).symlink_to(real / name)
    path = f"{folder}:{os.environ.get('PYTHONPATH', '')}"
    return {"PYTHONPATH": path, "LD_LIBRARY_PATH": real / "lib"}


def test_torch_versions_share_light_ops_and_keep_linked_ones_apart(project, tmp_path):
    other = other_torch(tmp_path / "site")
    assert (project.load(), project.load(other), project.compiles) == (1, 1, 1)
    for env in ({}, other, other):
        assert project.load(env, links_torch=True) == 1
    assert project.compiles == 3


def lacking(feature):
    features = sorted(targets.cpu_features() - {feature})
    return f"from opbuild.jit import targets; targets.cpu_features = lambda: frozenset({features})"


@pytest.mark.skipif("avx2" not in targets.cpu_features(), reason="needs AVX2")
@pytest.mark.parametrize("flag", ["-march=native", "-march=haswell", "-mavx2"])
def test_a_host_never_loads_instructions_that_it_lacks(project, flag):
    assert project.load(cxx_args=[flag]) == 1
    for env in ({"OPBUILD_NO_JIT": 1}, {}):
        error = project.error(env, cxx_args=[flag], before=lacking("avx2"))
        assert "CPU features" in error
        assert "avx2" in error


def test_hosts_with_other_features_share_a_baseline_build(project):
    assert (project.load(), project.load(before=lacking("avx2")), project.compiles) == (1, 1, 1)


@pytest.mark.parametrize("suffix", [".cpp", ".cu"])
def test_odd_paths_names_and_flags_stay_text(tmp_path, suffix):
    proof = tmp_path / "executed"
    odd = "a b é $HOME $(touch executed) `id`,;#'x"
    project = Project(tmp_path / odd, suffix, name=f'{odd}"\\:')
    project.source = project.source.rename(project.source.with_name(f"é $(id) #{suffix}"))
    extra = script(tmp_path / odd / "in, c$/é #$.h", "#define MORE 0\n")
    project.header.write_text('#include "é #$.h"\n#define VALUE sizeof(TEXT) + MORE\n')
    text = f"$(touch {proof}); `touch {proof}`, 'é' $x"
    flags = [f'-DTEXT="{text}"']
    members = {"include_paths": [extra.parent], "cxx_args": flags, "nvcc_args": flags}
    members["NAME"] = f"../../{odd}"
    assert project.load(**members) == len(text.encode()) + 1
    extra.write_text("#define MORE 100\n")
    assert project.load(**members) == len(text.encode()) + 101
    assert len(project.entries) == 2
    assert not list(tmp_path.rglob("executed"))


def test_a_flag_that_nvcc_would_give_to_a_shell_is_refused(cuda_project):
    assert "would hand to a shell" in cuda_project.error(nvcc_args=["-Xcompiler=-W$(id)"])


def test_a_line_break_in_a_flag_is_refused(project):
    assert "line break" in project.error(cxx_args=["-DX=1\nbuild x: phony"])


@pytest.mark.parametrize(
    ("suffix", "flags"),
    [
        (".cpp", "@{options}"),
        (".cpp", "-Wp,-I{first},-I{second}"),
        (".cu", "--options-file {options}"),
        (".cu", "-Xcompiler=-I{first},-I{second}"),
    ],
)
def test_the_compiler_says_where_it_searched(tmp_path, suffix, flags):
    if suffix == ".cu":
        tools.nvcc()
    project, first, second = Project(tmp_path, suffix), tmp_path / "first", tmp_path / "second"
    options = script(tmp_path / "options", f"-I{first} -I{second}")
    words = flags.format(options=options, first=first, second=second).split()
    project.header.write_text("#include <far.h>")
    for value, folder in enumerate([second, first]):
        script(folder / "far.h", f"#define VALUE {value}")
        assert project.load(**{"nvcc_args" if suffix == ".cu" else "cxx_args": words}) == value


def test_an_option_file_inside_another_is_watched(project, tmp_path):
    project.header.write_text("")
    outer = script(tmp_path / "outer", f"@{tmp_path / 'inner'}")
    for value in (1, 2):
        script(tmp_path / "inner", f"-DVALUE={value}")
        assert project.load(cxx_args=[f"@{outer}"]) == value
