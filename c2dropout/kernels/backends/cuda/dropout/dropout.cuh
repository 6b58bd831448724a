// Dropout over contiguous elements, where y may be x.
//
// A warp works in rounds of 256 elements. In each round a lane owns one byte of the mask, which is one Philox block.
// Neighbouring lanes move neighbouring vectors, so a lane gets the bits for its vector from their owner by a shuffle.
#pragma once

#include "job.cuh"

#ifndef C2D_SPARE
#define C2D_SPARE 0
#endif

constexpr u32 kRound = 8 * kWarp;

// The bits for the elements at `position` and up within a round.
template <int kWidth>
__device__ __forceinline__ u32 bits_at(u32 own_byte, u32 position) {
  return kWidth == 8 ? own_byte : __shfl_sync(kAllLanes, own_byte, position / 8) >> position % 8;
}

// kWidth elements make a vector, which x and y are aligned to.
template <typename T, int kWidth, int kRounds, Mask kMask, bool kIndirect, bool kShifted>
__device__ __forceinline__ void dropout(const Job& job) {
  using Wide = Vector<T, kWidth>;
  using Single = Vector<T, 1>;
  constexpr int kLoads = 8 / kWidth;
  constexpr u32 kSpan = kRounds * kRound - C2D_SPARE;
  const u32 lane = threadIdx.x % kWarp;
  const auto is_own = [=](int i, u32 width) {
    return (i + 1) * kWarp * width <= kSpan || (i * kWarp + lane) * width < kSpan;
  };
  const u64 first = (u64(blockIdx.x) * (blockDim.x / kWarp) + threadIdx.x / kWarp) * kSpan;

  if (first + kSpan <= job.size) {
    const Wide* x = static_cast<const Wide*>(job.x) + first / kWidth + lane;
    Wide* y = static_cast<Wide*>(job.y) + first / kWidth + lane;
    // Every load is in flight before the first mask is drawn.
    Wide values[kRounds * kLoads];
    u32 bytes[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds * kLoads; ++i) {
      if (is_own(i, kWidth)) values[i] = x[i * kWarp];
    }
#if C2D_SPARE
    job.runs.draw_together(stream_of<kIndirect>(job), job.start, first, lane, bytes);
#pragma unroll
    for (int i = 0; i < kRounds && kMask == Mask::kDrawAndSave; ++i) {
      if (is_own(i, 8)) job.bits[first / 8 + i * kWarp + lane] = bytes[i];
    }
#else
#pragma unroll
    for (int i = 0; i < kRounds; ++i) bytes[i] = mask_byte<kMask, kIndirect>(job, first / 8 + i * kWarp + lane, 0xFF);
#endif
#pragma unroll
    for (int i = 0; i < kRounds * kLoads; ++i) {
      const u32 bits = bits_at<kWidth>(bytes[i / kLoads], (i % kLoads * kWarp + lane) * kWidth);
      if (is_own(i, kWidth)) y[i * kWarp] = masked<kShifted>(job, values[i], Bits{bits});
    }
    return;
  }

  // At most one warp has a ragged end.
#pragma unroll 1
  for (u64 round = first; round < job.size; round += kRound) {
    const u64 own = round + 8 * lane;
    const u32 own_byte = mask_byte<kMask, kIndirect>(job, own / 8, valid_bits(own, job.size));
#pragma unroll 1
    for (u32 position = lane; position < kRound; position += kWarp) {
      const u32 bits = bits_at<1>(own_byte, position);
      const u64 i = round + position;
      if (i >= job.size) continue;
      static_cast<Single*>(job.y)[i] = masked<kShifted>(job, static_cast<const Single*>(job.x)[i], Bits{bits});
    }
  }
}

// Only packs the mask.
template <int kRounds, bool kIndirect>
__device__ __forceinline__ void draw_mask(const Job& job) {
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const u64 byte = (u64(blockIdx.x) * kRounds + i) * blockDim.x + threadIdx.x;
    if (8 * byte < job.size) mask_byte<Mask::kDrawAndSave, kIndirect>(job, byte, valid_bits(8 * byte, job.size));
  }
}
