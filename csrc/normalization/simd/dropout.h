// The mask that _dropout.py defines: Philox4x32-7 gives eight columns 16 bits each.
#pragma once

#include "common/simd/vector.h"

namespace halfstep::normalization {

// The columns that one vector of counters covers.
constexpr i64 kDrawnTogether = 8 * kLongLanes;

// Fills draws, rounded up to kDrawnTogether, with the signed draws plus 2^15. Each 32-bit word
// sits in the low half of a 64-bit lane, where its product needs no shuffle; the high half is junk.
__attribute__((noinline)) inline void draw_row(u64 seed, u64 row, i64 width, u16* draws) {
  constexpr int kRounds = 7;
  constexpr u64 kLowWord = 0xffffffff, kSignBits = 0x8000800080008000;
  Longs keys[kRounds][2], group;
  for (int round = 0; round < kRounds; ++round) {
    keys[round][0] = Longs{} + (seed + round * u64(0x9e3779b9));
    keys[round][1] = Longs{} + ((seed >> 32) + round * u64(0xbb67ae85));
  }
  for (int lane = 0; lane < kLongLanes; ++lane) group[lane] = lane;

  for (i64 column = 0; column < width; column += kDrawnTogether, group += kLongLanes) {
    Longs word0 = group, word1 = group >> 32, word2 = Longs{} + row, word3 = word2 >> 32;
#pragma GCC unroll 7
    for (int round = 0; round < kRounds; ++round) {
      const Longs product0 = multiply_low_words(word0, 0xd2511f53);
      const Longs product1 = multiply_low_words(word2, 0xcd9e8d57);
      word0 = (product1 >> 32) ^ (word1 ^ keys[round][0]), word1 = product1;
      word2 = (product0 >> 32) ^ (word3 ^ keys[round][1]), word3 = product0;
    }
    Longs pairs[2];
    interleave((word0 & kLowWord) | word1 << 32, (word2 & kLowWord) | word3 << 32, pairs);
    write(draws + column, pairs[0] ^ kSignBits);
    write(draws + column + kDrawnTogether / 2, pairs[1] ^ kSignBits);
  }
}

// One row's mask.
struct Mask {
  const u16* draws;  // null without dropout
  int threshold;
  float scale;

  Floats apply(i64 column, Floats values) const {
    if (!draws) return values;
    const Ints drawn = Ints(extend(read<Shorts>(draws + column)));
    return values * Floats((drawn > threshold + 0x7fff) & Ints(broadcast(scale)));
  }
};

}  // namespace halfstep::normalization
