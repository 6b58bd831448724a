// The shims for AVX-512 F, BW, DQ and VL. shims_baseline.h says what each must do.
#pragma once

// GCC 12 takes the deliberately undefined operands in its own header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "scalar.h"

namespace c2dropout {
namespace {

// A word sits in the low half of a 64-bit lane, where the multiplier wants it. The high half is junk.
using Words = __m512i;
constexpr int kLanes = 8;
constexpr int kInterleave = 4;

C2D_INLINE Words splat(uint32_t value) { return _mm512_set1_epi32(value); }

// In this order, unpacking within 128-bit lanes gives stream order.
C2D_INLINE Words count_from(uint32_t first) {
  return _mm512_add_epi32(splat(first), _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7));
}

C2D_INLINE void multiply(Words a, Words b, Words& high, Words& low) {
  low = _mm512_mul_epu32(a, b);
  high = _mm512_shuffle_epi32(low, _MM_PERM_CDAB);
}

C2D_INLINE Words xor3(Words a, Words b, Words c) { return _mm512_ternarylogic_epi32(a, b, c, 0x96); }

class Comparer {
 public:
  explicit Comparer(uint16_t limit) : limit_(_mm512_set1_epi16(limit)) {}

  C2D_INLINE uint64_t at_least(const Words (&block)[4]) {
    const Words front = _mm512_mask_shuffle_epi32(block[0], 0xAAAA, block[1], _MM_PERM_CDAB);
    const Words back = _mm512_mask_shuffle_epi32(block[2], 0xAAAA, block[3], _MM_PERM_CDAB);
    return compare(_mm512_unpacklo_epi64(front, back)) | compare(_mm512_unpackhi_epi64(front, back)) << 32;
  }

  C2D_INLINE bool tied() const { return untied_ != 0xFFFFFFFF; }

 private:
  C2D_INLINE uint64_t compare(Words halves) {
    untied_ = _mm512_mask_cmpneq_epu16_mask(untied_, halves, limit_);
    return _mm512_cmpge_epu16_mask(halves, limit_);
  }

  Words limit_;
  __mmask32 untied_ = 0xFFFFFFFF;
};

C2D_INLINE __m256i load_narrow(const void* x) { return _mm256_loadu_si256(static_cast<const __m256i*>(x)); }
C2D_INLINE void store_narrow(void* y, __m256i bits) { _mm256_storeu_si256(static_cast<__m256i*>(y), bits); }

using Floats = __m512;

C2D_INLINE __m512 load(const float* x) { return _mm512_loadu_ps(x); }
C2D_INLINE __m512 load(const Half* x) { return _mm512_cvtph_ps(load_narrow(x)); }
C2D_INLINE __m512 load(const BFloat* x) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_narrow(x)), 16));
}

C2D_INLINE void store(float* y, __m512 values) { _mm512_storeu_ps(y, values); }
C2D_INLINE void store(Half* y, __m512 values) { store_narrow(y, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
C2D_INLINE void store(BFloat* y, __m512 values) {
  const __m512i bits = _mm512_castps_si512(values);
  const __mmask16 odd = _mm512_test_epi32_mask(bits, splat(0x10000));
  const __m512i rounded = _mm512_add_epi32(bits, _mm512_mask_blend_epi32(odd, splat(0x7FFF), splat(0x8000)));
  store_narrow(y, _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16)));
}

C2D_INLINE __m512 multiply_add(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
C2D_INLINE uint32_t above_zero(__m512 values) { return _mm512_cmp_ps_mask(values, _mm512_setzero_ps(), _CMP_NLE_UQ); }

template <typename T>
C2D_INLINE void scale16(const T* x, T* y, uint16_t bits, float scale) {
  store(y, _mm512_mul_ps(load(x), _mm512_maskz_mov_ps(bits, _mm512_set1_ps(scale))));
}

C2D_INLINE void scale16(const double* x, double* y, uint16_t bits, double scale) {
  for (int i = 0; i < 16; i += 8) {
    const __m512d factors = _mm512_maskz_mov_pd(bits >> i, _mm512_set1_pd(scale));
    _mm512_storeu_pd(y + i, _mm512_mul_pd(_mm512_loadu_pd(x + i), factors));
  }
}

}  // namespace
}  // namespace c2dropout
