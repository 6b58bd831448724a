// The elementwise kernels of a net's layers. Each thread has one element: of a cell, one unit of one sequence.
#pragma once

#include "elements.cuh"

#define C2D_INLINE __device__ __forceinline__
#include "cells.h"
#include "momentum.h"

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
