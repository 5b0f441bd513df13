"""Which weights the next graph will need, so that prefetching can cross from graph to graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

Steps = Sequence[tuple[str, list[int]]]
"""A graph's collectives in order: each one's kind, and the indices of its parameters."""


class Lookahead:
    """Expects a pass to run the graphs that the last of its kind did.

    It sees only what the ranks have agreed on, so all expect the same. A wrong guess costs one
    gather, whose weights are dropped when the pass ends.
    """

    def __init__(self) -> None:
        self._passes: dict[Hashable, list[list[list[int]]]] = {}
        self._last: list[list[list[int]]] = []
        self._this: list[list[list[int]]] = []

    def start(self, kind: Hashable) -> None:
        self._last = self._passes.get(kind, [])
        self._this = self._passes[kind] = []

    def enter(self, steps: Steps) -> tuple[int, list[int]] | None:
        """The first parameter of this graph's last bucket, and the bucket expected after it."""
        buckets = [indices for kind, indices in steps if kind == "gather"]
        if not buckets:
            return None
        position = len(self._this)
        self._this.append(buckets)
        if position + 1 >= len(self._last) or self._last[position] != buckets:
            return None
        # A weight that both use is left out: this graph would release it again.
        ours = set().union(*buckets)
        return buckets[-1][0], [i for i in self._last[position + 1][0] if i not in ours]
