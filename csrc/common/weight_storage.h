// The kernels' side of weight_storage.py.
#pragma once

#include "common/values.h"

// A weight that no longer equals its rounded master was loaded or edited, and replaces that master.
template <class Weight>
inline auto is_edited(Values master, Values weight) {
  return rounded_to<Weight>(master) != weight;
}

// A 16-bit weight with an 8-bit remainder, as remainder.py describes. `Weight` is its type.
// The usual_ forms are shorter. They hold at least for the 2^14 sizes from the bits kLeastUsual on.
template <class Weight>
struct Remainder;

template <>
struct Remainder<bfloat16> {
  static constexpr u32 kLeastUsual = 0x2000;  // from 2^-63 to 2^65

  // `remainder` has been sign-extended.
  static Values usual_joined(Values weight, Bits remainder) {
    return from_bits(bits_of(weight) + (remainder << 8));
  }
  static Values joined(Values weight, Bits remainder) {
    const auto has_one = Bits(size_bits(weight)) - 1 < kInfinityBits - 1;
    return has_one ? usual_joined(weight, remainder) : weight;
  }

  // Rounds up or down, by the low bits of `draws`. The remainder is the low byte of its word.
  static Values usual_split(Values exact, Bits draws, Bits& remainder) {
    const Bits bits = bits_of(exact) + (draws & 0xff);
    remainder = bits >> 8;
    return from_bits((bits + 0x8000) & 0xffff0000);
  }
  static Values split(Values exact, Bits draws, Bits& remainder) {
    const Values weight = usual_split(exact, draws, remainder);
    return exact == exact ? weight : exact;
  }
};

template <>
struct Remainder<half> {
  static constexpr u32 kLeastUsual = 0x0401;  // from just above 2^-14 to 4

#ifdef HALFSTEP_LANES
  static constexpr bool kTriesUsual = false;  // the SIMD kernel has tried the usual forms already
#else
  static constexpr bool kTriesUsual = true;
#endif

  // Whether all are finite and above fp16's subnormal range. Then the bits need no moving.
  static bool are_usual(Values values) {
    constexpr u32 kLeast = 0x38800001, kOffset = kSignBit - 2 * kLeast;
    constexpr int kLimit = 2 * (kInfinityBits - 1) + kOffset;
    const Bits bits = bits_of(values);
    return __builtin_expect(!any_greater(Integers(bits + bits + kOffset), Integers{} + kLimit), 1);
  }

  // Moves fp16's subnormal range into the one binade below its normal range, and back. There, as in
  // each other binade, the bits of a float count evenly.
  static Bits spread(Integers size) {
    const Values moved = multiply_add(from_bits(Bits(size)), broadcast(0.5f), broadcast(0x1p-15f));
    return Bits(larger(size, Integers(bits_of(moved))));
  }
  static Values gathered(Bits bits, Values signed_like) {
    const Values moved = multiply_add(from_bits(bits), broadcast(2.0f), broadcast(-0x1p-14f));
    const Bits size = Bits(smaller(Integers(bits), Integers(bits_of(moved))));
    return from_bits(size | (bits_of(signed_like) & kSignBit));
  }

  static Values usual_joined(Values weight, Bits remainder) {
    return from_bits(bits_of(weight) + (remainder << 5));
  }
  static Values joined(Values weight, Bits remainder) {
    if (kTriesUsual && are_usual(weight)) return usual_joined(weight, remainder);
    const Integers size = size_bits(weight);
    const Values exact = gathered(spread(size) + (remainder << 5), weight);
    return Bits(size) - 1 < kInfinityBits - 1 ? exact : weight;
  }

  static Values usual_split(Values exact, Bits draws, Bits& remainder) {
    const Bits bits = bits_of(exact) + (draws & 0x1f);
    remainder = bits >> 5;
    return from_bits(bits | 1);  // which is no tie, so it rounds as the remainder assumes
  }
  static Values split(Values exact, Bits draws, Bits& remainder) {
    if (kTriesUsual && are_usual(exact)) return usual_split(exact, draws, remainder);
    const Integers size = smaller(size_bits(exact), Integers{} + 0x7fc00000);  // NaN must not carry
    // Zero has no remainder, so the next value, 2^-25, is 128 of its steps away.
    const Bits lost = Bits((size - 0x33000000) >> 31) >> 20 | 0x1f;
    const Bits bits = (spread(size) + (draws & lost)) & ~lost;
    remainder = bits >> 5;
    return gathered((bits + 0x1000) & ~0x1fffu, exact);
  }
};
