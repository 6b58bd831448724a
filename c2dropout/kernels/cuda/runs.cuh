// The masks of a shard, whose elements lie in the stream in runs with gaps between them. See shards.py.
//
// runs.py defines these macros in front of a kernel. Without them the kernel has no trace of this header.
//   C2D_LEAPS   The number of leaps.
//   C2D_INDEX   u32 if the shard has few enough elements, or else u64.
//   C2D_RAGGED  Whether some run starts inside a Philox block. If none does, leaps count blocks and not elements.
//   C2D_LONG    Whether the runs are ragged, and of 512 elements or more.
//   C2D_SPARE   So many elements fewer than usual go to each warp of dropout.cuh.
#pragma once

#include "stream.cuh"

using Position = C2D_INDEX;

struct Leap {
  u64 period, gap;
  u32 magic, shift;

  __device__ __forceinline__ u32 before(u32 i) const { return quotient(i, magic, shift); }
  __device__ __forceinline__ u64 before(u64 i) const { return i / period; }
};

struct Runs {
  Leap leaps[C2D_LEAPS];

  // How far into the stream position i lies, from the start.
  __device__ __forceinline__ u64 distance(Position i) const {
    u64 sum = i;
#pragma unroll
    for (int k = 0; k < C2D_LEAPS; ++k) sum += leaps[k].before(i) * leaps[k].gap;
    return sum;
  }

  // The elements from i to the end of its run, or `most` if that is fewer.
  __device__ __forceinline__ u32 rest(Position i, u32 most) const {
    return min(Position((leaps[0].before(i) + 1) * Position(leaps[0].period) - i), Position(most));
  }

  // The mask of elements 8 * byte and up.
  __device__ __forceinline__ u32 draw(const Stream& stream, u64 start, Position byte) const {
    if (!C2D_RAGGED) return draw_block(stream, start / 8 + distance(byte));
    u32 bits = 0;
#pragma unroll 1
    for (u32 done = 0, count; done < 8; done += count) {
      const u64 index = start + distance(8 * byte + done);
      const u32 skipped = index % 8;
      count = rest(8 * byte + done, 8 - max(done, skipped));
      bits |= (draw_block(stream, index / 8) >> skipped & (1u << count) - 1) << done;
    }
    return bits;
  }

  // The same for a whole warp, where lane n gets bytes n, n + 32 and so on from element `first`. Those elements lie in
  // two runs at most. The warp draws the blocks of one and then of the other, and each lane cuts its bytes from four
  // neighbouring blocks. That takes up to three blocks more than an aligned shard: spare lanes, or else another round.
  template <int kRounds>
  __device__ __forceinline__ void draw_together(const Stream& stream, u64 start, Position first, u32 lane,
                                                u32 (&bytes)[kRounds]) const {
    static_assert(kRounds <= 2);
    const u32 in_front = rest(first, 8 * kWarp * kRounds - C2D_SPARE);
    const u64 front = start + distance(first), back = start + distance(first + in_front);
    const u32 front_shift = front % 8, front_blocks = (front_shift + in_front + 7) / 8;
    const u32 back_shift = 8 * front_blocks + back % 8 - in_front;
    u32 drawn[4] = {};
#pragma unroll
    for (int i = 0; i < kRounds + !C2D_SPARE; ++i) {
      const u32 n = i * kWarp + lane;
      drawn[0] |= draw_block(stream, (n < front_blocks ? front / 8 : back / 8 - front_blocks) + n) << 8 * i;
    }
#pragma unroll
    for (int k = 1; k < 4; ++k) drawn[k] = __shfl_sync(kAllLanes, drawn[0], lane + k) >> (lane + k) / kWarp * 8;
    const u32 low = __byte_perm(drawn[0], drawn[1], 0x5140), high = __byte_perm(drawn[2], drawn[3], 0x5140);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const u32 window = __byte_perm(low, high, i ? 0x7632 : 0x5410);
      const u32 from_back = 0xFFFFFFFFu << min(max(int(in_front - 8 * (i * kWarp + lane)), 0), 8);
      bytes[i] = ((window >> front_shift & ~from_back) | (window >> back_shift & from_back)) & 0xFF;
    }
  }
};
