// The shims for AVX2 with F16C and FMA. shims_baseline.h says what each must do.
#pragma once

#include <immintrin.h>

#include "scalar.h"

namespace c2dropout {
namespace {

// Within each four lanes, a product has its middle two swapped. A round moves the products of words 0 and 2 into the
// other pair of words, so words 0 and 1 simply stay swapped, and words 2 and 3 in order.
using Words = __m256i;
constexpr int kLanes = 8;
constexpr int kInterleave = 2;

C2D_INLINE Words splat(uint32_t value) { return _mm256_set1_epi32(value); }

// In this order, unpacking within 128-bit lanes gives stream order.
C2D_INLINE Words count_from(uint32_t first) {
  return _mm256_add_epi32(splat(first), _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7));
}

C2D_INLINE void multiply(Words a, Words b, Words& high, Words& low) {
  const __m256 even = _mm256_castsi256_ps(_mm256_mul_epu32(a, b));
  const __m256 odd = _mm256_castsi256_ps(_mm256_mul_epu32(_mm256_shuffle_epi32(a, 0xB1), b));
  high = _mm256_castps_si256(_mm256_shuffle_ps(even, odd, 0xDD));
  low = _mm256_castps_si256(_mm256_shuffle_ps(even, odd, 0x88));
}

// The product comes first and is the last to be ready.
C2D_INLINE Words xor3(Words a, Words b, Words c) { return _mm256_xor_si256(a, _mm256_xor_si256(b, c)); }

class Comparer {
 public:
  explicit Comparer(uint16_t limit) : limit_(_mm256_set1_epi16(limit ^ 0x8000)) {}

  C2D_INLINE uint64_t at_least(const Words (&block)[4]) {
    const Words front = excess(block[0], block[1], _mm_setr_epi8(0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 10, 11, 6, 7, 14, 15));
    const Words back = excess(block[2], block[3], _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15));
    const uint32_t first = _mm256_movemask_epi8(_mm256_unpacklo_epi32(front, back));
    const uint32_t last = _mm256_movemask_epi8(_mm256_unpackhi_epi32(front, back));
    return ~(uint64_t{last} << 32 | first);
  }

  C2D_INLINE bool tied() const { return _mm256_movemask_epi8(_mm256_cmpeq_epi8(nearest_, _mm256_setzero_si256())); }

 private:
  // Each half less the limit, as a byte. Saturating keeps its sign, and whether it is zero.
  C2D_INLINE Words excess(Words a, Words b, __m128i order) {
    const Words sign = _mm256_set1_epi16(-0x8000);
    const Words bytes = _mm256_packs_epi16(_mm256_subs_epi16(_mm256_xor_si256(a, sign), limit_),
                                           _mm256_subs_epi16(_mm256_xor_si256(b, sign), limit_));
    nearest_ = _mm256_min_epu8(nearest_, bytes);
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
  }

  Words limit_;
  Words nearest_ = _mm256_set1_epi8(1);
};

C2D_INLINE __m128i load_narrow(const void* x) { return _mm_loadu_si128(static_cast<const __m128i*>(x)); }
C2D_INLINE void store_narrow(void* y, __m128i bits) { _mm_storeu_si128(static_cast<__m128i*>(y), bits); }

// Leaves the nearest bfloat16 in the high half of each lane.
C2D_INLINE __m256i round_high_half(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), splat(1));
  return _mm256_add_epi32(_mm256_add_epi32(bits, splat(0x7FFF)), odd);
}

using Floats = __m256;

C2D_INLINE __m256 load(const float* x) { return _mm256_loadu_ps(x); }
C2D_INLINE __m256 load(const Half* x) { return _mm256_cvtph_ps(load_narrow(x)); }
C2D_INLINE __m256 load(const BFloat* x) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_narrow(x)), 16));
}

C2D_INLINE void store(float* y, __m256 values) { _mm256_storeu_ps(y, values); }
C2D_INLINE void store(Half* y, __m256 values) { store_narrow(y, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
C2D_INLINE void store(BFloat* y, __m256 values) {
  const __m256i bits = _mm256_srli_epi32(round_high_half(values), 16);
  store_narrow(y, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}

C2D_INLINE __m256 multiply_add(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
C2D_INLINE uint32_t above_zero(__m256 values) {
  return _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_NLE_UQ));
}

// `scale` in the lanes whose bit is set, and zero in the others.
C2D_INLINE __m256 factors(uint16_t bits, __m256i lane_bits, float scale) {
  const __m256i kept = _mm256_cmpeq_epi32(_mm256_and_si256(_mm256_set1_epi16(bits), lane_bits), lane_bits);
  return _mm256_and_ps(_mm256_castsi256_ps(kept), _mm256_set1_ps(scale));
}

C2D_INLINE __m256i eight_bits_from(int first) {
  return _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), first);
}

template <typename T>
C2D_INLINE void scale16(const T* x, T* y, uint16_t bits, float scale) {
  for (int i = 0; i < 16; i += 8) store(y + i, _mm256_mul_ps(load(x + i), factors(bits, eight_bits_from(i), scale)));
}

C2D_INLINE __m256i rounded_product(__m256i values, __m256 by) {
  return round_high_half(_mm256_mul_ps(_mm256_castsi256_ps(values), by));
}

// Even and odd elements are widened where they lie, so that nothing crosses a lane.
C2D_INLINE void scale16(const BFloat* x, BFloat* y, uint16_t bits, float scale) {
  const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(x));
  const __m256i even_bits = _mm256_setr_epi32(1, 4, 16, 64, 256, 1024, 4096, 16384);
  const __m256i even = rounded_product(_mm256_slli_epi32(pairs, 16), factors(bits, even_bits, scale));
  const __m256i odd = rounded_product(_mm256_and_si256(pairs, splat(0xFFFF0000)),
                                      factors(bits, _mm256_slli_epi32(even_bits, 1), scale));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(y), _mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xAA));
}

C2D_INLINE void scale16(const double* x, double* y, uint16_t bits, double scale) {
  for (int i = 0; i < 16; i += 4) {
    const __m256i lane_bits = _mm256_slli_epi64(_mm256_setr_epi64x(1, 2, 4, 8), i);
    const __m256i kept = _mm256_cmpeq_epi64(_mm256_and_si256(_mm256_set1_epi16(bits), lane_bits), lane_bits);
    const __m256d by = _mm256_and_pd(_mm256_castsi256_pd(kept), _mm256_set1_pd(scale));
    _mm256_storeu_pd(y + i, _mm256_mul_pd(_mm256_loadu_pd(x + i), by));
  }
}

}  // namespace
}  // namespace c2dropout
