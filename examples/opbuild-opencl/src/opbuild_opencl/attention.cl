// Attention with an online softmax, so that no score matrix is stored.
//
// A work-item takes 8 query rows of one head, one in each lane of a float8, and walks the keys
// KEYS at a time. Keys and values are read as scalars and broadcast, so any strides will do.
// Arithmetic bounds it. It suits a CPU's vector units; a GPU would want tiles in local memory.
// DTYPE selects the tensors' type; sums are always in float.

#define LANES 8
#define KEYS 8
#define MAX_DIM 512

enum { NO_MASK, BOOL_MASK, FLOAT_MASK, ELEMENT_MASK };

#if DTYPE == 0  // float32
typedef float element;
#define LOAD(p, i) ((p)[i])
#define STORE(x, p, i) ((p)[i] = (x))
#elif DTYPE == 1  // float16: these two need no extension
typedef half element;
#define LOAD(p, i) vload_half((i), (p))
#define STORE(x, p, i) vstore_half_rte((x), (i), (p))
#else  // bfloat16: the upper half of a float
typedef ushort element;
static ushort to_bfloat16(float x) {
  const uint bits = as_uint(x);
  return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#define LOAD(p, i) as_float((uint)(p)[i] << 16)
#define STORE(x, p, i) ((p)[i] = to_bfloat16(x))
#endif

static float masked(float score, __global const uchar* mask, int kind, long at) {
  if (kind == BOOL_MASK) return mask[at] ? score : -INFINITY;
  if (kind == FLOAT_MASK) return score + ((__global const float*)mask)[at];
  return score + LOAD((__global const element*)mask, at);
}

// Strides are in elements: x for the batch, y the head, z the position and w the last dimension.
__kernel __attribute__((reqd_work_group_size(1, 1, 1))) void attention(
    __global const element* q, long4 qs, __global const element* k, long4 ks,
    __global const element* v, long4 vs, __global const uchar* mask, long4 ms,
    __global element* out, long4 os, long q_len, long kv_len, int dim, int value_dim, int group,
    int mask_kind, int causal, float scale) {
  const long first = get_global_id(0) * LANES, head = get_global_id(1), batch = get_global_id(2);
  const long last = min(first + LANES, q_len) - 1;  // Lanes past it repeat it.
  const long q_at = batch * qs.x + head * qs.y, mask_at = batch * ms.x + head * ms.y;
  const long k_at = batch * ks.x + head / group * ks.y, v_at = batch * vs.x + head / group * vs.y;

  float lane[LANES];
  float8 query[MAX_DIM], sum[MAX_DIM], top = -INFINITY, total = 0.0f;
  for (int d = 0; d < dim; d++) {
    for (int r = 0; r < LANES; r++) lane[r] = LOAD(q, q_at + min(first + r, last) * qs.z + d * qs.w);
    query[d] = vload8(0, lane);
  }
  for (int d = 0; d < value_dim; d++) sum[d] = 0.0f;

  const long end = causal ? min(last + 1, kv_len) : kv_len;
  for (long start = 0; start < end; start += KEYS) {
    long key[KEYS];
    float8 score[KEYS];
    for (int j = 0; j < KEYS; j++) key[j] = min(start + j, end - 1), score[j] = 0.0f;
    for (int d = 0; d < dim; d++) {
#pragma unroll
      for (int j = 0; j < KEYS; j++) score[j] += query[d] * LOAD(k, k_at + key[j] * ks.z + d * ks.w);
    }

    const float8 old_top = top;
    for (int j = 0; j < KEYS; j++) {
      vstore8(score[j] * scale, 0, lane);
      for (int r = 0; r < LANES; r++) {
        const long row = min(first + r, last), at = mask_at + row * ms.z + key[j] * ms.w;
        if (mask_kind != NO_MASK) lane[r] = masked(lane[r], mask, mask_kind, at);
        if (start + j >= end || (causal && key[j] > row)) lane[r] = -INFINITY;
      }
      score[j] = vload8(0, lane);
      top = fmax(top, score[j]);
    }

    // A row that has seen no key yet subtracts 0, since -inf - -inf is NaN.
    const float8 base = select(top, (float8)0.0f, top == -INFINITY), fade = exp(old_top - base);
    total *= fade;
    for (int j = 0; j < KEYS; j++) total += score[j] = exp(score[j] - base);
    for (int d = 0; d < value_dim; d++) {
      float8 part = 0.0f;
#pragma unroll
      for (int j = 0; j < KEYS; j++) part += score[j] * LOAD(v, v_at + key[j] * vs.z + d * vs.w);
      sum[d] = sum[d] * fade + part;
    }
  }

  const long out_at = batch * os.x + head * os.y;
  for (int d = 0; d < value_dim; d++) {
    vstore8(select(sum[d] / total, (float8)0.0f, total == 0.0f), 0, lane);
    for (long row = first; row <= last; row++) {
      STORE(lane[row - first], out, out_at + row * os.z + d * os.w);
    }
  }
}
