"""How a check ends, short of passing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from opbuild.plugin import entry_points
from opbuild.plugin.accelerator import Accelerator

__all__: list[str] = []


class Failed(Exception):
    """A member misbehaved."""

    def __init__(self, member: str, problem: str) -> None:
        super().__init__(f"{member}: {problem}")
        self.member = member
        self.problem = problem


class Skipped(Exception):
    """The back end does not claim what the check is about."""


def expect(holds: object, member: str, problem: str) -> None:
    """Fail in the name of `member` unless something holds."""
    if not holds:
        raise Failed(member, problem)


def expect_equal(got: object, wanted: object, member: str, when: str = "") -> None:
    """Fail in the name of `member` unless it gave what it should."""
    expect(got == wanted, member, f"gave {got!r}, not {wanted!r}" + (f", {when}" if when else ""))


def require(accelerator: Accelerator, feature: str) -> None:
    """Skip the check if the back end lacks an optional feature."""
    if feature in accelerator.lacks:
        raise Skipped(f"it declares that it lacks {feature}")
    if not accelerator.supports(feature):
        raise Skipped(f"supports({feature!r}) is false")


@contextlib.contextmanager
def blaming(member: str) -> Iterator[None]:
    """Turn any error in the block into a failure of `member`."""
    try:
        yield
    except (Failed, Skipped):
        raise
    except Exception as error:
        raise Failed(member, f"raised {entry_points.describe(error)}") from error
