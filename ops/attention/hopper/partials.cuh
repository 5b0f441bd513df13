// Joining the parts of a tile whose keys were split among workers.
//
// Each warp of a helper leaves its registers in scratch memory and raises a flag. The same warp of
// the worker that holds the tile's first keys folds them in, in a fixed order, so results repeat.
// A raised flag holds a random token and is lowered once read, so scratch needs no
// clearing, on a first call or on the replay of a graph.
#pragma once

#include "softmax.cuh"

namespace hopper {

constexpr int kPartialVectors = 32 * (kWidth / 8 + 1);  // Of one warp.

DEVICE int partial_slot(int worker, int warp) {
  return (worker * cluster_size() + cluster_rank()) * kWarps + warp;
}

DEVICE void leave_partial(const Params& p, int warp, const Softmax& softmax, const Output& o) {
  const int slot = partial_slot(worker(p), warp);
  float4* to = p.partials + slot * kPartialVectors + threadIdx.x % 32;
  __stcg(to, {softmax.reference[0], softmax.reference[1], softmax.sum[0], softmax.sum[1]});
#pragma unroll
  for (int i = 0; i < kWidth / 8; ++i) {
    __stcg(to + 32 * (i + 1), {o[4 * i], o[4 * i + 1], o[4 * i + 2], o[4 * i + 3]});
  }
  __syncwarp();
  if (elect_one()) st_release(p.flags + slot, p.token);
}

DEVICE void fold_partial(const Params& p, int helper, int warp, Softmax& softmax, Output& o) {
  const int slot = partial_slot(helper, warp);
  while (!__all_sync(~0u, ld_acquire(p.flags + slot) == p.token)) {
  }
  if (elect_one()) p.flags[slot] = 0;
  const float4* from = p.partials + slot * kPartialVectors + threadIdx.x % 32;
  const float4 state = __ldcg(from);
  const float reference[2] = {state.x, state.y}, sum[2] = {state.z, state.w};
  float mine[2], theirs[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float top = fmaxf(softmax.reference[row], reference[row]);
    mine[row] = ex2((softmax.reference[row] - top) * unit(p));
    theirs[row] = ex2((reference[row] - top) * unit(p));
    softmax.reference[row] = top;
    softmax.sum[row] = softmax.sum[row] * mine[row] + sum[row] * theirs[row];
  }
#pragma unroll
  for (int i = 0; i < kWidth / 8; ++i) {
    const float4 x = __ldcg(from + 32 * (i + 1));
    o[4 * i] = o[4 * i] * mine[0] + x.x * theirs[0];
    o[4 * i + 1] = o[4 * i + 1] * mine[0] + x.y * theirs[0];
    o[4 * i + 2] = o[4 * i + 2] * mine[1] + x.z * theirs[1];
    o[4 * i + 3] = o[4 * i + 3] * mine[1] + x.w * theirs[1];
  }
}

}  // namespace hopper
