"""Lookup of an accelerator's builders by name.

Packages are searched in order, and each is imported only when the search reaches it: the
accelerator's own, those that libraries register for it (by distribution name), the portable one.
The first builder with a ``NAME`` wins.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Protocol, cast

from opbuild.errors import AcceleratorError, InputError
from opbuild.plugin import entry_points

if TYPE_CHECKING:
    from opbuild.authoring.builder import OpBuilder

__all__ = ["BuilderEntry", "ScanFailure", "scan_failures"]

_PORTABLE_PACKAGE = "opbuild.builders.portable"

Origin = Literal["accelerator", "library", "portable"]


class _Owner(Protocol):
    name: str

    def op_builder_dir(self) -> str | None: ...


@dataclass(frozen=True)
class BuilderEntry:
    """A builder that a scan found."""

    name: str
    builder: type[OpBuilder]
    package: str
    origin: Origin
    distribution: str
    shadowed_by: BuilderEntry | None = None
    """The earlier builder that is given for this one's ``NAME`` or, failing that, class name."""

    def answers_to(self, name: str) -> bool:
        """Tell whether `name` is this builder's ``NAME`` or class name."""
        return name in (self.name, self.builder.__name__)


@dataclass(frozen=True)
class ScanFailure:
    """A module of builders that could not be imported."""

    module: str
    distribution: str
    error: BaseException

    def __str__(self) -> str:
        return (
            f"the builders in {self.module} (from {self.distribution}) cannot be imported: "
            f"{entry_points.describe(self.error)}"
        )


@dataclass
class _Scan:
    package: str
    origin: Origin
    entries: list[BuilderEntry] = field(default_factory=list)
    failures: list[ScanFailure] = field(default_factory=list)


def builders_of(value: object, device_type: str | None = None) -> list[type[OpBuilder]]:
    """Return the value if it is a builder, or a decorated op's for one device type or for all."""
    # Late, so that selection does not load the engine.
    from opbuild.authoring.builder import HasBuilders, OpBuilder

    if issubclass(type(value), HasBuilders):  # isinstance would wake a lazy module or a proxy.
        builders = cast(HasBuilders, value).builders
        return [builder for kind, builder in builders.items() if device_type in (None, kind)]
    return [value] if isinstance(value, type) and issubclass(value, OpBuilder) else []


def builders_in(module: ModuleType, device_type: str | None = None) -> list[type[OpBuilder]]:
    """Return the builders that a module offers, those of its decorated ops included."""
    exported = getattr(module, "__all__", ())
    found: list[type[OpBuilder]] = []
    elsewhere: set[type[OpBuilder]] = set()
    for attribute, value in list(vars(module).items()):
        if not (every := builders_of(value)):
            continue
        if isinstance(value, type):
            # DeepSpeed's builders may pass their name to __init__ and have no NAME.
            unnamed = attribute.endswith("Builder") and "sources" in vars(value)
            if attribute[0] == "_" or not (every[0].NAME or unnamed):
                continue
        # A class imported from outside is a base, unless the module exports it.
        if f"{value.__module__}.".startswith(f"{module.__name__}.") or attribute in exported:
            found += (here := builders_of(value, device_type))
            elsewhere |= set(every) - set(here)
    return [builder for builder in dict.fromkeys(found) if builder not in elsewhere]


def _scan(package: str, origin: Origin, distribution: str, device_type: str | None = None) -> _Scan:
    scan = _Scan(package, origin)
    pending = [package]
    for name in pending:
        try:
            module = importlib.import_module(name)
        except entry_points.PLUGIN_FAULTS as error:
            scan.failures.append(ScanFailure(name, distribution, error))
            continue
        children = pkgutil.iter_modules(getattr(module, "__path__", ()))
        pending += sorted(f"{name}.{child.name}" for child in children if child.name[0] != "_")
        for builder in builders_in(module, device_type):
            if all(entry.builder is not builder for entry in scan.entries):
                op = builder.NAME or builder.__name__
                scan.entries.append(BuilderEntry(op, builder, package, origin, distribution))
    return scan


def _scans(owner: _Owner) -> Iterator[_Scan]:
    state = vars(owner)
    done: dict[str, _Scan] = state.setdefault("_builder_scans", {})

    def scanned(package: str, origin: Origin, distribution: str) -> _Scan:
        if package not in done:
            device_type = getattr(owner, "device_type", owner.name)
            done[package] = _scan(package, origin, distribution, device_type)
        return done[package]

    own = owner.op_builder_dir()
    if own is not None and (not isinstance(own, str) or "/" in own):
        raise AcceleratorError(
            f"Accelerator '{owner.name}': op_builder_dir() returned {own!r}.\n"
            "  Return the name of a package, such as 'vendor.builders', and not a path."
        )
    if own:
        yield scanned(own, "accelerator", state.get("_distribution", own.partition(".")[0]))
    if "_builder_libraries" not in state:
        state["_builder_libraries"] = entry_points.installed(entry_points.BUILDER_GROUP, owner.name)
    for library in state["_builder_libraries"]:
        if library.target != own:
            yield scanned(library.target, "library", library.distribution)
    if own != _PORTABLE_PACKAGE:
        yield scanned(_PORTABLE_PACKAGE, "portable", "opbuild")


def _source_of(module: str) -> str:
    """Return the text of a module that does not import, or of all the modules in such a package."""
    with contextlib.suppress(*entry_points.PLUGIN_FAULTS):
        spec = importlib.util.find_spec(module)
        if spec is not None and spec.origin is not None:
            folders = spec.submodule_search_locations or ()
            files = [file for folder in folders for file in Path(folder).rglob("*.py")]
            return "\n".join(f.read_text(errors="replace") for f in files or [Path(spec.origin)])
    return ""


def _may_define(failure: ScanFailure, scan: _Scan, names: set[str]) -> bool:
    """Guess whether a module that cannot be imported holds a builder, erring towards yes."""
    if scan.origin == "accelerator" and failure.module == scan.package:
        return True
    either = "|".join(map(re.escape, names))
    text = f"{failure.module.rpartition('.')[2]}\n{_source_of(failure.module)}"
    return bool(re.search(rf"\b({either})\b", text))


def _refuse_to_pass_over(owner: _Owner, passed: list[_Scan], names: set[str]) -> None:
    """Raise if the wanted builder is in a module that failed: a later one must not stand in."""
    for scan in passed:
        for failure in scan.failures:
            if _may_define(failure, scan, names):
                raise AcceleratorError(
                    f"Accelerator '{owner.name}' cannot give {min(names)}: {failure}\n"
                    f"  Repair or uninstall {failure.distribution}."
                ) from failure.error
            entry_points.warn_once(f"Accelerator '{owner.name}': {failure}")


def find(owner: _Owner, name: str) -> type[OpBuilder] | None:
    """Return the winning builder for a class name or ``NAME``."""
    if not isinstance(name, str):
        raise InputError(f"An op is asked for by its name, such as 'attention'; got {name!r}.")
    passed: list[_Scan] = []
    for scan in _scans(owner):
        match = next((entry for entry in scan.entries if entry.answers_to(name)), None)
        if match is None:
            passed.append(scan)
            continue
        # A class name stands for its op, so an override need not be called the same.
        home = next(s for s in (*passed, scan) if any(e.name == match.name for e in s.entries))
        winner = next(entry for entry in home.entries if entry.name == match.name)
        before = passed if home is scan else passed[: passed.index(home)]
        _refuse_to_pass_over(owner, before, {name, match.name, match.builder.__name__})
        if winner.origin == "portable":
            entry_points.warn_once(
                f"Accelerator '{owner.name}' has no builder for '{winner.name}', "
                "so the portable PyTorch one is used."
            )
        return winner.builder
    _refuse_to_pass_over(owner, passed, {name})
    return None


def find_portable(name: str) -> type[OpBuilder] | None:
    """Return the portable builder for a class name or ``NAME``."""
    return next((entry.builder for entry in portable_entries() if entry.answers_to(name)), None)


def portable_entries() -> list[BuilderEntry]:
    """Return the portable builders: one for each built-in op."""
    return _scan(_PORTABLE_PACKAGE, "portable", "opbuild").entries


def entries(owner: _Owner) -> list[BuilderEntry]:
    """Return all of an accelerator's builders in order of precedence, with clashes marked."""
    found: list[BuilderEntry] = []
    for scan in _scans(owner):
        for entry in scan.entries:
            rivals = [other for other in found if other.name == entry.name]
            rivals += [other for other in found if other.answers_to(entry.builder.__name__)]
            found.append(replace(entry, shadowed_by=rivals[0]) if rivals else entry)
    return found


def scan_failures(owner: _Owner) -> list[ScanFailure]:
    """Return the modules of an accelerator's builders that cannot be imported."""
    return [failure for scan in _scans(owner) for failure in scan.failures]
