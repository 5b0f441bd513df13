"""`opbuild compile-commands`: telling an editor how an op's sources are compiled."""

from pathlib import Path
from typing import Annotated

import typer

from opbuild import settings
from opbuild.cli import arguments, output
from opbuild.errors import InputError


def compile_commands(
    ops: arguments.OpsArgument = None,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", parser=arguments.folder, help="The folder to write it in."),
    ] = Path(),
    accelerator: arguments.AcceleratorOption = None,
) -> None:
    """Add the sources of ops to compile_commands.json, for clangd. It compiles nothing."""
    from opbuild.jit import targets
    from opbuild.jit.native import NativeCompiler, compile_database
    from opbuild.jit.nvrtc.compiler import NvrtcCompiler
    from opbuild.jit.shipping import bundle
    from opbuild.plugin import selection

    if not ops:
        raise InputError("Name the ops, or the file that defines them. `opbuild list` shows ours.")
    owner, folder = arguments.accelerator_named(accelerator), settings.absolute(out)
    # Reading CUDA code needs some target, even on a laptop.
    has_target = settings.text("TORCH_CUDA_ARCH_LIST") or targets.visible_gpus()
    with selection.selected(owner), bundle.targeting(None if has_target else "8.0"):
        kinds = [kind for typed in ops for kind in arguments.builders_for(typed, owner)]
        units = bundle.units_of(map(arguments.instance_of, kinds))
    specs = [
        unit.spec for unit in units if isinstance(unit.compiler, NativeCompiler | NvrtcCompiler)
    ]
    if not specs:
        raise InputError(
            f"{', '.join(ops)}: no C++ or CUDA source for {owner.name}. Name another op."
        )
    try:
        sources = compile_database.write(specs, folder)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error}. Name another with --out.") from error
    output.say(f"{output.counted(len(sources), 'source')} in {folder / compile_database.NAME}")
