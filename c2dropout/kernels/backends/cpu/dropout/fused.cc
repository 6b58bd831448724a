// Dropout with a bias, an activation and a residual, in either direction. Compiled like kernel.cc.
#include C2D_SHIMS

#include "masks.h"
#include "maths.h"
#include "rules.h"

namespace c2dropout {
namespace {

// One tile's worth of each operand, as FusedJob names them. `reals` receives the results before they are rounded.
struct Tile {
  const void *source, *second, *bias;
  void *target, *reals;
  double scale;
};

using TileKernel = void(const Tile& tile, TileMask& mask);

template <typename In, typename Out, Activation kActivation>
void forward(const Tile& tile, TileMask& mask) {
  const In* x = static_cast<const In*>(tile.source);
  const Out *bias = static_cast<const Out*>(tile.bias), *residual = static_cast<const Out*>(tile.second);
  Out* y = static_cast<Out*>(tile.target);
  const Pack<Out> scale = spread(Real<Out>(tile.scale));
  for (int at = 0; at < kTile; at += 16) {
    uint16_t bits, positive = 0;
    std::memcpy(&bits, mask.bytes + at / 8, sizeof bits);
#pragma GCC unroll 4
    for (int i = at; i < at + 16; i += kPack<Out>) {
      const Pack<Out> value = load(x + i) + load(bias + i),
                      factor = lanes_of<Out>(bits >> i % 16) ? scale : Pack<Out>{};
      if (kActivation == Activation::kRelu) positive |= above_zero(value) << i % 16;
      store_any(y + i, activate<kActivation, Real<Out>>(value) * factor + load(residual + i));
    }
    if (kActivation == Activation::kRelu) std::memcpy(mask.bytes + at / 8, &(bits &= positive), sizeof bits);
  }
}

template <typename In, typename Out, Activation kActivation>
void backward(const Tile& tile, TileMask& mask) {
  const Out *dy = static_cast<const Out*>(tile.source), *bias = static_cast<const Out*>(tile.bias);
  const In* x = static_cast<const In*>(tile.second);
  In* dx = static_cast<In*>(tile.target);
  Real<Out>* reals = static_cast<Real<Out>*>(tile.reals);
  const Pack<Out> scale = spread(Real<Out>(tile.scale));
  for (int at = 0; at < kTile; at += 16) {
    uint16_t bits;
    std::memcpy(&bits, mask.bytes + at / 8, sizeof bits);
#pragma GCC unroll 4
    for (int i = at; i < at + 16; i += kPack<Out>) {
      const auto kept = lanes_of<Out>(bits >> i % 16);
      Pack<Out> value = load(dy + i) * (kept ? scale : Pack<Out>{});
      if constexpr (kActivation == Activation::kRelu) value = kept ? value : Pack<Out>{};
      if constexpr (kActivation > Activation::kRelu)
        value *= slope<kActivation, Real<Out>>(load(x + i) + load(bias + i));
      store(reals + i, value);
      store_any(dx + i, value);
    }
  }
}

template <typename In, typename Out, int kIndex = 0>
TileKernel* kernel_for(const FusedJob& job) {
  constexpr Activation kActivation{kIndex};
  if constexpr (kActivation == Activation::kCount) {
    __builtin_trap();
  } else {
    if (job.activation != kIndex) return kernel_for<In, Out, kIndex + 1>(job);
    return job.backward ? backward<In, Out, kActivation> : forward<In, Out, kActivation>;
  }
}

// Calls work(position, column, count) on the runs of `size` elements from `column` on that lie within one row.
template <typename Work>
C2D_INLINE void by_rows(int64_t column, int64_t width, int64_t size, const Work& work) {
  for (int64_t done = 0; done < size; column = 0) {
    const int64_t count = at_most(width - column, size - done);
    work(done, column, count);
    done += count;
  }
}

// Walks the tiles. It moves the input's type as bytes, so only the type of the rest is a parameter.
template <typename Out, typename Masks>
void walk(const FusedJob& job, TileKernel* kernel, int64_t begin, int64_t end, Real<Out>* sums, Masks masks) {
  const int64_t narrow = kItemSizes[static_cast<int>(job.narrow)], width = job.width;
  const int64_t source_size = job.backward ? sizeof(Out) : narrow, target_size = job.backward ? narrow : sizeof(Out);
  const Out* bias = static_cast<const Out*>(job.bias);
  Out nothing[kTile], wrapped[kTile] = {}, last[3][kTile];
  for (Out& each : nothing)
    c2dropout::narrow(-Real<Out>(0), &each);  // Adding it changes no number, not even a zero's sign.
  Real<Out> reals[kTile];
  TileMask mask;

  for (int64_t at = begin, column = begin % width; at < end; at += kTile) {
    const int64_t count = at_most(kTile, end - at);
    const char* source = static_cast<const char*>(job.mask.x) + at * source_size;
    char* target = static_cast<char*>(job.mask.y) + at * target_size;
    Tile tile{source, nothing, bias ? bias + column : nothing, target, reals, job.mask.draw.scale};
    if (job.second) tile.second = static_cast<const char*>(job.second) + at * target_size;
    // Three streams would be more than some processors can have on the way at once.
    const void* other = job.second ? tile.second : target;
    masks.next(mask, (count + 7) / 8, [&](int part) __attribute__((always_inline)) {
      prefetch_part<false>(source, source_size, part);
      prefetch_part<false>(other, target_size, part);
    });

    if (bias && column + kTile > width) {
      tile.bias = wrapped;
      by_rows(column, width, count,
              [&](int64_t to, int64_t from, int64_t n) { std::memcpy(wrapped + to, bias + from, n * sizeof(Out)); });
    }
    if (count < kTile) {
      std::memset(last, 0, sizeof last);
      tile.source = std::memcpy(last[0], source, count * source_size);
      tile.second = std::memcpy(last[1], tile.second, count * target_size);
      tile.target = last[2];
    }
    kernel(tile, mask);
    if (count < kTile) std::memcpy(target, last[2], count * target_size);
    if (job.saved_bits) save_mask(mask, count, job.saved_bits + at / 8);
    if (sums) {
      by_rows(column, width, count, [&](int64_t from, int64_t to, int64_t n) {
        for (int64_t i = 0; i < n; ++i) sums[to + i] += reals[from + i];
      });
    }
    if ((column += kTile) >= width) column %= width;
  }
}

}  // namespace

void C2D_ISA::fused(const FusedJob& job, int64_t begin, int64_t end, void* sums) {
  with_element(job.mask.dtype, [&](auto element) {
    using Out = decltype(element);
    TileKernel* kernel = kernel_for<Out, Out>(job);
    if (job.narrow != job.mask.dtype) {
      kernel = job.narrow == DType::kFloat16 ? kernel_for<Half, float>(job) : kernel_for<BFloat, float>(job);
    }
    const auto run = [&](const auto& masks) {
      walk<Out>(job, kernel, begin, end, static_cast<Real<Out>*>(sums), masks);
    };
    job.mask.draws || job.mask.bits ? with_masks(job.mask, begin, end, run) : run(FullMasks());
  });
}

void C2D_ISA::column_sums(const TypedSumJob& typed) {
  const SumJob job = typed.job;
  with_element(typed.dtype, [&](auto element) {
    using T = decltype(element);
    Real<T>* sums = static_cast<Real<T>*>(job.parts);
    for (u64 row = job.width; row < job.size; row += job.width) {
      for (u64 i = 0; i < job.width; ++i) sums[i] += sums[row + i];
    }
    for (u64 i = 0; i < job.width; ++i) {
      T* to = i < job.split ? static_cast<T*>(job.first) + i : static_cast<T*>(job.second) + (i - job.split);
      narrow(sums[i] == sums[i] ? sums[i] : Real<T>(__builtin_nanf("")), to);  // As in store_any.
    }
  });
}

}  // namespace c2dropout
