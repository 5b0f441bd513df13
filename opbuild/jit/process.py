"""Running ninja so that it never outlives the load that wants it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

# The watcher reads a pipe from us. A line means that the work is over. An end of file means
# that we died, even by SIGKILL, and it then stops ninja, which stops its compilers.
_WATCHED = 'exec 3<&0 </dev/null; { read -r _ <&3 || kill $$; } >/dev/null 2>&1 & exec "$@" 3<&-'

_running: set[subprocess.Popen[bytes]] = set()
# A fork in the midst of a start would keep the tool's end of a pipe open, and we would wait for
# that process to exit.
_starting = threading.RLock()


def _forget_the_parents_tools() -> None:
    global _starting
    _starting = threading.RLock()
    while _running:
        # Or the watcher would take this process for the one whose death it waits for.
        if pipe := _running.pop().stdin:
            pipe.close()


os.register_at_fork(
    before=lambda: _starting.acquire(),
    after_in_parent=lambda: _starting.release(),
    after_in_child=_forget_the_parents_tools,
)


def start(
    command: Sequence[str],
    folder: Path | None,
    environment: Mapping[str, str],
    stdin: int,
    stderr: int,
) -> subprocess.Popen[bytes]:
    """Start a tool whose output we read."""
    with _starting:
        return subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            bufsize=0,
        )


def run(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> tuple[int, str]:
    """(status, output)"""
    watched = ["/bin/sh", "-c", _WATCHED, "opbuild", *command]
    with _starting:
        child = start(watched, folder, environment, subprocess.PIPE, subprocess.STDOUT)
        _running.add(child)
    assert child.stdin and child.stdout
    try:
        output = child.stdout.read()
        return child.wait(), output.decode(errors="replace")
    finally:
        child.terminate()
        child.stdout.close()
        child.wait()
        _running.discard(child)
        with contextlib.suppress(OSError), child.stdin:
            child.stdin.write(b"\n")


def stop_all() -> None:
    """Stop the builds of every thread. Only the main thread sees Ctrl-C."""
    for child in list(_running):
        child.terminate()
