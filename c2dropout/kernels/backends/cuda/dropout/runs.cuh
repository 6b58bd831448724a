// The masks of a shard, whose elements lie in the stream in runs with gaps between them. See shards.py.
//
// masking.py defines these macros in front of a kernel. Without them the kernel has no trace of this header.
//   C2D_GAPS    The number of gaps.
//   C2D_INDEX   u32 if the shard has few enough elements, or else u64.
//   C2D_RAGGED  Whether some run starts inside a Philox block. If none does, gaps count blocks and not elements.
//   C2D_SPARE   If not 0, the warps of dropout.cuh draw together, and each takes so many elements fewer than usual.
//               That is for ragged runs of 512 elements or more.
#pragma once

#include "stream.cuh"

using Position = C2D_INDEX;

struct Gap {
  u64 period, length;
  u32 magic, shift;

  __device__ __forceinline__ u32 before(u32 i) const { return quotient(i, magic, shift); }
  __device__ __forceinline__ u64 before(u64 i) const { return i / period; }
};

struct Runs {
  Gap gaps[C2D_GAPS];

  // How far into the stream position i lies, from the start.
  __device__ __forceinline__ u64 distance(Position i) const {
    u64 sum = i;
#pragma unroll
    for (int k = 0; k < C2D_GAPS; ++k) sum += gaps[k].before(i) * gaps[k].length;
    return sum;
  }

  // The elements from i to the end of its run, or `most` if that is fewer.
  __device__ __forceinline__ u32 rest(Position i, u32 most) const {
    return min(Position((gaps[0].before(i) + 1) * Position(gaps[0].period) - i), Position(most));
  }

  // The mask of elements 8 * byte and up.
  __device__ __forceinline__ u32 draw(const Stream& stream, u64 start, Position byte) const {
    if (!C2D_RAGGED) return draw_blocks(stream, start / 8 + distance(byte));
    u32 bits = 0;
#pragma unroll 1
    for (u32 done = 0, count; done < 8; done += count) {
      const u64 index = start + distance(8 * byte + done);
      const u32 skipped = index % 8;
      count = rest(8 * byte + done, 8 - max(done, skipped));
      bits |= (draw_blocks(stream, index / 8) >> skipped & (1u << count) - 1) << done;
    }
    return bits;
  }

  // The same for a whole warp, where lane n gets bytes n, n + 32 and so on from element `first`. Those elements lie in
  // two runs at most. The first lanes draw the blocks of one and the rest those of the other, and each lane then cuts
  // its bits from its neighbours'. Blocks that are only partly used take up the spare lanes.
  template <int kRounds>
  __device__ __forceinline__ void draw_together(const Stream& stream, u64 start, Position first, u32 lane,
                                                u32 (&bytes)[kRounds]) const {
    static_assert(kRounds <= 2 && C2D_SPARE == 32);
    constexpr u32 kOwn = 8 * kRounds, kNeighbours = kRounds == 1 ? 3 : 2;  // Enough for the largest back_shift.
    const u32 in_front = rest(first, kOwn * kWarp - C2D_SPARE);
    const u64 front = start + distance(first), back = start + distance(first + in_front);
    const u32 front_shift = front % 8, front_lanes = (front_shift + in_front + kOwn - 1) / kOwn;
    const u32 back_shift = kOwn * front_lanes + back % 8 - in_front;
    const u64 block =
        (lane < front_lanes ? front : back) / 8 + (lane < front_lanes ? lane : lane - front_lanes) * kRounds;
    const u32 own = draw_blocks<kRounds>(stream, block);
    u64 window = own;
#pragma unroll
    for (u32 k = 1; k <= kNeighbours; ++k) window |= u64(__shfl_down_sync(kAllLanes, own, k)) << k * kOwn;
    const u32 from_back = 0xFFFFFFFFu << min(max(int(in_front - kOwn * lane), 0), int(kOwn));
    const u32 bits = (u32(window >> front_shift) & ~from_back) | (u32(window >> back_shift % 32) & from_back);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      bytes[i] = (kRounds == 1 ? bits : __shfl_sync(kAllLanes, bits, (i * kWarp + lane) / 2) >> lane % 2 * 8) & 0xFF;
    }
  }
};
