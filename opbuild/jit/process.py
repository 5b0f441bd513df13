"""Running ninja so that it never outlives the load that wants it."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

# The watcher reads a pipe from us. A line means that the work is over. An end of file means
# that we died, even by SIGKILL, and it then stops ninja, which stops its compilers.
_WATCHED = 'exec 3<&0 </dev/null; { read -r _ <&3 || kill $$; } >/dev/null 2>&1 & exec "$@" 3<&-'

_running: set[subprocess.Popen[bytes]] = set()
os.register_at_fork(after_in_child=_running.clear)


def run(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> tuple[int, str]:
    """(status, output)"""
    child = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, "opbuild", *command],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    )
    assert child.stdin and child.stdout
    _running.add(child)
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
