// Transposition in registers.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "floats.h"

namespace c2dropout {
namespace {

// Within each four lanes, picks from a's, which are 0 to 3, and b's, which are 4 to 7.
#define C2D_LANE(i, group) (4 * group + i % 4 + i / 4 * kFloats)
#define C2D_GROUP(i, j, k, l, group) C2D_LANE(i, group), C2D_LANE(j, group), C2D_LANE(k, group), C2D_LANE(l, group)
#if defined(__AVX512F__)
#define C2D_GROUPS(...) \
  C2D_GROUP(__VA_ARGS__, 0), C2D_GROUP(__VA_ARGS__, 1), C2D_GROUP(__VA_ARGS__, 2), C2D_GROUP(__VA_ARGS__, 3)
#elif defined(__AVX2__)
#define C2D_GROUPS(...) C2D_GROUP(__VA_ARGS__, 0), C2D_GROUP(__VA_ARGS__, 1)
#else
#define C2D_GROUPS(...) C2D_GROUP(__VA_ARGS__, 0)
#endif
#if defined(__clang__)
#define C2D_PICK(a, b, ...) __builtin_shufflevector(a, b, C2D_GROUPS(__VA_ARGS__))
#else
#define C2D_PICK(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){C2D_GROUPS(__VA_ARGS__)})
#endif

// Four floats from each of the places that are `apart`.
C2D_INLINE Floats load_fours(const float* from, [[maybe_unused]] int64_t apart) {
#if defined(__AVX512F__)
  const __m256 low = _mm256_loadu2_m128(from + apart, from),
               high = _mm256_loadu2_m128(from + 3 * apart, from + 2 * apart);
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(__AVX2__)
  return _mm256_loadu2_m128(from + apart, from);
#else
  return load_floats(from);
#endif
}

// Turns four floats from each of kFloats rows, which are `across` apart, into four vectors that are `down` apart.
C2D_INLINE void transpose_four(const float* from, int64_t across, float* to, int64_t down) {
  const Floats a = load_fours(from, 4 * across), b = load_fours(from + across, 4 * across);
  const Floats c = load_fours(from + 2 * across, 4 * across), d = load_fours(from + 3 * across, 4 * across);
  const Floats ab_low = C2D_PICK(a, b, 0, 4, 1, 5), ab_high = C2D_PICK(a, b, 2, 6, 3, 7);
  const Floats cd_low = C2D_PICK(c, d, 0, 4, 1, 5), cd_high = C2D_PICK(c, d, 2, 6, 3, 7);
  store_floats(to, C2D_PICK(ab_low, cd_low, 0, 1, 4, 5));
  store_floats(to + down, C2D_PICK(ab_low, cd_low, 2, 3, 6, 7));
  store_floats(to + 2 * down, C2D_PICK(ab_high, cd_high, 0, 1, 4, 5));
  store_floats(to + 3 * down, C2D_PICK(ab_high, cd_high, 2, 3, 6, 7));
}

}  // namespace
}  // namespace c2dropout
