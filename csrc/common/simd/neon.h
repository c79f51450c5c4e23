// The primitives of vector.h for 64-bit Arm.
#pragma once

#include <arm_neon.h>

namespace halfstep {

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats square_root(Floats a) { return vsqrtq_f32(a); }
inline float sum_of_lanes(Floats a) { return vaddvq_f32(a); }
inline bool any_greater(Ints a, Ints b) { return vmaxvq_u32(vcgtq_s32(a, b)); }

inline Floats widen_half(Shorts bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
inline Shorts round_to_half(Floats a) { return vreinterpret_u16_f16(vcvt_f16_f32(a)); }

inline Words extend(Shorts a) { return vmovl_u16(a); }
inline Shorts narrow(Words a) { return vmovn_u32(a); }

inline Words load_bytes(const void* from) {
  u32 bytes;
  std::memcpy(&bytes, from, 4);
  return Words(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes)))));
}
inline Words load_shorts(const void* from) {
  return Words(vmovl_s16(vld1_s16(static_cast<const std::int16_t*>(from))));
}
inline void store_bytes(void* to, Words a) {
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(narrow(a), narrow(a)));
  std::memcpy(to, &bytes, 4);
}

inline Longs multiply_low_words(Longs a, u32 b) { return vmull_n_u32(vmovn_u64(a), b); }

inline void interleave(Longs a, Longs b, Longs (&pairs)[2]) {
  pairs[0] = vzip1q_u64(a, b);
  pairs[1] = vzip2q_u64(a, b);
}

}  // namespace halfstep
