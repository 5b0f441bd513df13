// How the work is numbered, for all three kernels. rules.py chooses the numbers.
//
// A unit is some blocks of keys of one key head, against all the queries that see them: every
// block, if its worker owns dQ; else one block, or two from opposite ends of a causal sequence,
// which makes all units equally long. The first `whole_units` are one share each. The others are
// cut into `parts` shares, which take the tiles of queries in turn and leave partial dK and dV.
#pragma once

#include "layout.cuh"

namespace backward {

struct Work {
  int batch, q_len, kv_len;  // For packed sequences, the lengths are the totals.
  Divisor heads, kv_heads;
  int group;            // Query heads for each key head.
  Divisor tiles;        // Of one head. Packed sequences each have one to spare.
  Divisor units;        // Of one key head, likewise.
  Divisor unit_blocks;  // The most that a unit has.
  Divisor parts;
  int whole_units, shares;
  int left, right, lower_right;
  int sliding;  // Whether a window makes each block of keys see other queries than the last.
  const int* q_starts;
  const int* k_starts;
};

struct Sequence {
  int index, q_len, kv_len;
  int q_end, k_end;  // Among all packed rows.

  static DEVICE Sequence numbered(const Work& w, int index) {
    if constexpr (!kPacked) return {index, w.q_len, w.kv_len};
    const int q_end = w.q_starts[index + 1], k_end = w.k_starts[index + 1];
    return {index, q_end - w.q_starts[index], k_end - w.k_starts[index], q_end, k_end};
  }

  DEVICE Place query(int head, int row) const {
    return kPacked ? packed_place(row, head, q_len, q_end) : Place{row, head, index};
  }
  DEVICE Place key(int head, int row) const {
    return kPacked ? packed_place(row, head, kv_len, k_end) : Place{row, head, index};
  }

  // The number of its first head's first tile, in the statistics and the shared sums.
  DEVICE int first_tile(const Work& w) const {
    return kPacked ? (q_end - q_len) / kRows + index : index * w.heads.value * w.tiles.value;
  }

  DEVICE int blocks() const { return max(1, (kv_len + kKeys - 1) / kKeys); }
};

// Packed sequence i numbers its runs of Size rows from starts[i] / Size + i, which needs no prefix
// sum. Returns the sequence that `run` is in, and makes `run` count from its start.
template <int Size>
DEVICE int find_sequence(const int* starts, int count, int& run) {
  int low = 0;
#pragma unroll 1
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (starts[middle] / Size + middle <= run ? low : high) = middle;
  }
  run -= starts[low] / Size + low;
  return low;
}

struct Unit {
  Sequence sequence;
  int kv_head;
  int first_block, block_stride, blocks;

  static DEVICE Unit numbered(const Work& w, int number) {
    int block = kOwned ? 0 : w.units.peel(number);
    const int kv_head = w.kv_heads.peel(number);
    if (kPacked && !kOwned) number = find_sequence<kKeys>(w.k_starts, w.batch, block);
    const Sequence sequence = Sequence::numbered(w, number);
    if constexpr (kOwned) return {sequence, kv_head, 0, 1, sequence.blocks()};
    const int opposite = sequence.blocks() - 1 - block;
    const int blocks = block * kKeys >= sequence.kv_len              ? 0
                       : w.unit_blocks.value > 1 && opposite > block ? 2
                                                                     : 1;
    return {sequence, kv_head, block, opposite - block, blocks};
  }
};

struct QueryTile {
  Sequence sequence;
  int head, row;
  int number;

  // Neighbouring blocks of the grid take neighbouring heads, which mostly adjoin in memory.
  static DEVICE QueryTile of_block(const Work& w, int block) {
    const int head = w.heads.peel(block);
    int tile = w.tiles.peel(block);
    if constexpr (kPacked) block = find_sequence<kRows>(w.q_starts, w.batch, tile);
    const Sequence sequence = Sequence::numbered(w, block);
    return {sequence, head, tile * kRows, sequence.first_tile(w) + head * w.tiles.value + tile};
  }
};

// A partial is dK, then dV, of one block: [2][kKeys][kWidth].
constexpr int kPartialFloats = 2 * kKeys * kWidth;

}  // namespace backward
