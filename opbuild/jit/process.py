"""Running ninja so that it never outlives the load that wants it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

# The watcher reads a pipe from us. A line means that the work is over. An end of file means
# that we died, even by SIGKILL, and it then stops ninja, which stops its compilers.
_WATCHED = 'exec 3<&0 </dev/null; { read -r _ <&3 || kill $$; } >/dev/null 2>&1 & exec "$@" 3<&-'

_running: set[subprocess.Popen[bytes]] = set()
_stopped: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()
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


def _resume() -> None:
    with contextlib.suppress(RuntimeError):  # This module was imported after the fork began.
        _starting.release()


os.register_at_fork(
    before=lambda: _starting.acquire(),
    after_in_parent=_resume,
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
    """(status, output). If Ctrl-C stopped the tool, it has not failed: KeyboardInterrupt."""
    watched = ["/bin/sh", "-c", _WATCHED, "opbuild", *command]
    child = None
    try:
        with _starting:
            child = start(watched, folder, environment, subprocess.PIPE, subprocess.STDOUT)
            _running.add(child)
        assert child.stdout
        output = child.stdout.read().decode(errors="replace")
        status = child.wait()
        # A terminal signals the tools too, and a worker thread may learn of that first. ninja
        # catches the signal, and says the same of any other.
        by_ninja = output.endswith("interrupted by user.\n")
        signalled = status == -signal.SIGINT or by_ninja
        if status and (signalled or child in _stopped):
            raise KeyboardInterrupt
        return status, output
    finally:
        if child is not None:
            _finish(child)


def _finish(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin and child.stdout
    child.terminate()
    child.stdout.close()
    child.wait()
    _running.discard(child)
    with contextlib.suppress(OSError), child.stdin:
        child.stdin.write(b"\n")


def stop_all() -> None:
    """Stop the builds of every thread. Only the main thread sees Ctrl-C."""
    for child in list(_running):
        _stopped.add(child)
        child.terminate()
