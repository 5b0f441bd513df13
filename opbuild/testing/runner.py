"""Running the checks, and attributing whatever goes wrong to a member."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import torch

from opbuild.errors import InputError
from opbuild.plugin import entry_points, selection
from opbuild.plugin.accelerator import Accelerator
from opbuild.testing import (
    device_checks,
    graph_checks,
    memory_checks,
    op_checks,
    stream_checks,
    video_checks,
)
from opbuild.testing.verdicts import Failed, Skipped, blaming

__all__ = ["Result", "check_names", "run_checks"]

# A check returns, at most, a remark on what it covered.
_CHECKS: dict[str, Callable[[Accelerator], str | None]] = {
    "interface.signatures": device_checks.signatures,
    "device.identity": device_checks.identity,
    "device.switching": device_checks.switching,
    "device.dtypes": device_checks.dtypes,
    "device.tools": device_checks.tools,
    "device.launching": device_checks.launching,
    "random.seeds": device_checks.seeds,
    "random.state": device_checks.random_state,
    "streams.current": stream_checks.current,
    "streams.order": stream_checks.order,
    "streams.events": stream_checks.events,
    "memory.capacity": memory_checks.capacity,
    "memory.counters": memory_checks.counters,
    "memory.pinning": memory_checks.pinning,
    "graphs.replay": graph_checks.replay,
    "graphs.pool": graph_checks.pool,
    "graphs.failure": graph_checks.failure,
    "builders.lookup": op_checks.lookup,
    "ops.attention": op_checks.attention,
    "ops.workspace": op_checks.workspace,
    "ops.inference": op_checks.inference,
    "ops.spatial_inference": op_checks.spatial,
    "ops.diffusion_transformer": op_checks.diffusion_transformer,
    "ops.video": video_checks.video,
    "ops.deepcompile": op_checks.deepcompile,
}


@dataclass(frozen=True)
class Result:
    """How one check went."""

    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    """What went wrong, why it was skipped, or what a pass covered."""
    member: str | None = None
    """The member at fault, if it failed."""
    seconds: float = 0.0
    error: BaseException | None = field(default=None, compare=False, repr=False)
    """The failure, with its traceback."""

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.check} {self.status}", self.member, self.detail)))


class _Watched:
    """Stands in for an accelerator, so that an error carries the name of the member behind it."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.__wrapped__ = accelerator
        self.last_member = "is_available"

    def __getattr__(self, member: str) -> Any:
        self.last_member = member
        with blaming(member):
            value = getattr(self.__wrapped__, member)
        return blaming(member)(value) if inspect.isroutine(value) else value


def check_names(only: Iterable[str] = ()) -> list[str]:
    """Return the checks' names, or those in `only`, which holds names or groups such as "ops"."""
    wanted = [only] if isinstance(only, str) else list(only)
    groups = list(dict.fromkeys(name.partition(".")[0] for name in _CHECKS))
    if unknown := [name for name in wanted if name not in _CHECKS and name not in groups]:
        raise InputError(
            f"There is no check called {unknown[0]!r}.\n"
            f"  Groups: {', '.join(groups)}.\n  Checks: {', '.join(_CHECKS)}."
        )
    return [name for name in _CHECKS if not wanted or {name, name.partition(".")[0]} & {*wanted}]


def resolve(accelerator: Accelerator | str | None) -> Accelerator:
    """Return the accelerator meant by an instance, a name, or None for the process's."""
    if accelerator is None:
        return selection.get_accelerator()
    return selection.find_accelerator(accelerator) if isinstance(accelerator, str) else accelerator


@contextlib.contextmanager
def _random_state_kept(accelerator: Accelerator) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        state = None
        with contextlib.suppress(Exception):  # The random checks report such faults.
            state = accelerator.get_rng_state()
        try:
            yield
        finally:
            if state is not None:
                with contextlib.suppress(Exception):
                    accelerator.set_rng_state(state)


def _run(name: str, accelerator: Accelerator) -> Result:
    watched, start = _Watched(accelerator), time.perf_counter()
    try:
        with selection.selected(accelerator), _random_state_kept(accelerator), torch.no_grad():
            remark = _CHECKS[name](cast(Accelerator, watched))
    except Skipped as skip:
        return Result(name, "skipped", str(skip))
    except Exception as error:
        member, problem = watched.last_member, f"using it raised {entry_points.describe(error)}"
        if isinstance(error, Failed):
            member, problem = error.member, error.problem
        return Result(name, "failed", problem, member, time.perf_counter() - start, error)
    return Result(name, "passed", remark or "", seconds=time.perf_counter() - start)


def run_checks(
    accelerator: Accelerator | str | None = None,
    only: Iterable[str] = (),
    *,
    on_result: Callable[[Result], object] | None = None,
) -> list[Result]:
    """Run the kit, and return a result for each check. Ops are built as needed.

    Args:
        accelerator: An instance, an installed one's name, or None for the process's.
        only: Checks or groups to run; the default is all.
        on_result: Called as each check ends.
    """
    names, subject = check_names(only), resolve(accelerator)
    report = on_result or (lambda result: None)
    try:
        with selection.selected(subject), blaming("is_available"):
            if not subject.is_available():
                raise Failed("is_available", f"is false: {subject.unavailable_reason()}")
    except Failed as error:
        absent = Result("device.available", "failed", error.problem, error.member, error=error)
        report(absent)
        return [absent]
    results = []
    for name in names:
        results.append(_run(name, subject))
        report(results[-1])
    return results
