// Element types, and vectors of a few adjacent elements.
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

template <typename T>
__device__ __forceinline__ Real<T> get(const void* from, u64 i) {
  return widen(static_cast<const T*>(from)[i]);
}

template <typename T>
__device__ __forceinline__ void put(void* to, u64 i, Real<T> value) {
  narrow(value, static_cast<T*>(to)[i]);
}

// What one load or store moves.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

template <typename T, int kCount>
__device__ __forceinline__ void unpack(const Vector<T, kCount>& x, Real<T> (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = widen(x.at[i]);
}

template <typename T, int kCount>
__device__ __forceinline__ void pack(const Real<T> (&values)[kCount], Vector<T, kCount>& y) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) narrow(values[i], y.at[i]);
}

// 16-bit types stay in pairs, as they are in registers. One instruction then rounds both.
#if __CUDA_ARCH__ >= 800
template <>
struct alignas(16) Vector<BFloat, 8> {
  u32 pairs[4];
};

__device__ __forceinline__ void unpack(const Vector<BFloat, 8>& x, float (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = __uint_as_float(x.pairs[i] << 16);
    values[2 * i + 1] = __uint_as_float(x.pairs[i] & 0xFFFF0000u);
  }
}

__device__ __forceinline__ void pack(const float (&values)[8], Vector<BFloat, 8>& y) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y.pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
  }
}

template <>
struct alignas(16) Vector<Half, 8> {
  u32 pairs[4];
};

__device__ __forceinline__ void unpack(const Vector<Half, 8>& x, float (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(values[2 * i]), "=f"(values[2 * i + 1])
        : "r"(x.pairs[i]));
  }
}

__device__ __forceinline__ void pack(const float (&values)[8], Vector<Half, 8>& y) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y.pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
  }
}
#endif

// The vector of kCount elements `stride` apart.
template <int kCount, typename T, typename Index>
__device__ __forceinline__ Vector<T, kCount> gather(const T* x, Index stride) {
  union {
    Vector<T, kCount> whole;
    T at[kCount];
  } made;
#pragma unroll
  for (int i = 0; i < kCount; ++i) made.at[i] = x[i * stride];
  return made.whole;
}
