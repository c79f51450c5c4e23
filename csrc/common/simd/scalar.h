// The primitives of vector.h for any other CPU: one lane, and fp16 converted in software.
#pragma once

namespace halfstep {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats maximum(Floats a, Floats b) { return a[0] > b[0] ? a : b; }
inline Floats square_root(Floats a) { return Floats{__builtin_sqrtf(a[0])}; }
inline float sum_of_lanes(Floats a) { return a[0]; }
inline bool any_greater(Ints a, Ints b) { return a[0] > b[0]; }

constexpr u32 kBiasGap = (127 - 15) << 23;  // between the exponents of fp32 and fp16

inline Floats widen_half(Shorts bits) {
  const u32 sign = u32(bits[0] & 0x8000) << 16, rest = bits[0] & 0x7fff;
  if (rest < 0x400) return Floats(Words(Floats{rest * 0x1p-24f}) | sign);  // subnormal
  return Floats(Words{sign | ((rest << 13) + (rest < 0x7c00 ? kBiasGap : 2 * kBiasGap))});
}

inline Shorts round_to_half(Floats a) {
  const u32 sign = Words(a)[0] >> 16 & 0x8000, rest = Words(a)[0] & 0x7fffffff;
  u32 bits;
  if (rest > 0x7f800000) {
    bits = 0x7e00;  // NaN
  } else if (rest >= 0x47800000) {
    bits = 0x7c00;  // 2^16 and above
  } else if (rest < 0x38800000) {
    // Floats near 0.5 are as far apart as fp16's subnormals, so the addition does the rounding.
    bits = Words(Floats(Words{rest}) + 0.5f)[0] - 0x3f000000;
  } else {
    bits = (rest - kBiasGap + 0xfff + (rest >> 13 & 1)) >> 13;
  }
  return Shorts{u16(sign | bits)};
}

inline Words extend(Shorts a) { return Words{a[0]}; }
inline Shorts narrow(Words a) { return Shorts{u16(a[0])}; }

inline Words load_bytes(const void* from) {
  return Words{u32(*static_cast<const std::int8_t*>(from))};
}
inline Words load_shorts(const void* from) {
  std::int16_t value;
  std::memcpy(&value, from, 2);
  return Words{u32(value)};
}
inline void store_bytes(void* to, Words a) { *static_cast<std::uint8_t*>(to) = a[0]; }

inline Longs multiply_low_words(Longs a, u32 b) { return Longs{u64(u32(a[0])) * b}; }

inline void interleave(Longs a, Longs b, Longs (&pairs)[2]) { pairs[0] = a, pairs[1] = b; }

}  // namespace halfstep
