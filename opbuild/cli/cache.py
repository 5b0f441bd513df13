"""`opbuild cache`: listing, pruning and clearing."""

import dataclasses
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from opbuild.cli import output
from opbuild.errors import InputError
from opbuild.jit import maintenance, settings

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

Folder = Annotated[
    Path | None, typer.Option("--dir", help="A cache or a bundle. The default is the cache in use.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would go, and remove nothing.")]


def ls(folder: Folder = None, as_json: output.JsonOption = False) -> None:
    """List the built ops, most recently used first."""
    root = _root(folder)
    entries = maintenance.list_entries(root)
    if as_json:
        output.print_json(dir=root, bytes=_size(entries), entries=_records(entries))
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
    size = _amount(max_size, _BYTES, "--max-size", "500M or 2G")
    age = _amount(max_age, _SECONDS, "--max-age", "90m, 12h, 30d or 2w")
    root = _root(folder)
    limit = None if size is None else int(size)
    removed = maintenance.prune(root, max_size=limit, max_age=age, dry_run=dry_run)
    _report(root, removed, dry_run, as_json)


def clear(
    folder: Folder = None, dry_run: DryRun = False, as_json: output.JsonOption = False
) -> None:
    """Remove every entry. Files that opbuild did not make stay."""
    root = _root(folder)
    _report(root, maintenance.clear(root, dry_run=dry_run), dry_run, as_json)


def summary(entries: list[maintenance.Entry]) -> str:
    return f"{output.counted(len(entries), 'entry', 'entries')}, {output.size_text(_size(entries))}"


def _root(folder: Path | None) -> Path:
    if folder is None:
        return settings.cache_dir()
    root = settings.absolute(folder)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give --dir a cache or a bundle.")
    return root


def _amount(text: str | None, units: Mapping[str, int], option: str, like: str) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([A-Za-z]*)", text.strip())
    # "6M" could be meant as months, so only sizes may be in capitals.
    unit = match and units.get(match[2].lower() if units is _BYTES else match[2])
    if not match or not unit:
        raise InputError(f"{option} {text!r} is not understood. Write it like {like}.")
    return float(match[1]) * unit


def _size(entries: list[maintenance.Entry]) -> int:
    return sum(entry.size for entry in entries)


def _records(entries: list[maintenance.Entry]) -> list[dict[str, object]]:
    return [dataclasses.asdict(entry) for entry in entries]


def _report(root: Path, removed: list[maintenance.Entry], dry_run: bool, as_json: bool) -> None:
    if as_json:
        records = _records(removed)
        output.print_json(dir=root, dry_run=dry_run, bytes=_size(removed), removed=records)
        return
    if dry_run:
        _show(removed)
    output.say(f"{'Would remove' if dry_run else 'Removed'} {summary(removed)} from {root}")


def _show(entries: list[maintenance.Entry]) -> None:
    rows = [
        (
            entry.name,
            output.variant_text(entry.variant.items()),
            ";".join(entry.targets),
            output.size_text(entry.size),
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
