"""How commands print. Results go to stdout; progress and errors go to stderr."""

import contextlib
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_JSON_FORMAT = 1


def console(stderr: bool = False) -> Console:
    """A console that takes all text literally, and that wraps lines only for a terminal."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 10_000
    return made


def say(*parts: str | tuple[str, str] | Text, stderr: bool = False) -> None:
    """Print a line without breaking it, so that paths and commands can be copied."""
    console(stderr).print(Text.assemble(*parts), soft_wrap=True)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[RenderableType]], right: Sequence[str] = ()
) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in header:
        table.add_column(name, overflow="fold", justify="right" if name in right else "left")
    for row in rows:
        table.add_row(*row)
    out = console()
    with out.capture() as captured:
        out.print(table)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(**fields: object) -> None:
    typer.echo(json.dumps({"format": _JSON_FORMAT, **fields}, indent=2, default=str))


def error_record(error: BaseException) -> dict[str, str]:
    return {"type": type(error).__name__, "message": str(error)}


def print_error(error: BaseException) -> None:
    say((f"{type(error).__name__}: ", "bold red"), str(error), stderr=True)


def stdout_reserved() -> contextlib.AbstractContextManager[object]:
    """Sends what plugins and builders print to stderr, so that stdout holds only the result."""
    return contextlib.redirect_stdout(sys.stderr)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def variant_text(variant: Iterable[tuple[str, str]]) -> str:
    return " ".join(f"{name}={value}" for name, value in variant)
