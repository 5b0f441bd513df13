// The linear layers of a transformer's block in one launch: several inputs (streams), each with
// several weights, and for each weight its own epilogue and strided result.
//
// Layout: inputs are [batch, token, k] and weights are [n, k]. Tiling: 128 tokens by -DTILE_N
// outputs, 64 of k a stage. Blocks are persistent, in clusters of two that fetch half of their
// common weights each. One warp copies, two warpgroups multiply 64 tokens each, and three warps
// run the epilogues.
// Bound: the tensor cores, and under sustained load the power limit.
//
// The tensor cores do not wait for an epilogue. A finished tile is rounded to 16 bits and handed
// over through shared memory, which has room for half of it. The other half waits in registers
// until the next tile is half done.
#include "epilogue.cuh"

namespace grouped {

constexpr int kCluster = 2, kWarps = 8, kEndingWarps = 3;
constexpr int kGroupedThreads = 384, kSumThreads = 128;
constexpr int kEarlySteps = 4;  // Of weights, fetched to L2 before the inputs are ready.
constexpr int kHalfBands = Tile::kBands / 2, kHalfBytes = Tile::kN / 2 * kRowBytes;

// Where a multiplying warp leaves 8 of its 16 rows. These lie after the ring and its barriers.
// The upper rows of tiles are the even phases of a tray's barriers, and the lower rows are the odd ones.
struct Tray {
  static constexpr int kRows = 8, kBytes = kRows * Tile::kN * sizeof(Element);
  static constexpr int kStart = Tile::kStages * Tile::kStageBytes + 256;
  uint32_t base;
  int warp;

  __device__ uint32_t full() const { return base + kStart - 16 * (warp + 1); }
  __device__ uint32_t empty() const { return full() + 8; }

  // Odd rows swap neighbouring bands, so that two rows of a band do not meet in the same banks.
  __device__ uint32_t at(int row, int pack) const {
    return base + kStart + warp * kBytes + (row * Tile::kPacks + (pack ^ row % 2 * 4)) * 16;
  }

  // `pack_of` gives a thread's share of a band, as wgmma lays it out.
  template <class PackOf>
  __device__ void put(PackOf pack_of) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int band = 0; band < Tile::kBands; ++band) st_shared(at(lane / 4, 4 * band + lane % 4), pack_of(band).items);
    __syncwarp();
  }

  __device__ void get(int first, Packs& packs) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      ld_shared(packs[i].items, at(i * kRowsAcross + lane_row(), lane_pack()) + first * (kBytes / kRows));
    }
    __syncwarp();
  }
};

// A tile's biases arrive with its last stage, in one of two rows after the trays. As a tile has at
// least kFewestSteps, a row has been read by the time the ring lets it be written again.
constexpr int kBiasStart = Tray::kStart + kWarps * Tray::kBytes, kBiasBytes = Tile::kPacks * 16;
constexpr int kGroupedSharedBytes = 1024 + kBiasStart + 2 * kBiasBytes;
static_assert(2 * kFewestSteps > Tile::kStages);

__device__ uint32_t biases_at(uint32_t base, int turn, int pack) {
  return base + kBiasStart + turn % 2u * kBiasBytes + pack * 16;
}

__device__ Vec<8> lane_bias(const Grouped& p, Place tile) {
  const Layer& layer = p.layers[tile.layer];
  const int column = tile.column + 8 * lane_pack();
  return Vec<8>::load_or_zero(column < layer.width ? layer.bias : nullptr, column);
}

__device__ bool is_last(const Grouped& p, int index) { return index + gridDim.x / kCluster >= p.jobs(); }

__device__ void copy_stages(const Grouped& p, Ring<Tile> ring, int rank) {
  for (int turn = 0, index = blockIdx.x / kCluster; index < p.jobs(); ++turn, index += gridDim.x / kCluster) {
    const Job job = job_at(p, index);
    const auto [at, stream, shares_weights] = work_at(p, job.pair, rank);
    const CUtensorMap& weights = p.weights[at.layer];
    const int band = at.column / kBand, own_band = band + rank * kHalfBands, head_steps = p.streams[stream].head_steps;
    if (!turn) {
      if (elect_one()) {
        prefetch_tensormap(p.inputs[stream][0]);
#pragma unroll 1
        for (int i = 0; i < min(kEarlySteps, job.steps); ++i) {
          tma_prefetch_l2(weights, (job.first_step + i) * kDepth, 0, 0, 0, own_band);
        }
      }
      await_inputs();
    }
    const Vec<8> bias = lane_bias(p, at);
    const ResidualPrefetch residual(p.layers[at.layer], at);
#pragma unroll 1
    for (int step = job.first_step; step < job.first_step + job.steps; ++step, ring.advance()) {
      const bool in_tail = step >= head_steps;
      const int k = step * kDepth, input_k = k - in_tail * head_steps * kDepth;
      residual.advance(p.steps - step);
      mbarrier_wait(ring.empty(), ring.parity ^ 1);
      if (step == p.steps - 1 && index < p.whole) st_shared(biases_at(ring.base, turn, lane_pack()), bias.items);
      __syncwarp();
      if (!elect_one()) continue;
      mbarrier_expect_tx(ring.full(), Tile::kStageBytes);
      if (shares_weights) {
        tma_load_multicast(ring.weights() + rank * kHalfBytes, weights, ring.full(), 0b11, k, 0, 0, 0, own_band);
      } else {
        tma_load(ring.weights(), weights, ring.full(), k, 0, 0, 0, band);
        tma_load(ring.weights() + kHalfBytes, weights, ring.full(), k, 0, 0, 0, band + kHalfBands);
      }
      tma_load(ring.inputs(), p.inputs[stream][in_tail], ring.full(), input_k, at.token, at.batch, 0);
    }
  }
  // This block's barriers must outlive the other block's last arrivals.
#pragma unroll 1
  for (int i = 0; i < Tile::kStages; ++i, ring.advance()) mbarrier_wait(ring.empty(), ring.parity ^ 1);
}

// The last tile of a block has nothing to hide behind, so its own, more numerous warps end it.
__device__ void end_tiles(const Grouped& p, uint32_t base, int rank, int own_warp) {
  await_inputs();
  for (int index = blockIdx.x / kCluster; !is_last(p, index); index += gridDim.x / kCluster) {
    with_ending(p, work_at(p, index, rank).place, [&](const auto& ending) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
#pragma unroll 1
        for (Tray tray = {base, own_warp}; tray.warp < kWarps; tray.warp += kEndingWarps) {
#pragma unroll 1
          for (int first = 0; first < Tray::kRows; first += kRowsAtOnce) {
            ending.end(16 * tray.warp + Tray::kRows * half + first, [&](Packs& packs) {
              mbarrier_wait(tray.full(), half);
              tray.get(first, packs);
              if (first + kRowsAtOnce == Tray::kRows) mbarrier_arrive_warp(tray.empty());
            });
          }
        }
      }
    });
  }
}

// Half of a pack's sums in a job with split k. The other half is Tile::kPacks further on.
__device__ float4* partial_sums_at(const Grouped& p, int job, int rank, int row, int pack) {
  return reinterpret_cast<float4*>(p.partial_sums) + ((job * kCluster + rank) * Tile::kM + row) * 2 * Tile::kPacks +
         pack;
}

__device__ void multiply_stages(const Grouped& p, Ring<Tile> ring, int rank, int warp) {
  const int lane = threadIdx.x % 32;
  const Tray tray = {ring.base, warp};
  const auto release = [&](uint32_t barrier) {
    if (lane < kCluster) mbarrier_arrive_cluster(mapa(barrier, lane));
  };
  float sums[1][Tile::kN / 2] = {};
  Vec<8> held[Tile::kBands] = {};  // The lower row of the tile before.
  const auto lower = [&](int band) { return held[band]; };
  int index = blockIdx.x / kCluster;
  await_inputs();
  for (int turn = 0;; ++turn, index += gridDim.x / kCluster) {
    const Job job = job_at(p, index);
    pin(sums[0]);  // Without this and the zeros, the ptxas of CUDA 12 serialises the wgmmas.
    uint32_t in_use = 0;
    int steps = job.steps;
    // The warpgroups pause at different steps, so that one keeps the tensor cores busy.
    const int pause = turn ? min(steps, steps / 2 + 1 + 2 * (warp / 4)) : 0;
    // A path round this loop would make ptxas serialise the wgmmas.
#pragma unroll 1
    do {
      multiply_stage<Element>(ring, warp / 4, sums, steps < job.steps);
      wgmma_wait<1>();
      if (in_use) release(in_use);
      in_use = ring.empty();
      ring.advance();
      if (steps == pause) {
        mbarrier_wait(tray.empty(), 0);
        tray.put(lower);
        mbarrier_arrive_warp(tray.full());
      }
    } while (--steps);
    wgmma_wait<0>();
    pin(sums[0]);
    release(in_use);
    // A block has at most one job with split k, which is its last.
    if (index >= p.whole) {
      float4* const to = partial_sums_at(p, index - p.whole, rank, 16 * warp + lane / 4, lane % 4);
#pragma unroll
      for (int i = 0; i < 4 * Tile::kBands; ++i) {
        const int row = i / 2 / Tile::kBands, band = i / 2 % Tile::kBands, half = i % 2;
        const float* const y = sums[0] + sum_index(row, band, 4 * half);
        to[(16 * row + half) * Tile::kPacks + 4 * band] = {y[0], y[1], y[4], y[5]};
      }
      return;
    }
    Vec<8> biases[Tile::kBands];
#pragma unroll
    for (int band = 0; band < Tile::kBands; ++band) {
      ld_shared(biases[band].items, biases_at(ring.base, turn, 4 * band + lane % 4));
    }
    const auto rounded = [&](int row, int band) {
      float y[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] = sums[0][sum_index(row, band, j)] + biases[band][j];
      return Vec<8>::round(y);
    };
    mbarrier_wait(tray.empty(), 1);
    tray.put([&](int band) {
      held[band] = rounded(1, band);
      return rounded(0, band);
    });
    if (is_last(p, index)) break;
    mbarrier_arrive_warp(tray.full());
  }
  with_ending(p, work_at(p, index, rank).place, [&](const auto& ending) {
#pragma unroll 1
    for (int first = 0; first < 2 * Tray::kRows; first += kRowsAtOnce) {
      if (first == Tray::kRows) tray.put(lower);
      ending.end(16 * warp + first, [&](Packs& packs) { tray.get(first % Tray::kRows, packs); });
    }
  });
}

__global__ void __launch_bounds__(kGroupedThreads, 1) grouped_kernel(const __grid_constant__ Grouped p) {
  const auto ring = Ring<Tile>::in_shared_memory();
  const int warp = uniform(threadIdx.x / 32), rank = blockIdx.x % kCluster;
  if (warp < kWarps && elect_one()) {
    const Tray tray = {ring.base, warp};
    mbarrier_init(tray.full(), 1);
    mbarrier_init(tray.empty(), 1);
  }
  if (warp == kWarps && elect_one()) ring.init(1, kCluster * kWarps);
  __syncthreads();
  cluster_sync();
  if (warp < kWarps) {
    setmaxnreg_inc<200>();
    multiply_stages(p, ring, rank, warp);
  } else {
    setmaxnreg_dec<104>();
    if (warp > kWarps) {
      end_tiles(p, ring.base, rank, warp - kWarps - 1);
    } else {
      copy_stages(p, ring, rank);
    }
  }
}

constexpr int kSumWarps = Tile::kM / kRowsAtOnce;  // For one tile.

// Ends the tiles whose k was split, adding in a fixed order.
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const __grid_constant__ Grouped p) {
  const int warp = uniform((blockIdx.x * kSumThreads + threadIdx.x) / 32), first = warp % kSumWarps * kRowsAtOnce;
  const int pair = warp / kSumWarps / kCluster, rank = warp / kSumWarps % kCluster;
  const Place tile = work_at(p, p.whole + pair, rank).place;
  await_inputs();
  const Vec<8> bias = lane_bias(p, tile);
  float y[kAtOnce][8] = {};
#pragma unroll 3
  for (int split = 0; split < p.splits; ++split) {
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      const float4* const from =
          partial_sums_at(p, split * p.cut + pair, rank, first + i / 2 * kRowsAcross + lane_row(), lane_pack());
      const float4 part = from[i % 2 * Tile::kPacks];
      float* const to = y[i / 2] + i % 2 * 4;
      to[0] += part.x, to[1] += part.y, to[2] += part.z, to[3] += part.w;
    }
  }
  Packs totals;
  round_each(totals, [&](int i, int j) { return y[i][j] + bias[j]; });
  with_ending(p, tile, [&](const auto& ending) {
    ending.end(first, [&](Packs& packs) { memcpy(packs, totals, sizeof(totals)); });
  });
}

}  // namespace grouped

extern "C" __device__ const int kSharedBytes = grouped::kGroupedSharedBytes;
extern "C" __device__ const int kThreads = grouped::kGroupedThreads;
extern "C" __device__ const int kSumBlock = grouped::kSumThreads;
// Of sum_kernel, for a pair of tiles.
extern "C" __device__ const int kSumBlocks = grouped::kCluster * grouped::kSumWarps * 32 / grouped::kSumThreads;
