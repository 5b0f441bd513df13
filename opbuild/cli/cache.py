"""`opbuild cache`: listing, pruning and clearing."""

import dataclasses
import time
from pathlib import Path
from typing import Annotated

import typer

from opbuild import settings, units
from opbuild.cli import arguments, output
from opbuild.errors import InputError
from opbuild.jit.cache import pruning

Folder = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        parser=arguments.folder,
        metavar="DIR",
        help="A cache or a bundle. The default is the cache in use.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would go, and remove nothing.")]


def ls(folder: Folder = None, as_json: output.JsonOption = False) -> None:
    """List the built ops and their object files, most recently used first."""
    root = _root(folder)
    entries = pruning.list_entries(root, objects=True)
    if as_json:
        built, objects = _records(entries)
        output.print_json(dir=root, bytes=_size(entries), entries=built, objects=objects)
        return
    _show(entries)
    output.say(f"{summary(entries)} in {root}")


def prune(
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep the most recently used that fit, such as 2G."),
    ] = None,
    max_age: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Remove those unused for this long, such as 30d."),
    ] = None,
    folder: Folder = None,
    dry_run: DryRun = False,
    as_json: output.JsonOption = False,
) -> None:
    """Remove old and damaged entries. Safe while other processes load and build."""
    limit = None if max_size is None else units.parse_bytes(max_size, "--max-size", least=0)
    age = None if max_age is None else units.parse_seconds(max_age, "--max-age")
    root = _root(folder)
    removed = pruning.prune(root, max_size=limit, max_age=age, dry_run=dry_run)
    _report(root, removed, dry_run, as_json)


def clear(
    folder: Folder = None, dry_run: DryRun = False, as_json: output.JsonOption = False
) -> None:
    """Remove every entry. Files that opbuild did not make stay."""
    root = _root(folder)
    _report(root, pruning.clear(root, dry_run=dry_run), dry_run, as_json)


def summary(entries: list[pruning.Entry]) -> str:
    objects = sum(bool(entry.source) for entry in entries)
    counts = output.counted(len(entries) - objects, "entry", "entries")
    counts += f" and {output.counted(objects, 'object file')}" if objects else ""
    return f"{counts}, {units.format_bytes(_size(entries))}"


def _root(folder: Path | None) -> Path:
    if folder is None:
        return settings.cache_dir()
    root = settings.absolute(folder)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give --dir a cache or a bundle.")
    return root


def _size(entries: list[pruning.Entry]) -> int:
    return sum(entry.size for entry in entries)


def _records(entries: list[pruning.Entry]) -> tuple[list[dict[str, object]], ...]:
    """(built ops, object files)"""
    records = [dataclasses.asdict(entry) for entry in entries]
    return [r for r in records if not r["source"]], [r for r in records if r["source"]]


def _report(root: Path, removed: list[pruning.Entry], dry_run: bool, as_json: bool) -> None:
    if as_json:
        built, objects = _records(removed)
        output.print_json(
            dir=root, dry_run=dry_run, bytes=_size(removed), removed=built, objects=objects
        )
        return
    if dry_run:
        _show(removed)
    output.say(f"{'Would remove' if dry_run else 'Removed'} {summary(removed)} from {root}")


def _show(entries: list[pruning.Entry]) -> None:
    rows = [
        (
            f"{entry.name} ({entry.source})" if entry.source else entry.name,
            output.variant_text(entry.variant.items()),
            ";".join(entry.targets),
            units.format_bytes(entry.size),
            _ago(time.time() - entry.last_used),
            entry.state,
        )
        for entry in entries
    ]
    if rows:
        header = ("Op", "Variant", "Targets", "Size", "Last used", "State")
        output.print_table(header, rows, right=("Size",))


def _ago(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{output.counted(int(seconds // length), unit)} ago"
    return "just now"
