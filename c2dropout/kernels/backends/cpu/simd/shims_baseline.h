// The shims in plain C++, for any processor. This file also states what each shim must do.
#pragma once

#include "scalar.h"

namespace c2dropout {
namespace {

// One 32-bit word of each of kLanes Philox blocks. It needs multiply() and xor3().
using Words = uint32_t;
constexpr int kLanes = 1;
// How many independent Words go through the rounds together, to hide the multiplier's latency.
constexpr int kInterleave = 2;

C2D_INLINE Words splat(uint32_t value) { return value; }

// The numbers first to first + kLanes - 1, in whatever lane order Comparer expects.
C2D_INLINE Words count_from(uint32_t first) { return first; }

class Comparer {
 public:
  explicit Comparer(uint16_t limit) : limit_(limit) {}

  // One bit for each of the 8 * kLanes half words, in stream order: whether it is at least the limit.
  C2D_INLINE uint64_t at_least(const Words (&block)[4]) {
    uint64_t bits = 0;
    for (int i = 0; i < 8; ++i) {
      bits |= uint64_t{half_of(block, i) >= limit_} << i;
      tied_ |= half_of(block, i) == limit_;
    }
    return bits;
  }

  // Whether any half word so far has equalled the limit.
  C2D_INLINE bool tied() const { return tied_; }

 private:
  uint32_t limit_;
  bool tied_ = false;
};

// A register of floats, and its loads and stores at any alignment. A store rounds to nearest.
typedef float Floats __attribute__((vector_size(16)));

template <typename T>
C2D_INLINE Floats load(const T* x) {
  return Floats{widen(x[0]), widen(x[1]), widen(x[2]), widen(x[3])};
}

template <typename T>
C2D_INLINE void store(T* y, Floats values) {
  for (int i = 0; i < 4; ++i) narrow(values[i], y + i);
}

// a * b + c, rounded once or twice.
C2D_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// Bit i says whether lane i is positive or a NaN.
C2D_INLINE uint32_t above_zero(Floats values) {
  uint32_t bits = 0;
  for (int i = 0; i < 4; ++i) bits |= uint32_t{!(values[i] <= 0)} << i;
  return bits;
}

// y = x * (bit ? scale : 0) for 16 elements, at any alignment.
template <typename T>
C2D_INLINE void scale16(const T* x, T* y, uint16_t bits, Real<T> scale) {
  for (int i = 0; i < 16; ++i) scale_one(x + i, y + i, bits >> i & 1, scale);
}

}  // namespace
}  // namespace c2dropout
