"""An op for torch's stable ABI serves later versions, as far as what it includes allows."""

import pytest

from opbuild.errors import NotPrebuiltError
from opbuild.jit import torch_install
from opbuild.jit.native import stable_abi

TARGET = "-DTORCH_TARGET_VERSION=0x020a000000000000"
LIMITED = "-DPy_LIMITED_API=0x030A0000"
STABLE = "#include <torch/csrc/stable/version.h>\n"


def pretend(monkeypatch, torch=None, python=None):
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    if torch:
        monkeypatch.setattr(torch_install, "release", lambda: torch)
        monkeypatch.setattr(torch_install, "build_id", lambda: f"{torch} of another day")
    if python:
        monkeypatch.setattr(stable_abi, "python_build", lambda: python)


def bundled(project, monkeypatch, text, *flags):
    project.source.write_text(text)
    builder = project.builder(monkeypatch, cxx_args=flags)
    builder.build()
    monkeypatch.setenv("OPBUILD_PREBUILT", str(project.cache.rename(project.folder / "bundle")))
    return builder


def test_one_bundle_serves_every_version_from_its_target_on(project, monkeypatch):
    builder = bundled(project, monkeypatch, f"{STABLE}#include <Python.h>\n", TARGET, LIMITED)
    for release in ((2, 10), (3, 0)):
        pretend(monkeypatch, release, "cpython-399")
        assert builder.build().is_relative_to(project.folder / "bundle")
    pretend(monkeypatch, (2, 9))
    with pytest.raises(NotPrebuiltError, match=r"it targets 2\.10, and this is 2\.9"):
        builder.build()


def test_without_a_target_it_serves_the_version_that_built_it_and_later(project, monkeypatch):
    builder = bundled(project, monkeypatch, STABLE)
    pretend(monkeypatch, (3, 0), "cpython-399")
    assert builder.build().exists()
    pretend(monkeypatch, (2, 10))
    with pytest.raises(NotPrebuiltError, match="it targets"):
        builder.build()


@pytest.mark.parametrize(
    ("header", "other"),
    [("c10/macros/Export.h", {"torch": (3, 0)}), ("Python.h", {"python": "cpython-399"})],
)
def test_a_header_outside_the_stable_abi_ties_it_to_one_build(project, monkeypatch, header, other):
    builder = bundled(project, monkeypatch, f"{STABLE}#include <{header}>\n")
    pretend(monkeypatch, **other)
    with pytest.raises(NotPrebuiltError, match="more than the stable ABI"):
        builder.build()
