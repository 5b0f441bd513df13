"""The errors that are DeepCompile's own."""

from __future__ import annotations

from opbuild.errors import InputError, OpBuildError
from opbuild.units import format_bytes


class RankError(OpBuildError):
    """The ranks disagree, or one has died or stalled."""


class BudgetError(InputError):
    """No plan fits the memory budget. `least` is the smallest that would do, in bytes."""

    def __init__(self, budget: int, least: int) -> None:
        super().__init__(budget, least)
        self.budget, self.least = budget, least

    def __str__(self) -> str:
        least = format_bytes(self.least, at_least=True)
        return (
            f"memory_budget={format_bytes(self.budget)} cannot be met, even with optimizer state "
            "and activations offloaded.\n"
            f"  The least that can is {least} ({self.least} bytes) a rank.\n"
            "  Raise the budget, or use more ranks, smaller micro-batches or bf16 compute."
        )
