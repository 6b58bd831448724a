// The masks of a shard, whose elements lie in the stream in runs that may start and end anywhere. See shards.py.
#pragma once

#include "../job.h"
#include "stream.h"

namespace c2dropout {
namespace {

// Walks through a mask, and knows each element's index in the stream.
class Cursor {
 public:
  Cursor(const Job& job, int64_t begin) : job_(job), position_(job.first + begin) { search(); }

  C2D_INLINE uint64_t index() const { return position_ + skipped_; }
  C2D_INLINE int64_t left_in_run() const { return run_end_ - position_; }

  // No further than the end of the run. Only the outer gaps take divisions.
  C2D_INLINE void advance(int64_t count) {
    if ((position_ += count) < run_end_) return;
    if (position_ == outer_end_) return search();
    skipped_ += job_.gaps[0].length, run_end_ += job_.gaps[0].period;
  }

 private:
  C2D_INLINE void search() {
    skipped_ = job_.start, run_end_ = outer_end_ = INT64_MAX;
    for (int i = 0; i < job_.gap_count; ++i) {
      const Gap gap = job_.gaps[i];
      const uint64_t passed = position_ / gap.period;
      skipped_ += passed * gap.length;
      if (i == 0) run_end_ = (passed + 1) * gap.period;
      if (i == 1) outer_end_ = (passed + 1) * gap.period;
    }
  }

  const Job& job_;
  uint64_t position_, skipped_, run_end_, outer_end_;
};

// Fetches x and y into the second-level cache while a batch of masks is drawn, so that memory is not idle meanwhile.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const Job& job, int64_t begin)
      : item_size_(job.x ? kItemSizes[static_cast<int>(job.dtype)] : 0),
        x_(reinterpret_cast<uintptr_t>(job.x) + begin * item_size_),
        y_(reinterpret_cast<uintptr_t>(job.y) + begin * item_size_) {}

  C2D_INLINE void fetch(int64_t first, int64_t count) const {
    for (int64_t at = first * item_size_; at < (first + count) * item_size_; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(x_ + at), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(y_ + at), 0, 2);
    }
  }

 private:
  int64_t item_size_ = 0;
  uintptr_t x_ = 0, y_ = 0;
};

// It lists the vectors of Philox blocks that some runs touch, draws them all at full speed, and then closes the gaps.
class RunMasks {
 public:
  RunMasks(const Job& job, int64_t begin, int64_t end, const Prefetcher& prefetcher)
      : stream_(job), cursor_(job, begin), prefetcher_(prefetcher), size_(end - begin) {}

  template <typename Fetch = Idle>
  C2D_INLINE void next(TileMask& mask, int64_t, const Fetch& fetch = {}) {
    fetch_whole(fetch);
    if (taken_ == kBatch) fill();
    std::memcpy(mask.bytes, ready_ + taken_ / 64, sizeof mask);
    taken_ += kTile;
  }

 private:
  static constexpr int kBatch = 32 * kTile, kVector = 8 * kLanes, kMostRuns = 64;
  static constexpr int kMostVectors = kBatch / kVector + 2 * kMostRuns + kInterleave;
  static constexpr uint64_t kSpan = uint64_t{8} << 32;  // Elements whose blocks have the same upper word.

  __attribute__((noinline)) void fill() {
    const int wanted = at_most(kBatch, size_ - done_);
    const Prefetcher prefetcher = prefetcher_;
    int64_t fetched = done_;
    const int64_t stop = done_ += wanted;
    taken_ = 0;
    for (int filled = 0; filled < wanted;) {
      uint32_t lower[kMostVectors];
      int from[kMostRuns], counts[kMostRuns], runs = 0, vectors = 0;
      const uint64_t upper = cursor_.index() / kSpan;
      for (int listed = filled; listed < wanted && runs < kMostRuns && cursor_.index() / kSpan == upper; ++runs) {
        const uint64_t index = cursor_.index();
        const int count = at_most(at_most(cursor_.left_in_run(), kSpan - index % kSpan), wanted - listed);
        const int skipped = index % kVector;
        const int touched = (skipped + count + kVector - 1) / kVector;
        const uint32_t block = index / kVector * kLanes;
        from[runs] = vectors * kVector + skipped, counts[runs] = count;
        for (int i = 0; i < touched; ++i) lower[vectors + i] = block + i * kLanes;
        vectors += touched, listed += count;
        cursor_.advance(count);
      }
      for (int i = 0; i < kInterleave; ++i) lower[vectors + i] = 0;

      uint8_t drawn[kMostVectors * kLanes + 24];
      for (int done = 0; done < vectors; done += kInterleave) {
        if (fetched < stop) prefetcher.fetch(fetched, kInterleave * kVector), fetched += kInterleave * kVector;
        stream_.draw_vectors(upper, [&](int i) { return lower[done + i]; }, drawn + done * kLanes);
      }
      std::memset(drawn + vectors * kLanes, 0, 24);
      for (int run = 0; run < runs; filled += counts[run++]) append(drawn, from[run], counts[run], filled);
    }
  }

  // Copies so many bits to bit `to` of the batch. What follows them there is junk, until the next run replaces it.
  C2D_INLINE void append(const uint8_t* drawn, unsigned from, int count, unsigned to) {
    uint64_t* word = ready_ + to / 64;
    const unsigned used = to % 64;
    *word = (*word & ((uint64_t{1} << used) - 1)) | word_at(drawn + from / 8, from % 8) << used;
    from += 64 - used;
    const uint8_t* bytes = drawn + from / 8;
    for (count -= 64 - used; count > 0; count -= 64, bytes += 8) *++word = word_at(bytes, from % 8);
  }

  C2D_INLINE static uint64_t word_at(const uint8_t* bytes, unsigned shift) {
    uint64_t low, high;
    std::memcpy(&low, bytes, 8);
    std::memcpy(&high, bytes + 1, 8);
    return low >> shift | high << (8 - shift);
  }

  Stream stream_;
  Cursor cursor_;
  Prefetcher prefetcher_;
  int64_t size_, done_ = 0;
  int taken_ = kBatch;
  uint64_t ready_[kBatch / 64] = {};
};

}  // namespace
}  // namespace c2dropout
