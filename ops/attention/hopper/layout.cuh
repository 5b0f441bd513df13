// The variant's constants, the launch's parameters and the map of shared memory.
// tiling.py says what each macro means.
#pragma once

#include <opbuild/sm90/ring.cuh>
#include <opbuild/sm90/wgmma.cuh>

#include "../dropout.h"
#include "tensor_maps.cuh"

#define DEVICE OPBUILD_DEVICE

namespace hopper {

using namespace opbuild::device;
using namespace opbuild::sm90;
using namespace tensor_maps;

#if BF16
#define ELEMENT "bf16"
using Element = __nv_bfloat16;
#else
#define ELEMENT "f16"
using Element = __half;
#endif

constexpr int kWidth = WIDTH;  // Columns of the head that one block holds.
constexpr int kKeys = KEYS;
constexpr int kGroups = GROUPS;
constexpr int kStages = STAGES;
constexpr int kQueryStages = QUERY_STAGES;
constexpr int kHeldSteps = HELD_STEPS;
constexpr int kPanel = PANEL;
constexpr bool kPaired = PAIRED;
constexpr bool kOverlap = OVERLAP;
constexpr bool kJoint = JOINT;
constexpr bool kMulticast = MULTICAST;
constexpr bool kDealt = DEALT;
constexpr bool kKeyMask = KEY_MASK;
constexpr bool kPacked = PACKED;
constexpr bool kSoftcap = SOFTCAP;
constexpr bool kDropout = DROPOUT;

constexpr float kLog2e = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

constexpr int kRows = 64 * kGroups;
constexpr int kWarps = 4 * kGroups;  // That compute; one more warpgroup loads.
constexpr int kThreads = 128 * (kGroups + 1);
constexpr int kWidthSteps = (kWidth + 15) / 16;
constexpr int kKeySteps = kKeys / 16;

// A tile lies in shared memory as panels of kPanel columns, each swizzled as TMA writes it and
// the tensor cores read it. TMA fills columns past the head with zeros.
constexpr int kPanels = (kWidth + kPanel - 1) / kPanel;
constexpr int kRowBytes = 2 * kPanel;
constexpr int kQueryPanelBytes = kRows * kRowBytes;
constexpr int kKeyPanelBytes = kKeys * kRowBytes;
constexpr int kQueryBytes = kPanels * kQueryPanelBytes;
constexpr int kKeyBytes = kPanels * kKeyPanelBytes;
constexpr int kInboxBytes = 16 * kKeys * 4;  // One warp's scores.
constexpr int kBiasBytes = 4 * kKeys;

static_assert(kWidth % 8 == 0 && kWidth <= 256 && kKeys % 16 == 0 && kKeys <= 256);
static_assert(kPanel == 16 || kPanel == 32 || kPanel == 64);
static_assert(kHeldSteps <= kWidthSteps && (!kPaired || kWidth % kPanel == 0));
static_assert(!kMulticast || (kJoint && !kPaired));
static_assert(kDealt || !(kKeyMask || kPacked));

// What a plain call reads comes first: each further line of the constant cache is another miss.
struct Params {
  CUtensorMap q, k, v, out;
  float scale;    // Times log2(e).
  int key_count;  // Of all sequences together, if they are packed.
  int banded;
  int needs_lse;  // For `lse` or for `sinks`.
  Divisor key_blocks, tiles_per_head, heads, heads_per_key_head;
  int tiles, workers;
  int shared_tiles, share, longer_shares;  // See schedule.cuh.
  int run;
  uint64_t token;  // See partials.cuh.
  float4* partials;
  uint64_t* flags;
  int left, right;  // The band: query i sees keys i - left to i + right.
  int query_count;
  int draws;        // See dealer.cuh.
  int lower_right;  // For packed sequences. Others have their shift in the band.
  int table_batch_stride, table_head_stride;
  float cap_scale;  // Turns a score into the argument of tanh.
  uint32_t dropout_threshold;
  float dropout_scale;
  const int* table;  // Of key_mask.cuh or packed.cuh.
  float* lse;
  const float* sinks;
  const int32_t* seed;
};

// A sequence's rows among all that are packed.
struct Span {
  int end, length;
};

// Some query rows of one head against a range of key blocks.
struct alignas(16) Task {
  int begin, end;
  int first_masked;  // No earlier block reaches past the band's right edge, or the last key.
  int flags;
  int row, head, batch;
  int helpers;  // How many of the following workers hold the rest of these rows' keys.
#if DEALT
  int first_clear;  // No block from this one on reaches past the band's left edge.
#else
  static constexpr int first_clear = 0;
#endif
#if PACKED
  Span packed_queries, packed_keys;
  DEVICE Span queries(const Params&) const { return packed_queries; }
  DEVICE Span keys(const Params&) const { return packed_keys; }
#else
  DEVICE Span queries(const Params& p) const { return {p.query_count, p.query_count}; }
  DEVICE Span keys(const Params& p) const { return {p.key_count, p.key_count}; }
#endif
#if DROPOUT
  opbuild::attention::DropoutBits dropout;
#endif

  // Where the first row stands among the keys, for the band.
  DEVICE int position(const Params& p) const {
    return kPacked && p.lower_right ? row + keys(p).length - queries(p).length : row;
  }
};
constexpr int kLastTask = 1;
constexpr int kKeepsKeys = 2;  // The next task uses the same, single block of keys.
constexpr int kHelps = 4;      // The result is a partial one, for another worker to finish.
constexpr int kNoTask = 8;     // The one before turned out to be the last.

DEVICE bool is_task(int flags) { return !kDealt || !(flags & kNoTask); }

DEVICE Place place(int row, int head, int batch, Span span) {
  return kPacked ? packed_place(row, head, span.length, span.end) : Place{row, head, batch};
}

extern __shared__ __align__(1024) unsigned char shared_memory[];

constexpr int kQueriesAt = 0;
constexpr int kKeysAt = kQueriesAt + kQueryStages * kQueryBytes;
constexpr int kValuesAt = kKeysAt + kStages * kKeyBytes;
constexpr int kInboxesAt = kValuesAt + kStages * kKeyBytes;
constexpr int kBiasesAt = kInboxesAt + (kPaired ? kWarps * kInboxBytes : 0);
constexpr int kBiasSlots = kKeyMask ? 2 * kStages : 0;  // A bias is read after its keys are freed.
constexpr int kNotesAt = kBiasesAt + kBiasSlots * kBiasBytes;
constexpr int kTasksAt = kNotesAt + (kKeyMask ? 16 * kStages : 0);
constexpr int kBarriersAt = kTasksAt + (kQueryStages + kDealt) * sizeof(Task);

// Each buffer has a pair of barriers: "full", then "empty".
constexpr int kQueryPairs = 0;
constexpr int kKeyPairs = kQueryPairs + kQueryStages;
constexpr int kValuePairs = kKeyPairs + (kJoint ? 0 : kStages);
constexpr int kInboxPairs = kValuePairs + kStages;
constexpr int kDealerPair = kInboxPairs + (kPaired ? kWarps : 0);
constexpr int kPairs = kDealerPair + kDealt;
constexpr int kSharedBytes = kBarriersAt + 16 * kPairs;
static_assert(kSharedBytes <= 227 * 1024);

DEVICE uint32_t shared(int offset) {
  return uint32_t(__cvta_generic_to_shared(shared_memory)) + offset;
}
DEVICE uint32_t full(int pair) { return shared(kBarriersAt + 16 * pair); }
DEVICE uint32_t empty(int pair) { return full(pair) + 8; }
DEVICE Task& task_in(int stage) { return reinterpret_cast<Task*>(shared_memory + kTasksAt)[stage]; }
DEVICE int& note_in(int stage) { return reinterpret_cast<int*>(shared_memory + kNotesAt)[stage]; }

// Where columns 16 * step onwards start, in the first row of a tile.
DEVICE constexpr int step_offset(int step, int panel_bytes) {
  return step * 16 / kPanel * panel_bytes + step * 16 % kPanel * 2;
}

// The swizzle: bits 7 and up of an offset flip its 16-byte column within the row.
DEVICE uint32_t swizzled(uint32_t offset) { return offset ^ (offset >> 3 & (kRowBytes - 16)); }

// Only V, whose columns are the GEMM's columns, spans several panels in one instruction.
DEVICE Descriptor<kRowBytes> operand(int offset) {
  return Descriptor<kRowBytes>(shared(offset), kKeyPanelBytes);
}

DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  asm volatile("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A worker is a cluster of one or two blocks. Two either hold half of the head each, or are twins:
// they hold adjacent queries, and each loads half of the keys and values for both.
DEVICE bool twins() { return kMulticast && gridDim.x == 2; }
DEVICE int cluster_size() { return kPaired || twins() ? 2 : 1; }
DEVICE int cluster_rank() { return kPaired || kMulticast ? blockIdx.x : 0; }
DEVICE int half_of_head() { return kPaired ? cluster_rank() : 0; }

// Workers count down, so that one only ever waits for blocks that the GPU started before it.
DEVICE int worker(const Params& p) { return p.workers - 1 - int(blockIdx.y); }
DEVICE int lane() { return threadIdx.x % 32; }

}  // namespace hopper
