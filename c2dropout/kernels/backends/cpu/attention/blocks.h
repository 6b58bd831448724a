// Blocks of floats in a thread's scratch: copies from and to tensors, and products. The shims must be included first.
#pragma once

#include "../job.h"
#include "../simd/lanes.h"
#include "../simd/transpose.h"

namespace c2dropout {
namespace {

constexpr float kInfinity = __builtin_inff();

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// An odd number of cache lines, so that a column is spread over all sets of the cache.
constexpr int64_t pitch_for(int64_t columns) { return round_up(columns, 16) | 16; }

// Rows that are `pitch` floats apart. Each is padded to whole vectors.
struct Block {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Block from(int64_t row) const { return {(*this)[row], pitch}; }
  void clear(int64_t rows) const { std::memset(data, 0, rows * pitch * sizeof(float)); }
};

// Some rows and columns of one of a tensor's matrices. `offset` is in elements.
struct Window {
  const Matrices& tensor;
  int64_t offset, rows, columns;
};

// Calls work(pointer) with the window's first element.
template <typename Work>
C2D_INLINE void with_floats(const Window& window, const Work& work) {
  void* const data = window.tensor.data;
  switch (window.tensor.dtype) {
    case DType::kFloat16: return work(static_cast<Half*>(data) + window.offset);
    case DType::kBFloat16: return work(static_cast<BFloat*>(data) + window.offset);
    default: return work(static_cast<float*>(data) + window.offset);
  }
}

// A boolean mask's element, as what it adds to a score.
struct Flag {
  uint8_t set;
};

C2D_INLINE float widen(Flag flag) { return flag.set ? 0 : -kInfinity; }

C2D_INLINE Floats load(const Flag* flags) {
  decltype(Floats{} < Floats{}) set;
  for (int i = 0; i < kFloats; ++i) set[i] = flags[i].set;
  return set == 0 ? spread(-kInfinity) : Floats{};
}

template <typename Work>
C2D_INLINE void with_elements(const Window& window, const Work& work) {
  if (!window.tensor.boolean) return with_floats(window, work);
  work(static_cast<Flag*>(window.tensor.data) + window.offset);
}

// to = from * factor, with zeros as padding.
void read(const Window& from, const Block to, float factor = 1) {
  const int64_t rows = from.rows, columns = from.columns, down = from.tensor.row, across = from.tensor.column;
  const int64_t whole = across == 1 ? columns / kFloats * kFloats : 0;
  with_elements(from, [=](const auto* first) {
    for (int64_t r = 0; r < rows; ++r) {
      const auto* const row = first + r * down;
      for (int64_t c = 0; c < whole; c += kFloats) store(to[r] + c, load(row + c) * factor);
      if (whole == columns) continue;
      store(to[r] + (columns - 1) / kFloats * kFloats, Floats{});
      for (int64_t c = whole; c < columns; ++c) to[r][c] = widen(row[c * across]) * factor;
    }
  });
}

// to = from + addend, rounded once. The addend may be null. It is laid out like the tensor, whose rows are contiguous.
void write(const Block from, const float* addend, const Window& to) {
  const int64_t rows = to.rows, columns = to.columns, down = to.tensor.row, whole = columns / kFloats * kFloats;
  if (addend) addend += to.offset;
  with_floats(to, [=](auto* first) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < whole; c += kFloats) {
        store_any(first + r * down + c, addend ? load(from[r] + c) + load(addend + r * down + c) : load(from[r] + c));
      }
      for (int64_t c = whole; c < columns; ++c) {
        const float sum = addend ? from[r][c] + addend[r * down + c] : from[r][c];
        narrow(sum == sum ? sum : __builtin_nanf(""), first + r * down + c);  // As in store_any.
      }
    }
  });
}

// It first pads `from` with rows of zeros, to fill the last vectors of `to`.
void transpose(const Block from, int64_t rows, int64_t columns, const Block to) {
  if (rows % kFloats) from.from(rows).clear(kFloats - rows % kFloats);
  for (int64_t r = 0; r < rows; r += kFloats) {
    for (int64_t c = 0; c < columns; c += 4) transpose_four(from[r] + c, from.pitch, to[c] + r, to.pitch);
  }
}

// The sums of a product that stay in registers: so many rows of so many vectors.
#if defined(__AVX512F__)
constexpr int kRows = 6, kVectors = 4;
#elif defined(__aarch64__)
constexpr int kRows = 5, kVectors = 4;  // Each row's factor takes a register too, so a sixth would spill.
#else
constexpr int kRows = 6, kVectors = 2;
#endif

// A product's left factor is read one float at a time, so it may have any strides.
struct Factor {
  const float* data;
  int64_t down, across;
};

C2D_INLINE Factor plain(Block block) { return {block.data, block.pitch, 1}; }
C2D_INLINE Factor transposed(Block block) { return {block.data, 1, block.pitch}; }

struct Product {
  Factor left;
  Block right, result;
  int64_t rows, depth, columns;
  bool adds;  // Whether to add to the result, or replace it.
};

// Does as many groups of kHeight rows as fit between `row` and `end`.
template <int kHeight, int kWidth>
__attribute__((noinline)) void multiply_rows(const Product& product, int64_t row, int64_t end, int64_t column) {
  const int64_t down = product.left.down, across = product.left.across, pitch = product.right.pitch;
  for (; row + kHeight <= end; row += kHeight) {
    const float *left = product.left.data + row * down, *right = product.right.data + column;
    Floats sums[kHeight][kWidth] = {};
    int64_t k = product.depth;
    do {
      Floats values[kWidth];
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v) values[v] = load(right + v * kFloats);
#pragma GCC unroll 6
      for (int r = 0; r < kHeight; ++r) {
        const Floats factor = spread(left[r * down]);
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v) sums[r][v] = multiply_add(factor, values[v], sums[r][v]);
      }
      left += across, right += pitch;
    } while (--k);
    const Block result{product.result[row] + column, product.result.pitch};
    const bool adds = product.adds;
#pragma GCC unroll 6
    for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v) {
        store(result[r] + v * kFloats, adds ? sums[r][v] + load(result[r] + v * kFloats) : sums[r][v]);
      }
    }
  }
}

template <int kWidth = kVectors>
C2D_INLINE void multiply_columns(const Product& product, int64_t column) {
  if constexpr (kWidth > 1) {
    if (product.columns - column <= (kWidth - 1) * kFloats) return multiply_columns<kWidth - 1>(product, column);
  }
  // Two rows have too few sums to keep the multipliers busy, so six and two are done as two fours.
  const int64_t rows = product.rows, rest = kRows == 6 && rows % 6 == 2 && rows > 2 ? 8 : rows % kRows;
  if (rows > rest) multiply_rows<kRows, kWidth>(product, 0, rows - rest, column);
  if (rest & 12) multiply_rows<4, kWidth>(product, rows - rest, rows, column);
  if (rest & 2) multiply_rows<2, kWidth>(product, rows - rest % 4, rows, column);
  if (rest & 1) multiply_rows<1, kWidth>(product, rows - 1, rows, column);
}

// An element's bits depend only on its row of the left factor and its column of the right. The depth must not be 0.
void multiply(const Product& product) {
  for (int64_t column = 0; column < product.columns; column += kVectors * kFloats) multiply_columns(product, column);
}

}  // namespace
}  // namespace c2dropout
