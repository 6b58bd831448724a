// Dropout, a residual and a norm, as cuda/norm.cuh describes them. Compiled like kernel.cc.
// The dropout is fused.cc's, on so few rows at a time that they stay in the cache for the other passes.
#include C2D_SHIMS

#include "rules.h"

namespace c2dropout {
namespace {

// A place in a row that a whole pack fits at.
template <typename T>
struct Whole {
  int64_t at;

  template <typename U>
  C2D_INLINE Pack<T> get(const U* row, Real<T> = 0) const {
    return load(row + at);
  }
  template <typename U>
  C2D_INLINE void put(U* row, Pack<T> values) const {
    store_any(row + at, values);
  }
};

// The end of a row. The lanes beyond it read as `filler`.
template <typename T>
struct Rest {
  int64_t at, count;

  template <typename U>
  Pack<T> get(const U* row, Real<T> filler = 0) const {
    Pack<T> values = spread(filler);
    for (int i = 0; i < count; ++i) values[i] = widen(row[at + i]);
    return values;
  }
  template <typename U>
  void put(U* row, Pack<T> values) const {
    U whole[kPack<T>];
    store_any(whole, values);
    std::memcpy(row + at, whole, count * sizeof(U));
  }
};

// Calls work(place, lane) along a row. Neighbouring packs get different lanes, so that their sums need not wait.
constexpr int kSumLanes = 4;

template <typename T, typename Work>
C2D_INLINE void along(int64_t width, const Work& work) {
  int64_t at = 0;
  for (; at + kSumLanes * kPack<T> <= width; at += kSumLanes * kPack<T>) {
#pragma GCC unroll 4
    for (int lane = 0; lane < kSumLanes; ++lane) work(Whole<T>{at + lane * kPack<T>}, lane);
  }
  for (; at + kPack<T> <= width; at += kPack<T>) work(Whole<T>{at}, 0);
  if (at < width) work(Rest<T>{at, width - at}, 1);
}

template <typename T>
C2D_INLINE Real<T> mean_of(const Pack<T> (&sums)[kSumLanes], int64_t width) {
  const Pack<T> all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  Real<T> total = 0;
  for (int i = 0; i < kPack<T>; ++i) total += all[i];
  return total / width;
}

#define C2D_LAMBDA __attribute__((always_inline))

template <typename T>
void normalise(const NormJob& job, int64_t row) {
  using R = Real<T>;
  const int64_t width = job.width;
  const T* sum = static_cast<const T*>(job.sum) + row * width;
  T* y = static_cast<T*>(job.normalised) + row * width;
  const R *weight = static_cast<const R*>(job.weight), *bias = static_cast<const R*>(job.bias);

  Pack<T> values[kSumLanes] = {}, deviations[kSumLanes] = {}, squares[kSumLanes] = {};
  if (job.centred) along<T>(width, [&](auto at, int lane) C2D_LAMBDA { values[lane] += at.get(sum); });
  const R estimate = mean_of<T>(values, width);
  along<T>(width, [&](auto at, int lane) C2D_LAMBDA {
    const Pack<T> deviation = at.get(sum, estimate) - estimate;
    deviations[lane] += deviation;
    squares[lane] = multiply_add(deviation, deviation, squares[lane]);
  });
  const R missed = job.centred ? mean_of<T>(deviations, width) : 0;
  const R variance = mean_of<T>(squares, width) - missed * missed;
  const R inverse = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + job.eps);
  R* statistics = static_cast<R*>(job.statistics) + 3 * row;
  statistics[0] = estimate, statistics[1] = missed, statistics[2] = inverse;
  along<T>(width, [&](auto at, int) C2D_LAMBDA {
    const Pack<T> normal = (at.get(sum) - estimate - missed) * inverse;
    at.put(y, multiply_add(normal, at.get(weight), bias ? at.get(bias) : Pack<T>{}));
  });
}

template <typename T>
void differentiate(const NormJob& job, int64_t row, Real<T>* parts) {
  using R = Real<T>;
  const int64_t width = job.width, start = row * width;
  const T *sum = static_cast<const T*>(job.sum) + start, *dy = static_cast<const T*>(job.normalised) + start;
  const T* extra = job.sum_grad ? static_cast<const T*>(job.sum_grad) + start : nullptr;
  T* result = static_cast<T*>(job.residual_grad) + start;
  const R *weight = static_cast<const R*>(job.weight), *statistics = static_cast<const R*>(job.statistics) + 3 * row;
  const R estimate = statistics[0], missed = statistics[1], inverse = statistics[2];
  const auto normal_at = [&](auto at) C2D_LAMBDA { return (at.get(sum, estimate) - estimate - missed) * inverse; };

  Pack<T> levels[kSumLanes] = {}, tilts[kSumLanes] = {};
  along<T>(width, [&](auto at, int lane) C2D_LAMBDA {
    const Pack<T> grad = at.get(dy), normal = normal_at(at), weighted = grad * at.get(weight);
    at.put(parts, multiply_add(grad, normal, at.get(parts)));
    at.put(parts + width, at.get(parts + width) + grad);
    levels[lane] += weighted;
    tilts[lane] = multiply_add(weighted, normal, tilts[lane]);
  });
  const R level = job.centred ? mean_of<T>(levels, width) : 0, tilt = mean_of<T>(tilts, width);
  along<T>(width, [&](auto at, int) C2D_LAMBDA {
    const Pack<T> grad = (at.get(dy) * at.get(weight) - level - normal_at(at) * tilt) * inverse;
    at.put(result, extra ? grad + at.get(extra) : grad);
  });
}

// Runs the dropout on elements [begin, end), which need not start at a tile.
void drop(FusedJob job, int64_t begin, int64_t end) {
  const int64_t narrow = kItemSizes[static_cast<int>(job.narrow)], wide = kItemSizes[static_cast<int>(job.mask.dtype)];
  job.mask.x = static_cast<const char*>(job.mask.x) + begin * (job.backward ? wide : narrow);
  job.mask.y = static_cast<char*>(job.mask.y) + begin * (job.backward ? narrow : wide);
  if (job.second) job.second = static_cast<const char*>(job.second) + begin * wide;
  job.mask.first = begin;
  C2D_ISA::fused(job, 0, end - begin, nullptr);
}

}  // namespace

void C2D_ISA::norm(const NormJob& job, int64_t begin, int64_t end, void* sums) {
  const int64_t group = 1 + 8191 / job.width;
  with_element(job.dropout.mask.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t first = begin; first < end; first += group) {
      const int64_t last = at_most(first + group, end);
      if (!job.dropout.backward) drop(job.dropout, first * job.width, last * job.width);
      for (int64_t row = first; row < last; ++row) {
        job.dropout.backward ? differentiate<T>(job, row, static_cast<Real<T>*>(sums)) : normalise<T>(job, row);
      }
      if (job.dropout.backward) drop(job.dropout, first * job.width, last * job.width);
    }
  });
}

}  // namespace c2dropout
