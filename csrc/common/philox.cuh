// Philox4x32-7, the counter-based generator of Salmon et al., "Parallel Random Numbers: As Easy as
// 1, 2, 3" (2011). Seven rounds are the fewest that they found to pass BigCrush.
#pragma once

#include "common/portability.cuh"

// Replaces a 128-bit counter with 128 random bits.
__forceinline__ void philox(u32 (&words)[4], u64 key) {
  u32 key0 = u32(key), key1 = u32(key >> 32);
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    const u64 product0 = u64(0xd2511f53u) * words[0];
    const u64 product1 = u64(0xcd9e8d57u) * words[2];
    words[0] = u32(product1 >> 32) ^ words[1] ^ key0;
    words[1] = u32(product1);
    words[2] = u32(product0 >> 32) ^ words[3] ^ key1;
    words[3] = u32(product0);
    key0 += 0x9e3779b9u;
    key1 += 0xbb67ae85u;
  }
}
