// The mask that core/dropout.py defines: Philox4x32-7 gives eight columns 16 bits each.
#pragma once

#include "common/simd/vector.h"

namespace halfstep {

// Each 32-bit word sits in the low half of a 64-bit lane, where its product needs no shuffle. The
// high half is junk.
class Philox {
 public:
  explicit Philox(u64 seed) {
    for (int round = 0; round < kRounds; ++round) {
      keys_[round][0] = Longs{} + (seed + round * u64(0x9e3779b9));
      keys_[round][1] = Longs{} + ((seed >> 32) + round * u64(0xbb67ae85));
    }
  }

  // The four words of each lane's group of eight columns, in its row.
  __attribute__((always_inline)) void draw(Longs group, Longs row, Longs (&words)[4]) const {
    Longs word0 = group, word1 = group >> 32, word2 = row, word3 = row >> 32;
#pragma GCC unroll 7
    for (int round = 0; round < kRounds; ++round) {
      const Longs product0 = multiply_low_words(word0, 0xd2511f53);
      const Longs product1 = multiply_low_words(word2, 0xcd9e8d57);
      word0 = (product1 >> 32) ^ (word1 ^ keys_[round][0]), word1 = product1;
      word2 = (product0 >> 32) ^ (word3 ^ keys_[round][1]), word3 = product0;
    }
    words[0] = word0, words[1] = word1, words[2] = word2, words[3] = word3;
  }

  static Longs joined(Longs low, Longs high) { return (low & 0xffffffff) | high << 32; }

 private:
  static constexpr int kRounds = 7;
  Longs keys_[kRounds][2];
};

// The columns that one vector of counters covers.
constexpr i64 kDrawnTogether = 8 * kLongLanes;

// Fills draws, rounded up to kDrawnTogether, with the signed draws plus 2^15.
__attribute__((noinline)) inline void draw_row(u64 seed, u64 row, i64 width, u16* draws) {
  constexpr u64 kSignBits = 0x8000800080008000;
  const Philox philox(seed);
  Longs group;
  for (int lane = 0; lane < kLongLanes; ++lane) group[lane] = lane;

  for (i64 column = 0; column < width; column += kDrawnTogether, group += kLongLanes) {
    Longs words[4], pairs[2];
    philox.draw(group, Longs{} + row, words);
    interleave(Philox::joined(words[0], words[1]), Philox::joined(words[2], words[3]), pairs);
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

}  // namespace halfstep
