"""A native build: an object for each source, from the cache where it can be, and then one link."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from opbuild.errors import BuildError
from opbuild.jit import cold_build, flags
from opbuild.jit.compiler_output import Compiled
from opbuild.jit.native import (
    loader,
    ninja_build,
    objects,
    probes,
    stable_abi,
    tool_choice,
)
from opbuild.jit.native.commands import OUTPUT, Commands
from opbuild.jit.native.toolchain import dotted, toolchain_for
from opbuild.jit.spec import BuildSpec

log = logging.getLogger("opbuild.jit")


def compile_library(spec: BuildSpec, facts: Mapping[str, str], folder: Path) -> Compiled:
    if not spec.sources:
        raise BuildError(f"{spec.label} has nothing to compile. Return its files from sources().")
    tools = toolchain_for(spec)
    log.debug("toolchain of %s: %s", spec.label, "; ".join(tools.explain()))
    root = objects.cache_for(folder)
    with ninja_build.work_folder(folder) as work:
        commands = Commands(spec, tools, work)
        probed = _probe_meanwhile(commands)
        compiler = objects.ObjectCompiler(spec, tools, facts, lambda: probed.result().include_dirs)

        def obtain(i: int) -> objects.Object:
            return objects.obtain(root, compiler, spec.sources[i], work / f"{i}.o")

        parts = _each(obtain, len(spec.sources))
        traits = _tool_traits(commands) | {"cpu": " ".join(probed.result().cpu_features)}
        if spec.links_torch and stable_abi.aims_at(spec):
            traits |= stable_abi.traits_of((_flags_of(part.spec), part.names()) for part in parts)
        said = "".join(part.said for part in parts) + _link(commands, traits, folder)
        if not all(part.is_current() for part in parts):
            raise cold_build.OvertakenError
        binary = (work / OUTPUT).read_bytes()
        artifact = folder / "library" / loader.library_name(binary)
        artifact.parent.mkdir()
        artifact.write_bytes(binary)
        (folder / cold_build.LOG_NAME).write_bytes(said.encode())
    return Compiled(
        artifact,
        headers=sorted({header for part in parts for header in part.headers()}),
        system_headers=sorted({name for part in parts for name in part.names()}),
        traits=traits,
        include_dirs=list(map(Path, probed.result().include_dirs)),
    )


def _probe_meanwhile(commands: Commands) -> Future[probes.Answers]:
    answers: Future[probes.Answers] = Future()

    def ask() -> None:
        try:
            answers.set_result(probes.ask(commands))
        except BaseException as error:
            answers.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answers


def _each(obtain: Callable[[int], objects.Object], count: int) -> list[objects.Object]:
    # Python's pools refuse work once the main thread has ended, and other threads may go on.
    if count == 1 or not threading.main_thread().is_alive():
        return [obtain(i) for i in range(count)]
    from opbuild.jit import pool

    return pool.run_all(obtain, range(count))


def _flags_of(spec: BuildSpec) -> Sequence[str]:
    return [*(f"-D{name}={value}" for name, value in spec.defines), *spec.cxx_args, *spec.nvcc_args]


def _link(commands: Commands, traits: dict[str, str], folder: Path) -> str:
    """Link, add to the traits what the linker read, and return what it said."""
    spec = commands.spec
    names = [f"{i}.o" for i in range(len(spec.sources))]
    of_nvcc = [name for name, s in zip(names, spec.sources, strict=True) if s.suffix == ".cu"]
    steps = {}
    if device_link := commands.device_link(of_nvcc):
        steps["device.o"] = device_link
    link = commands.link([*names, *steps], any_torch="abi" in traits and "torch" not in traits)
    if flags.link_more(spec.ldflags):
        return _watched_link(commands, steps, link, traits, folder)
    steps[OUTPUT] = link
    status, said = ninja_build.run(commands, steps)
    if status:
        raise ninja_build.failure(commands, steps, said, folder)
    return said


def _watched_link(
    commands: Commands,
    steps: dict[str, list[str]],
    link: list[str],
    traits: dict[str, str],
    folder: Path,
) -> str:
    from opbuild.jit.native import link_inputs, link_state

    spec = commands.spec
    asking: Sequence[str] = [link_inputs.ASK]
    before: cold_build.Stamps = {}
    moved: set[str] = set()
    outputs: set[str] = set()
    for _ in range(cold_build.ATTEMPTS):
        began = time.time_ns()
        steps[OUTPUT] = [*link, *asking]
        status, said = ninja_build.run(commands, steps)
        if status and said.count("--dependency-file") > 1 and link_inputs.ASK in asking:
            asking = link_inputs.ASK_AN_OLD_LINKER  # Once in ninja's echo, once in the refusal.
            continue
        if status:
            raise ninja_build.failure(commands, steps, said, folder)
        if link_inputs.ASK in asking:
            read = link_inputs.reported(commands)
        else:
            read, said = link_inputs.traced(said, commands)
        record = link_inputs.record_of(commands, link, read, outputs)
        files = link_state.files(spec, record)
        record["states"] = {label: link_state.state_of(path) for label, path in files.items()}
        outside = [path for path in read if Path(path).parent != commands.folder]
        now = cold_build.stamps([*files.values(), *outside])
        earlier, moved = moved, cold_build.changed(before, now, began)
        # A file that a flag names, that is not read and that each link changes, as with -Map.
        outputs |= (earlier & moved) - set(read)
        if not moved:
            traits["linked"] = json.dumps(record, sort_keys=True)
            return said
        before = now
    raise BuildError(
        f"The libraries of {spec.label} changed during each of {cold_build.ATTEMPTS} links. "
        "Stop what is rewriting them, then load again."
    )


def _tool_traits(commands: Commands) -> dict[str, str]:
    """What `NativeCompiler.objection` judges."""
    tools = commands.tools
    used = {"cxx": list(tools.host.command)}
    traits = tool_choice.steering()
    if tools.toolkit:
        used |= {"nvcc": [str(tools.toolkit.nvcc)], "ccbin": list(tools.nvcc_host.command)}
        traits["cuda"] = dotted(tools.toolkit.version)
    traits |= {
        tool: tool_choice.fingerprint(tool_choice.split_command(used[tool])[0]) for tool in used
    }
    for tool, fingerprint in tool_choice.chosen_tools(commands.spec).items():
        traits |= {tool: fingerprint, f"{tool} chosen": "yes"}
    return traits
