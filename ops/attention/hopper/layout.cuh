// The variant's constants, the launch's parameters and the map of shared memory.
// tiling.py says what each macro means, and repeats the size of shared memory.
#pragma once

#include <opbuild/sm90/wgmma.cuh>

#define DEVICE OPBUILD_DEVICE

namespace hopper {

using namespace opbuild::device;
using namespace opbuild::sm90;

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

constexpr int kRows = 64 * kGroups;
constexpr int kWarps = 4 * kGroups;  // That compute; one more warpgroup loads.
constexpr int kThreads = 128 * (kGroups + 1);
constexpr int kCluster = kPaired ? 2 : 1;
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

static_assert(kWidth % 8 == 0 && kWidth <= 256 && kKeys % 16 == 0 && kKeys <= 256);
static_assert(kPanel == 16 || kPanel == 32 || kPanel == 64);
static_assert(kHeldSteps <= kWidthSteps && (!kPaired || kWidth % kPanel == 0));

struct Params {
  CUtensorMap q, k, v, out;
  float scale;  // Times log2(e).
  int key_count;
  int causal;
  Divisor key_blocks, tiles_per_head, heads, heads_per_key_head;
  int tiles, workers;
  int shared_tiles, share, longer_shares;  // See schedule.cuh.
  int run;
  float4* partials;  // See partials.cuh.
  uint64_t* flags;
  uint64_t token;
};

// Some query rows of one head against a range of key blocks.
struct alignas(16) Task {
  int begin, end;
  int first_masked;  // No earlier block has a key that a row must not see.
  int flags;
  int row, head, batch;
  int helpers;  // How many of the following workers hold the rest of these rows' keys.
};
constexpr int kLastTask = 1;
constexpr int kKeepsKeys = 2;  // The next task uses the same, single block of keys.
constexpr int kHelps = 4;      // The result is a partial one, for another worker to finish.

extern __shared__ __align__(1024) unsigned char shared_memory[];

constexpr int kQueriesAt = 0;
constexpr int kKeysAt = kQueriesAt + kQueryStages * kQueryBytes;
constexpr int kValuesAt = kKeysAt + kStages * kKeyBytes;
constexpr int kInboxesAt = kValuesAt + kStages * kKeyBytes;
constexpr int kTasksAt = kInboxesAt + (kPaired ? kWarps * kInboxBytes : 0);
constexpr int kBarriersAt = kTasksAt + kQueryStages * sizeof(Task);

// Each buffer has a pair of barriers: "full", then "empty".
constexpr int kQueryPairs = 0;
constexpr int kKeyPairs = kQueryPairs + kQueryStages;
constexpr int kValuePairs = kKeyPairs + (kJoint ? 0 : kStages);
constexpr int kInboxPairs = kValuePairs + kStages;
constexpr int kPairs = kInboxPairs + (kPaired ? kWarps : 0);
constexpr int kSharedBytes = kBarriersAt + 16 * kPairs;
static_assert(kSharedBytes <= 227 * 1024);

DEVICE uint32_t shared(int offset) {
  return uint32_t(__cvta_generic_to_shared(shared_memory)) + offset;
}
DEVICE uint32_t full(int pair) { return shared(kBarriersAt + 16 * pair); }
DEVICE uint32_t empty(int pair) { return full(pair) + 8; }
DEVICE Task& task_in(int stage) { return reinterpret_cast<Task*>(shared_memory + kTasksAt)[stage]; }

// A position in a ring of buffers.
template <int Stages>
struct Ring {
  static constexpr bool kWraps = (Stages & (Stages - 1)) == 0;  // A counter's bits will do.
  uint32_t position = 0, lap = 0;

  DEVICE int stage() const { return kWraps ? position % Stages : position; }
  DEVICE uint32_t parity() const { return kWraps ? position / Stages % 2 : lap; }
  DEVICE void advance() {
    if (++position == Stages && !kWraps) position = 0, lap ^= 1;
  }
};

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

// Which half of the head this block holds, and which worker it is part of. Workers count down, so
// that one only ever waits for blocks that the GPU started before it.
DEVICE int half() { return kPaired ? blockIdx.x % 2 : 0; }
DEVICE int worker(const Params& p) { return p.workers - 1 - int(blockIdx.x / kCluster); }

}  // namespace hopper
