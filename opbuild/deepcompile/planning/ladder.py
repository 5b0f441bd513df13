"""Every plan, ordered from the most frugal to the fastest, so that a plan is one integer.

Ranks agree on a plan by taking the least of their integers. From the top, with n parameters:

    n+2 .. 2n+1   also defer that many gradients to the accumulation boundary
    2 .. n+1      also keep that many weights gathered
    1             prefetch
    0             gather on demand
    -1 .. -n      offload the optimizer state of that many parameters
    below -n      also offload that many activations
"""

from __future__ import annotations

import bisect
import math
from dataclasses import replace

from opbuild.deepcompile.planning.timeline import Choice, Workload, simulate

FRUGAL = -(1 << 40)
"""Below every rung of any workload."""

_MARGIN = 1.03  # for what the estimate leaves out: rounding by the allocator, kernels' scratch


def top(params: int) -> int:
    return 2 * params + 1


def choice_at(level: int, params: int) -> Choice:
    def last(count: int) -> frozenset[int]:
        # The last layers' weights are the first that the backward pass needs again.
        return frozenset(range(params - min(params, max(0, count)), params))

    return Choice(
        offloaded_states=min(params, max(0, -level)),
        offloaded_activations=activations_offloaded_at(level, params),
        prefetch=level >= 1,
        kept=last(level - 1),
        deferred=last(level - 1 - params),
    )


def activations_offloaded_at(level: int, params: int) -> int:
    return max(0, -level - params)


def _needs(work: Workload, level: int) -> int:
    """The smallest budget that this level fits."""
    choice = choice_at(level, len(work.params))
    if choice.deferred:
        work = replace(work, accumulates=True)
    return math.ceil(_MARGIN * max(simulate(work, choice).total))


def bottom(work: Workload) -> int:
    return -len(work.params) - sum(len(run.offloadable) for run in work.runs)


def least_budget(work: Workload) -> int:
    """Enough for gradient accumulation too, so that it cannot turn out short during training."""
    return _needs(replace(work, accumulates=True), bottom(work))


def highest_fitting(work: Workload, budget: int, low: int, high: int) -> int:
    """The best level up to `high` that is within the budget, or `low` if none above it is."""
    if _needs(work, high) <= budget:
        return high
    above = range(low + 1, high)
    return low + bisect.bisect_right(above, budget, key=lambda level: _needs(work, level))
