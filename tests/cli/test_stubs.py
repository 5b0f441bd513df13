"""`opbuild stubs` writes what mypy accepts, and with it mypy finds wrong calls."""

import re
import subprocess
import sys

import pytest

SOURCE = r"""
#include <opbuild/op.h>
#include <tuple>
#include <vector>
using namespace opbuild;
std::tuple<Tensor, int> scale(MutableTensor x, double, std::optional<DType>) { return {x, 0}; }
OPBUILD_EXPORT(scale, "x, by=-inf, *, dtype=None", "Scales \"\"\"é\"\"\".\nA \\ too.");
std::vector<int> list(std::vector<int> items, const char*) { return items; }
OPBUILD_EXPORT(list);
void nothing() {}
OPBUILD_EXPORT_AS(lambda, nothing);
OPBUILD_EXPORT(nothing);
"""
BUILDER = """
import opbuild

class Scale(opbuild.OpBuilder):
    NAME = "scale"

    def sources(self):
        return ["scale.cpp"]
"""
USE = """import torch
import scale_kernels as op

def use(x: torch.Tensor, kind: torch.dtype) -> list[int]:
    same: torch.Tensor = op.scale(x, 2, dtype=kind)[0]
    op.nothing()
    op.scale(x, by="2")
    op.scale(x, 2, kind)
    op.list(items=[1])
    return op.list((1, 2), "")
"""


@pytest.fixture
def scale(tmp_path):
    (tmp_path / "scale.cpp").write_text(SOURCE, encoding="utf-8")
    (tmp_path / "scale.py").write_text(BUILDER)
    return tmp_path / "scale.py"


def test_mypy_accepts_the_stub_and_finds_wrong_calls(cli, scale, tmp_path):
    pytest.importorskip("mypy")
    run = cli("stubs", scale, "--out", "typed")
    assert (run.code, run.out) == (0, "typed/scale_kernels.pyi\n")
    folder = tmp_path / "typed"
    # mypy takes a minute to read the real torch.
    (folder / "torch.pyi").write_text("class Tensor: ...\nclass dtype: ...\n")
    (folder / "use.py").write_text(USE)
    command = [sys.executable, "-m", "mypy", "--strict", "--no-site-packages", "."]
    said = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    assert set(re.findall(r"(\S+): error", said)) == {"use.py:7", "use.py:8", "use.py:9"}, said

    stub = folder / "scale_kernels.pyi"
    assert cli("stubs", scale, "--out", "typed").code == 0
    stub.write_text("# Mine.\n")
    run = cli("stubs", scale, "--out", "typed")
    assert (run.code, stub.read_text()) == (2, "# Mine.\n")
    assert "not one of our stubs" in run.err
    assert "Cannot write the stubs" in cli("stubs", scale, "--out", scale).err


def test_an_op_with_no_light_functions_is_explained(cli, ops):
    run = cli("stubs", f"{ops}:Blobs")
    assert run.code == 2 and "nothing to describe" in run.err
    assert "Name the ops" in cli("stubs").err
