// The shims for 64-bit Arm. shims_baseline.h says what each must do.
#pragma once

#include <arm_neon.h>

#include "scalar.h"

namespace c2dropout {
namespace {

using Words = uint32x4_t;
constexpr int kLanes = 4;
constexpr int kInterleave = 4;

C2D_INLINE Words splat(uint32_t value) { return vdupq_n_u32(value); }

C2D_INLINE Words count_from(uint32_t first) { return vaddq_u32(splat(first), Words{0, 1, 2, 3}); }

C2D_INLINE void multiply(Words a, Words b, Words& high, Words& low) {
  const Words front = vreinterpretq_u32_u64(vmull_u32(vget_low_u32(a), vget_low_u32(b)));
  const Words back = vreinterpretq_u32_u64(vmull_high_u32(a, b));
  low = vuzp1q_u32(front, back);
  high = vuzp2q_u32(front, back);
}

C2D_INLINE Words xor3(Words a, Words b, Words c) { return veorq_u32(a, veorq_u32(b, c)); }

class Comparer {
 public:
  explicit Comparer(uint16_t limit) : limit_(vdupq_n_u16(limit)) {}

  C2D_INLINE uint64_t at_least(const Words (&block)[4]) {
    uint16x8_t bits = vdupq_n_u16(0);
    for (int word = 0; word < 4; ++word) {
      const uint16x8_t halves = vreinterpretq_u16_u32(block[word]);
      const uint16x8_t weights = vreinterpretq_u16_u32(splat(0x00020001u << 2 * word));
      tied_ = vorrq_u16(tied_, vceqq_u16(halves, limit_));
      bits = vorrq_u16(bits, vandq_u16(vcgeq_u16(halves, limit_), weights));
    }
    // Adding neighbours joins a block's even and odd elements into one byte.
    return vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vpaddq_u16(bits, bits))), 0);
  }

  C2D_INLINE bool tied() const { return vmaxvq_u16(tied_) != 0; }

 private:
  uint16x8_t limit_;
  uint16x8_t tied_ = vdupq_n_u16(0);
};

// Arithmetic on float32x4_t gives this type, and to GCC's templates the two differ.
using Floats = float __attribute__((vector_size(16)));

C2D_INLINE Floats load(const float* x) { return vld1q_f32(x); }
C2D_INLINE Floats load(const Half* x) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&x->bits))); }
C2D_INLINE Floats load(const BFloat* x) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&x->bits), 16)); }

C2D_INLINE void store(float* y, float32x4_t values) { vst1q_f32(y, values); }
C2D_INLINE void store(Half* y, float32x4_t values) { vst1_u16(&y->bits, vreinterpret_u16_f16(vcvt_f16_f32(values))); }
C2D_INLINE void store(BFloat* y, float32x4_t values) {
  const Words bits = vreinterpretq_u32_f32(values);
  vst1_u16(&y->bits, vaddhn_u32(bits, vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), splat(1)), splat(0x7FFF))));
}

C2D_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
C2D_INLINE uint32_t above_zero(float32x4_t values) {
  return vaddvq_u32(vbicq_u32(Words{1, 2, 4, 8}, vclezq_f32(values)));
}

template <typename T>
C2D_INLINE void scale16(const T* x, T* y, uint16_t bits, float scale) {
  for (int i = 0; i < 16; i += 4) {
    const Words kept = vtstq_u32(splat(bits), Words{1u << i, 2u << i, 4u << i, 8u << i});
    store(y + i, vmulq_f32(load(x + i), vbslq_f32(kept, vdupq_n_f32(scale), vdupq_n_f32(0))));
  }
}

C2D_INLINE void scale16(const double* x, double* y, uint16_t bits, double scale) {
  for (int i = 0; i < 16; i += 2) {
    const uint64x2_t kept = vtstq_u64(vdupq_n_u64(bits), uint64x2_t{1u << i, 2u << i});
    vst1q_f64(y + i, vmulq_f64(vld1q_f64(x + i), vbslq_f64(kept, vdupq_n_f64(scale), vdupq_n_f64(0))));
  }
}

}  // namespace
}  // namespace c2dropout
