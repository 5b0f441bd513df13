"""Running the commands of a build, in a folder that nothing else uses.

ninja runs them because it stops all that a command has started, which a compiler's driver does not.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opbuild.errors import CacheError, InputError
from opbuild.jit import job_slots, process
from opbuild.jit.cache import store
from opbuild.jit.cold_build import LOG_NAME
from opbuild.jit.native import diagnosis
from opbuild.jit.native.commands import Commands, is_plain

log = logging.getLogger("opbuild.jit")


@contextlib.contextmanager
def work_folder(folder: Path) -> Iterator[Path]:
    """A build's private folder, or a stand-in whose real path nvcc can pass through a shell."""
    with store.writing(folder.parent.parent):
        if is_plain(os.path.realpath(folder)):
            yield folder.resolve()
            return
        for parent in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
            if is_plain(os.path.realpath(parent)) and os.access(parent, os.W_OK):
                with tempfile.TemporaryDirectory("", "opbuild-", parent, True) as name:
                    yield Path(name).resolve()
                return
    raise CacheError("There is no folder to compile in. Set TMPDIR to one with a plain ASCII path.")


def run(commands: Commands, steps: Mapping[str, Sequence[str]]) -> tuple[int, str]:
    """(status, what the tools said) of commands in turn, each under the name of its output."""
    outputs = list(steps)
    rules = (_rule(output, outputs[:i], steps[output]) for i, output in enumerate(outputs))
    (commands.folder / "build.ninja").write_bytes(os.fsencode("".join(rules)))
    for earlier in filter(Path.exists, (commands.folder / output for output in outputs)):
        earlier.unlink()
    with job_slots.reserve(1, _memory(commands)):
        status, said = process.run(
            [str(commands.tools.ninja)], commands.folder, commands.environment
        )
    log.debug("%s", _script(steps).rstrip())
    titles = {f"making {output}\n" for output in outputs}
    lines = [line for line in said.splitlines(keepends=True) if line not in titles]
    return status, diagnosis.readable("".join(lines), commands)


def failure(
    commands: Commands, steps: Mapping[str, Sequence[str]], said: str, folder: Path
) -> Exception:
    """The error of a failed `run`, whose log is left in `folder` for the engine to keep."""
    with contextlib.suppress(OSError):
        (folder / LOG_NAME).write_bytes(os.fsencode(f"{_script(steps)}\n{said}"))
    at_once = min(len(commands.library.sources), job_slots.job_count(_memory(commands)))
    return diagnosis.failure(said, commands, at_once)


def _memory(commands: Commands) -> int:
    return job_slots.TORCH_JOB_BYTES if commands.spec.links_torch else job_slots.LIGHT_JOB_BYTES


def _script(steps: Mapping[str, Sequence[str]]) -> str:
    return "".join(f"{shlex.join(command)}\n" for command in steps.values())


def _rule(output: str, inputs: Sequence[str], command: Sequence[str]) -> str:
    for word in command:
        if any(character in word for character in "\n\r\0"):
            raise InputError(f"The flag {word!r} holds a line break or a NUL. Remove it.")
    line = shlex.join(command).replace("$", "$$")
    return (
        f"rule make_{output}\n  command = {line}\n  description = making {output}\n"
        f"build {output}: make_{output} {' '.join(inputs)}\n"
    )
