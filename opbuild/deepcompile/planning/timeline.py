"""Live memory through one micro-batch, under a given choice of what to keep and to offload."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opbuild.deepcompile.planning.footprint import Buffer, Footprint

_LOSS_COPIES = 3  # cross-entropy outside the model: log-probabilities and two gradients
_STEP_COPIES = 2  # the temporaries of torch's optimizers, per parameter in hand


@dataclass(frozen=True)
class ParamSizes:
    """One parameter's bytes."""

    shard: int
    weight: int  # whole, in the compute dtype
    staged: int  # its whole gradient, or 0 if it is frozen
    state: int  # this rank's optimizer state

    @property
    def grad(self) -> int:
        return self.shard if self.staged else 0


@dataclass(frozen=True)
class Run:
    """One call of a compiled graph."""

    footprint: Footprint
    params: tuple[int, ...]  # by slot
    values: tuple[int, ...]  # of the footprint's symbols
    again: Run | None = None  # its second call, in the backward pass, under an eager checkpoint

    @property
    def offloadable(self) -> list[Buffer]:
        return [] if self.again else self.footprint.offloadable

    @cached_property
    def sizes(self) -> list[int]:
        return self.footprint.evaluate(self.values)

    def covers(self, other: Run) -> bool:
        """Whether the other call is this one with no larger shapes."""
        return (
            self.footprint is other.footprint
            and self.params == other.params
            and all(ours >= theirs for ours, theirs in zip(self.values, other.values, strict=True))
        )


@dataclass(frozen=True)
class Choice:
    """What a plan decides. Counts start at the first parameter or activation, sets are indices."""

    offloaded_states: int = 0
    offloaded_activations: int = 0
    prefetch: bool = False
    kept: frozenset[int] = frozenset()
    deferred: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Workload:
    """Everything but the choice that decides how much memory a training step takes."""

    params: tuple[ParamSizes, ...]
    runs: tuple[Run, ...]
    world: int
    bucket_bytes: int
    copies_in_flight: int  # 2 where a collective works on a copy of its buffers
    has_replicas: bool = False
    ahead: int = 0  # what is prefetched for graphs that are not among the runs
    eager: frozenset[int] = frozenset()  # read outside any graph, so saved whole by autograd
    other: int = 0  # whatever else is on the device
    accumulates: bool = False  # gradients exist when a micro-batch starts
    holds_outputs: bool = True  # the caller keeps more than the loss through the backward pass
    trains: bool = True


@dataclass(frozen=True)
class Timeline:
    """Bytes at each row, by kind."""

    rows: list[tuple[str, str]]  # phase and node
    state: list[int]
    weights: list[int]
    gradients: list[int]
    activations: list[int]

    @property
    def total(self) -> list[int]:
        columns = (self.state, self.weights, self.gradients, self.activations)
        return [sum(row) for row in zip(*columns, strict=True)]


def step_chunks(params: Sequence[ParamSizes], chunk_bytes: int) -> list[list[int]]:
    """The runs of trainable parameters that the optimizer updates together."""
    chunks: list[list[int]] = []
    size = chunk_bytes
    for index, param in enumerate(params):
        if param.grad:
            if not chunks or size + param.shard > chunk_bytes:
                chunks.append([])
                size = 0
            chunks[-1].append(index)
            size += param.shard
    return chunks


class _Column:
    def __init__(self, length: int) -> None:
        self.changes = [0] * (length + 1)

    def hold(self, size: int, start: int = 0, end: int = -2) -> None:
        self.changes[start] += size
        self.changes[end + 1] -= size

    def values(self) -> list[int]:
        return list(itertools.accumulate(self.changes[:-1]))


@dataclass(eq=False)
class _Placed:
    """A run's rows in the timeline. One that saves nothing for later has only its forward rows."""

    run: Run
    rows: list[int] = field(default_factory=list)
    offloadable: Sequence[Buffer] = ()
    needed_until: int = 0  # the last row at which another graph may have saved its outputs

    def has(self, row: int) -> bool:
        return row < len(self.rows)

    def __getitem__(self, row: int) -> int:
        return self.rows[min(row, len(self.rows) - 1)]


def _lay_out(work: Workload) -> tuple[list[tuple[str, str]], list[_Placed]]:
    """All forward graphs, the loss, the backward graphs in reverse, and the optimizer."""
    rows: list[tuple[str, str]] = []
    firsts = [_Placed(run, offloadable=run.offloadable) for run in work.runs]
    seconds = []

    def add(phase: str, placed: _Placed, stop: int | None) -> None:
        names = placed.run.footprint.rows[len(placed.rows) : stop]
        placed.rows += range(len(rows), len(rows) + len(names))
        rows.extend(zip(itertools.repeat(phase), names))

    for first in firsts:
        add("forward", first, first.run.footprint.forward_rows)
    rows.append(("loss", "loss"))
    for first in reversed(firsts):
        if first.run.again:
            seconds.append(_Placed(first.run.again))
        add("backward", seconds[-1] if first.run.again else first, None)
        first.needed_until = len(rows) - 1
    return [*rows, ("backward", "end"), ("optimizer", "step")], [*firsts, *seconds]


def simulate(work: Workload, choice: Choice) -> Timeline:
    rows, places = _lay_out(work)
    state, weights, gradients, activations = (_Column(len(rows)) for _ in range(4))
    loss_row, end = rows.index(("loss", "loss")), len(rows) - 2  # the last before the optimizer's
    params = work.params

    resident = params[choice.offloaded_states :]
    state.hold(work.other + sum(p.shard for p in params) + sum(p.state for p in resident))
    if work.trains:
        state.hold(_step_bytes(work, choice), end + 1)
    weights.hold(sum(params[i].weight for i in choice.kept | work.eager), 0, end)
    weights.hold(work.ahead * choice.prefetch, 0, end)
    _add_gathers(work, choice, places, weights, loss_row)
    _add_activations(work, choice, places, activations, loss_row)
    _add_gradients(work, choice, places, gradients, state, end)
    return Timeline(
        rows, state.values(), weights.values(), gradients.values(), activations.values()
    )


def _add_gathers(
    work: Workload, choice: Choice, places: list[_Placed], column: _Column, loss_row: int
) -> None:
    """A bucket is prefetched when the one before it in the pass is due, in whichever graph."""
    gathers = [(at, g) for at in places for g in at.run.footprint.gathers if at.has(g.due)]
    dues = sorted({at[gather.due] for at, gather in gathers}) if choice.prefetch else []
    early = {b: a for a, b in itertools.pairwise(dues) if not a < loss_row < b}
    for at, gather in gathers:
        index, due = at.run.params[gather.slot], at[gather.due]
        size, kept = work.params[index].weight, index in choice.kept
        start = early.get(due, due)
        if not kept:
            column.hold(size, start, at[gather.end])
        if not kept or due < loss_row:
            sent = size // work.world + size * (work.copies_in_flight - 1)
            column.hold(sent, start, at[gather.ready])


def _add_activations(
    work: Workload, choice: Choice, places: list[_Placed], column: _Column, loss_row: int
) -> None:
    to_offload = choice.offloaded_activations
    for number, at in enumerate(places, 1):
        footprint, sizes, is_last = at.run.footprint, at.run.sizes, number == len(work.runs)
        for buffer in (*footprint.buffers, *footprint.offloadable):
            if at.has(buffer.start):
                column.hold(sizes[buffer.size], at[buffer.start], at[buffer.end])
        for buffer in at.offloadable[: max(0, to_offload)]:
            if buffer.away and buffer.away[0] <= buffer.away[1]:
                column.hold(-sizes[buffer.size], at[buffer.away[0]], at[buffer.away[1]])
        to_offload -= len(at.offloadable)
        # Another graph may save an output. After the last graph, it is up to the caller.
        if work.holds_outputs or not is_last:
            for buffer in footprint.outputs:
                end = -2 if is_last else max(at.needed_until, at[buffer.end])
                column.hold(sizes[buffer.size], at[buffer.end] + 1, end)
    if work.runs:
        last = work.runs[-1].again or work.runs[-1]
        largest = max((last.sizes[i] for i in last.footprint.loss_inputs), default=0)
        column.hold(_LOSS_COPIES * largest, loss_row, loss_row)


def _add_gradients(
    work: Workload,
    choice: Choice,
    places: list[_Placed],
    column: _Column,
    state: _Column,
    end: int,
) -> None:
    """Follows the runtime: one bucket is in flight until the next is full."""
    params = work.params
    events = sorted(
        (at[gradient.row], at.run.params[gradient.slot], gradient.last)
        for at in places
        for gradient in at.run.footprint.gradients
        if at.has(gradient.row)
    )
    since: dict[int, int] = dict.fromkeys(choice.deferred, 0)
    buckets: list[tuple[int, dict[int, int]]] = []
    filling: list[int] = []
    for row, index, last in events:
        since.setdefault(index, row)
        if last and index not in filling:
            filling.append(index)
        if sum(params[i].staged for i in filling) >= work.bucket_bytes:
            buckets.append((row, {i: since.pop(i) for i in filling}))
            filling = []
    buckets.append((end, since))

    first_grad = dict.fromkeys(work.eager, 0)
    sent_at = [*(row for row, _ in buckets), end, end]
    for number, (sent, members) in enumerate(buckets):
        done, averaged = sent_at[number + 1], sent_at[number + 1 + work.has_replicas]
        for index, start in members.items():
            param = params[index]
            column.hold(param.staged, start, done)
            column.hold(param.staged * (work.copies_in_flight - 1), sent, done)
            if work.accumulates:
                column.hold(param.grad, sent, averaged)
            first_grad.setdefault(index, sent)
    for index, param in enumerate(params):
        if work.accumulates or index in first_grad:
            state.hold(param.grad, 0 if work.accumulates else first_grad[index])

    # Eager code's gradients arrive at moments unknown: autograd's own, and two buckets of them.
    if work.trains and (eager := [params[i] for i in work.eager if params[i].staged]):
        staged = [p.staged for p in eager]
        in_buckets = min(sum(staged), 2 * (work.bucket_bytes + max(staged)))
        column.hold(max(p.weight for p in eager) + in_buckets * work.copies_in_flight, 0, end)


def _step_bytes(work: Workload, choice: Choice) -> int:
    """Three chunks of offloaded state are on the device at once: arriving, in use and leaving."""
    params = work.params
    chunks = step_chunks(params, work.bucket_bytes // work.world)
    moving = [sum(params[i].state for i in c if i < choice.offloaded_states) for c in chunks]
    return max(
        (
            sum(moving[max(0, at - 1) : at + 2])
            + _STEP_COPIES * sum(params[i].shard for i in chunk)
            for at, chunk in enumerate(chunks)
        ),
        default=0,
    )
