"""Installed plugins: their entry points, and how their faults are reported."""

from __future__ import annotations

import contextlib
import inspect
import logging
import traceback
from dataclasses import dataclass

import importlib_metadata

from opbuild import settings

__all__: list[str] = []

ACCELERATOR_GROUP = "opbuild.accelerators"
BUILDER_GROUP = "opbuild.builders"

# A plugin that calls sys.exit() on import is as broken as one that raises.
PLUGIN_FAULTS = (Exception, SystemExit)

_log = logging.getLogger("opbuild.plugins")
_said: set[str] = set()


@dataclass(frozen=True, order=True)
class Plugin:
    """One entry point. Holding it imports nothing."""

    name: str
    distribution: str
    target: str

    @property
    def package(self) -> str:
        """The top-level package of its target."""
        return self.target.partition(":")[0].partition(".")[0].strip()


def unfinished_imports() -> set[str]:
    """Return the top-level packages of the modules that this thread is importing."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    names = (f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>")
    # A program's main module runs for the life of the process.
    return {name.partition(".")[0] for name in names if name not in ("__main__", "__mp_main__")}


def normalise(name: str) -> str:
    """Return a name as it is compared: without case, outer spaces, or '-' against '_'."""
    return name.strip().lower().replace("-", "_")


def _entry_points(group: str) -> list[importlib_metadata.EntryPoint]:
    with contextlib.suppress(Exception):
        return list(importlib_metadata.entry_points(group=group))
    # One distribution's malformed metadata fails the whole query, so take them one at a time.
    by_distribution: dict[str, list[importlib_metadata.EntryPoint]] = {}
    for distribution in importlib_metadata.distributions():
        name = "a distribution"
        try:
            name = distribution.name
            points = distribution.entry_points.select(group=group)
            by_distribution.setdefault(normalise(name), list(points))
        except Exception as error:
            warn_once(f"The entry points of {name} cannot be read: {describe(error)}")
    return [point for points in by_distribution.values() for point in points]


def installed(group: str, name: str | None = None) -> list[Plugin]:
    """Return a group's entry points, or those of one name, in an order free of sys.path."""
    return sorted(
        {
            Plugin(normalise(point.name), point.dist.name if point.dist else "?", point.value)
            for point in _entry_points(group)
            if name is None or normalise(point.name) == normalise(name)
        },
        key=lambda plugin: (plugin.name, normalise(plugin.distribution), plugin.target),
    )


def describe(error: BaseException) -> str:
    """Return an exception as its traceback's last line would show it."""
    return f"{type(error).__name__}: {error}"


def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one."""
    if message not in _said:
        _said.add(message)
        settings.apply_log_level()
        _log.warning("%s", message)
