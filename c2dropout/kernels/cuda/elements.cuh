// Element types, and y = x * (kept ? scale : 0) on a few adjacent elements.
#pragma once

#include "stream.cuh"

struct Half {
  u16 bits;
};
struct BFloat {
  u16 bits;
};

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ float widen(BFloat value) { return __uint_as_float(u32(value.bits) << 16); }
__device__ __forceinline__ float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ __forceinline__ void narrow(float value, float& to) { to = value; }
__device__ __forceinline__ void narrow(double value, double& to) { to = value; }
__device__ __forceinline__ void narrow(float value, Half& to) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
}
__device__ __forceinline__ void narrow(float value, BFloat& to) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
  const u32 bits = __float_as_uint(value);
  to.bits = value != value ? 0x7FFFu : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
#endif
}

// The type that arithmetic on T is done in.
template <typename T>
using Real = decltype(widen(T{}));

// What one load or store moves.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

template <typename T, int kCount>
__device__ __forceinline__ Vector<T, kCount> scaled(Vector<T, kCount> x, u32 bits, Real<T> scale) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) narrow(widen(x.at[i]) * (bits >> i & 1 ? scale : Real<T>(0)), x.at[i]);
  return x;
}

// 16-bit types stay in pairs, as they are in registers. One instruction then rounds both.
#if __CUDA_ARCH__ >= 800
template <>
struct alignas(16) Vector<BFloat, 8> {
  u32 pairs[4];
};

__device__ __forceinline__ Vector<BFloat, 8> scaled(Vector<BFloat, 8> x, u32 bits, float scale) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float even = __uint_as_float(x.pairs[i] << 16) * (bits >> 2 * i & 1 ? scale : 0.f);
    const float odd = __uint_as_float(x.pairs[i] & 0xFFFF0000u) * (bits >> 2 * i & 2 ? scale : 0.f);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(x.pairs[i]) : "f"(odd), "f"(even));
  }
  return x;
}

template <>
struct alignas(16) Vector<Half, 8> {
  u32 pairs[4];
};

__device__ __forceinline__ Vector<Half, 8> scaled(Vector<Half, 8> x, u32 bits, float scale) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float even, odd;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(even), "=f"(odd)
        : "r"(x.pairs[i]));
    even *= bits >> 2 * i & 1 ? scale : 0.f;
    odd *= bits >> 2 * i & 2 ? scale : 0.f;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(x.pairs[i]) : "f"(odd), "f"(even));
  }
  return x;
}
#endif
