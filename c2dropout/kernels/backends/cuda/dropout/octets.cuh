// What the fused kernels share. A thread works on octets: eight adjacent elements, which take one byte of the mask.
#pragma once

#include "job.cuh"

// An octet as it lies in memory. Loading is apart from widening, so that several loads can be in flight at once.
template <typename T>
union Octet {
  static constexpr int kWidth = 16 / sizeof(T);
  Vector<T, kWidth> vectors[8 / kWidth];
  T at[8];
};

// How many of the eight elements from `first` on lie before `size`. With kAligned, it is all or none.
// This is a count, and not a set of bits like the mask, because ptxas 13.0 has confused the predicates of two such
// sets in one kernel, and stored an element only if it was kept.
template <bool kAligned>
__device__ __forceinline__ u32 count_valid(u64 first, u64 size) {
  return first >= size ? 0 : kAligned || size - first >= 8 ? 8 : u32(size - first);
}

// Elements `first` and up, of which `valid` exist. The others are zero.
template <typename T, bool kAligned>
__device__ __forceinline__ Octet<T> load_octet(const void* from, u64 first, u32 valid) {
  constexpr int kWidth = Octet<T>::kWidth;
  const T* x = static_cast<const T*>(from) + first;
  Octet<T> octet{};
#pragma unroll
  for (int i = 0; i < (kAligned ? 8 / kWidth : 8); ++i) {
    if (kAligned && valid) octet.vectors[i] = reinterpret_cast<const Vector<T, kWidth>*>(x)[i];
    if (!kAligned && i < valid) octet.at[i] = x[i];
  }
  return octet;
}

template <bool kAligned, typename T>
__device__ __forceinline__ void store_octet(void* to, u64 first, u32 valid, const Octet<T>& octet) {
  constexpr int kWidth = Octet<T>::kWidth;
  T* y = static_cast<T*>(to) + first;
#pragma unroll
  for (int i = 0; i < (kAligned ? 8 / kWidth : 8); ++i) {
    if (kAligned && valid) reinterpret_cast<Vector<T, kWidth>*>(y)[i] = octet.vectors[i];
    if (!kAligned && i < valid) y[i] = octet.at[i];
  }
}

template <typename T>
__device__ __forceinline__ void widen_octet(const Octet<T>& octet, Real<T> (&values)[8]) {
  constexpr int kWidth = Octet<T>::kWidth;
#pragma unroll
  for (int i = 0; i < 8 / kWidth; ++i) {
    Real<T> some[kWidth];
    unpack(octet.vectors[i], some);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) values[i * kWidth + j] = some[j];
  }
}

template <typename T>
__device__ __forceinline__ Octet<T> narrow_octet(const Real<T> (&values)[8]) {
  constexpr int kWidth = Octet<T>::kWidth;
  Octet<T> octet;
#pragma unroll
  for (int i = 0; i < 8 / kWidth; ++i) {
    Real<T> some[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) some[j] = values[i * kWidth + j];
    pack(some, octet.vectors[i]);
  }
  return octet;
}

// The job's x and y are the kernel's first input and first output.
struct Masking {
  Job job;
  // At most one is not null. It replaces the job's ratio, and only a kIndirect kernel looks.
  const float* ratio32;
  const double* ratio64;
  u64* saved_key;  // If not null, it receives the seed and the offset.
};

// The job with its key and its ratio filled in, so that it needs no kIndirect after this.
// A ratio out of range, which only a replayed CUDA graph can bring, gives NaNs.
template <bool kIndirect>
__device__ __forceinline__ Job start_masking(const Masking& masking) {
  Job job = masking.job;
  if (kIndirect && (masking.ratio32 || masking.ratio64)) {
    const double p = masking.ratio64 ? *masking.ratio64 : *masking.ratio32;
    const bool valid = p >= 0 && p <= 1;
    job.draw.threshold = valid ? u64(p * 0x1p32 + 0.5) : 0;
    job.draw.scale32 = job.draw.scale = !valid ? __uint_as_float(0x7FC00000) : p < 1 ? 1 / (1 - p) : 0;
  }
  const Stream stream = stream_of<kIndirect>(job);
  job.draw.seed = stream.seed, job.draw.counter = stream.counter;
  if (masking.saved_key && blockIdx.x == 0 && threadIdx.x == 0) {
    masking.saved_key[0] = stream.seed, masking.saved_key[1] = 4 * stream.counter;
  }
  return job;
}

template <Mask kMask, typename R>
__device__ __forceinline__ R masked_value(const Job& job, R value, u32 bits, int i) {
  return kMask == Mask::kAll ? value : value * (bits >> i & 1 ? rule_in(job, R()).scale : R(0));
}
