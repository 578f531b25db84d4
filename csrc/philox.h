// Philox4x32-10 (Salmon et al., SC 2011): noise as a pure function of a key and a counter.
#pragma once

#include <cstdint>

namespace robfast {

struct Words {
  uint32_t a, b, c, d;
};

[[gnu::always_inline]] inline Words philox(uint64_t seed, Words w) {
  uint32_t key_low = uint32_t(seed), key_high = uint32_t(seed >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(0xD2511F53u) * w.a, second = uint64_t(0xCD9E8D57u) * w.c;
    w = {uint32_t(second >> 32) ^ w.b ^ key_low, uint32_t(second),
         uint32_t(first >> 32) ^ w.d ^ key_high, uint32_t(first)};
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return w;
}

// In [-1, 1), with no rounding, so that every back end gets the same bits.
[[gnu::always_inline]] inline float uniform(uint32_t word) {
  return float(int32_t(word >> 8)) * 0x1p-23f - 1.0f;
}

}  // namespace robfast
