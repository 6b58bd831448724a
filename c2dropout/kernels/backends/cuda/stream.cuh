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
__device__ __noinline__ u32 draw_exactly(u64 seed, u64 counter, u64 threshold, u64 block) {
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

// The same for kCount blocks in a row, a byte each. High halves decide, two to a register, unless one may tie with the
// threshold's.
template <int kCount = 1>
__device__ __forceinline__ u32 draw_blocks(const Stream& stream, u64 block) {
  constexpr u32 kTop = 0x80008000u, kOne = 0x00010001u;
  const u32 limit = (stream.threshold >> 32 ? 0xFFFFu : u32(stream.threshold) >> 16) * kOne;
  u32 at_least[kCount][4], near = 0, bits = 0;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    u32 words[4];
    philox(stream.seed, stream.counter, block + n, words);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The top bit of each half of `rest` says whether its low 15 bits reach the limit's.
      const u32 rest = (words[i] | kTop) - (limit & ~kTop);
      at_least[n][i] = (words[i] & ~limit) | ((words[i] | ~limit) & rest);
      // Subtracting one more flips that bit just when the 15 bits are equal.
      near |= rest ^ (rest - kOne);
    }
  }
  if (__builtin_expect(near & kTop, 0)) {
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      bits |= draw_exactly(stream.seed, stream.counter, stream.threshold, block + n) << 8 * n;
    return bits;
  }
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    // Gather the eight top bits into two per byte; the product then lines them up in its top byte.
    const u32 front = __byte_perm(at_least[n][0], at_least[n][1], 0x7531);
    const u32 back = __byte_perm(at_least[n][2], at_least[n][3], 0x7531);
    bits |= ((front >> 4 & 0x08080808u) | (back & 0x80808080u)) * 0x00204081u >> 24 << 8 * n;
  }
  return bits;
}
