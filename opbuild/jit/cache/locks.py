"""A lock that saves duplicate work. Nothing depends on it for being right.

The kernel releases it when its holder dies. A holder that is stopped, or whose lock lives on
in a forked child, stops renewing its note, and the waiters then build for themselves.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from opbuild.jit.cache import reader, store

HEARTBEAT_S = 2.0
PATIENCE_S = 30.0

log = logging.getLogger("opbuild.jit")


@contextlib.contextmanager
def build_lock(root: Path, name: str, label: str) -> Iterator[None]:
    note = root / "locks" / f"{name}.json"
    lock = filelock.FileLock(note.with_suffix(".lock"), mode=0o644 | store.shared_bits(root))
    done = threading.Event()
    heart = threading.Thread(target=_renew, args=(root, note, done), daemon=True)
    # All inside the `try`: a heart that Ctrl-C left beating would keep others waiting for ever.
    try:
        if _acquire(lock, note, label):
            heart.start()
        yield
    finally:
        done.set()
        if heart.is_alive():
            heart.join()
        if lock.is_locked:
            with contextlib.suppress(OSError):
                note.unlink()
            with contextlib.suppress(OSError):
                lock.release()


def _renew(root: Path, note: Path, done: threading.Event) -> None:
    while True:
        holder = {"pid": os.getpid(), "host": os.uname().nodename, "at": time.time()}
        with contextlib.suppress(OSError):
            store.write_file(root, note, json.dumps(holder).encode())
        if done.wait(HEARTBEAT_S):
            return


def _acquire(lock: filelock.BaseFileLock, note: Path, label: str) -> bool:
    last: object = None
    announced: object = None
    since = time.monotonic()
    while True:
        try:
            lock.acquire(timeout=0.5, poll_interval=0.02)
            return True
        except filelock.Timeout:
            pass
        except (OSError, NotImplementedError) as error:
            log.info("building %s without a lock: %s", label, error)
            return False
        holder = reader.read_json(note) or {}
        who = f"process {holder.get('pid', '?')} on {holder.get('host', '?')}"
        if holder and who != announced and holder.get("pid") != os.getpid():
            log.warning("waiting for %s, which is building %s", who, label)
            announced = who
        # Only a change in the note counts, so clocks need not agree between hosts.
        if holder != last:
            last, since = holder, time.monotonic()
        elif time.monotonic() - since > PATIENCE_S:
            log.warning("%s has gone silent; building %s here", who, label)
            return False
