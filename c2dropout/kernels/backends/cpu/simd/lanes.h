// Arithmetic on whole registers, written once with the compiler's vector types. The shims must be included first.
#pragma once

#include "scalar.h"

namespace c2dropout {
namespace {

template <typename R>
struct Register {
  typedef R Type __attribute__((vector_size(sizeof(Floats))));
};

// A register of the numbers that arithmetic on T is done in, and how many it holds.
template <typename T>
using Pack = typename Register<Real<T>>::Type;
template <typename T>
constexpr int kPack = sizeof(Floats) / sizeof(Real<T>);

C2D_INLINE Pack<double> load(const double* x) {
  Pack<double> values;
  std::memcpy(&values, x, sizeof values);
  return values;
}

C2D_INLINE void store(double* y, Pack<double> values) { std::memcpy(y, &values, sizeof values); }

template <typename T>
C2D_INLINE void store_any(T* y, Pack<T> values) {
  store(y, values);
}

// Plain rounding would carry some NaNs over into zero, though none that began as a bfloat16.
C2D_INLINE void store_any(BFloat* y, Pack<float> values) {
  store(y, values == values ? values : Pack<float>{} + __builtin_nanf(""));
}

C2D_INLINE Pack<double> multiply_add(Pack<double> a, Pack<double> b, Pack<double> c) { return a * b + c; }

C2D_INLINE uint32_t above_zero(Pack<double> values) {
  uint32_t bits = 0;
  for (int i = 0; i < kPack<double>; ++i) bits |= uint32_t{!(values[i] <= 0)} << i;
  return bits;
}

template <typename R>
C2D_INLINE Pack<R> spread(R value) {
  return value - Pack<R>{};  // An addition would lose the sign of a zero.
}

// Lane i is all ones if bit i is set, and otherwise zero: a condition for the operator ?: on packs.
template <typename T>
C2D_INLINE auto lanes_of(uint32_t bits) {
  decltype(Pack<T>{} < Pack<T>{}) weights{};
  for (int i = 0; i < kPack<T>; ++i) weights[i] = 1 << i;
  return (weights & static_cast<int32_t>(bits)) == weights;
}

}  // namespace
}  // namespace c2dropout
