// The variant's constants, the records that its warps exchange, and the map of shared memory.
// tiling.py says what each macro means.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <opbuild/device/dtypes.cuh>
#include <opbuild/sm90/ring.cuh>
#include <opbuild/sm90/wgmma.cuh>

#include "../tensor_maps.cuh"

#define DEVICE OPBUILD_DEVICE

namespace backward {

using namespace opbuild::device;
using namespace opbuild::sm90;
using namespace tensor_maps;

using Element = std::conditional_t<BF16, __nv_bfloat16, __half>;
using MaskElement = std::conditional_t<MASK == 2, Element, bool>;

constexpr int kWidth = WIDTH;
constexpr int kStages = STAGES;
constexpr int kKeyStages = KEY_STAGES;
constexpr int kSlots = SLOTS;
constexpr int kPanel = PANEL;
constexpr bool kHeld = HELD;
constexpr int kPassWidth = PASS_WIDTH;
constexpr int kOutboxes = OUTBOXES;
constexpr bool kStagger = STAGGER;
constexpr bool kParted = PARTED;

constexpr bool kOwned = OWNED;
constexpr bool kBanded = BANDED;
constexpr bool kPacked = PACKED;
constexpr bool kMasked = MASK > 0;
constexpr bool kBiased = MASK > 1;
constexpr bool kSoftcap = SOFTCAP;
constexpr bool kDropout = DROPOUT;
// Whether the GEMMs subtract lse and delta (statistics.cuh). These options need the pure products.
constexpr bool kFolded = !kBiased && !kSoftcap && !kDropout;

constexpr int kRows = 64;                  // Queries in a tile.
constexpr int kKeys = kParted ? 64 : 128;  // Keys in a block.
constexpr int kKeyWarps = 8;
constexpr int kThreads = 512;
constexpr int kWidthSteps = (kWidth + 15) / 16;
constexpr float kLog2E = 1.4426950408889634f;

// A tile lies in shared memory as panels of kPanel columns, each swizzled as TMA writes it and the
// tensor cores read it. TMA gives zeros for columns past the head and rows past the sequence.
constexpr int kPanels = (kWidth + kPanel - 1) / kPanel;
constexpr int kRowBytes = 2 * kPanel;
constexpr int kQueryPanelBytes = kRows * kRowBytes;
constexpr int kKeyPanelBytes = kKeys * kRowBytes;
constexpr int kQueryBytes = kPanels * kQueryPanelBytes;
constexpr int kKeyBytes = kPanels * kKeyPanelBytes;
constexpr int kStatisticsBytes = kRows * (kFolded ? 16 : 8);

// A piece is one warp's 16 rows of 64 elements. A slot holds dS transposed, one piece a warp.
constexpr int kPieceBytes = 16 * 128;
constexpr int kSlotBytes = kKeyWarps * kPieceBytes;
constexpr int kOutboxBytes =
    kOwned ? (kPassWidth + 63) / 64 * kPieceBytes : 16 * kPassWidth * 4;  // One warp's dQ.

// In fp32, a tile of dQ is kept as its threads hold it: [warp][8 columns][lane][4].
constexpr int kWarpVectors = kWidth / 8 * 32;
constexpr int kTileVectors = 4 * kWarpVectors;

static_assert(kWidth % 8 == 0 && (kPassWidth == kWidth || kPassWidth % 64 == 0));
static_assert(kPanel == 16 || kPanel == 32 || kPanel == 64);

// One tile of queries against the open block of keys.
struct alignas(16) Step {
  int flags;
  int diagonal;      // The position of the block's first key, less that of the tile's first query.
  int sums;          // Which tile of the fp32 sums holds its dQ.
  uint32_t counter;  // For dropout, that of the first query and key.
  Place place;
  uint32_t salt;
};
constexpr int kStop = 1;
constexpr int kLastStep = 2;  // Of its block.
constexpr int kHidden = 4;    // No query sees the block: nothing is loaded, and it adds nothing.
constexpr int kCrossed = 8;   // An edge of the band crosses the tile.
constexpr int kEmpty = 16;    // It has no tile either, and only stands for its block.
constexpr int kFirstVisit = 32, kLastVisit = 64;  // Of the tile, by a worker that owns it.

struct alignas(16) Block {
  Place place;
  int partial;                   // Where dK and dV go in fp32, or -1 if they are complete.
  uint32_t visible[kKeys / 32];  // A bit for each key.
};
constexpr int kBlockRecords = 8;
static_assert(kStages + 3 <= kBlockRecords);

extern __shared__ __align__(1024) unsigned char shared_memory[];

constexpr int kKeysAt = 0;
constexpr int kValuesAt = kKeysAt + kKeyStages * kKeyBytes;
constexpr int kQueriesAt = kValuesAt + kKeyStages * kKeyBytes;
constexpr int kGradientsAt = kQueriesAt + kStages * kQueryBytes;  // dO.
constexpr int kSlotsAt = kGradientsAt + kStages * kQueryBytes;
// Not last: compute-sanitizer takes the wgmma that reads these to read twice as many bytes.
constexpr int kStatisticsAt = kSlotsAt + kSlots * kSlotBytes;
constexpr int kOutboxesAt = kStatisticsAt + kStages * kStatisticsBytes;
constexpr int kStepsAt = kOutboxesAt + 4 * kOutboxes * kOutboxBytes;
constexpr int kBlocksAt = kStepsAt + kStages * sizeof(Step);
constexpr int kLoaderAt = kBlocksAt + kBlockRecords * sizeof(Block);
constexpr int kLoaderBytes = 192;
constexpr int kBarriersAt = kLoaderAt + kLoaderBytes;

// Each buffer has a pair of barriers: "full", then "empty".
constexpr int kStepPairs = 0;
constexpr int kKeyPairs = kStepPairs + kStages;
constexpr int kSlotPairs = kKeyPairs + kKeyStages;
constexpr int kPairs = kSlotPairs + kSlots;
constexpr int kBytes = kBarriersAt + 16 * kPairs;
static_assert(kBytes <= 227 * 1024 && kOutboxesAt % 1024 == 0);

DEVICE uint32_t shared(int offset) {
  // The mask drops the block's rank in its cluster, which would be read again in every loop.
  return (uint32_t(__cvta_generic_to_shared(shared_memory)) & 0x3ffff) + offset;
}
DEVICE uint32_t full(int pair) { return shared(kBarriersAt + 16 * pair); }
DEVICE uint32_t empty(int pair) { return full(pair) + 8; }
DEVICE Step& step_in(int stage) { return reinterpret_cast<Step*>(shared_memory + kStepsAt)[stage]; }
DEVICE Block& block_number(uint32_t count) {
  return reinterpret_cast<Block*>(shared_memory + kBlocksAt)[count % kBlockRecords];
}

DEVICE int lane() { return threadIdx.x % 32; }

// Where columns 16 * step onwards start, in the first row of a tile.
DEVICE constexpr int step_offset(int step, int panel_bytes) {
  return step * 16 / kPanel * panel_bytes + step * 16 % kPanel * 2;
}

// This lane's offset for moving 16 rows of 16 columns as 8x8 matrices. Bits 7 and up of an offset
// flip its 16-byte column within the row, so later columns are an XOR away.
template <int RowBytes>
DEVICE uint32_t matrix_offset() {
  const uint32_t offset = lane() % 16 * RowBytes + lane() / 16 * 16;
  return offset ^ (offset >> 3 & (RowBytes - 16));
}

DEVICE uint32_t pack(float low, float high) {
  return Pack<Element, 2>::round({low, high}).items[0];
}

// Rounds up to 64 columns of a warp's accumulators, from `column` on, into a piece.
template <int Count>
DEVICE void write_piece(uint32_t piece, const float (&x)[Count], int column, float scale) {
  const uint32_t own = piece + matrix_offset<128>();
  const auto pair = [&](int i) { return pack(x[i] * scale, x[i + 1] * scale); };
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int i = column / 2 + 8 * step;
    if (i + 4 < Count) {
      stmatrix(own ^ 32 * step, pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
    } else if (i < Count) {
      stmatrix(own ^ 32 * step, pair(i), pair(i + 2));
    }
  }
}

// Has TMA send off what the warp has just written to shared memory. One lane calls `copy`.
template <class Copy>
DEVICE void send(Copy copy) {
  fence_proxy_async();
  __syncwarp();
  if (elect_one()) {
    copy();
    tma_store_commit();
  }
}

}  // namespace backward
