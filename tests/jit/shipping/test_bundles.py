"""Building ahead of time, and running where nothing can be compiled."""

import shutil

import pytest

import opbuild
from opbuild.errors import CompileError
from opbuild.jit import targets
from opbuild.jit.shipping import bundle
from tests.jit.project import SOURCE

SEALED = {"OPBUILD_NO_JIT": 1, "PATH": ""}


def on_gpu(*capability):
    return f"from opbuild.jit import targets; targets.visible_gpus = lambda: [{capability}]"


def build(builder, out, archs=None):
    with bundle.targeting(archs):
        return bundle.build_units(bundle.units_of([builder]), out)


def test_a_bundle_runs_with_no_compiler_and_a_miss_names_the_part(project, tmp_path, monkeypatch):
    out = tmp_path / "bundle"
    build(project.builder(monkeypatch), out)
    sealed = SEALED | {"OPBUILD_PREBUILT": f"{tmp_path / 'absent'}:{out}"}
    shutil.rmtree(project.cache)  # It has the objects.
    assert project.load(sealed) == 1
    assert not project.cache.exists()
    assert "C++ flags: built with [], wanted ['-DX']" in project.error(sealed, cxx_args=["-DX"])
    assert "holds no build of this op" in project.error(sealed, NAME="other")
    project.set_value(2)
    error = project.error(sealed)
    assert error.startswith("NotPrebuiltError")
    assert "differs in headers: value.h" in error
    assert "absent: no such folder" in error
    project.source.write_text(f"{SOURCE}\n")
    assert "sources: answer.cpp" in project.error(sealed)
    assert project.load({"OPBUILD_PREBUILT": out}) == 2


def test_a_bundle_serves_each_gpu_that_its_code_runs_on(cuda_project, tmp_path, monkeypatch):
    out = tmp_path / "bundle"
    build(cuda_project.builder(monkeypatch), out, "8.0;9.0a")
    sealed = SEALED | {"OPBUILD_PREBUILT": out, "TORCH_CUDA_ARCH_LIST": None}
    assert cuda_project.load(sealed, before=on_gpu(9, 0)) == 1
    assert cuda_project.load(sealed, before=on_gpu(8, 6)) == 1
    # Container images often name more architectures than the machine has.
    wide = sealed | {"TORCH_CUDA_ARCH_LIST": "7.5 9.0 12.0+PTX"}
    assert cuda_project.load(wide, before=on_gpu(9, 0)) == 1
    error = cuda_project.error(sealed, before=on_gpu(10, 0))
    assert "targets: built for 8.0;9.0a, wanted 10.0" in error
    old_driver = "from opbuild.cuda import driver; driver.version = lambda: (11, 8)"
    assert "too new for this driver" in cuda_project.error(
        wide, before=f"{on_gpu(9, 0)}\n{old_driver}"
    )


@pytest.mark.parametrize(
    ("built", "wanted", "fits"),
    [
        ("8.0+PTX", "12.0", True),
        ("8.6", "8.0", False),
        ("9.0", "9.0a", False),
        ("9.0a+PTX", "10.0", False),
        ("10.0f", "10.3", True),
        ("10.0a", "10.3", False),
    ],
)
def test_which_targets_can_stand_in(monkeypatch, built, wanted, fits):
    monkeypatch.setattr(targets, "visible_gpus", list)
    assert targets.can_stand_in([built], [wanted]) is fits


def test_variants_and_parts_are_built_once_and_a_failure_spares_the_rest(
    project, tmp_path, monkeypatch
):
    project.header.write_text("")
    part = project.builder(monkeypatch, variants=[{"VALUE": 2}, {"VALUE": "?"}])
    whole = project.builder(monkeypatch, variants=[{"VALUE": 1}, {"VALUE": 2}], parts=[part])
    whole.build(VALUE=1)
    outcomes = build(whole, tmp_path / "bundle")
    assert [(o.compiled, type(o.error)) for o in outcomes] == [
        (False, type(None)),
        (True, type(None)),
        (False, CompileError),
    ]
    assert len(list(tmp_path.glob("bundle/entries/*"))) == 2


def test_a_variant_for_another_processor_is_built_once(project, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "cpu_features", frozenset)
    builder = project.builder(monkeypatch, cxx_args=["-march=native"])
    assert builder.build() == builder.build()
    assert not build(builder, tmp_path / "bundle")[0].compiled
    assert project.compiles == 1


def test_another_compiler_gets_the_cache_and_bundles(project, tmp_path, monkeypatch):
    calls = []

    class Shouting(opbuild.Compiler):
        def compile(self, spec, folder):
            calls.append(spec.name)
            (folder / "loud").write_text(project.header.read_text().upper())
            (folder / "note").write_text("beside")
            return opbuild.Compiled(folder / "loud", [folder / "note"], [project.header])

        def load(self, artifact, spec):
            return artifact.read_text(), artifact.with_name("note").read_text()

    builder = project.builder(monkeypatch, compiler=Shouting())
    for text in ("a", "b", "a"):
        project.header.write_text(text)
        assert builder.load() == (text.upper(), "beside")
    build(builder, tmp_path / "bundle")
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("OPBUILD_PREBUILT", str(tmp_path / "bundle"))
    assert builder.build().with_name("note").is_relative_to(tmp_path / "bundle")
    assert len(calls) == 2


def test_a_bundle_loads_for_a_user_who_has_no_home(project, tmp_path):
    assert project.load() == 1
    homeless = {"OPBUILD_CACHE_DIR": None, "XDG_CACHE_HOME": None, "OPBUILD_LOG": "info"}
    homeless |= {"HOME": "nowhere", "OPBUILD_PREBUILT": project.cache.rename(tmp_path / "bundle")}
    assert project.load(homeless) == 1
