// The kernels of a net's layers, other than products.
#pragma once

#include "elements.cuh"

#define C2D_INLINE __device__ __forceinline__
#include "cells.h"
#include "elementwise.h"

template <typename T>
struct OneLane {
  using R = Real<T>;
  using V = R;
  C2D_INLINE V load(const T* from) const { return get<T>(from, index); }
  C2D_INLINE void store(T* to, V value) const { put<T>(to, index, value); }
  static C2D_INLINE V logistic(V value) { return 1 / (1 + exp(-value)); }
  static C2D_INLINE V squash(V value) { return tanh(value); }
  u64 index;
};

// A thread has one unit of one sequence.
template <typename T, int kKind, bool kBackward>
C2D_INLINE void recurrent_cell(const Cell<T>& cell) {
  const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= cell.size) return;
  const u64 row = i / cell.width;
  const OneLane<T> lanes{i - row * cell.width};
  const CellStep<CellKind(kKind), T, OneLane<T>> step(cell, row, lanes);
  if constexpr (kBackward) {
    step.backward();
  } else {
    step.forward();
  }
}

template <typename T>
C2D_INLINE void momentum(const Momentum<T>& job) {
  const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < job.size) update_with_momentum(job, OneLane<T>{i});
}

// A thread has kCount elements, a block's width apart, and loads them all first.
template <int kFunction, int kCount>
C2D_INLINE void elementwise(const ElementwiseJob& job) {
  const i64 first = i64(blockIdx.x) * blockDim.x * kCount + threadIdx.x;
  float x[kCount], y[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const i64 i = first + k * blockDim.x;
    x[k] = i < job.size ? job.first[i] : 0.f, y[k] = i < job.size && job.second ? job.second[i] : 0.f;
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const i64 i = first + k * blockDim.x;
    if (i < job.size) job.result[i] = evaluate<Function(kFunction), OneLane<float>>(x[k], y[k]);
  }
}

template <typename Join>
C2D_INLINE float across_warp(float value, Join join) {
  for (int apart = 16; apart; apart /= 2) value = join(value, __shfl_xor_sync(~0u, value, apart));
  return value;
}

// There is one block, of 32 warps, so the loss is added up in a fixed order. A warp takes a row at a time.
C2D_INLINE void softmax_loss(const SoftmaxLossJob& job) {
  const auto add = [](float a, float b) { return a + b; };
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, columns = job.columns;
  float loss = 0;
  for (i64 row = warp; row < job.rows; row += 32) {
    const i64 label = label_of(job, row);
    if (label < 0) continue;
    const float* __restrict__ const input = job.input + row * columns;
    float* __restrict__ const result = job.result + row * columns;
    if (job.dloss) {
      const float factor = *job.dloss * float(job.factor);
      for (int k = lane; k < columns; k += 32) result[k] = (input[k] - (k == label)) * factor;
      continue;
    }
    float peak = input[0], total = 0;
    for (int k = lane; k < columns; k += 32) peak = fmaxf(peak, input[k]);
    peak = across_warp(peak, [](float a, float b) { return fmaxf(a, b); });
    for (int k = lane; k < columns; k += 32) total += expf(input[k] - peak);
    total = across_warp(total, add);
    for (int k = lane; k < columns; k += 32) result[k] = expf(input[k] - peak) / total;
    loss += logf(total) + (peak - input[label]);
  }
  if (job.dloss) return;
  __shared__ float losses[32];
  if (!lane) losses[warp] = loss;
  __syncthreads();
  loss = across_warp(losses[lane], add);
  if (!threadIdx.x) *job.loss = loss * float(job.factor);
}
