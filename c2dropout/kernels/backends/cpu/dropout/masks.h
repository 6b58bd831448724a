// Where a kernel's masks come from. The shims must be included first.
#pragma once

#include "../job.h"
#include "runs.h"
#include "stream.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "masks are packed through little-endian words");

namespace c2dropout {
namespace {

// Each source of masks below fills in one tile after another. Of the last tile, only `bytes` bytes count.
// Meanwhile it calls fetch(part) for each of kParts parts.

class SavedMasks {
 public:
  SavedMasks(const Job& job, int64_t begin) : bits_(job.bits + begin / 8) {}

  template <typename Fetch = Idle>
  C2D_INLINE void next(TileMask& mask, int64_t bytes, const Fetch& fetch = {}) {
    fetch_whole(fetch);
    std::memcpy(mask.bytes, bits_, bytes);
    bits_ += bytes;
  }

 private:
  const uint8_t* bits_;
};

class DrawnMasks {
 public:
  DrawnMasks(const Job& job, int64_t begin) : stream_(job), cursor_(job, begin) {}

  // Whether each of the job's tiles is a tile of the stream too.
  static bool serves(const Job& job) {
    uint64_t numbers = job.start + job.first;
    for (int i = 0; i < job.gap_count; ++i) numbers |= job.first | job.gaps[i].period | job.gaps[i].length;
    return numbers % kTile == 0;
  }

  template <typename Fetch = Idle>
  C2D_INLINE void next(TileMask& mask, int64_t, const Fetch& fetch = {}) {
    stream_.draw(cursor_.index() / kTile, mask.bytes, fetch);
    cursor_.advance(kTile);
  }

 private:
  Stream stream_;
  Cursor cursor_;
};

class FullMasks {
 public:
  template <typename Fetch>
  C2D_INLINE void next(TileMask& mask, int64_t, const Fetch& fetch) {
    fetch_whole(fetch);
    std::memset(mask.bytes, 0xFF, sizeof mask);
  }
};

// The hardware prefetcher only follows loads, and none are issued while a mask is drawn.
template <bool kToWrite>
C2D_INLINE void prefetch_part(const void* tile, uintptr_t item_size, int part) {
  constexpr uintptr_t kAhead = 2048, kLine = 64;
  const uintptr_t bytes = kTile / kParts * item_size, first = reinterpret_cast<uintptr_t>(tile) + kAhead + part * bytes;
#pragma GCC unroll 4
  for (uintptr_t at = 0; at < bytes; at += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + at), kToWrite);
  }
}

// Calls work(masks) with the source for a job's elements [begin, end).
template <typename Work>
C2D_INLINE void with_masks(const Job& job, int64_t begin, int64_t end, const Work& work,
                           const Prefetcher& prefetcher = {}) {
  if (!job.draws) return work(SavedMasks(job, begin));
  if (DrawnMasks::serves(job)) return work(DrawnMasks(job, begin));
  work(RunMasks(job, begin, end, prefetcher));
}

// Stores the first `count` bits of a tile's mask. The rest of the last byte is zero.
C2D_INLINE void save_mask(TileMask& mask, int64_t count, uint8_t* to) {
  const int64_t bytes = (count + 7) / 8;
  mask.bytes[bytes - 1] &= 0xFF >> (8 * bytes - count);
  std::memcpy(to, mask.bytes, bytes);
}

}  // namespace
}  // namespace c2dropout
