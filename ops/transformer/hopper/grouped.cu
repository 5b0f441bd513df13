// The linear layers of a transformer's block in one launch: several inputs (streams), each with
// several weights, and for each weight its own epilogue and strided result.
//
// Layout: inputs are [batch, token, k] and weights are [n, k]. Tiling: 128 tokens by -DTILE_N
// outputs, 64 of k a stage. Blocks are persistent, in clusters of two that fetch half of their
// common weights each. One thread copies, and two warpgroups multiply 64 tokens each.
// Bound: the tensor cores, and under sustained load the power limit.
//
// The tensor cores do not wait for an epilogue. A finished tile is rounded to 16 bits, which halves
// its registers, and leaves one pack at a time between the steps of the next tile.
#include "epilogue.cuh"

namespace grouped {

#ifndef NO_MULTICAST
#define NO_MULTICAST 0
#endif
constexpr int kCluster = 2, kWarps = 8;
constexpr int kGroupedThreads = 384, kSumThreads = 128;
constexpr int kEarlySteps = 4;  // Of weights, fetched to L2 before the inputs are ready.
constexpr int kHalfBands = Tile::kBands / 2, kHalfBytes = Tile::kN / 2 * kRowBytes;

__device__ void copy_stages(const Grouped& p, Ring<Tile> ring, int rank) {
  const int first = blockIdx.x / kCluster;
  for (int index = first; index < p.jobs(); index += gridDim.x / kCluster) {
    const Job job = job_at(p, index);
    const auto [at, stream, shares_weights] = work_at(p, job.pair, rank);
    const CUtensorMap& weights = p.weights[at.layer];
    const int band = at.column / kBand, own_band = band + rank * kHalfBands, head_steps = p.streams[stream].head_steps;
    if (index == first) {
      prefetch_tensormap(p.inputs[stream][0]);
#pragma unroll 1
      for (int i = 0; i < min(kEarlySteps, job.steps); ++i) {
        tma_prefetch_l2(weights, (job.first_step + i) * kDepth, 0, 0, 0, own_band);
      }
      await_inputs();
    }
#pragma unroll 1
    for (int step = job.first_step; step < job.first_step + job.steps; ++step, ring.advance()) {
      const bool in_tail = step >= head_steps;
      const int k = step * kDepth;
      mbarrier_wait(ring.empty(), ring.parity ^ 1);
      mbarrier_expect_tx(ring.full(), Tile::kStageBytes);
      if (shares_weights && !NO_MULTICAST) {
        tma_load_multicast(ring.weights() + rank * kHalfBytes, weights, ring.full(), 0b11, k, 0, 0, 0, own_band);
      } else {
        tma_load(ring.weights(), weights, ring.full(), k, 0, 0, 0, band);
        tma_load(ring.weights() + kHalfBytes, weights, ring.full(), k, 0, 0, 0, band + kHalfBands);
      }
      tma_load(ring.inputs(), p.inputs[stream][in_tail], ring.full(), k - in_tail * head_steps * kDepth, at.token,
               at.batch, 0);
    }
  }
  // This block's barriers must outlive the other block's last arrivals.
#pragma unroll 1
  for (int i = 0; i < Tile::kStages; ++i, ring.advance()) mbarrier_wait(ring.empty(), ring.parity ^ 1);
}

// A thread's share of the tile before the one that is being multiplied. When that has left, the
// same registers take the place and the biases of the tile that is.
struct Held {
  Vec<8> packs[Tile::kPacks] = {};
  Ending ending = {};
  Place place = {0, 0, 1 << 30, 0};
  float scale = 0.f;
  int next = Tile::kPacks - 1;  // The pack that `ending` is loaded for; -1 for none yet.

  // Registers cannot be indexed, so this branches.
  template <int kFirst = 0, int kCount = Tile::kPacks>
  __device__ Vec<8> pack_at(int index) const {
    if constexpr (kCount == 1) {
      Vec<8> pack = packs[kFirst];
      for (uint32_t& word : pack.items) asm volatile("" : "+r"(word));
      return pack;
    } else {
      constexpr int kHalf = kCount / 2;
      return index < kFirst + kHalf ? pack_at<kFirst, kHalf>(index) : pack_at<kFirst + kHalf, kCount - kHalf>(index);
    }
  }

  __device__ void advance(const Grouped& p, int pair, int rank, int warp) {
    const Layer& layer = p.layers[place.layer];
    if (next >= 0) {
      if (starts_head(layer, next)) {
        float squares = 0.f;
#pragma unroll 1
        for (int i = 0; i * kBand < layer.column_mask; ++i) squares += sum_of_squares(pack_at(next + i));
        scale = head_scale(layer, squares);
      }
      ending.store(layer, place_of_pack(place, next), pack_at(next), scale);
    }
    if (++next < Tile::kPacks) return ending.load(layer, place_of_pack(place, next));
    place = place_in_tile(work_at(p, pair, rank).place, warp);
#pragma unroll
    for (int band = 0; band < Tile::kBands; ++band) {
      packs[band] = bias_at(p.layers[place.layer], place.column + band * kBand);
    }
  }

  __device__ void prefetch_residual(const Grouped& p) const {
    const Layer& layer = p.layers[place.layer];
    if (layer.epilogue != kGated || !layer.term.base) return;
    const int column = place.column + threadIdx.x % 4 * (Tile::kN / 4 - 8);
#pragma unroll
    for (int token = place.token; token < place.token + 16; token += 8) {
      if (token < layer.length && column < layer.width) {
        prefetch_to_l2(layer.term.row(place.batch, token) + column * sizeof(Element));
      }
    }
  }

  __device__ void take(const float (&sums)[Tile::kN / 2]) {
#pragma unroll
    for (int i = Tile::kPacks - 1; i >= 0; --i) {
      const int row = i / Tile::kBands, band = i % Tile::kBands;
      float y[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) y[j] = sums[sum_index(row, band, j)] + packs[band][j];
      packs[i] = Vec<8>::round(y);
    }
    next = -1;
  }

  __device__ void end_at_once(const Grouped& p) {
#pragma unroll 1
    for (int first = 0; first < Tile::kPacks; first += kHeadPacks) {
      end_packs(p.layers[place.layer], place, first, packs);
#pragma unroll
      for (int i = 0; i < Tile::kPacks - kHeadPacks; ++i) packs[i] = packs[i + kHeadPacks];
    }
  }
};

// Where a thread's first four sums of a job with split k go. Its next are 32 further on each.
__device__ float4* partial_sums_at(const Grouped& p, int job, int rank, int warp) {
  return reinterpret_cast<float4*>(p.partial_sums) + ((job * kCluster + rank) * kWarps + warp) * Tile::kPacks * 64 +
         threadIdx.x % 32;
}

__device__ void multiply_stages(const Grouped& p, Ring<Tile> ring, int rank, int warp) {
  const int lane = threadIdx.x % 32;
  const auto release = [&](uint32_t barrier) {
    if (lane < kCluster) mbarrier_arrive_cluster(mapa(barrier, lane));
  };
  float sums[1][Tile::kN / 2];
  Held held;
  await_inputs();
#if STAGGER
  if (warp >= 4) {
    mbarrier_wait(ring.full(), 0);
    const long long start = clock64();
    while (clock64() - start < STAGGER) {
    }
  }
#endif
  for (int index = blockIdx.x / kCluster; index < p.jobs(); index += gridDim.x / kCluster) {
    const Job job = job_at(p, index);
    uint32_t in_use = 0;
    int steps = job.steps;
    // A path round this loop would make ptxas serialise the wgmmas.
#pragma unroll 1
    do {
      multiply_stage<Element>(ring, warp / 4, sums, in_use);
      wgmma_wait<1>();
      if (in_use) release(in_use);
      in_use = ring.empty();
      ring.advance();
      if (held.next < Tile::kPacks) {
        // More than one pack a step, if there are too few steps.
#pragma unroll 1
        do held.advance(p, job.pair, rank, warp);
        while (Tile::kPacks - held.next >= steps);
      } else if (steps == 4) {
        held.prefetch_residual(p);
      }
    } while (--steps);
    wgmma_wait<0>();
    pin(sums[0]);
    release(in_use);
    if (index < p.whole) {
      held.take(sums[0]);
    } else {
      float4* const to = partial_sums_at(p, index - p.whole, rank, warp);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kPacks; ++i) {
        const float* const y = sums[0] + sum_index(i / 2 / Tile::kBands, i / 2 % Tile::kBands, i % 2 * 4);
        to[32 * i] = {y[0], y[1], y[4], y[5]};
      }
    }
  }
  if (held.next < 0) held.end_at_once(p);
}

__global__ void __launch_bounds__(kGroupedThreads, 1) grouped_kernel(const __grid_constant__ Grouped p) {
  const auto ring = Ring<Tile>::in_shared_memory();
  const int warp = uniform(threadIdx.x / 32), rank = blockIdx.x % kCluster;
  if (warp == 0 && elect_one()) ring.init(1, kCluster * kWarps);
  __syncthreads();
  cluster_sync();
  if (warp >= kWarps) {
    setmaxnreg_dec<40>();
    if (warp == kWarps && elect_one()) copy_stages(p, ring, rank);
  } else {
    setmaxnreg_inc<232>();
    multiply_stages(p, ring, rank, warp);
  }
}

// Ends the tiles whose k was split, in a fixed order. A warp takes kHeadPacks of another's packs.
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const __grid_constant__ Grouped p) {
  constexpr int kShares = Tile::kPacks / kHeadPacks;
  const int share = (blockIdx.x * kSumThreads + threadIdx.x) / 32, first = share % kShares * kHeadPacks;
  const int warp = share / kShares % kWarps, tile = share / kShares / kWarps, rank = tile % kCluster;
  const Place place = place_in_tile(work_at(p, p.whole + tile / kCluster, rank).place, warp);
  const Layer& layer = p.layers[place.layer];
  await_inputs();
  Vec<8> packs[kHeadPacks];
#pragma unroll
  for (int i = 0; i < kHeadPacks; ++i) packs[i] = bias_at(layer, place_of_pack(place, first + i).column);
  float y[kHeadPacks][8] = {};
#pragma unroll 3
  for (int split = 0; split < p.splits; ++split) {
    const float4* const from = partial_sums_at(p, split * p.cut + tile / kCluster, rank, warp) + 64 * first;
#pragma unroll
    for (int i = 0; i < 2 * kHeadPacks; ++i) {
      const float4 part = from[32 * i];
      float* const to = y[i / 2] + i % 2 * 4;
      to[0] += part.x, to[1] += part.y, to[2] += part.z, to[3] += part.w;
    }
  }
#pragma unroll
  for (int i = 0; i < kHeadPacks; ++i) {
#pragma unroll
    for (int j = 0; j < 8; ++j) y[i][j] += packs[i][j];
    packs[i] = Vec<8>::round(y[i]);
  }
  end_packs(layer, place, first, packs);
}

}  // namespace grouped

extern "C" __constant__ const int kSharedBytes = grouped::Tile::kSharedBytes;
extern "C" __constant__ const int kThreads = grouped::kGroupedThreads;
extern "C" __constant__ const int kSumBlock = grouped::kSumThreads;
// Of sum_kernel, for a pair of tiles.
extern "C" __constant__ const int kSumBlocks =
    grouped::kCluster * grouped::kWarps * grouped::Tile::kPacks / grouped::kHeadPacks * 32 / grouped::kSumThreads;
