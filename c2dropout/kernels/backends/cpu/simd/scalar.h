// Element types, and one-lane forms of the shims. These serve tails and ties on every instruction set.
//
// All that a kernel includes has internal linkage, and uses no templates of the standard library. Otherwise the
// linker could keep the AVX-512 copy of an inline function and call it on a processor that lacks AVX-512.
#pragma once

#include <cstdint>
#include <cstring>

#define C2D_INLINE inline __attribute__((always_inline))

namespace c2dropout {
namespace {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <typename To, typename From>
C2D_INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

C2D_INLINE int64_t at_most(int64_t value, int64_t limit) { return value < limit ? value : limit; }

C2D_INLINE float widen(float value) { return value; }
C2D_INLINE double widen(double value) { return value; }
C2D_INLINE float widen(BFloat value) { return reinterpret<float>(uint32_t{value.bits} << 16); }
C2D_INLINE float widen(Half value) {
  const uint32_t rest = value.bits & 0x7FFF;
  const float magnitude = rest >= 0x7C00   ? reinterpret<float>(rest << 13 | 0x7F800000)
                          : rest >= 0x0400 ? reinterpret<float>((rest << 13) + ((127 - 15) << 23))
                                           : static_cast<float>(rest) * 0x1p-24f;
  return value.bits & 0x8000 ? -magnitude : magnitude;
}

// Drops the low `count` bits, rounding to nearest and ties to even.
C2D_INLINE uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

C2D_INLINE void narrow(float value, float* to) { *to = value; }
C2D_INLINE void narrow(double value, double* to) { *to = value; }
// A NaN here came from a bfloat16 or from the processor. Its low 16 bits are zero, so rounding leaves it a NaN.
C2D_INLINE void narrow(float value, BFloat* to) { to->bits = round_off(reinterpret<uint32_t>(value), 16); }
C2D_INLINE void narrow(float value, Half* to) {
  const uint32_t bits = reinterpret<uint32_t>(value), rest = bits & 0x7FFFFFFF;
  uint32_t magnitude;
  if (rest >= (127 + 16) << 23) {
    magnitude = rest > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (rest >= (127 - 14) << 23) {
    magnitude = round_off(rest - ((127 - 15) << 23), 13);
  } else {
    // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    magnitude = reinterpret<uint32_t>(reinterpret<float>(rest) + 0.5f) - reinterpret<uint32_t>(0.5f);
  }
  to->bits = (bits >> 16 & 0x8000) | magnitude;
}

// The type that arithmetic on T is done in.
template <typename T>
using Real = decltype(widen(T{}));

template <typename T>
C2D_INLINE void scale_one(const T* x, T* y, bool kept, Real<T> scale) {
  const Real<T> factors[2] = {0, scale};
  narrow(widen(*x) * factors[kept], y);
}

C2D_INLINE void multiply(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
  const uint64_t product = uint64_t{a} * b;
  high = product >> 32;
  low = static_cast<uint32_t>(product);
}
C2D_INLINE uint32_t xor3(uint32_t a, uint32_t b, uint32_t c) { return a ^ b ^ c; }

// The 16 bits of a Philox block that belong to one of its eight elements.
C2D_INLINE uint32_t half_of(const uint32_t (&block)[4], int element) {
  return block[element / 2] >> (element % 2 * 16) & 0xFFFF;
}

}  // namespace
}  // namespace c2dropout
