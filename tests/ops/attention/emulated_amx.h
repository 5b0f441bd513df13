// ops/attention/cpu/amx.h in software, so that any host can test the code that uses it.
#define HAS_AMX 1

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace attention::amx {

static thread_local float tiles[8][16][16];
static thread_local bool configured;

inline bool available() { return true; }
inline void begin() { configured = true; }
inline void end() { configured = false; }

template <int Tile>
void load(const float* from, int64_t row_bytes) {
  for (int row = 0; row < 16; ++row) std::memcpy(tiles[Tile][row], from + row * row_bytes / 4, 64);
}

template <int Tile>
void store(float* to, int64_t row_bytes) {
  for (int row = 0; row < 16; ++row) std::memcpy(to + row * row_bytes / 4, tiles[Tile][row], 64);
}

template <int Tile>
void zero() {
  std::memset(tiles[Tile], 0, sizeof tiles[Tile]);
}

// One half of each pair. Like the hardware, it reads denormal numbers as zero.
inline void widen(const float (&pairs)[16][16], int half, float (&wide)[16][16]) {
  uint32_t bits[256];
  std::memcpy(bits, pairs, sizeof bits);
  for (uint32_t& word : bits) {
    word = half ? word & 0xffff0000 : word << 16;
    if (!(word & 0x7f800000)) word = 0;
  }
  std::memcpy(wide, bits, sizeof bits);
}

template <int C, int A, int B>
void multiply_add() {
  if (!configured) std::abort();
  for (int half = 0; half < 2; ++half) {
    float a[16][16], b[16][16];
    widen(tiles[A], half, a), widen(tiles[B], half, b);
    for (int m = 0; m < 16; ++m) {
      for (int i = 0; i < 16; ++i) {
        for (int n = 0; n < 16; ++n) tiles[C][m][n] += a[m][i] * b[i][n];
      }
    }
  }
}

}  // namespace attention::amx
