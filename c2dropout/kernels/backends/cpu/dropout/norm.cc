// Dropout, a residual and a norm, as cuda/norm.cuh describes them. Compiled like kernel.cc.
// The dropout is fused.cc's, on so few rows at a time that they stay in the cache for the other passes.
#include C2D_SHIMS

#include "rules.h"

namespace c2dropout {
namespace {

#define C2D_LAMBDA __attribute__((always_inline))

// What a group of rows shares. Its last pack of columns may be partial, so that has the parameters and sums in
// registers.
template <typename T>
struct Columns {
  using R = Real<T>;
  int64_t width, whole;  // The columns before `whole` fill their packs.
  const R *weight, *bias;
  R* sums;
  Pack<T> last_weight{}, last_bias{}, last_sums[2] = {};

  Columns(const NormJob& job, void* sums)
      : width(job.width),
        whole(width - width % kPack<T>),
        weight(static_cast<const R*>(job.weight)),
        bias(static_cast<const R*>(job.bias)),
        sums(static_cast<R*>(sums)) {
    for (int i = 0; whole + i < width; ++i)
      last_weight[i] = weight[whole + i], last_bias[i] = bias ? bias[whole + i] : 0;
  }

  ~Columns() {
    for (int i = 0; sums && whole + i < width; ++i) {
      sums[whole + i] += last_sums[0][i], sums[width + whole + i] += last_sums[1][i];
    }
  }
};

// A place in a row that a whole pack fits at.
template <typename T>
struct Whole {
  Columns<T>& columns;
  int64_t at;

  C2D_INLINE Pack<T> get(const T* row, Real<T> = 0) const { return load(row + at); }
  C2D_INLINE void put(T* row, Pack<T> values) const { store_any(row + at, values); }
  C2D_INLINE Pack<T> weight() const { return load(columns.weight + at); }
  C2D_INLINE Pack<T> bias() const { return columns.bias ? load(columns.bias + at) : Pack<T>{}; }
  C2D_INLINE void add_to_sums(int which, Pack<T> values) const {
    Real<T>* sums = columns.sums + which * columns.width + at;
    store(sums, Pack<T>(load(sums)) + values);
  }
};

// The end of a row. The lanes beyond it read as `filler`. With kSpills, a whole pack is moved even so: what lies beyond
// are later rows of the group, which are yet to be written.
template <typename T, bool kSpills>
struct Rest {
  Columns<T>& columns;

  C2D_INLINE Pack<T> get(const T* row, Real<T> filler = 0) const {
    const int count = columns.width - columns.whole;
    T copy[kPack<T>] = {};
    if (!kSpills) std::memcpy(copy, row + columns.whole, count * sizeof(T));
    return lanes_of<T>((1u << count) - 1) ? Pack<T>(load(kSpills ? row + columns.whole : copy)) : spread(filler);
  }
  C2D_INLINE void put(T* row, Pack<T> values) const {
    T copy[kPack<T>];
    store_any(kSpills ? row + columns.whole : copy, values);
    if (!kSpills) std::memcpy(row + columns.whole, copy, (columns.width - columns.whole) * sizeof(T));
  }
  C2D_INLINE Pack<T> weight() const { return columns.last_weight; }
  C2D_INLINE Pack<T> bias() const { return columns.last_bias; }
  C2D_INLINE void add_to_sums(int which, Pack<T> values) const { columns.last_sums[which] += values; }
};

// Calls work(place, lane) along a row. Neighbouring packs get different lanes, so that their sums need not wait.
constexpr int kSumLanes = 4;

template <bool kSpills, typename T, typename Work>
C2D_INLINE void along(Columns<T>& columns, const Work& work) {
  int64_t at = 0;
  for (; at + kSumLanes * kPack<T> <= columns.whole; at += kSumLanes * kPack<T>) {
#pragma GCC unroll 4
    for (int lane = 0; lane < kSumLanes; ++lane) work(Whole<T>{columns, at + lane * kPack<T>}, lane);
  }
  for (; at < columns.whole; at += kPack<T>) work(Whole<T>{columns, at}, 0);
  if (at < columns.width) work(Rest<T, kSpills>{columns}, 1);
}

// Adds the two halves of a vector, until one number is left. One lane after another would take longer than a narrow
// row.
template <typename R, typename Vector>
C2D_INLINE R total_of(Vector values) {
  if constexpr (sizeof(Vector) == 2 * sizeof(R)) {
    return values[0] + values[1];
  } else {
    typedef R Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half halves[2];
    std::memcpy(halves, &values, sizeof values);
    return total_of<R>(halves[0] + halves[1]);
  }
}

template <typename T>
C2D_INLINE Real<T> mean_of(const Pack<T> (&sums)[kSumLanes], int64_t width) {
  return total_of<Real<T>>((sums[0] + sums[1]) + (sums[2] + sums[3])) / width;
}

// A row's passes wait for each other. So each pass is made over all rows of the group, whose work can overlap.
template <bool kSpills, typename T>
C2D_INLINE void normalise(const NormJob& job, Columns<T>& columns, int64_t first, int64_t last) {
  using R = Real<T>;
  const int64_t width = columns.width;
  const T* const sums = static_cast<const T*>(job.sum);
  R(*const statistics)[3] = static_cast<R(*)[3]>(job.statistics);
  for (int64_t row = first; row < last; ++row) {
    Pack<T> values[kSumLanes] = {};
    if (job.centred)
      along<kSpills>(columns, [&](auto at, int lane) C2D_LAMBDA { values[lane] += at.get(sums + row * width); });
    statistics[row][0] = mean_of<T>(values, width);
  }
  for (int64_t row = first; row < last; ++row) {
    const R estimate = statistics[row][0];
    Pack<T> deviations[kSumLanes] = {}, squares[kSumLanes] = {};
    along<kSpills>(columns, [&](auto at, int lane) C2D_LAMBDA {
      const Pack<T> deviation = at.get(sums + row * width, estimate) - estimate;
      deviations[lane] += deviation;
      squares[lane] = multiply_add(deviation, deviation, squares[lane]);
    });
    const R missed = job.centred ? mean_of<T>(deviations, width) : 0;
    const R variance = mean_of<T>(squares, width) - missed * missed;
    statistics[row][1] = missed, statistics[row][2] = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + job.eps);
  }
  for (int64_t row = first; row < last; ++row) {
    const R estimate = statistics[row][0], missed = statistics[row][1], inverse = statistics[row][2];
    T* y = static_cast<T*>(job.normalised) + row * width;
    along<kSpills>(columns, [&](auto at, int) C2D_LAMBDA {
      at.put(y, multiply_add((at.get(sums + row * width) - estimate - missed) * inverse, at.weight(), at.bias()));
    });
  }
}

template <bool kSpills, typename T>
C2D_INLINE void differentiate(const NormJob& job, Columns<T>& columns, int64_t first, int64_t last) {
  using R = Real<T>;
  for (int64_t row = first; row < last; ++row) {
    const int64_t width = columns.width, start = row * width;
    const T *sum = static_cast<const T*>(job.sum) + start, *dy = static_cast<const T*>(job.normalised) + start;
    const T* extra = job.sum_grad ? static_cast<const T*>(job.sum_grad) + start : nullptr;
    T* result = static_cast<T*>(job.residual_grad) + start;
    const R* statistics = static_cast<const R*>(job.statistics) + 3 * row;
    const R estimate = statistics[0], missed = statistics[1], inverse = statistics[2];
    const auto normal_at = [&](auto at) C2D_LAMBDA { return (at.get(sum, estimate) - estimate - missed) * inverse; };

    Pack<T> levels[kSumLanes] = {}, tilts[kSumLanes] = {};
    along<kSpills>(columns, [&](auto at, int lane) C2D_LAMBDA {
      const Pack<T> grad = at.get(dy), normal = normal_at(at), weighted = grad * at.weight();
      at.add_to_sums(0, grad * normal);
      at.add_to_sums(1, grad);
      levels[lane] += weighted;
      tilts[lane] = multiply_add(weighted, normal, tilts[lane]);
    });
    const R level = job.centred ? mean_of<T>(levels, width) : 0, tilt = mean_of<T>(tilts, width);
    along<kSpills>(columns, [&](auto at, int) C2D_LAMBDA {
      const Pack<T> grad = (at.get(dy) * at.weight() - level - normal_at(at) * tilt) * inverse;
      at.put(result, extra ? grad + at.get(extra) : grad);
    });
  }
}

template <bool kSpills, typename T>
__attribute__((noinline)) void do_rows(const NormJob& job, int64_t first, int64_t last, void* sums) {
  Columns<T> columns(job, sums);
  job.dropout.backward ? differentiate<kSpills>(job, columns, first, last)
                       : normalise<kSpills>(job, columns, first, last);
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
  const int64_t group = 1 + 4095 / job.width;
  with_element(job.dropout.mask.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t first = begin; first < end; first += group) {
      const int64_t last = at_most(first + group, end);
      if (!job.dropout.backward) drop(job.dropout, first * job.width, last * job.width);
      // The last rows have no room behind them to spill into.
      const int64_t roomy =
          last - at_most(last - first, job.width % kPack<T> ? (kPack<T> + job.width - 1) / job.width : 0);
      if (roomy > first) do_rows<true, T>(job, first, roomy, sums);
      if (roomy < last) do_rows<false, T>(job, roomy, last, sums);
      if (job.dropout.backward) drop(job.dropout, first * job.width, last * job.width);
    }
  });
}

}  // namespace c2dropout
