// The widest vector of floats that this instruction set has, for kernels that need only arithmetic on it.
#pragma once

#include "scalar.h"

namespace c2dropout {
namespace {

#if defined(__AVX512F__)
constexpr int kFloats = 16;
#elif defined(__AVX2__)
constexpr int kFloats = 8;
#else
constexpr int kFloats = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kFloats)));

// The first `count` lanes, and zeros in the rest.
C2D_INLINE Floats load_floats(const float* from, int64_t count = kFloats) {
  Floats values{};
  std::memcpy(&values, from, count * sizeof(float));
  return values;
}

C2D_INLINE void store_floats(float* to, Floats values, int64_t count = kFloats) {
  std::memcpy(to, &values, count * sizeof(float));
}

}  // namespace
}  // namespace c2dropout
