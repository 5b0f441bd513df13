"""Choosing the process's accelerator, and loading its ops by name."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import logging
import os
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

import torch

from opbuild import settings
from opbuild.errors import AcceleratorError, InputError, UnknownOpError
from opbuild.plugin import builder_lookup, entry_points
from opbuild.plugin.accelerator import FEATURES, INTERFACE_VERSION, Accelerator

__all__ = [
    "Candidate",
    "Survey",
    "find_accelerator",
    "get_accelerator",
    "load_op",
    "set_accelerator",
    "survey",
]

T = TypeVar("T")

_VARIABLES = ("OPBUILD_ACCELERATOR", "DS_ACCELERATOR")

_log = logging.getLogger("opbuild.discovery")

# Selection imports plugins, so a lock round it could deadlock against the import lock. Threads
# that race each do the work, and dict.setdefault makes them agree on one result.
_process: dict[str, tuple[Accelerator, str]] = {}
_by_device_type: dict[str, Accelerator] = {}
_instances: dict[entry_points.Plugin, Accelerator] = {}


class _Thread(threading.local):
    loading: frozenset[entry_points.Plugin] = frozenset()
    """The plugins that this thread is in the middle of loading."""
    early_failures = 0
    """How often a plugin failed while an import was unfinished, and so may work later."""


_thread = _Thread()


@dataclass(frozen=True)
class Candidate:
    """An installed accelerator plugin, and how it fared."""

    name: str
    distribution: str
    target: str
    accelerator: Accelerator | None
    """None if the plugin is broken."""
    available: bool
    problem: str
    """Why it is broken or unavailable; empty if it is neither."""


@dataclass(frozen=True)
class Survey:
    """Every installed accelerator, and the one that this process uses."""

    candidates: tuple[Candidate, ...]
    chosen: Accelerator | None
    reason: str
    """Why `chosen` won or, if it is None, why selection fails."""


def _fault(accelerator: Accelerator) -> str | None:
    """Say what makes an accelerator unusable, without touching its device."""
    for attribute in ("name", "device_type"):
        value = getattr(accelerator, attribute, None)
        if not isinstance(value, str) or not value.strip():
            return f"its '{attribute}' must be a non-empty string, and is {value!r}"
    for attribute in ("priority", "interface_version"):
        value = getattr(accelerator, attribute)
        if not isinstance(value, int):
            return f"its '{attribute}' must be an integer, and is {value!r}"
    if accelerator.interface_version > INTERFACE_VERSION:
        return (
            f"its 'interface_version' is {accelerator.interface_version}, and this opbuild has "
            f"version {INTERFACE_VERSION} of the plugin interface, so it needs a newer opbuild"
        )
    lacks = accelerator.lacks
    if not isinstance(lacks, (tuple, list, set, frozenset)) or not set(lacks) <= set(FEATURES):
        return f"its 'lacks' must be a tuple drawn from {FEATURES}, and is {lacks!r}"
    for member, default in vars(Accelerator).items():
        if inspect.isfunction(default):
            override = inspect.getattr_static(accelerator, member)
            if not callable(override) and not isinstance(override, classmethod):
                return f"its '{member}' must be a method, and is {override!r}"
    return None


def _broken(plugin: entry_points.Plugin, fault: str) -> AcceleratorError:
    remedy = f"Upgrade, repair or uninstall {plugin.distribution}."
    if plugin.package in entry_points.unfinished_imports():
        remedy = f"{plugin.package} is still being imported: ask for the accelerator afterwards."
    return AcceleratorError(
        f"Accelerator '{plugin.name}' from {plugin.distribution} ({plugin.target}) cannot be "
        f"used: {fault}\n  {remedy}"
    )


def _load(plugin: entry_points.Plugin) -> Accelerator:
    if plugin in _instances:
        return _instances[plugin]
    outer = _thread.loading
    if plugin in outer:
        raise _broken(plugin, "it asks for the accelerator while it is being loaded")
    _thread.loading = outer | {plugin}
    try:
        target = pkgutil.resolve_name(plugin.target.partition("[")[0].replace(" ", ""))
        is_class = isinstance(target, type) and issubclass(target, Accelerator)
        accelerator: Accelerator | None = target() if is_class else None
        fault = accelerator and _fault(accelerator)
    except entry_points.PLUGIN_FAULTS as error:
        raise _broken(plugin, f"loading it raised {entry_points.describe(error)}") from error
    finally:
        _thread.loading = outer
    if accelerator is None:
        raise _broken(plugin, f"{target!r} is not a subclass of opbuild.Accelerator")
    if fault:
        raise _broken(plugin, fault)
    if plugin.name not in (entry_points.normalise(accelerator.name), plugin.target):
        raise _broken(plugin, f"its 'name' is {accelerator.name!r}, unlike its entry point's")
    vars(accelerator)["_distribution"] = plugin.distribution
    return _instances.setdefault(plugin, accelerator)


def _probe(plugin: entry_points.Plugin) -> bool:
    accelerator = _load(plugin)
    try:
        return bool(accelerator.is_available())
    except entry_points.PLUGIN_FAULTS as error:
        raise _broken(plugin, f"is_available() raised {entry_points.describe(error)}") from error


def _pass_over(plugin: entry_points.Plugin, error: AcceleratorError) -> None:
    unfinished = entry_points.unfinished_imports()
    _thread.early_failures += bool(unfinished or _thread.loading)
    if plugin.package in unfinished:
        entry_points.warn_once(
            f"The accelerator was asked for while {plugin.package} was still being imported, so "
            f"that call could not get '{plugin.name}'. Later calls can.\n"
            "  Move the call into the function that needs it."
        )
    else:
        entry_points.warn_once(str(error))


def _working(found: Iterable[entry_points.Plugin]) -> list[entry_points.Plugin]:
    working = []
    for plugin in found:
        try:
            _load(plugin)
            working.append(plugin)
        except AcceleratorError as error:
            _pass_over(plugin, error)
    return working


def _best_available(found: list[entry_points.Plugin]) -> Accelerator | None:
    """Probe from the highest priority down, so that losers never touch their drivers."""

    def rank(plugin: entry_points.Plugin) -> int:
        return -_load(plugin).priority

    for _, peers in groupby(sorted(found, key=rank), key=rank):
        available = []
        for plugin in peers:
            try:
                if _probe(plugin):
                    available.append(plugin)
            except AcceleratorError as error:
                _pass_over(plugin, error)
        if len(available) > 1:
            raise _tie(available)
        if available:
            return _load(available[0])
    return None


def _tie(tied: list[entry_points.Plugin]) -> AcceleratorError:
    names = sorted({plugin.name for plugin in tied})
    remedy = (
        "Choose one: " + " or ".join(f"{_VARIABLES[0]}={name}" for name in names)
        if len(names) > 1
        else "They have one name, so uninstall all but one"
    )
    listing = " and ".join(f"'{plugin.name}' (from {plugin.distribution})" for plugin in tied)
    return AcceleratorError(
        f"Accelerators {listing} tie at priority {_load(tied[0]).priority}.\n  {remedy}."
    )


def _nearest(name: str, known: Iterable[str]) -> str:
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.strip().lower(), by_lower, n=3)
    return f" Did you mean {' or '.join(repr(by_lower[c]) for c in close)}?" if close else ""


def _named(name: str, asked_by: str = "") -> Accelerator:
    if ":" in name:
        target = name.strip()
        return _load(entry_points.Plugin(target, target.partition(":")[0], target))
    found = entry_points.installed(entry_points.ACCELERATOR_GROUP, name)
    if not found:
        known = sorted(
            {plugin.name for plugin in entry_points.installed(entry_points.ACCELERATOR_GROUP)}
        )
        raise AcceleratorError(
            f"No accelerator is called {name!r}{asked_by}.{_nearest(name, known)}\n"
            f"  Installed: {', '.join(known) or 'none'}.\n"
            "  Name one of those, or install the package that provides it."
        )
    usable = _working(found) if len(found) > 1 else found
    if len(usable) > 1 and (best := _best_available(usable)):
        return best
    return _load((usable or found)[0])


def find_accelerator(name: str) -> Accelerator:
    """Return an installed accelerator, available or not, importing no other and selecting none."""
    return _named(name)


def _warn_if_absent(accelerator: Accelerator) -> None:
    # Not an error: a machine without the device can still build for it.
    try:
        reason = None if accelerator.is_available() else accelerator.unavailable_reason()
    except entry_points.PLUGIN_FAULTS as error:
        source = vars(accelerator).get("_distribution", type(accelerator).__module__)
        raise AcceleratorError(
            f"Accelerator '{accelerator.name}' from {source} cannot be used: is_available() "
            f"raised {entry_points.describe(error)}\n"
            f"  Repair {source}, or name another accelerator."
        ) from error
    if reason is not None:
        entry_points.warn_once(
            f"Accelerator '{accelerator.name}' was asked for but is not available: {reason}. "
            "Its ops may build here, but will not run."
        )


def _select() -> tuple[Accelerator, str]:
    for variable in _VARIABLES:
        if name := os.environ.get(variable, "").strip():
            accelerator = _named(name, f", which {variable} asks for")
            _warn_if_absent(accelerator)
            return accelerator, f"{variable} names it"
    found = entry_points.installed(entry_points.ACCELERATOR_GROUP)
    best = _best_available(_working(found))
    if best is None:
        raise AcceleratorError(
            "No accelerator is available. "
            f"Installed: {', '.join(plugin.name for plugin in found) or 'none'}.\n"
            "  opbuild finds even its own through entry points, so it must be installed with "
            "pip, not only put on sys.path."
        )
    return best, f"it has the highest priority ({best.priority}) of those available"


class _PlainDevice(Accelerator):
    """Serves a device type that no plugin claims, with the portable ops."""

    def __init__(self, device_type: str) -> None:
        self.name = self.device_type = device_type


def _for_device_type(device_type: str) -> Accelerator:
    namesakes = _working(entry_points.installed(entry_points.ACCELERATOR_GROUP, device_type))
    if len(namesakes) == 1 and _load(namesakes[0]).device_type == device_type:
        return _load(namesakes[0])
    everyone = _working(entry_points.installed(entry_points.ACCELERATOR_GROUP))
    serving = [plugin for plugin in everyone if _load(plugin).device_type == device_type]
    return _best_available(serving) or _PlainDevice(device_type)


def _device_type(device: torch.device | str) -> str:
    if isinstance(device, torch.device):
        return device.type
    try:
        return torch.device(device).type
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{device!r} is not a torch device. To choose an accelerator by its name, call "
            "set_accelerator(name)."
        ) from error


def _kept(table: dict[str, T], name: str, choose: Callable[[], T]) -> T:
    """Make a choice, and keep it unless a plugin that was passed over may work later."""
    before = _thread.early_failures
    choice = choose()
    return table.setdefault(name, choice) if _thread.early_failures == before else choice


def get_accelerator(device: torch.device | str | None = None) -> Accelerator:
    """Return the process's accelerator or, given a device, the one that serves that device.

    The process's is the first of: the one given to `set_accelerator`, the one that
    ``OPBUILD_ACCELERATOR`` or else ``DS_ACCELERATOR`` names, and the available one of highest
    priority. It is chosen once, and serves every device of its type.
    """
    choice = _process.get("choice")
    if choice is None:
        choice = _kept(_process, "choice", _select)
        settings.apply_log_level()
        _log.info("Using accelerator '%s': %s.", choice[0].name, choice[1])
    if device is None:
        return choice[0]
    device_type = _device_type(device)
    if device_type == choice[0].device_type:
        return choice[0]
    return _by_device_type.get(device_type) or _kept(
        _by_device_type, device_type, functools.partial(_for_device_type, device_type)
    )


def set_accelerator(accelerator: Accelerator | str | None) -> None:
    """Set the process's accelerator, as an instance or by name. Ops already loaded keep theirs.

    None forgets the choice and what was found, so that the next `get_accelerator` starts afresh.
    """
    if accelerator is None:
        for table in (_process, _by_device_type, _instances):
            table.clear()
        return
    if isinstance(accelerator, str):
        accelerator = _named(accelerator)
        _warn_if_absent(accelerator)
    if not isinstance(accelerator, Accelerator):
        raise AcceleratorError(
            "set_accelerator() takes an instance of opbuild.Accelerator or an installed one's "
            f"name; got {accelerator!r}."
        )
    if fault := _fault(accelerator):
        raise AcceleratorError(f"{type(accelerator).__qualname__} cannot be used: {fault}.")
    _process["choice"] = (accelerator, "set_accelerator() chose it")


@contextlib.contextmanager
def selected(accelerator: Accelerator) -> Iterator[None]:
    """Make an accelerator the process's for a block, without forcing a choice beforehand."""
    before = _process.get("choice")
    set_accelerator(accelerator)
    try:
        yield
    finally:
        if before is None:
            _process.pop("choice", None)
        else:
            _process["choice"] = before


def load_op(name: str, *, device: torch.device | str | None = None, portable: bool = False) -> Any:
    """Load an op by its ``NAME`` or its builder's class name, building it if need be.

    Args:
        name: The op, such as ``"attention"``.
        device: Where its tensors will live. The default is the process's accelerator.
        portable: Give the plain PyTorch version of a built-in op, whatever the accelerator has.
    """
    if portable:
        if found := builder_lookup.find_portable(name):
            return found().load()
        raise unknown_op(name, "The portable set", builder_lookup.portable_entries(), [])
    accelerator = get_accelerator(device)
    if (builder := accelerator.create_op_builder(name)) is not None:
        return builder.load()
    owner = f"Accelerator '{accelerator.name}'"
    raise unknown_op(
        name, owner, accelerator.op_builders(), builder_lookup.scan_failures(accelerator)
    )


def unknown_op(
    name: str,
    owner: str,
    entries: list[builder_lookup.BuilderEntry],
    failures: list[builder_lookup.ScanFailure],
) -> UnknownOpError:
    """Return the error for a name that none of `entries` has."""
    names = sorted({entry.name for entry in entries})
    spellings = [*names, *(entry.builder.__name__ for entry in entries)]
    return UnknownOpError(
        f"{owner} has no op called {name!r}.{_nearest(name, spellings)}\n"
        f"  It has: {', '.join(names)}." + "".join(f"\n  Also, {failure}" for failure in failures)
    )


def _examine(plugin: entry_points.Plugin) -> Candidate:
    identity = (plugin.name, plugin.distribution, plugin.target)
    try:
        accelerator, available = _load(plugin), _probe(plugin)
        problem = "" if available else accelerator.unavailable_reason()
    except entry_points.PLUGIN_FAULTS as error:
        return Candidate(*identity, None, False, str(error))
    return Candidate(*identity, accelerator, available, problem)


def survey() -> Survey:
    """Load and probe every installed accelerator, and say which this process uses and why."""
    candidates = tuple(map(_examine, entry_points.installed(entry_points.ACCELERATOR_GROUP)))
    try:
        return Survey(candidates, *(_process.get("choice") or _kept(_process, "choice", _select)))
    except AcceleratorError as error:
        return Survey(candidates, None, str(error))
