"""Installed plugins: their entry points, and how their faults are reported."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import importlib_metadata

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


def normalise(name: str) -> str:
    """Return a name as it is compared: without case, outer spaces, or '-' against '_'."""
    return name.strip().lower().replace("-", "_")


def installed(group: str, name: str | None = None) -> list[Plugin]:
    """Return a group's entry points, or those of one name, in an order free of sys.path."""
    return sorted(
        {
            Plugin(normalise(point.name), point.dist.name if point.dist else "?", point.value)
            for point in importlib_metadata.entry_points(group=group)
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
        _log.warning("%s", message)
