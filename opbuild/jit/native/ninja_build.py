"""Compiling and linking one library with ninja, in a folder that nothing else uses."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from opbuild.errors import BuildError, CacheError, InputError
from opbuild.jit import job_slots, process
from opbuild.jit.cache import store
from opbuild.jit.cold_build import LOG_NAME
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.native import dependencies, diagnosis, loader, stable_abi, tool_choice
from opbuild.jit.native.commands import OUTPUT, Commands, is_plain
from opbuild.jit.native.toolchain import dotted, toolchain_for
from opbuild.jit.spec import BuildSpec

log = logging.getLogger("opbuild.jit")


def compile_library(spec: BuildSpec, folder: Path) -> Compiled:
    if not spec.sources:
        raise BuildError(f"{spec.label} has nothing to compile. Return its files from sources().")
    tools = toolchain_for(spec)
    log.debug("toolchain of %s: %s", spec.label, "; ".join(tools.explain()))
    with store.writing(folder.parent.parent), _plain_folder(folder) as work:
        commands = Commands(spec, tools, work)
        steps = _steps(commands)
        (work / "build.ninja").write_bytes(os.fsencode("".join(_rule(*step) for step in steps)))
        need = job_slots.TORCH_JOB_BYTES if spec.links_torch else job_slots.LIGHT_JOB_BYTES
        with job_slots.reserve(len(spec.sources), need) as count:
            command = [str(tools.ninja), "-j", str(count)]
            status, output = process.run(command, work, commands.environment)
        output = diagnosis.readable(output, commands)
        script = "".join(f"{shlex.join(step[2])}\n" for step in steps)
        log.debug("%s%s", script, output)
        if status != 0:
            with contextlib.suppress(OSError):
                (folder / LOG_NAME).write_bytes(os.fsencode(f"{script}\n{output}"))
            raise diagnosis.failure(output, commands, count)
        binary = (work / OUTPUT).read_bytes()
        artifact = folder / "library" / loader.library_name(binary)
        artifact.parent.mkdir()
        artifact.write_bytes(binary)
        headers, names = dependencies.headers_read(commands)
        traits = _traits(commands)
        if spec.links_torch and stable_abi.aims_at(spec):
            used = {spec.nvcc_args if s.suffix == ".cu" else spec.cxx_args for s in spec.sources}
            traits |= stable_abi.traits_of((given, names) for given in used)
        return Compiled(artifact, (), headers, sorted(names), traits)


@contextlib.contextmanager
def _plain_folder(folder: Path) -> Iterator[Path]:
    """A place to work whose real path nvcc can pass through a shell."""
    if is_plain(os.path.realpath(folder)):
        yield folder.resolve()
        return
    for parent in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
        if is_plain(os.path.realpath(parent)) and os.access(parent, os.W_OK):
            with tempfile.TemporaryDirectory("", "opbuild-", parent, True) as name:
                yield Path(name).resolve()
            return
    raise CacheError("There is no folder to compile in. Set TMPDIR to one with a plain ASCII path.")


def _steps(commands: Commands) -> list[tuple[str, Sequence[str], list[str]]]:
    """(output, the outputs that it needs, command)"""
    sources = commands.spec.sources
    steps: list[tuple[str, Sequence[str], list[str]]] = [
        (f"{i}.o", (), commands.compile(i, source)) for i, source in enumerate(sources)
    ]
    device_objects = [f"{i}.o" for i, source in enumerate(sources) if source.suffix == ".cu"]
    if device_link := commands.device_link(device_objects):
        steps.append(("device.o", device_objects, device_link))
    objects = [step[0] for step in steps]
    return [*steps, (OUTPUT, objects, commands.link(objects))]


def _rule(output: str, inputs: Sequence[str], command: Sequence[str]) -> str:
    for word in command:
        if any(character in word for character in "\n\r\0"):
            raise InputError(f"The flag {word!r} holds a line break or a NUL. Remove it.")
    line = shlex.join(command).replace("$", "$$")
    return (
        f"rule make_{output}\n  command = {line}\n  description = making {output}\n"
        f"build {output}: make_{output} {' '.join(inputs)}\n"
    )


def _traits(commands: Commands) -> dict[str, str]:
    """What `NativeCompiler.objection` judges."""
    tools = commands.tools
    used = {"cxx": list(tools.host.command)}
    traits = {"cpu": " ".join(dependencies.cpu_features_used(commands)), **tool_choice.steering()}
    if tools.toolkit:
        used |= {"nvcc": [str(tools.toolkit.nvcc)], "ccbin": list(tools.nvcc_host.command)}
        traits["cuda"] = dotted(tools.toolkit.version)
    traits |= {
        tool: tool_choice.fingerprint(tool_choice.split_command(used[tool])[0]) for tool in used
    }
    for tool, fingerprint in tool_choice.chosen_tools(commands.spec).items():
        traits |= {tool: fingerprint, f"{tool} chosen": "yes"}
    return traits
