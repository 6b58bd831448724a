// The mask stream of docs/mask-stream.md, a tile at a time. The shims must be included first.
#pragma once

#include "../job.h"

namespace c2dropout {
namespace {

constexpr int kRounds = 10;
constexpr int kTileBlocks = kTile / 8;

// One bit per element, in the packed layout.
struct TileMask {
  uint8_t bytes[kTile / 8];
};

// A tile's data is fetched in so many parts, between the rounds that draw its mask. All at once, the requests would be
// more than the processor can have on the way, and the arithmetic would wait for them.
constexpr int kParts = 8;
static_assert(kParts <= kRounds);

struct Idle {
  C2D_INLINE void operator()(int) const {}
};

template <typename Fetch>
C2D_INLINE void fetch_whole(const Fetch& fetch) {
#pragma GCC unroll 8
  for (int part = 0; part < kParts; ++part) fetch(part);
}

// Philox4x32-10 for one key, on words of type W.
template <typename W>
class Philox {
 public:
  template <typename Spread>
  Philox(uint64_t seed, Spread spread) : multipliers_{spread(0xD2511F53), spread(0xCD9E8D57)} {
    for (uint32_t round = 0; round < kRounds; ++round) {
      keys_[round][0] = spread(static_cast<uint32_t>(seed) + round * 0x9E3779B9);
      keys_[round][1] = spread(static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85);
    }
  }

  // Turns counters into random blocks, and calls after(round) as it goes.
  template <int kCount, typename After = Idle>
  C2D_INLINE void operator()(W (&blocks)[kCount][4], const After& after = {}) const {
#pragma GCC unroll 10
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        W(&block)[4] = blocks[i];
        W high0, low0, high2, low2;
        multiply(block[0], multipliers_[0], high0, low0);
        multiply(block[2], multipliers_[1], high2, low2);
        block[0] = xor3(high2, block[1], keys_[round][0]);
        block[2] = xor3(high0, block[3], keys_[round][1]);
        block[1] = low2;
        block[3] = low0;
      }
      after(round);
    }
  }

 private:
  W multipliers_[2];
  W keys_[kRounds][2];
};

class Stream {
 public:
  explicit Stream(const Job& job)
      : wide_(job.draw.seed, [](uint32_t word) { return splat(word); }),
        narrow_(job.draw.seed, [](uint32_t word) { return word; }),
        counter_(job.draw.counter),
        threshold_(job.draw.threshold),
        limit_(threshold_ >> 32 ? 0xFFFF : threshold_ >> 16) {}

  // The mask of the stream's elements tile * kTile and up. On the way, it calls fetch(part) for each part.
  template <typename Fetch>
  C2D_INLINE void draw(uint64_t tile, uint8_t* mask, const Fetch& fetch) const {
    const uint64_t first = tile * kTileBlocks;
    for (int done = 0; done < kTileBlocks; done += kLanes * kInterleave) {
      const auto lower = [&](int i) { return uint32_t(first + done + i * kLanes); };
      draw_vectors(first >> 32, lower, mask + done, [&](int round) __attribute__((always_inline)) {
        if (done == 0 && round < kParts) fetch(round);
      });
    }
  }

  // The masks of kInterleave vectors of blocks, one after another. Vector i starts at the block whose index has the
  // words `upper` and lower(i), a multiple of kLanes. High halves decide, unless one ties with the threshold's.
  template <typename Lower, typename After = Idle>
  C2D_INLINE void draw_vectors(uint32_t upper, const Lower& lower, uint8_t* mask, const After& after = {}) const {
    Words blocks[kInterleave][4];
    for (int i = 0; i < kInterleave; ++i) {
      blocks[i][0] = splat(counter_);
      blocks[i][1] = splat(counter_ >> 32);
      blocks[i][2] = count_from(lower(i));
      blocks[i][3] = splat(upper);
    }
    wide_(blocks, after);
    Comparer comparer(limit_);
    for (int i = 0; i < kInterleave; ++i) {
      const uint64_t bits = comparer.at_least(blocks[i]);
      std::memcpy(mask + i * kLanes, &bits, kLanes);
    }
    if (__builtin_expect(comparer.tied(), 0)) {
      for (int i = 0; i < kInterleave; ++i) draw_exactly(uint64_t{upper} << 32 | lower(i), kLanes, mask + i * kLanes);
    }
  }

 private:
  __attribute__((noinline)) void draw_exactly(uint64_t first, int count, uint8_t* mask) const {
    for (int i = 0; i < count; ++i) {
      uint32_t high[1][4], low[1][4];
      draw_block(counter_, first + i, high);
      for (int element = 0; element < 8; ++element) {
        if (half_of(high[0], element) != limit_) continue;
        draw_block(counter_ + 1, first + i, low);
        if ((uint32_t{limit_} << 16 | half_of(low[0], element)) < threshold_) mask[i] &= ~(1 << element);
      }
    }
  }

  void draw_block(uint64_t counter, uint64_t index, uint32_t (&block)[1][4]) const {
    const uint64_t halves[2] = {counter, index};
    std::memcpy(block, halves, sizeof halves);
    narrow_(block);
  }

  Philox<Words> wide_;
  Philox<uint32_t> narrow_;
  uint64_t counter_;
  uint64_t threshold_;
  uint16_t limit_;
};

}  // namespace
}  // namespace c2dropout
