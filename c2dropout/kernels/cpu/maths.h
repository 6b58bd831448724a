// The activations on packs, and what cuda/activations.cuh needs for that. The shims must be included first.
#pragma once

#include <cmath>

#include "lanes.h"

namespace c2dropout {
namespace {

template <typename V>
C2D_INLINE V constant(double value) {
  return spread(static_cast<decltype(+V{}[0])>(value));
}

template <typename V>
C2D_INLINE V reciprocal(V x) {
  return constant<V>(1) / x;
}

template <typename V>
C2D_INLINE V positive_part(V x) {
  return x <= V{} ? V{} : x;
}

using Bits = Register<uint32_t>::Type;

C2D_INLINE Pack<float> magnitude(Pack<float> x) { return reinterpret<Pack<float>>(reinterpret<Bits>(x) & 0x7FFFFFFF); }

// To two units in the last place. It reaches zero and infinity, and a NaN stays one.
C2D_INLINE Pack<float> power_of_two(Pack<float> x) {
  x = x < -127.f ? spread(-127.f) : x;
  x = x > 128.f ? spread(128.f) : x;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits. The 127 is the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Pack<float> rounded = x + kRounder, rest = x - (rounded - kRounder);
  // Taylor's series, whose terms are (ln 2)^n / n!.
  constexpr float kTerms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f};
  Pack<float> series = spread(1.5403530e-4f);
#pragma GCC unroll 6
  for (const float term : kTerms) series = multiply_add(series, rest, spread(term));
  return series * reinterpret<Pack<float>>(reinterpret<Bits>(rounded) << 23);
}

C2D_INLINE Pack<double> each_of(Pack<double> x, double (*function)(double)) {
  for (int i = 0; i < kPack<double>; ++i) x[i] = function(x[i]);
  return x;
}

C2D_INLINE Pack<double> power_of_two(Pack<double> x) { return each_of(x, ::exp2); }
C2D_INLINE Pack<double> complementary_error(Pack<double> x) { return each_of(x, ::erfc); }

#include "../cuda/activations.cuh"

}  // namespace
}  // namespace c2dropout
