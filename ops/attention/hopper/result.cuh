// A warp's 16 finished rows: their denominators, with the sink, and their way out.
#pragma once

#include "softmax.cuh"

namespace hopper {

// This lane's address for moving the warp's 16 rows, columns 16 * step onwards, as 8x8 matrices.
DEVICE uint32_t own_rows(int warp, int stage, int step) {
  const uint32_t offset = swizzled((16 * warp + lane() % 16) * kRowBytes + lane() / 16 * 16);
  return shared(kQueriesAt + stage * kQueryBytes + step * 16 / kPanel * kQueryPanelBytes) +
         (offset ^ step * 16 % kPanel * 2);
}

// Stores a row's log-sum-exp if that is wanted. Returns the share of the weight that the sink
// leaves.
DEVICE float log_sum_exp(const Params& p, const Task& task, int row, float reference, float total) {
  float lse = fmaf(reference, kKeyMask ? 1.f : p.scale * kLn2, __logf(total)), share = 1.f;
  if (total == 0.f) lse = -INFINITY;
  const float sink = p.sinks ? p.sinks[task.head] : -INFINITY;
  if (sink != -INFINITY) {
    const float lesser = __expf(-fabsf(lse - sink));
    share = (lse >= sink ? 1.f : lesser) * rcp(1.f + lesser);
    lse = fmaxf(lse, sink) + __logf(1.f + lesser);
  }
  const Span queries = task.queries(p);
  if (p.lse && row < queries.length && lane() % 4 < 2 && half_of_head() == 0) {
    const int head = (kPacked ? 0 : task.batch * p.heads.value) + task.head;
    p.lse[head * p.query_count + queries.end - queries.length + row] = lse;
  }
  return share;
}

// The result leaves through the rows that its queries came in by.
DEVICE void store_result(const Params& p, const Task& task, int warp, int stage,
                         const Softmax& softmax, const Output& o) {
  float total[2], by[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    total[row] = warp_sum(softmax.sum[row], 4);
    by[row] = total[row] == 0.f ? 0.f : rcp(total[row]);
    if constexpr (kDropout) by[row] *= p.dropout_scale;
  }
  if (p.needs_lse) {
    // Neighbouring lanes take a row each.
    const bool second = lane() % 2;
    const float share = log_sum_exp(p, task, task.row + own_row(warp) + 8 * second,
                                    second ? softmax.reference[1] : softmax.reference[0],
                                    second ? total[1] : total[0]);
    by[0] *= __shfl_sync(~0u, share, 0, 4);
    by[1] *= __shfl_sync(~0u, share, 1, 4);
  }
  const auto pair = [&](int i) { return pack(o[2 * i] * by[i % 2], o[2 * i + 1] * by[i % 2]); };
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step) {
    stmatrix(own_rows(warp, stage, step), pair(4 * step), pair(4 * step + 1), pair(4 * step + 2),
             pair(4 * step + 3));
  }
  if constexpr (kWidth % 16 != 0) {
    stmatrix(own_rows(warp, stage, kWidth / 16), pair(kWidth / 4 - 2), pair(kWidth / 4 - 1));
  }
  fence_proxy_async();
  const Place tile = place(task.row, task.head, task.batch, task.queries(p));
  const Place to{uniform(tile.row) + 16 * warp, uniform(tile.head), uniform(tile.batch)};
  __syncwarp();
  if (elect_one()) {
    const uint32_t from = shared(kQueriesAt + stage * kQueryBytes + 16 * warp * kRowBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      store_box(p.out, from + panel * kQueryPanelBytes, half_of_head() * kWidth + panel * kPanel,
                to);
    }
    tma_store_commit();
  }
}

}  // namespace hopper
