// Runs before a kernel for packed sequences: it checks their bounds, which the host cannot read
// without waiting, and clears the rows after the last sequence. packed.py does the same on the
// host.

#include <cstdint>

// What assert() calls. torch reports it as a device-side assertion, with this message.
extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line,
                                        const char* function, size_t char_size);

struct Side {
  const int* bounds;
  int longest, total;
};

// [total, row_bytes], dense.
struct Rows {
  char* data;
  int64_t row_bytes;
};

static void require(bool condition, const char* message) {
  if (!condition) __assertfail(message, "packed.cu", __LINE__, "attention_varlen", 1);
}

// Gives the end of the last sequence.
static int check(const Side& side, int sequences, int thread, int threads) {
  const int end = side.bounds[sequences];
  require(thread != 0 || (side.bounds[0] == 0 && end <= side.total),
          "cu_seqlens must start at 0 and end within the tensor's rows");
  for (int i = thread; i < sequences; i += threads) {
    const int start = side.bounds[i], stop = side.bounds[i + 1];
    require(0 <= start && start <= stop, "cu_seqlens must never fall");
    require(stop - start <= side.longest, "max_seqlen must be at least the longest length");
  }
  return max(end, 0);
}

template <class Word>
static void zero(char* from, char* to, int thread, int threads) {
  for (Word* at = reinterpret_cast<Word*>(from) + thread; at < reinterpret_cast<Word*>(to);
       at += threads) {
    *at = Word{};
  }
}

static void clear(const Rows& rows, int first, int total, int thread, int threads) {
  if (!rows.data) return;
  char* from = rows.data + first * rows.row_bytes;
  char* to = rows.data + total * rows.row_bytes;
  if (rows.row_bytes % 16 == 0) {
    zero<int4>(from, to, thread, threads);
  } else {
    zero<uint16_t>(from, to, thread, threads);
  }
}

// `statistic` is [heads, queries.total].
__global__ void guard_packed(Side queries, Side keys, Rows by_query, Rows dk, Rows dv,
                             float* statistic, float fill, int heads, int sequences) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const int used_queries = check(queries, sequences, thread, threads);
  const int used_keys = check(keys, sequences, thread, threads);
  clear(by_query, used_queries, queries.total, thread, threads);
  clear(dk, used_keys, keys.total, thread, threads);
  clear(dv, used_keys, keys.total, thread, threads);
  if (!statistic) return;
  for (int row = used_queries + thread; row < queries.total; row += threads) {
    for (int64_t head = 0; head < heads; ++head) statistic[head * queries.total + row] = fill;
  }
}
