// The mask stream of docs/mask-stream.md. Like every header here, it needs none of CUDA's own.
#pragma once

#include "jobs.h"

constexpr u32 kWarp = 32, kAllLanes = 0xFFFFFFFFu;

// Divides a number under 2^31 by the one that `divisor` in variants.py was given.
__device__ __forceinline__ u32 quotient(u32 n, u32 magic, u32 shift) { return (n + __umulhi(n, magic)) >> shift; }

struct Stream {
  u64 seed;
  u64 counter;    // offset / 4
  u64 threshold;  // round(p * 2^32)
};

// Written in C++, the product comes with a needless addition.
__device__ __forceinline__ void multiply(u32 a, u32 b, u32& high, u32& low) {
  asm("{.reg .b64 p; mul.wide.u32 p, %2, %3; mov.b64 {%1, %0}, p;}" : "=r"(high), "=r"(low) : "r"(a), "r"(b));
}

__device__ __forceinline__ void philox(u64 seed, u64 counter, u64 block, u32 (&words)[4]) {
  words[0] = counter, words[1] = counter >> 32, words[2] = block, words[3] = block >> 32;
#pragma unroll
  for (u32 round = 0; round < 10; ++round) {
    u32 high0, low0, high2, low2;
    multiply(words[0], 0xD2511F53u, high0, low0);
    multiply(words[2], 0xCD9E8D57u, high2, low2);
    words[0] = high2 ^ words[1] ^ (u32(seed) + round * 0x9E3779B9u);
    words[2] = high0 ^ words[3] ^ (u32(seed >> 32) + round * 0xBB67AE85u);
    words[1] = low2;
    words[3] = low0;
  }
}

// The mask of one block's eight elements, from both halves of each draw.
__device__ __forceinline__ u32 draw_exactly(u64 seed, u64 counter, u64 threshold, u64 block) {
  u32 high[4], low[4], bits = 0;
  philox(seed, counter, block, high);
  philox(seed, counter + 1, block, low);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bits |= u32(__byte_perm(low[i], high[i], 0x5410) >= threshold) << 2 * i;
    bits |= u32(__byte_perm(low[i], high[i], 0x7632) >= threshold) << 2 * i + 1;
  }
  return bits;
}

__device__ __noinline__ u32 call_draw_exactly(u64 seed, u64 counter, u64 threshold, u64 block) {
  return draw_exactly(seed, counter, threshold, block);
}

// Compares draws' high halves, two to a register, with `limit`, and notes whether any may have equalled it.
struct Halves {
  static constexpr u32 kTop = 0x80008000u, kOne = 0x00010001u;

#if __CUDA_ARCH__ >= 900
  u32 nearest = 0xFFFFFFFFu;

  // The top bit of each half of the result says whether that half reaches the limit's.
  __device__ __forceinline__ u32 reach(u32 word, u32 limit) {
    u32 rest;
    asm("add.u16x2 %0, %1, %2;" : "=r"(rest) : "r"(word), "r"((-limit & 0xFFFFu) * kOne));
    join({rest});
    return (word & ~limit) | ((word | ~limit) & ~rest);
  }
  __device__ __forceinline__ void join(Halves other) {
    asm("min.u16x2 %0, %0, %1;" : "+r"(nearest) : "r"(other.nearest));
  }
  __device__ __forceinline__ bool may_tie() const { return (nearest - kOne) & ~nearest & kTop; }
#else
  u32 flips = 0;

  __device__ __forceinline__ u32 reach(u32 word, u32 limit) {
    // The top bit of each half of `rest` says whether its low 15 bits reach the limit's.
    const u32 rest = (word | kTop) - (limit & ~kTop);
    // Subtracting one more flips that bit just when the 15 bits are equal.
    join({rest ^ (rest - kOne)});
    return (word & ~limit) | ((word | ~limit) & rest);
  }
  __device__ __forceinline__ void join(Halves other) { flips |= other.flips; }
  __device__ __forceinline__ bool may_tie() const { return flips & kTop; }
#endif
};

// The masks of kCount blocks in a row, a byte each. High halves decide, unless one may tie with the threshold's.
// kInline is for kernels that have matrix products in flight, which a call would have to wait for.
template <int kCount = 1, bool kInline = false>
__device__ __forceinline__ u32 draw_blocks(const Stream& stream, u64 block) {
  const u32 limit = (stream.threshold >> 32 ? 0xFFFFu : u32(stream.threshold) >> 16) * Halves::kOne;
  Halves each[kCount], all;
  u32 bits = 0;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    u32 words[4];
    // Blocks with one high word share a part of the work. The rare carry is put right below.
    philox(stream.seed, stream.counter, block >> 32 << 32 | u32(block) + n, words);
#pragma unroll
    for (u32& word : words) word = each[n].reach(word, limit);
    all.join(each[n]);
    // Gather the eight top bits into two per byte; the product then lines them up in its top byte.
    const u32 front = __byte_perm(words[0], words[1], 0x7531), back = __byte_perm(words[2], words[3], 0x7531);
    const u32 lined_up = ((front >> 4 & 0x08080808u) | (back & 0x80808080u)) * 0x00204081u;
    bits = __byte_perm(bits, lined_up, 0x3210 | 7 << 4 * n);
  }
  const bool carries = u32(block) > 0u - kCount;
  if (__builtin_expect(all.may_tie() || carries, 0)) {
    u32 unsure = 0;
#pragma unroll
    for (int n = 0; n < kCount; ++n) unsure |= (kCount == 1 || carries || each[n].may_tie()) << n;
#pragma unroll 1
    for (; unsure; unsure &= unsure - 1) {
      const u32 n = kCount == 1 ? 0 : __ffs(unsure) - 1;
      const u32 exact = kInline ? draw_exactly(stream.seed, stream.counter, stream.threshold, block + n)
                                : call_draw_exactly(stream.seed, stream.counter, stream.threshold, block + n);
      bits = (bits & ~(0xFFu << 8 * n)) | exact << 8 * n;
    }
  }
  return bits;
}
