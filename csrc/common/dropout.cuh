// The mask that core/dropout.py defines: Philox4x32-7 gives eight columns 16 bits each.
#pragma once

#include "common/philox.cuh"

// One bit for each of the eight columns around `column`, set where dropout keeps the element.
__forceinline__ u32 draw_eight(u64 seed, i64 row, i64 column, int threshold) {
  u32 words[4] = {u32(column >> 3), u32(u64(column) >> 35), u32(row), u32(row >> 32)};
  philox(words, seed);
  u32 kept = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) kept |= u32(short(words[i / 2] >> (i % 2 * 16)) >= threshold) << i;
  return kept;
}
