"""Whether an op would load here, found without compiling anything."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.text import Text

from opbuild import settings
from opbuild.errors import OpBuildError
from opbuild.jit.cache import key, miss_report
from opbuild.jit.shipping import bundle
from opbuild.plugin import entry_points

if TYPE_CHECKING:
    from opbuild.authoring.builder import OpBuilder

_STYLES = {
    "cached": "green",
    "partly cached": "green",
    "nothing to build": "green",
    "buildable": "cyan",
    "incompatible": "yellow",
    "not prebuilt": "red",
    "cannot build": "red",
}


@dataclass(frozen=True)
class OpStatus:
    name: str
    state: str
    variants: int = 0
    cached: int = 0
    detail: str = ""
    """Why it cannot be loaded, or why its other variants cannot, with the remedy."""
    runtime_needs: tuple[str, ...] = ()

    @property
    def is_problem(self) -> bool:
        return _STYLES[self.state] == "red"

    def styled(self) -> Text:
        counts = f" ({self.cached} of {self.variants} variants)" * (0 < self.cached < self.variants)
        return Text.assemble((self.state, _STYLES[self.state]), counts)


def status_of(kind: type[OpBuilder]) -> OpStatus:
    """Whatever a builder raises is its status, so that it cannot hide the others'."""
    try:
        return _examine(kind())
    except entry_points.PLUGIN_FAULTS as error:
        detail = str(error) if isinstance(error, OpBuildError) else entry_points.describe(error)
        return OpStatus(kind.NAME or kind.__name__, "cannot build", detail=detail)


def _examine(builder: OpBuilder) -> OpStatus:
    if (reason := incompatibility(builder)) is not None:
        return OpStatus(builder.name, "incompatible", detail=reason)
    needs = tuple(dict.fromkeys(_runtime_needs(builder)))
    units = bundle.units_of([builder])
    missing = [unit for unit in units if unit.find() is None]
    obstacle = next(filter(None, map(_obstacle, missing)), "")
    if not missing:
        state = "cached" if units else "nothing to build"
    elif len(missing) < len(units):
        state = "partly cached"
    elif obstacle:
        state = "cannot build" if settings.jit_allowed() else "not prebuilt"
    else:
        state = "buildable"
    return OpStatus(builder.name, state, len(units), len(units) - len(missing), obstacle, needs)


def incompatibility(builder: OpBuilder) -> str | None:
    """What a builder prints or logs about why it cannot run here; None if it can."""
    if builder.is_compatible():
        return None
    said = io.StringIO()
    handler = logging.StreamHandler(said)
    logging.getLogger().addHandler(handler)
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            builder.is_compatible(verbose=True)
    finally:
        logging.getLogger().removeHandler(handler)
    return said.getvalue().strip() or f"{type(builder).__name__}.is_compatible() is False."


def _obstacle(unit: bundle.Unit) -> str:
    if not settings.jit_allowed():
        recipe = key.recipe_of(unit.spec, unit.compiler)
        return str(miss_report.not_prebuilt(unit, recipe))
    try:
        unit.compiler.check(unit.spec)
    except OpBuildError as error:
        return str(error)
    return ""


def _runtime_needs(builder: OpBuilder) -> Iterator[str]:
    from opbuild.authoring.triton_builder import TritonOpBuilder
    from opbuild.jit.triton.compiler import require_triton

    if isinstance(builder, TritonOpBuilder):
        if list(builder.variants()):
            yield "Once built, its Triton kernels need only NVIDIA's driver."
        elif type(builder).declare is TritonOpBuilder.declare:
            require_triton(repr(builder.name))
            yield (
                "Triton compiles its kernels at their first call, so no bundle holds them. "
                "They need Triton, a C compiler, Python's headers and a writable cache."
            )
    for part in builder.parts():
        yield from _runtime_needs(part)
