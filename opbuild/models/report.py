"""What `optimize` did to each model, and what it left alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from opbuild.models.graphs.runner import GraphStats

__all__ = ["Report"]

_EXAMPLES = 2


@dataclass(frozen=True)
class Report:
    """Keys are paths such as "unet.mid_block.resnets.0". `str(report)` is a summary."""

    replaced: Mapping[str, str]
    """The kind of fused block at each path."""
    left: Mapping[str, str]
    """Why the model or block at each path stays stock."""
    graphs: Mapping[str, GraphStats]
    """What the runner at each path has done so far."""

    def __str__(self) -> str:
        kinds: dict[str, Counter[str]] = defaultdict(Counter)
        for path, kind in self.replaced.items():
            kinds[path.partition(".")[0]][kind] += 1
        paths: dict[str, list[str]] = defaultdict(list)
        for path, reason in self.left.items():
            paths[reason].append(path)
        sections = {
            "Replaced": [
                f"{model}: {', '.join(f'{count} {kind}' for kind, count in counts.items())}"
                for model, counts in kinds.items()
            ],
            "Graphs": [f"{path}: {_summary(stats)}" for path, stats in self.graphs.items()],
            "Left": [f"{_some(names)}: {reason}" for reason, names in paths.items()],
        }
        return "\n".join("\n  ".join((title, *lines)) for title, lines in sections.items() if lines)


def _summary(stats: GraphStats) -> str:
    counts = f"{stats.graphs} held, {stats.replays} replays, {stats.eager_calls} eager calls"
    return "; eager because ".join((counts, *stats.reasons))


def _some(paths: list[str]) -> str:
    more = len(paths) - _EXAMPLES
    return ", ".join(paths[:_EXAMPLES]) + (f" and {more} more" if more > 0 else "")
