// The activations on packs, and what activations.h needs for that. The shims must be included first.
#pragma once

#include "../simd/lanes.h"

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

// To two units in the last place, for x from -127, which gives zero, to 128, which gives infinity. A NaN stays one.
// Several packs go through the series together, to hide its latency.
template <int kCount>
C2D_INLINE void raise_two_to(Pack<float> (&x)[kCount]) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits. The 127 is the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  // Taylor's series, whose terms are (ln 2)^n / n!.
  constexpr float kTerms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f};
  Pack<float> rounded[kCount], series[kCount];
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    rounded[i] = x[i] + kRounder, x[i] -= rounded[i] - kRounder, series[i] = spread(1.5403530e-4f);
  }
#pragma GCC unroll 6
  for (const float term : kTerms) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) series[i] = multiply_add(series[i], x[i], spread(term));
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) x[i] = series[i] * reinterpret<Pack<float>>(reinterpret<Bits>(rounded[i]) << 23);
}

C2D_INLINE Pack<float> power_of_two(Pack<float> x) {
  x = x < -127.f ? spread(-127.f) : x;
  Pack<float> power[] = {x > 128.f ? spread(128.f) : x};
  raise_two_to(power);
  return power[0];
}

// In the same way, to a few units in the last place.
C2D_INLINE Pack<double> power_of_two(Pack<double> x) {
  x = x < -1023. ? spread(-1023.) : x;
  x = x > 1024. ? spread(1024.) : x;
  constexpr double kRounder = 0x1.8p52 + 1023, kLogOfTwo = 0.6931471805599453;
  const Pack<double> rounded = x + kRounder, rest = (x - (rounded - kRounder)) * kLogOfTwo;
  double factorial = 6227020800;  // 13!
  Pack<double> series = spread(1 / factorial);
#pragma GCC unroll 13
  for (int n = 13; n > 0; --n) series = multiply_add(series, rest, spread(1 / (factorial /= n)));
  return series * reinterpret<Pack<double>>(reinterpret<Register<uint64_t>::Type>(rounded) << 52);
}

// For z >= 0, erfc(z) * exp(z^2) * (z + 4) is smooth in (z - 4) / (z + 4). This is its Chebyshev fit, within 4e-17.
C2D_INLINE Pack<double> complementary_error(Pack<double> x) {
  constexpr double kTerms[] = {
      -7.944018277516911e-11, 1.205612607260047e-09,  7.222424481997368e-10,  -1.5265540771939716e-08,
      -3.182121631720487e-10, 1.2250562056240473e-07, -7.434152289273792e-08, -8.436204026082373e-07,
      1.4234901914733564e-06, 4.692357838093918e-06,  -1.886062386962902e-05, -3.6341898157401843e-06,
      0.00017681275582467687, -0.0004550529764852578, -0.0002809588561761678, 0.006112055709425007,
      -0.02637005334114636,   0.0763815149035804,     -0.1740109372398951,    0.33085158787832425,
      -0.5408538313132359,    0.7732087022652305,     -0.976548729080882,     1.095995661000491};
  const Pack<double> z = x < 0. ? -x : x, inverse = reciprocal(z + 4.), place = 1. - 8. * inverse;
  Pack<double> series{};
#pragma GCC unroll 32
  for (const double term : kTerms) series = multiply_add(series, place, spread(term));
  const Pack<double> tail = series * inverse * power_of_two(z * z * -1.4426950408889634);
  return x < 0. ? 2. - tail : tail;
}

#include "../../activations.h"

}  // namespace
}  // namespace c2dropout
