"""Proposes this rank's level on the ladder, from the graphs that it has seen run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from opbuild.deepcompile.planning import ladder
from opbuild.deepcompile.planning.timeline import Choice, ParamSizes, Run, Workload, simulate
from opbuild.deepcompile.runtime import logger
from opbuild.units import format_bytes

_GRAIN = 8 << 20
_RECORDS = 8


@dataclass(frozen=True)
class Proposal:
    level: int
    least: int = 0  # the budget that would do, if this one does not


class Planner:
    """Plans for the largest micro-batch so far, so that the plan settles and stays put.

    A model that compiles to several graphs shows what it needs only at the end of its forward
    pass. Until then, a pass that differs from the one on record is planned graph by graph.
    """

    def __init__(self, work: Workload, budget: int, strict: bool) -> None:
        self.work = work
        self.budget = budget
        self.strict = strict  # the user set the budget: offload to meet it, and fail if that fails
        self.known = False
        self.proposal = Proposal(0)
        self._settled = self._shortfall = 0
        self._runs: list[Run] = []
        self._eager: set[int] = set()
        self._training = self._exploring = self._warned = False
        self._saved: tuple[Workload, Choice, int] | None = None
        self._recomputed: dict[tuple[int, ...], Run] = {}
        self._records: list[tuple[Workload, int]] = []
        self._evaluated: list[tuple[Run, int]] = []

    def start(self, training: bool) -> None:
        self._runs, self._eager, self._shortfall = [], set(), 0
        self._training, self._exploring = training, False
        self.proposal = Proposal(self._settled)

    def to_offload(self) -> tuple[int, int]:
        """How many of this pass's activations belong on the host, and how many were made before."""
        if not (self.strict and self._training and self._runs):
            return 0, 0
        runs = (
            self._runs
            if self._exploring or self.proposal.least
            else self.work.runs[: len(self._runs)]
        )
        before = sum(len(run.offloadable) for run in runs[:-1])
        total = ladder.activations_offloaded_at(self.proposal.level, len(self.work.params))
        return min(total, before + len(runs[-1].offloadable)), before

    def enter(self, run: Run) -> None:
        self._runs.append(run)
        position = len(self._runs) - 1
        if not self._training:
            self.proposal = self._evaluate(run)
        elif self._exploring:
            self._explore()
        elif position < len(self.work.runs) and self.work.runs[position].covers(run):
            return
        elif self._recall():
            self.proposal = Proposal(self._settled)
        elif self._is_whole_pass(run):
            self._record(self._as_run())
        else:
            self._explore()

    def recompute(self, run: Run) -> None:
        """A forward graph runs in the backward pass, so its first call has saved nothing."""
        self._recomputed[run.params] = run

    def finish_backward(self) -> None:
        seen, self._recomputed = self._recomputed, {}
        runs = tuple(
            replace(run, again=again)
            if (again := seen.get(run.params)) and not (run.again and run.again.covers(again))
            else run
            for run in self.work.runs
        )
        if runs != self.work.runs:
            self.work = replace(self.work, runs=runs)
            self._settled = self._solve(self.work).level
            self.proposal = Proposal(self._settled)

    def read_eagerly(self, index: int) -> None:
        self._eager.add(index)
        if self._training and index not in self.work.eager:
            self._explore()

    def finish(self, unaccounted: Callable[[], int], choice: Choice) -> None:
        """End a forward pass that ran under `choice`."""
        if not self._training:
            self.proposal = Proposal(self.proposal.level, self._shortfall)
            return
        new = self._exploring or not self.known
        work = self._as_run() if new else self.work
        # What eager code saves for the backward pass is in no graph, so it has to be measured.
        other = unaccounted() if work.eager or len(work.runs) > 1 else 0
        if other:
            if self._saved is None or self._saved[:2] != (work, choice):
                self._saved = (work, choice, _saved_bytes(work, choice))
            other = _rounded(other - self._saved[2])
        if new:
            self._record(replace(work, other=max(work.other, other)))
            if (
                self.strict
                and not self.proposal.least
                and any(map(self._hides_backward, work.runs))
            ):
                self.proposal = Proposal(ladder.FRUGAL)
        else:
            self.update(other=other)

    def update(
        self,
        *,
        other: int = 0,
        accumulates: bool = False,
        params: tuple[ParamSizes, ...] | None = None,
    ) -> None:
        """Plan again if the device holds more than expected, or the parameters' needs changed."""
        work, other = self.work, _rounded(other)
        grown = other > work.other + (self.budget // 500 if self.known else 0)
        self.work = replace(
            work,
            other=other if grown else work.other,
            accumulates=accumulates or work.accumulates,
            params=params or work.params,
        )
        if self.work == work:
            return
        self._evaluated.clear()
        if not self.known or self._exploring or self.proposal.least:
            return
        proposal = self._solve(self.work)
        self._settled = proposal.level
        self.proposal = Proposal(proposal.level)
        if proposal.least and not self._warned:
            self._warned = True
            logger.warning(
                "Tensors outside the model now take %s, so training needs %s and will exceed "
                "memory_budget. Free them (the last step's outputs?), or raise the budget.",
                format_bytes(self.work.other),
                format_bytes(proposal.least, at_least=True),
            )

    def _is_whole_pass(self, run: Run) -> bool:
        alone = len(self._runs) == 1 and not self._eager and not self.work.eager
        return alone and run.footprint.ends_call and len(run.params) == len(self.work.params)

    def _hides_backward(self, run: Run) -> bool:
        """A reentrant checkpoint runs without autograd, and shows its needs only later."""
        trains = any(self.work.params[index].staged for index in run.params)
        return trains and not run.again and run.footprint.forward_rows == len(run.footprint.rows)

    def _recall(self) -> bool:
        """Go back to an earlier record that covers this pass, as when batches alternate."""
        for work, level in self._records:
            if len(self._runs) <= len(work.runs) and all(map(Run.covers, work.runs, self._runs)):
                today = replace(self.work, runs=work.runs)
                self._settle(today, level if today == work else self._solve(today).level)
                return True
        return False

    def _explore(self) -> None:
        """Make room for the graphs so far, and spend none on speed."""
        self._exploring, work = True, self._as_run()
        level = min(0, self.proposal.level) if len(self._runs) > 1 else 0
        if self.strict and work.eager:
            level = ladder.FRUGAL  # what eager code saves is known only afterwards
        elif self.strict:
            level = ladder.highest_fitting(work, self.budget, ladder.bottom(work), level)
        self.proposal = Proposal(level)

    def _as_run(self) -> Workload:
        return replace(self.work, runs=tuple(self._runs), eager=self.work.eager | self._eager)

    def _record(self, work: Workload) -> None:
        self._exploring = False
        self.proposal = self._solve(work)
        if not self.proposal.least:
            self._settle(work, self.proposal.level)

    def _settle(self, work: Workload, level: int) -> None:
        if self.known:
            others = [record for record in self._records if record[0].runs is not work.runs]
            self._records = [(self.work, self._settled), *others][:_RECORDS]
        self.work, self.known, self._settled = work, True, level

    def _evaluate(self, run: Run) -> Proposal:
        """Without autograd nothing is saved, so each graph can be planned alone."""
        level = next((level for seen, level in self._evaluated if seen.covers(run)), None)
        if level is None:
            params = self.work.params
            if not self.known:  # there are neither gradients nor optimizer state yet
                params = tuple(replace(param, staged=0, state=0) for param in params)
            work = replace(self.work, params=params, runs=(run,), eager=frozenset(), trains=False)
            if partial := len(run.params) < len(params):  # one graph of several
                bucket = max(work.bucket_bytes, *(param.weight for param in params))
                inputs = sum(
                    r.sizes[b.size] for r in self._runs[-2:-1] for b in r.footprint.outputs
                )
                ahead = bucket * work.copies_in_flight + bucket // work.world
                work = replace(work, ahead=ahead, other=work.other + inputs)
            proposal = self._solve(work)
            if proposal.least:
                # A later graph may need more, and the least budget that is stated must work.
                self._shortfall = max(self._shortfall, proposal.least)
                return Proposal(proposal.level) if partial else proposal
            level = proposal.level
            self._evaluated = [(s, at) for s, at in self._evaluated if not run.covers(s)]
            self._evaluated.append((run, level))
        if len(self._runs) > 1:
            level = min(level, self.proposal.level)
        return Proposal(min(level, self._settled) if self.known else level)

    def _solve(self, work: Workload) -> Proposal:
        low = ladder.bottom(work) if self.strict else 0
        if self.strict and (least := ladder.least_budget(work)) > self.budget:
            return Proposal(low, least)
        return Proposal(
            ladder.highest_fitting(work, self.budget, low, ladder.top(len(work.params)))
        )


def _rounded(other: int) -> int:
    """Coarsely, so that a stray small tensor does not invalidate a least budget that was stated."""
    return -(-other // _GRAIN) * _GRAIN


def _saved_bytes(work: Workload, choice: Choice) -> int:
    """What the estimate expects to be held for the backward pass when the forward one ends."""
    timeline = simulate(work, choice)
    row = max(0, timeline.rows.index(("loss", "loss")) - 1)
    return timeline.activations[row] + sum(work.params[i].weight for i in work.eager - choice.kept)
