"""`opbuild stubs`: type stubs for the functions of light ops."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opbuild.cli import arguments, output
from opbuild.errors import InputError

if TYPE_CHECKING:
    from opbuild.authoring.builder import OpBuilder
    from opbuild.authoring.exports import Export


def stubs(
    ops: arguments.OpsArgument = None,
    out: Annotated[
        Path,
        typer.Option(metavar="FOLDER", parser=arguments.folder, help="Where the stubs go."),
    ] = Path(),
    accelerator: arguments.AcceleratorOption = None,
) -> None:
    """Write NAME_kernels.pyi for each op, from the functions that it exports."""
    from opbuild.authoring.stubs import HEADER, stub_text

    if not ops:
        raise InputError("Name the ops to describe, as in: opbuild stubs my_op.py")
    files: dict[Path, dict[str, Export]] = {}
    with output.stdout_reserved():
        chosen = arguments.accelerator_named(accelerator)
        for typed in ops:
            for builder in map(arguments.instance_of, arguments.builders_for(typed, chosen)):
                if exports := _exports(builder):
                    # Not NAME.pyi, which would hide the NAME.py that often holds the builder.
                    stem = re.sub(r"\W", "_", builder.name.rpartition("::")[2])
                    files.setdefault(out / f"{stem}_kernels.pyi", {}).update(exports)
                else:
                    output.say(f"{builder.name} lists no light functions.", stderr=True)
    if not files:
        raise InputError(
            "There is nothing to describe. Stubs come from OPBUILD_EXPORT, in a library built "
            "since opbuild 0.1.\n  For a pybind11 module, use mypy's stubgen."
        )
    try:
        for path in files:
            if path.exists() and not path.read_bytes().startswith(HEADER.strip().encode()):
                raise InputError(f"{path} is not one of our stubs. Move it, or pass another --out.")
        out.mkdir(parents=True, exist_ok=True)
        for path, exports in files.items():
            path.write_text(stub_text(exports), encoding="utf-8")
            output.say(str(path))
    except OSError as error:
        raise InputError(f"Cannot write the stubs: {error}. Pass another --out.") from error


def _exports(builder: OpBuilder) -> dict[str, Export]:
    """Those of its first variant, and of its parts."""
    from opbuild.authoring.exports import exports_of
    from opbuild.jit.native import NativeCompiler

    found: dict[str, Export] = {}
    for part in builder.parts():
        found |= _exports(part)
    variant = next(iter(builder.variants()), None)
    if variant is not None and isinstance(builder.compiler(), NativeCompiler):
        found |= exports_of(builder.kernels(**variant))
    return found
