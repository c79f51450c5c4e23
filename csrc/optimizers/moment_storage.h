// The kernels' side of compact_moments.py, which describes the format.
#pragma once

#include "common/values.h"

constexpr int kBlockElements = 64;

// Random bits for a block at one step. Its element k adds k * kDrawStride.
constexpr u32 kDrawStride = 0x9e3779b9;

inline u32 scrambled(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352d;
  bits = (bits ^ bits >> 15) * 0x846ca68b;
  return bits ^ bits >> 16;
}

inline u32 block_draw(u32 step, i64 block) { return scrambled(scrambled(step) + u32(block)); }

// Within 7% of the square root, and never zero. The first moment is kept relative to it.
inline Values rough_root(Integers second) { return from_bits((Bits(second) >> 1) + 0x1fc00000); }

// Two moments between a formula and their storage.
struct Moments {
  Values ratio;     // the first, over the second's rough root
  Integers second;  // its bits, from the floor up to those of infinity

  static Moments of(const Values (&state)[2], int floor) {
    const Integers raised = larger(Integers(bits_of(state[1])), Integers{} + floor);
    const Integers second = smaller(raised, Integers{} + int(kInfinityBits));
    const Values ratio = state[0] / rough_root(second);
    return {size_bits(ratio) < int(kInfinityBits) ? ratio : Values{}, second};
  }

  // The same, where both fields come out finite.
  static Moments of_finite(const Values (&state)[2], int floor) {
    const Integers second = larger(Integers(bits_of(state[1])), Integers{} + floor);
    return {state[0] / rough_root(second), second};
  }
};

// What the scales of a block depend on. The largest of each field over the block is needed.
struct Extremes {
  Integers ratio = {}, second = {};
  Integers depth = {};  // how far under 2^31 + floor the least second moment above the floor lies

  void include(const Moments& moments, int floor) {
    ratio = larger(ratio, size_bits(moments.ratio));
    second = larger(second, moments.second);
    depth =
        larger(depth, Integers(kSignBit + floor - Bits(moments.second)));  // negative at the floor
  }

  // The two fields of Scales.
  Values ratio_step() const {
    // At least 2^-100 / 63, so that its reciprocal is finite.
    return from_bits(Bits(larger(ratio, Integers{} + 0x0d800000))) * (1.0f / 63);
  }
  Bits grid(int floor) const {
    const Integers least = Integers(smaller(kSignBit + floor - Bits(depth), Bits(second)));
    // The finest grid on which the span takes no more than 504 codes. Rounding may add a few.
    const Values span = as_values((second - least) >> 8) * (65.0f / 64);
    const Integers shift = larger((Integers(bits_of(span)) >> 23) - 127, Integers{} + 12);
    return Bits(floor | (23 - shift) << 19 | larger((least >> shift) - 1, Integers{}));
  }
};

// A block's two scales, as they lie in memory.
struct Scales {
  float ratio_step;
  u32 grid;

  u32 base() const { return grid & 0x7ffff; }
  u32 shift() const { return 23 - (grid >> 19 & 15); }
  u32 floor() const { return grid & kInfinityBits; }
  bool is_coarse() const { return shift() >= 18; }

  // Each of `words` has been sign-extended.
  void decode(Bits words, Values (&state)[2]) const {
    const Bits code = words & 511;
    const Bits second = code == 0 ? Bits{} + floor() : (code + base()) << shift();
    const Values ratio = as_values(Integers(words) >> 9) * ratio_step;
    state[0] = ratio * rough_root(Integers(second));
    state[1] = from_bits(second);
  }

  // Each moment is rounded up or down by its own bits of `draws`, so that it is right on average.
  Bits encode(const Moments& moments, Bits draws) const {
    return encode(moments, draws, is_coarse());
  }
  // For a loop that has asked is_coarse() once.
  Bits encode(const Moments& moments, Bits draws, bool coarse) const {
    Bits dither = draws >> (32 - shift());
    if (coarse) {  // on a coarse grid, it is the logarithm that is right on average
      const Bits share = draws >> 16;
      dither += share * ((0xffff - share) * 3 >> 1) >> (57 - 2 * shift());
    }
    const Bits place = (Bits(moments.second) + dither) >> shift();
    const Bits code = Bits(larger(Integers(place - base()), Integers{}));
    // A hair under 2^16, so that the largest ratio cannot round up to 64.
    const Integers fixed = truncated(moments.ratio * (65535.9f / ratio_step));
    return ((Bits(fixed) + (draws & 0xffff)) >> 7 & 0xfe00) | code;
  }
};
