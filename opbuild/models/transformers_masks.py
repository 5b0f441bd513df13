"""Masks for transformers that keep the rule which they were made from, instead of every score."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbuild import _torch
from opbuild.errors import UnsupportedError

_HOME = "transformers.masking_utils"
_aten = torch.ops.aten
_TENSORS = ("extent", "keys", "bounds", "dense")
_KEEP_THE_RULE = (_aten.detach.default, _aten.alias.default, _aten.clone.default)


class Rule(NamedTuple):
    """What a mask function of transformers says, in attention's terms."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    sequences: Tensor | None = None
    """`[batch, length]`: a number for each packed sequence of a row."""


def read_rule(function: Callable[..., Any]) -> Rule | None:
    """None unless it is all made of pieces that we know. torch.compile cannot trace this."""
    found: dict[str, Any] = {}
    for name, held in _terms(function):
        if name == "causal_mask_function":
            term = {"causal": True}
        elif name == "bidirectional_mask_function":
            term = {}
        elif name == "sliding_window_overlay" and held["sliding_window"] > 0:
            term = {"left": held["sliding_window"] - 1}
        elif name == "sliding_window_bidirectional_overlay":
            term = {"left": held["sliding_window"], "right": held["sliding_window"]}
        elif name == "packed_sequence_mask_function":
            term = {"sequences": held["packed_sequence_mask"]}
        else:
            return None
        if found.keys() & term.keys():
            return None
        found |= term
    return Rule(**found)


def _terms(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The functions that are joined by "and": what made each one, and the values that it holds."""
    if getattr(function, "__module__", None) != _HOME or not hasattr(function, "__code__"):
        yield "", {}
        return
    name = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    held = {variable: cell.cell_contents for variable, cell in cells}
    if name == "and_masks":
        for term in held["mask_functions"]:
            yield from _terms(term)
    elif name == "remap_positions_for_packed_sequence":  # Within a sequence, that is only a shift.
        yield from _terms(held["mask_function"])
    else:
        yield name, held


class Pattern(NamedTuple):
    """A `[batch, 1, queries, keys]` mask as attention's options."""

    extent: Tensor
    """Empty, `[0, batch, queries, keys, longest sequence]`: a compiled graph lets sizes vary."""
    keys: Tensor | None
    """bool `[batch, keys]`: False for padding."""
    bounds: Tensor | None
    """`cu_seqlens` of the sequences in all the rows, laid end to end."""
    causal: bool
    """The last query stands at the last key."""
    left: int | None
    right: int | None


def mask_of(
    rule: Rule, sizes: tuple[int, int, int], keys: Tensor | None, dtype: torch.dtype, device: Any
) -> Tensor:
    """A mask that `pattern_of` can read. `sizes` are the batch, the queries and the keys."""
    bounds, longest = None, sizes[1]
    if rule.sequences is not None:
        starts = rule.sequences.diff(prepend=rule.sequences[:, :1] - 1).ne(0).flatten()
        bounds = torch.cat([starts, starts.new_ones(1)]).nonzero().flatten().to(device, torch.int32)
        longest = int(bounds.diff().max())
    pattern = Pattern(torch.empty(0, *sizes, longest, device=device), keys, bounds, *rule[:3])
    if not torch.compiler.is_compiling():
        return _LazyMask(pattern, dtype)
    dense: Any = _dense(pattern, dtype)  # The compiler drops it if nothing reads it.
    dense.opbuild_pattern = pattern
    return dense  # type: ignore[no-any-return]


def pattern_of(mask: Tensor | None) -> Pattern | None:
    if isinstance(mask, _LazyMask):
        parts = mask.extent, mask.keys, mask.bounds, mask.causal, mask.left, mask.right
        return Pattern(*parts) if mask.dense is None else None
    return getattr(mask, "opbuild_pattern", None)


def plain(mask: Tensor | None) -> Tensor | None:
    """The same mask as an ordinary tensor."""
    return mask.expand(mask.shape) if isinstance(mask, _LazyMask) else mask


def _dense(p: Pattern, dtype: torch.dtype) -> Tensor:
    batch, q_len, kv_len = p.extent.shape[1:4]
    device = p.extent.device
    queries = torch.arange(q_len, device=device) + (kv_len - q_len if p.causal else 0)
    ahead = torch.arange(kv_len, device=device) - queries[:, None]
    seen = torch.ones(batch, 1, q_len, kv_len, dtype=torch.bool, device=device)
    if p.left is not None:
        seen = seen & (ahead >= -p.left)
    if (right := 0 if p.causal else p.right) is not None:
        seen = seen & (ahead <= right)
    if p.keys is not None:
        seen = seen & p.keys[:, None, None]
    if p.bounds is not None:
        tokens = torch.arange(batch * q_len, dtype=torch.int32, device=device)
        sequence = torch.bucketize(tokens, p.bounds, right=True).view(batch, 1, 1, q_len)
        seen = seen & (sequence == sequence.mT)
    if dtype == torch.bool:
        return seen
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)


class _LazyMask(Tensor):
    """To any other code it is the dense mask, which it computes when that first looks.

    From then on it is only that, since it may have been written to.
    """

    __torch_function__ = _torch.disabled_torch_function

    @staticmethod
    def __new__(
        cls: type, pattern: Pattern, dtype: torch.dtype, dense: Tensor | None = None
    ) -> Any:
        batch, q_len, kv_len = pattern.extent.shape[1:4]
        shape = (batch, 1, q_len, kv_len)
        return _torch.make_wrapper_subclass(cls, shape, dtype=dtype, device=pattern.extent.device)

    def __init__(self, pattern: Pattern, dtype: torch.dtype, dense: Tensor | None = None) -> None:
        self.extent, self.keys, self.bounds, self.causal, self.left, self.right = pattern
        self.dense = dense

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _TENSORS if getattr(self, name) is not None]
        return names, (self.causal, self.left, self.right, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: Any, *_: object) -> _LazyMask:
        pattern = Pattern(parts["extent"], parts.get("keys"), parts.get("bounds"), *rest[:3])
        return _LazyMask(pattern, rest[3], parts.get("dense"))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, _LazyMask) and first.dense is None:
            # Checkpointing detaches a layer's arguments, and a model on several devices moves them.
            moves = func is _aten._to_copy.default and kwargs.get("dtype") in (None, first.dtype)
            if moves or func in _KEEP_THE_RULE:
                names, rest = first.__tensor_flatten__()
                device = kwargs.get("device") or first.device
                parts = {name: getattr(first, name).to(device) for name in names}
                return cls.__tensor_unflatten__(parts, rest)
            if _torch.writes(func) and _torch.is_fake(first):
                raise UnsupportedError(
                    "A compiled layer writes into its attention mask, which opbuild keeps as a "
                    'rule. Make a new mask instead, or use attn_implementation="sdpa".'
                )
        args, kwargs = _torch.tree_map_only(_LazyMask, _LazyMask._spelled_out, (args, kwargs))
        return func(*args, **kwargs)

    def _spelled_out(self) -> Tensor | None:
        if (pattern := pattern_of(self)) is None:
            return self.dense
        dense = _dense(pattern, self.dtype)
        if not _torch.is_fake(self):  # A tracer's copy must keep the parts that it came with.
            self.dense = dense
        return dense

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyMask({list(self.shape)}, causal={self.causal}, window={self.left, self.right})"
