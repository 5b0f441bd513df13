// What the rotation kernel is told, on either device.
#pragma once

#include <cmath>

#include "../workspace/rows.h"

namespace opbuild::inference {

using workspace::Place;
using workspace::Rows;

// One fused projection on its way to the queries and the cache. Its heads are numbered through:
// queries, keys, values.
struct Rotation {
  Rows qkv, query, keys, values;
  Place place;
  int64_t batch;
  int heads, kv_heads, size, rotary_dim;
  bool interleaved;
  double log2_step;  // From one pair's frequency to the next.
  const int64_t* positions;
  int64_t position_strides[2];

  OPBUILD_EVERYWHERE int all_heads() const { return heads + 2 * kv_heads; }
  // How many of a head's features turn.
  OPBUILD_EVERYWHERE int turned(int head) const { return head < heads + kv_heads ? rotary_dim : 0; }
  // In double: float32 angles are off by 0.01 at position 100,000.
  OPBUILD_EVERYWHERE double frequency(int pair) const { return exp2(pair * log2_step); }

  OPBUILD_EVERYWHERE int64_t position(int64_t b, int64_t t, int64_t first_row) const {
    return positions ? positions[b * position_strides[0] + t * position_strides[1]] : first_row + t;
  }
  OPBUILD_EVERYWHERE char* destination(int64_t b, int head, int64_t t, int64_t first_row) const {
    if (head < heads) return query.at(b, head, t);
    if (head < heads + kv_heads) return keys.at(b, head - heads, first_row + t);
    return values.at(b, head - heads - kv_heads, first_row + t);
  }
};

}  // namespace opbuild::inference
