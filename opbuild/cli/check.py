"""`opbuild check`: the conformance kit on the command line."""

import contextlib
import dataclasses
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from opbuild.cli import output

if TYPE_CHECKING:
    from opbuild.testing import Result

_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}


def _show(result: "Result") -> None:
    status = typer.style(f"{result.status:<8}", fg=_COLOURS[result.status])
    detail = ": ".join(filter(None, (result.member, result.detail)))
    typer.echo(f"{status} {result.check:<21} {detail}".rstrip())


def check(
    accelerator: Annotated[
        str | None,
        typer.Argument(help="Its name, or module:Class. The default is the selected one."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="A check, or a group such as 'ops' or 'memory'. May be repeated."),
    ] = None,
    as_json: output.JsonOption = False,
) -> None:
    """Check that an accelerator behaves as the interface says, and that its ops are right."""
    from opbuild.testing import runner

    runner.check_names(only or ())
    with output.stdout_reserved() if as_json else contextlib.nullcontext():
        subject = runner.resolve(accelerator)
        results = runner.run_checks(subject, only or (), on_result=None if as_json else _show)
    counts: Counter[str] = Counter(result.status for result in results)
    if as_json:
        fields = [field.name for field in dataclasses.fields(runner.Result) if field.compare]
        rows = [{name: getattr(result, name) for name in fields} for result in results]
        output.print_json(accelerator=subject.name, checks=rows)
    else:
        tally = ", ".join(f"{counts[status]} {status}" for status in _COLOURS if counts[status])
        typer.echo(f"\n{subject.name}: {tally}")
    if counts["failed"]:
        raise typer.Exit(1)
