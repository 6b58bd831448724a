// Dropout with a bias, an activation and a residual, each optional, over contiguous elements.
//
// Forward:  y = activation(x + bias) * factor + residual, where x is an In and the rest are Outs.
// Backward: y = x * factor * slope(input + bias), where y and the input are Ins, and the rest are Outs.
//
// Thread t takes octets t, t + stride, t + 2 stride and so on. Eight strides are a whole number of the bias's widths,
// so a thread stays in its columns: it loads its bias once, and sums the bias's gradient in a fixed order.
#pragma once

#include "octets.cuh"

#define C2D_INLINE __device__ __forceinline__

C2D_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
C2D_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
C2D_INLINE float magnitude(float x) { return fabsf(x); }
C2D_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
C2D_INLINE float positive_part(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(x) : "f"(x));
  return x;
#else
  return x <= 0 ? 0 : x;
#endif
}
C2D_INLINE double positive_part(double x) { return x <= 0 ? 0 : x; }
C2D_INLINE double power_of_two(double x) { return exp2(x); }
C2D_INLINE double reciprocal(double x) { return 1 / x; }
C2D_INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
C2D_INLINE double complementary_error(double x) { return erfc(x); }
template <typename V>
C2D_INLINE constexpr V constant(double value) {
  return V(value);
}

#include "activations.h"

// kVectors needs an aligned bias whose width is a multiple of 8.
enum class Bias { kNone, kVectors, kElements };

struct FusedJob {
  Masking masking;
  const void* second;  // The residual, or in the backward pass the input.
  const void* bias;
  u8* saved_bits;  // Receives the mask, less the elements that ReLU zeroes.
  void* sums;      // Eight Reals for each thread: its part of the bias's gradient.
  u64 width;
  u64 stride;
};

template <bool kFirst, typename First, typename Second>
struct Either {
  using Type = First;
};
template <typename First, typename Second>
struct Either<false, First, Second> {
  using Type = Second;
};

template <typename T, Bias kBias>
C2D_INLINE Octet<T> load_bias(const FusedJob& all, u64 thread) {
  // Dividing 64-bit numbers takes several times as long.
  const bool narrow = (thread | all.width) >> 32 == 0;
  if (kBias == Bias::kVectors) {
    const u64 octet = narrow ? u32(thread) % (u32(all.width) / 8) : thread % (all.width / 8);
    return load_octet<T, true>(all.bias, 8 * octet, 8);
  }
  Octet<T> octet{};
  u64 column = kBias == Bias::kNone ? 0 : 8 * thread % all.width;
#pragma unroll
  for (int i = 0; i < 8 && kBias != Bias::kNone; ++i) {
    octet.at[i] = static_cast<const T*>(all.bias)[column];
    column = column + 1 < all.width ? column + 1 : 0;
  }
  return octet;
}

// Bit i says whether values[i] is 0 or less. The subtraction sets the sign bit just then, and never for a NaN, and
// gathering sign bits takes half the instructions that comparing would.
C2D_INLINE u32 zeroed_by_relu(const float (&values)[8]) {
  u32 bits = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) bits = __funnelshift_l(__float_as_uint(values[i] - 0x1p-149f), bits, 1);
  return bits;
}

C2D_INLINE u32 zeroed_by_relu(const double (&values)[8]) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) bits |= u32(values[i] <= 0) << i;
  return bits;
}

// kKeeps says whether the forward pass saves bits, or the backward pass makes sums. kOctets are in flight at once.
template <typename In, typename Out, bool kBackward, Activation kActivation, Bias kBias, bool kSecond, Mask kMask,
          bool kKeeps, bool kIndirect, bool kAligned, int kOctets, int kThreads>
C2D_INLINE void fused(const FusedJob& all) {
  using R = Real<Out>;
  using Source = typename Either<kBackward, Out, In>::Type;
  using Target = typename Either<kBackward, In, Out>::Type;
  constexpr bool kSums = kBackward && kKeeps, kColumns = kSums || kBias != Bias::kNone;
  const Job job = start_masking<kIndirect>(all.masking);
  // With no columns to stay in, a block takes one stretch, whose addresses are cheaper.
  const u64 stride = kColumns ? all.stride : kThreads;
  const u64 thread = u64(blockIdx.x) * (kColumns ? kThreads : kOctets * kThreads) + threadIdx.x;
  if (kColumns && thread >= stride) return;
  const Octet<Out> stored_bias = load_bias<Out, kBias>(all, thread);
  R sums[8] = {};

  u64 next = thread;
  do {
    Octet<Source> sources[kOctets];
    Octet<Target> seconds[kOctets];
    u32 valid[kOctets], masks[kOctets];
#pragma unroll
    for (int k = 0; k < kOctets; ++k) {
      const u64 first = 8 * (next + k * stride);
      valid[k] = count_valid<kAligned>(first, job.size);
      sources[k] = load_octet<Source, kAligned>(job.x, first, valid[k]);
      if (kSecond) seconds[k] = load_octet<Target, kAligned>(all.second, first, valid[k]);
    }
#pragma unroll
    for (int k = 0; k < kOctets; ++k) masks[k] = mask_byte<kMask, false>(job, next + k * stride, valid[k]);
#pragma unroll
    for (int k = 0; k < kOctets; ++k, next += stride) {
      R values[8], second[8], bias[8];
      widen_octet(sources[k], values);
      if (kSecond) widen_octet(seconds[k], second);
      if (kBias != Bias::kNone) widen_octet(stored_bias, bias);
#pragma unroll
      for (int i = 0; i < 8 && kBias != Bias::kNone; ++i) (kBackward ? second : values)[i] += bias[i];
      if (kKeeps && !kBackward && valid[k]) {
        const u32 zeroed = kActivation == Activation::kRelu ? zeroed_by_relu(values) : 0;
        all.saved_bits[next] = masks[k] & ~zeroed & (kAligned ? 0xFF : (1u << valid[k]) - 1);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if constexpr (kBackward) {
          values[i] = masked_value<kMask>(job, values[i], masks[k], i);
          if (kActivation == Activation::kRelu && kMask != Mask::kAll && !(masks[k] >> i & 1)) values[i] = 0;
          if constexpr (kSecond) values[i] *= slope<kActivation, R>(second[i]);
          if (kSums && (kAligned ? 0 : i) < valid[k]) sums[i] += values[i];
        } else {
          values[i] = masked_value<kMask>(job, activate<kActivation, R>(values[i]), masks[k], i);
          if (kSecond) values[i] += second[i];
        }
      }
      store_octet<kAligned>(job.y, 8 * next, valid[k], narrow_octet<Target>(values));
    }
    // Without sums to make, there are so many threads that once is enough.
  } while (kSums && 8 * next < job.size);
  if (kSums) store_octet<true>(all.sums, 8 * thread, 8, narrow_octet<R>(sums));
}
