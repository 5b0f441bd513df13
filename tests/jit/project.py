"""A small op on disk, a compiler that can be watched, and processes that load the op."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

import opbuild

LOADER = Path(__file__).with_name("loader.py")
SOURCE = """#include <opbuild/op.h>
#include "value.h"
int64_t answer() { return VALUE; }
OPBUILD_EXPORT(answer);
"""
# The real compiler, after counting the compile and running the test's hooks round it.
SHIM = """#!/bin/sh
here={here}
case " $* " in *" -c "*)
    echo >> "$here/compiles"
    [ -e "$here/before" ] && . "$here/before"
    {real} "$@" || exit
    [ -e "$here/after" ] && . "$here/after"
    exit 0;;
*" -###"*) ;;
*" -shared "*) echo >> "$here/links"
esac
exec {real} "$@"
"""
SETTINGS = ("CXX", "CUDA_HOME", "CUDA_PATH", "OPBUILD_PREBUILT", "OPBUILD_NO_JIT", "MAX_JOBS")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Project:
    def __init__(self, folder, suffix=".cpp", name="src"):
        self.folder, self.cache, self.tools = folder, folder / "cache", folder / "tools"
        self.source = folder / name / f"answer{suffix}"
        self.source.parent.mkdir(parents=True)
        self.source.write_text(SOURCE)
        self.set_value(1)
        shim = SHIM.format(here=shlex.quote(str(self.tools)), real=shutil.which("g++"))
        self.cxx = script(self.tools / "c++", shim)

    @property
    def header(self):
        return self.source.with_name("value.h")

    def set_value(self, value):
        draft = self.header.with_suffix(".draft")
        draft.write_text(f"#define VALUE {value}\n")
        draft.replace(self.header)

    def hook(self, when, command):
        """Run a shell command before or after the next compile."""
        (self.tools / when).write_text(f'rm -f "$here/{when}"\n{command}\n')

    def stall(self):
        """Hold the next compile until `resume()`."""
        self.hook("before", 'touch "$here/held"; while [ -e "$here/held" ]; do sleep 0.05; done')

    def wait_for_stall(self):
        wait_until((self.tools / "held").exists)

    def resume(self):
        (self.tools / "held").unlink()

    @property
    def compiles(self):
        return self._count("compiles")

    @property
    def links(self):
        return self._count("links")

    def _count(self, name):
        counter = self.tools / name
        return len(counter.read_text()) if counter.exists() else 0

    @property
    def entries(self):
        return sorted(self.cache.glob("entries/*"))

    @property
    def environment(self):
        return {
            "OPBUILD_CACHE_DIR": str(self.cache),
            "PATH": f"{self.tools}:{os.environ['PATH']}",
            "TORCH_CUDA_ARCH_LIST": "8.0",
        }

    def start(self, env=None, prefix=(), **members):
        described = {"NAME": "answer", "sources": [str(self.source)], **members}
        merged = {k: v for k, v in os.environ.items() if k not in SETTINGS}
        merged |= self.environment | (env or {})
        return subprocess.Popen(
            [*prefix, sys.executable, LOADER, json.dumps(described, default=str)],
            env={name: str(value) for name, value in merged.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def load(self, env=None, **members):
        return answer_of(self.start(env, **members))

    def error(self, env=None, **members):
        process = self.start(env, **members)
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 1, output + errors
        assert "Traceback" not in errors, errors
        return errors

    def builder(self, monkeypatch, **members):
        """The same op, for this process."""
        for name in SETTINGS:
            monkeypatch.delenv(name, raising=False)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        members = {"sources": [self.source], **members}
        methods = {name: lambda self, value=value: value for name, value in members.items()}
        return type("AnswerBuilder", (opbuild.OpBuilder,), methods)("answer")


def answer_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return int(output)
