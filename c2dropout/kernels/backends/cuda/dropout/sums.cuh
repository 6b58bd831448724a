// Finishes the gradient of a bias or a weight from its parts. A block takes kColumns columns.
#pragma once

#include "elements.cuh"

template <typename T, int kColumns, int kThreads>
__device__ __forceinline__ void column_sums(const SumJob& job) {
  constexpr int kRows = kThreads / kColumns;
  const u64 column = u64(blockIdx.x) * kColumns + threadIdx.x % kColumns;
  const Real<T>* parts = static_cast<const Real<T>*>(job.parts);
  Real<T> sum = 0;
  if (column < job.width) {
#pragma unroll 8
    for (u64 i = threadIdx.x / kColumns * job.width + column; i < job.size; i += kRows * job.width) sum += parts[i];
  }
  __shared__ Real<T> sums[kThreads];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kColumns || column >= job.width) return;
#pragma unroll
  for (int row = 1; row < kRows; ++row) sum += sums[row * kColumns + threadIdx.x];
  column < job.split ? put<T>(job.first, column, sum) : put<T>(job.second, column - job.split, sum);
}
