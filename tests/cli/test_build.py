"""`opbuild build`, and the conventions that all commands share."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import opbuild
from opbuild.cli import arguments

COMMAND = [sys.executable, "-m", "opbuild"]


def states(run):
    return [build["state"] for build in run.json["builds"]]


def test_every_variant_is_built_once(cli, ops, cache):
    first, second = (cli("build", f"{ops}:Blobs", "--json") for _ in range(2))
    assert (first.code, states(first), states(second)) == (0, ["built"] * 3, ["reused"] * 3)
    assert [build["variant"] for build in first.json["builds"]] == [{"N": n} for n in "012"]
    assert all(Path(build["path"]).is_relative_to(cache) for build in first.json["builds"])


def test_a_bundle_runs_without_a_compiler(cli, ops, cache, tmp_path, monkeypatch):
    bundle = tmp_path / "my bundle $é"
    run = cli("build", "my_ops:Answer", "--out", bundle)
    assert run.code == 0
    assert f"OPBUILD_PREBUILT='{bundle}' OPBUILD_NO_JIT=1" in run.out
    assert not list(bundle.glob("locks/*")) and not list(cache.glob("entries/*"))
    monkeypatch.setenv("OPBUILD_PREBUILT", str(bundle))
    monkeypatch.setenv("OPBUILD_NO_JIT", "1")
    monkeypatch.setenv("PATH", "")
    assert sys.modules["my_ops"].Answer().kernels(N=42).answer() == 42


def test_a_bundle_leaves_the_other_files_of_its_folder(cli, ops, tmp_path):
    mine = [tmp_path / "out" / folder / "notes.txt" for folder in ("logs", "tmp", "locks")]
    for file in mine:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    assert cli("build", f"{ops}:Blobs", "--out", "out").code == 0
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_a_failure_is_explained_once_and_the_rest_are_built(cli, ops):
    run = cli("build", f"{ops}:Typo", f"{ops}:Blobs")
    assert run.code == 1
    assert "3 built, 0 reused, 2 failed" in run.out
    assert run.err.count("CompileError") == 1
    assert "typo.cpp:1" in run.err and "Traceback" not in run.err


def test_a_failure_is_in_the_json(cli, ops, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = cli("build", f"{ops}:Answer", "--json")
    assert (run.code, run.json["builds"][0]["error"]["type"]) == (1, "ToolchainError")


def test_arch_takes_the_cuda_builders_and_needs_no_gpu(cli, monkeypatch):
    # With no toolkit the builds fail at once, and still show what they were for.
    monkeypatch.setenv("CUDA_HOME", "/no/such/toolkit")
    run = cli("build", "workspace", "--arch", "8.0;9.0a", "--json")
    assert [build["targets"] for build in run.json["builds"]] == [["8.0", "9.0a"]]
    assert "TORCH_CUDA_ARCH_LIST" not in os.environ


def test_all_skips_what_cannot_run_here_unless_it_is_for_a_bundle(cli, ops, monkeypatch):
    cli("doctor", ops)
    module = sys.modules["my_ops"]
    portable = type("Plain", (opbuild.OpBuilder,), {"NAME": "plain"})
    monkeypatch.setattr(
        arguments, "all_builders", lambda owner: [module.Blobs, module.Elsewhere, portable]
    )
    here = cli("build", "--all", "--json")
    assert (here.code, len(here.json["builds"])) == (0, 3)
    assert here.json["skipped"]["elsewhere"] == "It needs a widget."
    assert "nothing to compile" in here.json["skipped"]["plain"]
    assert len(cli("build", "--all", "--out", "bundle", "--json").json["builds"]) == 6


def test_names_are_printed_as_they_are(cli, ops):
    assert "built   [bold]blobs:smile: N=0" in cli("build", f"{ops}:Blobs").err
    assert cli("cache", "ls").out.count("[bold]blobs:smile:") == 3


@pytest.mark.parametrize("name", ["json.py", "two words.v2.py"])
def test_a_file_is_read_whatever_it_is_called(cli, ops, name):
    assert cli("build", f"{ops.rename(ops.with_name(name))}:Blobs").code == 0


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ((), "Name the ops to build, or pass --all"),
        (("atention",), "Did you mean 'attention'"),
        (("attention", "--arch", "8.x"), "is not a GPU architecture"),
        (("attention", "--arch", ""), "is empty"),
        (("missing.py",), "There is no file missing.py"),
        (("no_such_module:X",), "No module named 'no_such_module'"),
        (("my_ops.py:Blob",), "no builder called 'Blob'. It has: Blobs, Answer"),
        (("--bogus",), "No such option"),
    ],
)
def test_misuse_is_named_and_exits_with_2(cli, ops, cache, argv, said):
    run = cli("build", *argv)
    assert (run.code, run.out) == (2, "")
    assert said in run.err
    assert not cache.exists()


def test_an_error_is_json_too_when_json_was_asked_for(cli):
    run = cli("build", "attention", "--accelerator", "gpu", "--json")
    assert (run.code, run.json["error"]["type"]) == (1, "AcceleratorError")
    assert "Installed: cpu, cuda" in run.json["error"]["message"]


def test_an_output_folder_that_cannot_be_made_is_an_error(cli, ops):
    run = cli("build", f"{ops}:Blobs", "--out", ops / "bundle")
    assert run.code == 1 and run.err.count("CacheError") == 1


def test_a_terminal_shows_progress_and_ctrl_c_stops_the_compiler(cache, ops, tmp_path):
    # The compiler waits for ever to read this header.
    os.mkfifo(tmp_path / "never.h")
    (tmp_path / "answer.cpp").write_text('#define H "never.h"\n#include H\n')
    ours, theirs = pty.openpty()
    process = psutil.Popen(
        [*COMMAND, "build", f"{ops}:Answer"],
        stderr=theirs,
        stdout=subprocess.DEVNULL,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        shown, compilers, deadline = b"", [], time.monotonic() + 200
        while not compilers or b"0/1" not in shown:
            assert time.monotonic() < deadline and process.poll() is None, shown
            os.write(theirs, b" ")
            shown += os.read(ours, 1 << 16)
            time.sleep(0.05)
            compilers = [child for child in process.children(True) if _is_compiling(child)]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        os.write(theirs, b" ")
        assert b"Traceback" not in os.read(ours, 1 << 16)
        psutil.wait_procs(compilers, timeout=1)
        assert not any(map(_is_compiling, compilers))
    finally:
        if process.poll() is None:
            process.kill()
        os.close(ours)
        os.close(theirs)


def _is_compiling(process):
    try:
        return any("answer.cpp" in word for word in process.cmdline())
    except psutil.Error:
        return False


def test_the_console_script_is_installed_and_the_cache_commands_import_no_torch(cache):
    script = Path(sys.executable).with_name("opbuild")
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([script, "cache", "ls"], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout) == (0, f"0 entries, 0B in {cache}\n")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported


def test_the_version_is_shown(cli):
    assert cli("--version").out == f"opbuild {opbuild.__version__}\n"


@pytest.mark.parametrize("method", ["__init__", "cxx_args", "variants"])
def test_a_builder_that_raises_fails_alone(cli, ops, method):
    Path("bad.py").write_text(
        "import opbuild\nclass Bad(opbuild.OpBuilder):\n    NAME = 'bad'\n"
        "    def sources(self): return ['answer.cpp']\n"
        f"    def {method}(self): raise KeyError('SDK')\n"
    )
    result = cli("build", "bad.py", f"{ops}:Blobs", "--json")
    bad, *others = result.json["builds"]
    assert (result.code, bad["name"], bad["state"]) == (1, "bad", "failed")
    assert "KeyError: 'SDK'" in bad["error"]["message"] and "bad.py:5" in bad["error"]["message"]
    assert {build["state"] for build in others} == {"built"}


def test_a_folder_may_start_at_home_and_may_not_be_empty(cli, ops, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    commands = [
        ("build", f"{ops}:Blobs", "--out"),
        ("new", "accelerator", "acme", "--dir"),
        ("new", "op", "my_op", "--dir"),
        ("cache", "clear", "--dir"),
    ]
    for *words, option in commands:
        assert cli(*words, f"{option}=~/x").code == 0
        refused = cli(*words, option, "")
        assert refused.code == 2 and "Name a folder" in refused.err
    assert {"entries", "opbuild-acme", "my_op"} <= {p.name for p in tmp_path.glob("home/x/*")}
    assert not {"~", "entries", "my_op"} & {path.name for path in tmp_path.iterdir()}
