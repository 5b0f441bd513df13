"""The plan that a sharded model follows, as text, CSV or a plot."""

from __future__ import annotations

import csv
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn

from opbuild.deepcompile.planning import ladder
from opbuild.deepcompile.planning.timeline import Workload, simulate
from opbuild.deepcompile.sharding.registry import engine_of
from opbuild.errors import InputError, UnsupportedError
from opbuild.units import format_bytes

_KINDS = ("state", "weights", "gradients", "activations")


class Row(NamedTuple):
    """The bytes that are expected to be live at one node."""

    phase: str
    node: str
    state: int  # shards, their gradients, optimizer state, and tensors outside the model
    weights: int
    gradients: int  # whole ones, before they are reduced
    activations: int
    total: int


class Collective(NamedTuple):
    phase: str
    prefetched: bool
    params: tuple[str, ...]


class Moved(NamedTuple):
    """What this rank has really moved since `shard()`. Sizes are those of whole tensors."""

    gathers: int
    gathered_bytes: int
    reductions: int
    reduced_bytes: int
    activation_bytes: int  # to the host and back
    optimizer_bytes: int  # likewise


@dataclass(frozen=True)
class Plan:
    """A snapshot of what a sharded model does in each micro-batch. Mappings give bytes by name."""

    budget: int
    peak: int
    """The estimate, for the training loop as it has run so far."""
    least_budget: int
    """The smallest budget for these shapes. Without a `memory_budget`, activations never move."""
    gathers: tuple[Collective, ...]
    """The buckets of weights in order. One whose weights are all kept is sent once a step."""
    eager: dict[str, int]
    kept: dict[str, int]
    deferred: dict[str, int]
    offloaded_states: dict[str, int]
    offloaded_activations: dict[str, int]
    moved: Moved
    timeline: tuple[Row, ...] = field(repr=False)

    def __str__(self) -> str:
        def some(sizes: dict[str, int]) -> str:
            return f"{len(sizes)} ({format_bytes(sum(sizes.values()))})"

        top = max(self.timeline, key=lambda row: row.total)
        parts = ", ".join(f"{kind} {format_bytes(getattr(top, kind))}" for kind in _KINDS)
        moved, size = self.moved, format_bytes
        prefetched = sum(gather.prefetched for gather in self.gathers)
        least = size(self.least_budget, at_least=True)
        lines = {
            "budget": f"{size(self.budget)} (the least is {least})",
            "estimated peak": f"{size(self.peak)} at {top.phase} {top.node}: {parts}",
            "gather buckets": f"{len(self.gathers)}, {prefetched} prefetched",
            "weights read eagerly": some(self.eager),
            "weights kept": some(self.kept),
            "gradients deferred": some(self.deferred),
            "states offloaded": some(self.offloaded_states),
            "activations offloaded": some(self.offloaded_activations),
            "gathered so far": f"{size(moved.gathered_bytes)} in {moved.gathers} collectives",
            "reduced so far": f"{size(moved.reduced_bytes)} in {moved.reductions} collectives",
            "to and from the host": f"{size(moved.activation_bytes)} of activations, "
            f"{size(moved.optimizer_bytes)} of optimizer state",
        }
        return "\n".join(f"{label:<22}{text}" for label, text in lines.items())

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the live bytes by node."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([Row._fields, *self.timeline])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the live memory by node. The file's suffix picks the format. Needs matplotlib."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise UnsupportedError(
                "Plotting needs matplotlib.\n  Run `pip install matplotlib`, or use to_csv()."
            ) from error
        figure = Figure(figsize=(10, 4.5), layout="constrained")
        axes = figure.subplots()
        columns = [[getattr(row, kind) / 2**20 for row in self.timeline] for kind in _KINDS]
        axes.stackplot(range(len(self.timeline)), columns, labels=_KINDS, step="mid")
        if self.budget < 2 * self.peak:
            axes.axhline(self.budget / 2**20, color="black", linestyle="--", label="budget")
        loss = [row.phase for row in self.timeline].index("loss")
        axes.axvline(loss, color="grey", linewidth=0.8)
        axes.set(xlabel="node (forward, backward, optimizer)", ylabel="live MiB")
        axes.legend(loc="lower left")
        figure.savefig(path)


def _gathers(work: Workload, names: list[str], prefetch: bool) -> Iterator[Collective]:
    graphs = {
        "forward": [(run, run.footprint.orders[:1]) for run in work.runs],
        "backward": [
            (run.again, run.again.footprint.orders)
            if run.again
            else (run, run.footprint.orders[1:])
            for run in reversed(work.runs)
        ],
    }
    for phase, runs in graphs.items():
        early = False  # nothing comes before a pass's first bucket
        for run, orders in runs:
            for kind, slots in itertools.chain(*orders):
                if kind == "gather":
                    yield Collective(phase, early, tuple(names[run.params[slot]] for slot in slots))
                    early = prefetch


def get_plan(model: nn.Module) -> Plan:
    """Describe the plan in force. It talks to no other rank, so one rank alone may call it."""
    engine = engine_of(model)
    planner, choice = engine.planner, engine.choice
    if not planner.known:
        raise InputError(
            "There is no plan yet: it depends on the shapes of the inputs.\n"
            "  Run one forward pass with gradients enabled first."
        )
    work, names = planner.work, [param.name for param in engine.params]
    sizes = work.params
    as_run = choice if engine.defers else replace(choice, deferred=frozenset())
    line = simulate(replace(work, holds_outputs=engine.holds_outputs), as_run)
    columns = (line.state, line.weights, line.gradients, line.activations, line.total)
    activations = [
        (f"{number}:{buffer.name}", run.sizes[buffer.size])
        for number, run in enumerate(work.runs)
        for buffer in run.offloadable
    ]
    counters = engine.handle.counters(engine.id)
    return Plan(
        budget=planner.budget,
        peak=max(line.total),
        least_budget=ladder.least_budget(work),
        gathers=tuple(_gathers(work, names, choice.prefetch)),
        eager={names[i]: sizes[i].weight for i in sorted(work.eager)},
        kept={names[i]: sizes[i].weight for i in sorted(choice.kept)},
        deferred={names[i]: sizes[i].staged for i in sorted(choice.deferred) if sizes[i].staged},
        offloaded_states={
            names[i]: sizes[i].state for i in range(choice.offloaded_states) if sizes[i].state
        },
        offloaded_activations=dict(activations[: choice.offloaded_activations]),
        moved=Moved(
            *counters[:4],
            counters.offloaded_bytes + counters.reloaded_bytes,
            engine.states.moved_bytes,
        ),
        timeline=tuple(
            Row(*row, *values) for row, *values in zip(line.rows, *columns, strict=True)
        ),
    )
