// A float32 product of a few rows with a matrix that is in the L2 cache: result = left * right^T.
//
// A warp holds a tile of 4 rows and 8 columns, and its lanes run along the depth, so every load is coalesced. A block's
// warps share those columns. They take kTiles tiles of rows, and divide the depth kShares ways.
#pragma once

#include "jobs.h"

struct Product {
  const float* left;
  const float* right;  // Contiguous, with a row for each of the result's columns.
  float* result;
  int left_down, result_down;  // From row to row, in elements.
  int rows, depth, columns;
};

template <int kTiles, int kShares>
__device__ __forceinline__ void product(const Product& job) {
  constexpr int kRows = 4, kColumns = 8;
  const int lane = threadIdx.x % 32, tile = threadIdx.x / 32 % kTiles, share = threadIdx.x / 32 / kTiles;
  const int across = (job.columns + kColumns - 1) / kColumns;
  const int row = (blockIdx.x / across * kTiles + tile) * kRows, column = blockIdx.x % across * kColumns;

  // Past an edge the last row or column is done again, and not stored.
  const float *left[kRows], *right[kColumns];
#pragma unroll
  for (int r = 0; r < kRows; ++r) left[r] = job.left + i64(min(row + r, job.rows - 1)) * job.left_down;
#pragma unroll
  for (int c = 0; c < kColumns; ++c) right[c] = job.right + i64(min(column + c, job.columns - 1)) * job.depth;

  float sums[kRows * kColumns] = {};
#pragma unroll 4
  for (int k = share * 32 + lane; k < job.depth; k += kShares * 32) {
    float a[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) a[r] = __ldg(left[r] + k);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const float b = __ldg(right[c] + k);
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r * kColumns + c] = fmaf(a[r], b, sums[r * kColumns + c]);
    }
  }

  // Each exchange halves the sums that a lane looks after, until lane i has the whole of sum i.
#pragma unroll
  for (int half = 16; half; half /= 2) {
    const bool upper = lane & half;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i >= half) continue;
      const float kept = upper ? sums[i + half] : sums[i], sent = upper ? sums[i] : sums[i + half];
      sums[i] = kept + __shfl_xor_sync(~0u, sent, half);
    }
  }
  float total = sums[0];
  if constexpr (kShares > 1) {
    __shared__ float parts[kShares][kTiles][32];
    parts[share][tile][lane] = total;
    __syncthreads();
    if (share) return;
    for (int other = 1; other < kShares; ++other) total += parts[other][tile][lane];
  }
  const int r = row + lane / kColumns, c = column + lane % kColumns;
  if (r < job.rows && c < job.columns) job.result[i64(r) * job.result_down + c] = total;
}
