// Masks over keys. A small kernel first turns each row of the mask into a table, so that the
// attention kernel knows nothing of its dtype or strides, and never visits a hidden block.
//
// With n blocks of keys, a table has three parts, each with n + 1 entries:
//   biases   kKeys floats for each block. Block n lies after the keys, and is all hidden.
//   ranks    How many visible blocks come before each block.
//   notes    The visible blocks in order; and at n, block n.
#pragma once

#include <opbuild/device/dependent.cuh>

#include <cmath>

#include "layout.cuh"

namespace hopper {

// What a consumer must know of a block. The loader adds the slot that it puts the bias in.
struct Note {
  int bits;

  static DEVICE Note of(int index, bool biased) { return {index | int(biased) << 16}; }
  DEVICE Note in_slot(int slot) const { return {bits | slot << 17}; }
  DEVICE int index() const { return bits & 0xffff; }
  DEVICE bool biased() const { return bits >> 16 & 1; }
  DEVICE int slot() const { return bits >> 17; }
};

struct KeyTable {
  const int* start;
  int entries;

  DEVICE KeyTable(const Params& p, const Task& task)
      : start(p.table + (task.batch * p.table_batch_stride + task.head * p.table_head_stride)),
        entries(p.key_blocks.value + 1) {}

  DEVICE const int* bias(int block) const { return start + block * kKeys; }
  DEVICE int rank(int block) const { return start[entries * kKeys + block]; }
  DEVICE Note note(int rank) const { return {start[entries * (kKeys + 1) + rank]}; }

  // Turns a task's blocks into ranks. Without a band, workers that split a tile share what is
  // visible of it in the same proportions.
  DEVICE void narrow(const Params& p, Task& task) const {
    const int blocks = entries - 1;
    if (p.banded) {
      task.begin = rank(task.begin), task.end = rank(task.end);
    } else {
      const int visible = rank(blocks);
      task.begin = p.key_blocks.quotient(task.begin * visible);
      task.end = p.key_blocks.quotient(task.end * visible);
    }
    if (task.begin == task.end) task.begin = blocks, task.end = blocks + 1;
  }
};

#if KEY_MASK
struct KeyMask {
  const void* start;
  int element_bytes;  // 1 for bool, 2 for the dtype of the queries, 4 for float.
  int heads;          // 1 if they are all masked alike.
  int64_t batch_stride, head_stride, key_stride;
  int key_count;
};

DEVICE float bias_of(uint8_t seen) { return seen ? 0.f : -INFINITY; }
DEVICE float bias_of(float bias) { return bias; }
DEVICE float bias_of(uint16_t bits) {
  float bias;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(bias) : "h"(bits));
  return bias;
}

template <class T>
DEVICE void read_biases(float (&biases)[16], const KeyMask& mask, int first_key) {
  const T* row = static_cast<const T*>(mask.start) + blockIdx.x / mask.heads * mask.batch_stride +
                 blockIdx.x % mask.heads * mask.head_stride;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float bias = bias_of(row[min(first_key + i, mask.key_count - 1) * mask.key_stride]);
    biases[i] = first_key + i < mask.key_count ? bias : -INFINITY;
  }
}

constexpr int kTabledAtOnce = 128;  // Blocks. A thread reads 16 keys.
extern "C" __device__ const int kTableThreads = kTabledAtOnce * kKeySteps;

// A block of threads for each row of the mask.
__global__ void __launch_bounds__(kTabledAtOnce* kKeySteps)
    tabulate_keys(KeyMask mask, int* tables, int table_stride) {
  constexpr int kVisible = 1, kBiased = 2;
  __shared__ uint8_t kinds[kTabledAtOnce * kKeySteps];
  const int blocks = (mask.key_count + kKeys - 1) / kKeys;
  int* const table = tables + blockIdx.x * table_stride;
  int* const ranks = table + (blocks + 1) * kKeys;
  int* const notes = ranks + blocks + 1;
  await_inputs();
  if (threadIdx.x == 0) notes[blocks] = Note::of(blocks, true).bits;
  for (int first = 0, rank = 0; first <= blocks; first += kTabledAtOnce) {
    const int key = first * kKeys + 16 * threadIdx.x;
    int kind = 0;
    if (key < (blocks + 1) * kKeys) {
      alignas(16) float biases[16];
      if (mask.element_bytes == 1) read_biases<uint8_t>(biases, mask, key);
      else if (mask.element_bytes == 2) read_biases<uint16_t>(biases, mask, key);
      else read_biases<float>(biases, mask, key);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        kind |= (biases[i] != -INFINITY ? kVisible : 0) | (biases[i] != 0.f ? kBiased : 0);
        if (i % 4 == 0)
          reinterpret_cast<float4&>(table[key + i]) = reinterpret_cast<float4&>(biases[i]);
      }
    }
    kinds[threadIdx.x] = kind;
    __syncthreads();
    if (threadIdx.x < 32) {
#pragma unroll
      for (int i = lane(); i < lane() + kTabledAtOnce; i += 32) {
        kind = 0;
#pragma unroll
        for (int part = 0; part < kKeySteps; ++part) kind |= kinds[i * kKeySteps + part];
        const uint32_t visible = __ballot_sync(~0u, kind & kVisible);
        const int own_rank = rank + __popc(visible & ((1u << lane()) - 1));
        if (first + i <= blocks) ranks[first + i] = own_rank;
        if (kind & kVisible) notes[own_rank] = Note::of(first + i, kind & kBiased).bits;
        rank += __popc(visible);
      }
    }
    __syncthreads();
  }
}
#endif

}  // namespace hopper
