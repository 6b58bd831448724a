// Dropout over contiguous elements. CMakeLists.txt compiles it once per instruction set, naming that and its shims.
#include C2D_SHIMS

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "masks.h"
#include "rules.h"

namespace c2dropout {
namespace {

// Copies a tile to memory past the caches, where the processor can.
template <typename T>
C2D_INLINE void stream_tile(const T (&tile)[kTile], T* y) {
#ifdef __SSE2__
#pragma GCC unroll 16
  for (size_t i = 0; i < sizeof tile / 16; ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(y) + i, _mm_load_si128(reinterpret_cast<const __m128i*>(tile) + i));
  }
#else
  std::memcpy(y, tile, sizeof tile);
#endif
}

template <typename Masker, typename Masks>
__attribute__((noinline)) void apply(const Job& job, int64_t begin, int64_t end, const Masker masker, Masks masks) {
  using T = typename Masker::Element;
  const T* x = static_cast<const T*>(job.x);
  T* y = static_cast<T*>(job.y);
  uint8_t* saved = job.draws ? job.bits : nullptr;
  const bool streams = job.streams;
  TileMask mask;
  alignas(64) T staged[kTile];

  int64_t at = begin;
  for (; at + kTile <= end; at += kTile) {
    T* target = streams ? staged : y + at;
    masks.next(mask, sizeof mask, [&](int part) __attribute__((always_inline)) {
      prefetch_part<false>(x + at, sizeof(T), part);
      if (!streams) prefetch_part<true>(y + at, sizeof(T), part);
    });
#pragma GCC unroll 16
    for (int i = 0; i < kTile; i += 16) {
      uint16_t bits;
      std::memcpy(&bits, mask.bytes + i / 8, sizeof bits);
      masker.sixteen(x + at + i, target + i, bits);
    }
    if (streams) stream_tile(staged, y + at);
    if (saved) std::memcpy(saved + at / 8, mask.bytes, sizeof mask);
  }

#ifdef __SSE2__
  if (streams) _mm_sfence();
#endif

  const int64_t rest = end - at;
  if (rest == 0) return;
  masks.next(mask, (rest + 7) / 8);
  for (int i = 0; i < rest; ++i) masker.one(x + at + i, y + at + i, mask.bytes[i / 8] >> i % 8 & 1);
  if (saved) save_mask(mask, rest, saved + at / 8);
}

template <typename Masks>
void only_save(const Job& job, int64_t begin, int64_t end, Masks masks) {
  TileMask mask;
  for (int64_t at = begin; at < end; at += kTile) {
    masks.next(mask, sizeof mask);
    if (at + kTile > end) return save_mask(mask, end - at, job.bits + at / 8);
    std::memcpy(job.bits + at / 8, mask.bytes, sizeof mask);
  }
}

}  // namespace

void C2D_ISA::flat(const Job& job, int64_t begin, int64_t end) {
  const auto work = [&](const auto& masks) {
    if (!job.x) return only_save(job, begin, end, masks);
    with_masker(job.dtype, job, [&](const auto& masker) { apply(job, begin, end, masker, masks); });
  };
  with_masks(job, begin, end, work, Prefetcher(job, begin));
}

}  // namespace c2dropout
