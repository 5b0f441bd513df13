"""From what was typed to builders: an op's name, `package.module:Class` or `file.py[:Class]`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer

from opbuild.errors import InputError, OpBuildError
from opbuild.plugin import builder_lookup, entry_points

if TYPE_CHECKING:
    from opbuild.authoring.builder import OpBuilder
    from opbuild.plugin.accelerator import Accelerator

OpsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OPS]...",
        help="Each is an op's name, file.py, or a builder class or decorated function as "
        "package.module:NAME or file.py:NAME.",
        show_default=False,
    ),
]
AcceleratorOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Whose ops. The default is the one that opbuild selects."),
]


def folder(typed: str | Path) -> Path:
    """The `parser` of every option that names a folder. No shell expands the ~ of --dir=~/x."""
    if not str(typed).strip():
        raise typer.BadParameter("it is empty, as an unset variable would leave it. Name a folder.")
    return Path(os.path.expanduser(typed))


def accelerator_named(name: str | None) -> Accelerator:
    from opbuild.plugin import selection

    return selection.get_accelerator() if name is None else selection.find_accelerator(name)


def all_builders(accelerator: Accelerator) -> list[type[OpBuilder]]:
    """The builder that the accelerator gives for each of its ops."""
    entries = accelerator.op_builders()
    names = dict.fromkeys(entry.name for entry in entries)
    return [next(entry.builder for entry in entries if entry.name == name) for name in names]


def builders_for(typed: str, accelerator: Accelerator) -> list[type[OpBuilder]]:
    from opbuild.plugin.selection import unknown_op

    place, _, name = (typed, "", "") if typed.endswith(".py") else typed.rpartition(":")
    if not place or place.endswith(":"):  # A decorated op is called like mylib::rms_norm.
        if found := accelerator.get_op_builder(typed):
            return [found]
        owner, failures = (
            f"Accelerator '{accelerator.name}'",
            builder_lookup.scan_failures(accelerator),
        )
        raise unknown_op(typed, owner, accelerator.op_builders(), failures)
    members = vars(module := _import(place))
    own = {
        attribute: value
        for attribute, value in members.items()
        if any(builder.NAME for builder in builder_lookup.builders_of(value))
        and value.__module__ == module.__name__
    }
    values = [members.get(name)] if name else list(own.values())
    kind = accelerator.device_type
    if builders := [b for value in values for b in builder_lookup.builders_of(value, kind)]:
        return builders
    if any(map(builder_lookup.builders_of, values)):
        raise InputError(f"{typed} has no sources for {kind}. Choose another --accelerator.")
    has = f"It has: {', '.join(own)}." if own else "Subclass opbuild.OpBuilder there, with a NAME."
    raise InputError(f"{place} has no builder{f' called {name!r}' if name else ''}. {has}")


def instance_of(builder: type[OpBuilder]) -> OpBuilder:
    try:
        return builder()
    except TypeError as error:
        raise InputError(
            f"{builder.__name__} cannot be made without arguments ({error}). "
            "Name a subclass that supplies them."
        ) from error


def _import(place: str) -> ModuleType:
    is_file, place = place.endswith(".py"), os.path.expanduser(place)
    if is_file and not os.path.isfile(place):
        raise InputError(f"There is no file {place}. Check the path.")
    try:
        return _import_file(Path(place).absolute()) if is_file else _import_from(Path.cwd(), place)
    except OpBuildError:
        raise
    except entry_points.PLUGIN_FAULTS as error:
        raise InputError(
            f"{place} cannot be imported: {entry_points.describe(error)}\n"
            "  Check the name, and that Python can import it from here."
        ) from error


def _import_from(folder: Path, module: str) -> ModuleType:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    return importlib.import_module(module)


def _import_file(file: Path) -> ModuleType:
    """Import a file as a member of its package, so that its own imports work."""
    parts, folder = [] if file.stem == "__init__" else [file.stem], file.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    if parts and "." not in file.stem:
        module = _import_from(folder, ".".join(parts))
        if module.__file__ and os.path.samefile(module.__file__, file):
            return module
    # Its name is no module's, or another module has it.
    spec = importlib.util.spec_from_file_location(f"_opbuild_file_{len(sys.modules)}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
