"""`opbuild doctor`: what this machine can run, and what to do about the rest."""

from __future__ import annotations

import dataclasses
import os
import platform
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import importlib_metadata
import typer

import opbuild
from opbuild import settings
from opbuild.cli import arguments, cache, output
from opbuild.errors import AcceleratorError, OpBuildError
from opbuild.jit.cache import pruning, trust
from opbuild.plugin import builder_lookup

if TYPE_CHECKING:
    from opbuild.cli.status import OpStatus
    from opbuild.plugin.accelerator import Accelerator

_NVRTC_IS_ENOUGH = "With the driver, that is all that the built-in ops need for inference on a GPU."


@dataclass(frozen=True)
class _Accelerator:
    name: str
    distribution: str
    priority: int | None
    state: str
    detail: str


@dataclass(frozen=True)
class _Folder:
    role: str
    path: Path
    contents: str
    writable: bool
    problem: str


@dataclass
class _Report:
    versions: dict[str, str | None]
    accelerator: str | None = None
    reason: str = ""
    accelerators: list[_Accelerator] = field(default_factory=list)
    toolchain: list[str] = field(default_factory=list)
    toolchain_error: str = ""
    jit_allowed: bool = True
    folders: list[_Folder] = field(default_factory=list)
    ops: list[OpStatus] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def problems(self) -> list[str]:
        """A missing compiler is none in itself: the ops that need it are."""
        return [
            *([] if self.accelerator else ["no accelerator"]),
            *(f"accelerator {a.name}" for a in self.accelerators if a.state == "broken"),
            *(f"{folder.role} {folder.path}" for folder in self.folders if folder.problem),
            *(f"op {op.name}" for op in self.ops if op.is_problem),
            *(["builders that cannot be imported"] if self.failures else []),
        ]


def doctor(
    ops: arguments.OpsArgument = None,
    accelerator: arguments.AcceleratorOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Report the accelerators, the toolchain, the cache and each op's state. Compiles nothing."""
    with output.stdout_reserved():
        report = _examine(ops or [], accelerator)
    if as_json:
        output.print_json(problems=report.problems(), **dataclasses.asdict(report))
    else:
        _show(report)
    if report.problems():
        raise typer.Exit(1)


def _examine(ops: list[str], asked: str | None) -> _Report:
    from opbuild.cli.status import status_of
    from opbuild.plugin import selection

    report = _Report(_versions(), jit_allowed=settings.jit_allowed())
    survey = selection.survey()
    chosen, report.reason = survey.chosen, survey.reason
    if asked is not None:
        try:
            chosen, report.reason = selection.find_accelerator(asked), "--accelerator names it"
        except AcceleratorError as error:
            chosen, report.reason = None, str(error)
    for found in survey.candidates:
        state = "available" if found.available else "unavailable" if found.accelerator else "broken"
        priority = found.accelerator.priority if found.accelerator else None
        report.accelerators.append(
            _Accelerator(found.name, found.distribution, priority, state, found.problem)
        )
    report.toolchain, report.toolchain_error = _toolchain(chosen)
    if chosen is not None:
        report.accelerator = chosen.name
        with selection.selected(chosen):
            named = [kind for typed in ops for kind in arguments.builders_for(typed, chosen)]
            report.ops = [status_of(kind) for kind in named or arguments.all_builders(chosen)]
        report.failures = [str(failure) for failure in builder_lookup.scan_failures(chosen)]
    must_write = any(op.state == "buildable" for op in report.ops)
    report.folders = [_folder("cache", settings.cache_dir(), must_write)]
    report.folders += [_folder("bundle", path, False) for path in settings.prebuilt_dirs()]
    return report


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "opbuild": opbuild.__version__,
        "python": platform.python_version(),
    }
    for package in ("torch", "triton"):
        try:
            versions[package] = importlib_metadata.version(package)
        except importlib_metadata.PackageNotFoundError:
            versions[package] = None
    return versions | {"machine": platform.machine()}


def _toolchain(accelerator: Accelerator | None) -> tuple[list[str], str]:
    """The tools that were found, and what is missing of those that the accelerator can use."""
    from opbuild.jit.native.toolchain import find_toolchain
    from opbuild.jit.nvrtc.installs import find_nvrtc

    lines: list[str] = []
    errors: list[str] = []
    on_cuda = accelerator is not None and accelerator.device_type == "cuda"
    host_use = "Building CPU ops, sharded training or your own C++" if on_cuda else "Building"
    try:
        lines = find_toolchain(False, who=host_use).explain()
        lines = find_toolchain(True, who="Building your own CUDA sources with host code").explain()
    except OpBuildError as error:
        if on_cuda or not lines:
            errors.append(str(error))
    try:
        lines.append(str(find_nvrtc("Building a CUDA kernel")))
        if on_cuda:
            lines.append(_NVRTC_IS_ENOUGH)
    except OpBuildError as error:
        if on_cuda:
            errors.insert(0, str(error))
    return lines, "\n".join(errors)


def _folder(role: str, path: Path, must_write: bool) -> _Folder:
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    problem = ""
    if role == "bundle" and not os.path.isdir(path):
        problem = "There is no such folder. Correct OPBUILD_PREBUILT."
    elif must_write and not writable:
        problem = f"Ops must be built, and {nearest} is no writable folder. Set OPBUILD_CACHE_DIR."
    try:
        trust.require_trusted(path)
    except OpBuildError as error:
        problem = str(error)
    contents = cache.summary(pruning.list_entries(path, objects=True))
    return _Folder(role, path, contents, writable, problem)


def _show(report: _Report) -> None:
    output.say(", ".join(f"{name} {v or 'not installed'}" for name, v in report.versions.items()))
    _heading("Accelerators")
    styles = {"available": "green", "unavailable": "yellow", "broken": "red"}
    for found in report.accelerators:
        rank = "" if found.priority is None else f", priority {found.priority}"
        output.say(
            f"  {found.name} ({found.distribution}{rank}): ", (found.state, styles[found.state])
        )
        _detail(found.detail)
    if report.accelerator:
        output.say(f"  Using {report.accelerator}, because {report.reason}.")
    else:
        _detail(report.reason, "red", depth=1)
    _heading("Toolchain")
    _detail("\n".join(report.toolchain), depth=1)
    _detail(report.toolchain_error, "yellow", depth=1)
    _detail("" if report.jit_allowed else "OPBUILD_NO_JIT forbids compiling on first use.", depth=1)
    _heading("Builds")
    for folder in report.folders:
        access = "" if folder.writable else ", read-only"
        output.say(f"  {folder.role} {folder.path}: {folder.contents}{access}")
        _detail(folder.problem, "red")
    _heading("Ops")
    width = max((len(op.name) for op in report.ops), default=0)
    for op in report.ops:
        output.say(f"  {op.name:{width}}  ", op.styled())
        _detail("\n".join(filter(None, (op.detail, *op.runtime_needs))))
    _detail("\n".join(report.failures), "red", depth=1)
    problems = report.problems()
    verdict = f"{output.counted(len(problems), 'problem')}: {', '.join(problems)}."
    output.say("\n", (verdict, "bold red") if problems else ("No problems found.", "bold green"))


def _heading(title: str) -> None:
    output.say("\n", (title, "bold"))


def _detail(text: str, style: str = "", depth: int = 2) -> None:
    if text:
        output.say((textwrap.indent(text, "  " * depth), style))
