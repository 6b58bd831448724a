// Dropout over any layout, in the order of the output's memory. layout.py explains the axes.
//
// A thread works on pieces that are one vector wide. Neighbouring threads take neighbouring pieces in `along`.
#pragma once

#include "job.cuh"

// A size, three strides in elements, and what `quotient` needs to divide by the size.
template <typename Index>
struct Axis {
  Index size, x, y, mask, magic, shift;
};

// Index is u32 if every offset and count is under 2^31.
template <typename Index, int kRank>
struct StridedJob {
  Job job;
  Index pieces;
  Index height;  // Of a piece, in `across`. A multiple of 8.
  Axis<Index> along, across;
  Axis<Index> steps[kRank];
};

__device__ __forceinline__ u32 divide(u32 n, const Axis<u32>& by) { return quotient(n, by.magic, by.shift); }
__device__ __forceinline__ u64 divide(u64 n, const Axis<u64>& by) { return n / by.size; }

// Where a piece starts, and which step that is in the second axis.
template <typename Index>
struct Place {
  Index x, y, mask, second;
};

template <typename Index, int kRank>
__device__ __forceinline__ Place<Index> locate(const StridedJob<Index, kRank>& all, Index piece) {
  Place<Index> at{};
#pragma unroll
  for (int i = 0; i < kRank; ++i) {
    const Axis<Index>& step = all.steps[i];
    const Index rest = i + 1 < kRank ? divide(piece, step) : 0, count = piece - rest * step.size;
    at.x += count * step.x, at.y += count * step.y, at.mask += count * step.mask;
    if (i == 1) at.second = count;
    piece = rest;
  }
  return at;
}

template <typename T, int kWidth, bool kGathered, typename Index>
__device__ __forceinline__ Vector<T, kWidth> load(const Job& job, Index offset, Index stride) {
  const T* x = static_cast<const T*>(job.x) + offset;
  return kGathered ? gather<kWidth>(x, stride) : *reinterpret_cast<const Vector<T, kWidth>*>(x);
}

template <typename T, int kWidth, typename Index>
__device__ __forceinline__ void store(const Job& job, Index offset, const Vector<T, kWidth>& values) {
  *reinterpret_cast<Vector<T, kWidth>*>(static_cast<T*>(job.y) + offset) = values;
}

// For a mask that runs along a vector, within one byte, or that with kShared has one bit for all of it.
template <typename T, int kWidth, bool kGathered, Mask kMask, bool kIndirect, bool kShifted, int kPieces, bool kShared,
          typename Index, int kRank>
__device__ __forceinline__ void dropout_along(const StridedJob<Index, kRank>& all) {
  const Index first = Index(blockIdx.x) * (kPieces * blockDim.x) + threadIdx.x;
  Place<Index> places[kPieces];
  Vector<T, kWidth> values[kPieces];
  u32 bits[kPieces];
  // A piece past the end repeats the last one's loads, so that all can be in flight with no branch between them.
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    places[i] = locate(all, min(Index(first + i * blockDim.x), Index(all.pieces - 1)));
    values[i] = load<T, kWidth, kGathered>(all.job, places[i].x, all.along.x);
  }
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    bits[i] = mask_byte<kMask, kIndirect>(all.job, places[i].mask / 8, 0xFF) >> places[i].mask % 8;
  }
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const auto kept = [&](int element) { return bool(bits[i] >> (kShared ? 0 : element) & 1); };
    if (first + i * blockDim.x < all.pieces) store(all.job, places[i].y, masked<kShifted>(all.job, values[i], kept));
  }
}

// For a mask that runs across the vectors, as in a transposed tensor. A thread takes eight rows at a time, so that
// each of its columns uses a whole Philox block, and no bits pass between threads. Unless kWholeBytes, a column may
// start inside a block: it then draws one block ahead, and its piece is higher to make up for that.
template <typename T, int kWidth, bool kGathered, Mask kMask, bool kIndirect, bool kShifted, bool kWholeBytes,
          typename Index, int kRank>
__device__ __forceinline__ void dropout_across(const StridedJob<Index, kRank>& all) {
  const Index piece = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (piece >= all.pieces) return;
  const Place<Index> at = locate(all, piece);
  const Index height = kWholeBytes ? 8 : min(all.height, Index(all.across.size - at.second * all.height));
  const auto byte_for = [&](Index index) {
    return mask_byte<kMask, kIndirect>(all.job, index / 8, kWholeBytes || index / 8 * 8 < all.job.size);
  };

  u32 ahead[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) ahead[i] = kWholeBytes ? 0 : byte_for(at.mask + i * all.along.mask);
#pragma unroll 1
  for (Index top = 0; top < height; top += 8) {
    Vector<T, kWidth> values[8];
    u32 columns[kWidth];
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const Index offset = at.x + (top + row) * all.across.x;
      if (top + row < height) values[row] = load<T, kWidth, kGathered>(all.job, offset, all.along.x);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Index index = at.mask + i * all.along.mask + top;
      const u32 byte = byte_for(kWholeBytes ? index : index + 8);
      columns[i] = kWholeBytes ? byte : (ahead[i] | byte << 8) >> index % 8;
      ahead[i] = byte;
    }
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const auto kept = [&](int element) { return bool(columns[element] >> row & 1); };
      const Index offset = at.y + (top + row) * all.across.y;
      if (top + row < height) store(all.job, offset, masked<kShifted>(all.job, values[row], kept));
    }
  }
}
