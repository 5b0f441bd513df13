"""Which tile a program owns, and in which sequence."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from .build import in_use


class Sequences(NamedTuple):
    """A call's lengths. `packed` counts the packed sequences, and is 0 for a plain batch."""

    q_len: tl.tensor
    kv_len: tl.tensor
    lower_right: tl.tensor
    packed: tl.tensor
    cu_q: tl.tensor
    cu_k: tl.tensor


class Sequence(NamedTuple):
    """One of them: its first row and its length in q and in k, and its first query's position."""

    batch: tl.tensor
    q_first: tl.tensor
    q_len: tl.tensor
    k_first: tl.tensor
    kv_len: tl.tensor
    shift: tl.tensor


@triton.jit
def take_turns(program, pairs, tiles, section):
    """A program's pair of batch and head, and its turn among that pair's tiles.

    Neighbouring programs belong to `section` pairs, whose keys then stay in L2 together. Several
    pairs share a section where tiles differ in cost, so that all the long ones start early.
    """
    if section == 1:
        pair, turn = program // tiles, program % tiles
    else:
        first = program // (section * tiles) * section
        rest, size = program - first * tiles, tl.minimum(section, pairs - first)
        pair, turn = first + rest % size, rest // size
    return pair, turn


@triton.jit
def plain_sequence(sequences, batch):
    shift = tl.where(sequences.lower_right != 0, sequences.kv_len - sequences.q_len, 0)
    return Sequence(batch, batch * 0, sequences.q_len, batch * 0, sequences.kv_len, shift)


@triton.jit
def locate(sequences, batch, tile, starts, fold, C: tl.constexpr):
    """The sequence that a tile lies in, and the tile's first row within it.

    Packed sequence `b` has the tiles from `starts[b] * fold // BLOCK_M + b` on: at most one
    more than it needs. So the grid follows the total length, however uneven the sequences are.
    """
    sequence = plain_sequence(sequences, batch)
    if C.PACKED and in_use(C.PACKED, sequences.packed):
        for first in tl.range(1, sequences.packed, 128):
            index = first + tl.arange(0, 128)
            ok = index < sequences.packed
            opens = tl.load(starts + index, ok, other=0) * fold // C.BLOCK_M + index
            batch += tl.sum((ok & (opens <= tile)).to(tl.int32), 0)
        tile -= tl.load(starts + batch) * fold // C.BLOCK_M + batch
        q_first, k_first = tl.load(sequences.cu_q + batch), tl.load(sequences.cu_k + batch)
        q_len = tl.load(sequences.cu_q + batch + 1) - q_first
        kv_len = tl.load(sequences.cu_k + batch + 1) - k_first
        shift = tl.where(sequences.lower_right != 0, kv_len - q_len, 0)
        sequence = Sequence(batch, q_first, q_len, k_first, kv_len, shift)
    return sequence, tile * C.BLOCK_M


@triton.jit
def is_padding(row, starts, packed):
    """Whether a row lies after the last packed sequence. Such rows are not ours to write."""
    return (packed != 0) & (row >= tl.load(starts + packed, packed != 0, other=0))
