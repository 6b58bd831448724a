// A float32 product of a few rows with a matrix that is in the L2 cache: result = left * right.
//
// A warp holds a tile of 4 rows and 8 columns, and its lanes run along the depth, so every load is coalesced. A block's
// warps share those columns. They take kTiles tiles of rows, and divide the depth kShares ways.
#pragma once

#include "jobs.h"

struct Product {
  const float* left;
  const float* panels;  // The right factor: for each 8 columns, a contiguous depth x 8.
  float* result;
  int left_down, result_down;  // From row to row, in elements.
  int rows, depth, columns;
};

template <int kTiles, int kShares, int kRounds>
__device__ __forceinline__ void product(const Product& job) {
  constexpr int kRows = 4, kColumns = 8;
  const int lane = threadIdx.x % 32, tile = threadIdx.x / 32 % kTiles, share = threadIdx.x / 32 / kTiles;
  const int row = tile * kRows, column = blockIdx.x * kColumns;

  const float* left[kRows];  // Past the edge the last row is done again, and not stored.
#pragma unroll
  for (int r = 0; r < kRows; ++r) left[r] = job.left + i64(min(row + r, job.rows - 1)) * job.left_down;
  const float4* const panel = reinterpret_cast<const float4*>(job.panels + i64(column) * job.depth);

  float sums[kRows * kColumns] = {};
  for (int first = share * 32 + lane; first < job.depth; first += kRounds * kShares * 32) {
    // The time goes in waiting for memory, so the loads of several rounds start together.
    float a[kRounds][kRows];
    float4 b[kRounds][2];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int k = first + round * kShares * 32;
      const bool inside = k < job.depth;
#pragma unroll
      for (int r = 0; r < kRows; ++r) a[round][r] = inside ? __ldg(left[r] + k) : 0.f;
#pragma unroll
      for (int half = 0; half < 2; ++half) b[round][half] = inside ? __ldg(panel + 2 * k + half) : float4{};
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        const float4 four = b[round][i / 4 % 2];
        const float right[] = {four.x, four.y, four.z, four.w};
        sums[i] = fmaf(a[round][i / kColumns], right[i % 4], sums[i]);
      }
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
