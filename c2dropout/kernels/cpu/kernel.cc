// The dropout kernel. CMakeLists.txt compiles it once per instruction set, naming the shims and the entry point.
#include C2D_SHIMS

#include "job.h"
#include "stream.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "masks are packed through little-endian words");

namespace c2dropout {
namespace {

// Each source of masks below fills in one tile after another. Of the last tile, only `bytes` bytes count.

class SavedMasks {
 public:
  SavedMasks(const Job& job, int64_t begin) : bits_(job.bits + begin / 8) {}

  C2D_INLINE void next(TileMask& mask, int64_t bytes) {
    std::memcpy(mask.bytes, bits_, bytes);
    bits_ += bytes;
  }

 private:
  const uint8_t* bits_;
};

class DrawnMasks {
 public:
  DrawnMasks(const Job& job, int64_t begin) : stream_(job), tile_((job.start + begin) / kTile) {}

  C2D_INLINE void next(TileMask& mask, int64_t = 0) { stream_.draw(tile_++, mask.bytes); }

 private:
  Stream stream_;
  uint64_t tile_;
};

// For a start inside one of the stream's tiles: each mask is cut from two neighbours.
class ShiftedMasks {
 public:
  ShiftedMasks(const Job& job, int64_t begin) : drawn_(job, begin), shift_(job.start % kTile) { drawn_.next(pair_[1]); }

  void next(TileMask& mask, int64_t) {
    pair_[0] = pair_[1];
    drawn_.next(pair_[1]);
    const uint8_t* from = reinterpret_cast<const uint8_t*>(pair_) + shift_ / 8;
    for (int i = 0; i < kTile / 8; ++i) mask.bytes[i] = (from[i] | from[i + 1] << 8) >> shift_ % 8;
  }

 private:
  DrawnMasks drawn_;
  int shift_;
  TileMask pair_[2];
};

// The hardware prefetcher only follows loads, and none are issued while a mask is drawn.
template <typename T>
C2D_INLINE void prefetch_tile(const T* x, const T* y) {
  constexpr uintptr_t kAhead = 2048, kLine = 64;
#pragma GCC unroll 32
  for (uintptr_t at = kAhead; at < kAhead + kTile * sizeof(T); at += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(x) + at), 0);
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(y) + at), 1);
  }
}

template <typename T, typename Masks>
void apply(const Job& job, int64_t begin, int64_t end) {
  const T* x = static_cast<const T*>(job.x);
  T* y = static_cast<T*>(job.y);
  uint8_t* saved = job.draw ? job.bits : nullptr;
  const auto scale = static_cast<Real<T>>(job.scale);
  Masks masks(job, begin);
  TileMask mask;

  int64_t at = begin;
  for (; at + kTile <= end; at += kTile) {
    prefetch_tile(x + at, y + at);
    masks.next(mask, sizeof mask);
#pragma GCC unroll 16
    for (int i = 0; i < kTile; i += 16) {
      uint16_t bits;
      std::memcpy(&bits, mask.bytes + i / 8, sizeof bits);
      scale16(x + at + i, y + at + i, bits, scale);
    }
    if (saved) std::memcpy(saved + at / 8, mask.bytes, sizeof mask);
  }

  const int64_t rest = end - at, bytes = (rest + 7) / 8;
  if (rest == 0) return;
  masks.next(mask, bytes);
  for (int i = 0; i < rest; ++i) scale_one(x + at + i, y + at + i, mask.bytes[i / 8] >> i % 8 & 1, scale);
  if (saved) {
    mask.bytes[bytes - 1] &= 0xFF >> (8 * bytes - rest);
    std::memcpy(saved + at / 8, mask.bytes, bytes);
  }
}

template <typename T>
void choose_masks(const Job& job, int64_t begin, int64_t end) {
  if (!job.draw) return apply<T, SavedMasks>(job, begin, end);
  if (job.start % kTile == 0) return apply<T, DrawnMasks>(job, begin, end);
  apply<T, ShiftedMasks>(job, begin, end);
}

}  // namespace

void C2D_ENTRY(const Job& job, int64_t begin, int64_t end) {
  switch (job.dtype) {
    case DType::kFloat16: return choose_masks<Half>(job, begin, end);
    case DType::kBFloat16: return choose_masks<BFloat>(job, begin, end);
    case DType::kFloat32: return choose_masks<float>(job, begin, end);
    case DType::kFloat64: return choose_masks<double>(job, begin, end);
  }
}

}  // namespace c2dropout
