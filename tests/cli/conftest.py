"""Runs the command line in this process, with a cache of the test's own."""

import json
import sys
from dataclasses import dataclass

import pytest

from opbuild.cli import main


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBUILD_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("OPBUILD_PREBUILT", "OPBUILD_NO_JIT", "TORCH_CUDA_ARCH_LIST", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def cli(cache, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in argv])
        return Run(stop.value.code, *capsys.readouterr())

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def ops(tmp_path):
    """A file of builders. The compiler of most only copies, so that the tests are quick."""
    (tmp_path / "answer.cpp").write_text(
        "#include <opbuild/op.h>\nint64_t answer() { return N; }\nOPBUILD_EXPORT(answer);\n"
    )
    (tmp_path / "typo.cpp").write_text("int f() { return missing; }\n")
    (tmp_path / "my_ops.py").write_text(_BUILDERS)
    return tmp_path / "my_ops.py"


_BUILDERS = """
import opbuild

print("noise from an import")


class Copying(opbuild.Compiler):
    def compile(self, spec, folder):
        (folder / "blob").write_bytes(bytes(10_000))
        return opbuild.Compiled(folder / "blob")


class Blobs(opbuild.OpBuilder):
    NAME = "[bold]blobs:smile:"

    def variants(self):
        return [{"N": n} for n in range(3)]

    def compiler(self):
        return Copying()


class Answer(opbuild.OpBuilder):
    NAME = "answer"

    def sources(self):
        return ["answer.cpp"]

    def variants(self):
        return [{"N": 42}]


class Typo(opbuild.OpBuilder):
    NAME = "typo"

    def sources(self):
        return ["typo.cpp"]

    def variants(self):
        return [{"N": 1}, {"N": 2}]


class Elsewhere(Blobs):
    NAME = "elsewhere"

    def is_compatible(self, verbose=False):
        if verbose:
            print("It needs a widget.")
        return False


class Raises(Blobs):
    NAME = "raises"

    def variants(self):
        raise KeyError("oops")
"""
