"""The table of commands. Each imports torch only when it runs, and only if it needs it."""

from typing import Annotated

import typer

import opbuild
from opbuild.cli import cache
from opbuild.cli.build import build
from opbuild.cli.check import check
from opbuild.cli.compile_commands import compile_commands
from opbuild.cli.doctor import doctor
from opbuild.cli.listing import list_ops
from opbuild.cli.new_accelerator import new_accelerator
from opbuild.cli.new_op import new_op
from opbuild.cli.stubs import stubs

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(doctor)
app.command("list")(list_ops)
app.command()(build)
app.command()(check)
app.command()(stubs)
app.command("compile-commands")(compile_commands)

_cache = typer.Typer(no_args_is_help=True, help="Show or shrink the cache of built ops.")
_cache.command()(cache.ls)
_cache.command()(cache.prune)
_cache.command()(cache.clear)
app.add_typer(_cache, name="cache")

_new = typer.Typer(no_args_is_help=True, help="Start an op or an accelerator from a template.")
_new.command("op")(new_op)
_new.command("accelerator")(new_accelerator)
app.add_typer(_new, name="new")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"opbuild {opbuild.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build native ops for PyTorch, and look after the builds."""
