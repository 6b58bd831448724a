// A float32 matrix product. Compiled once per instruction set, like kernel.cc.
//
// The right factor is laid out in panels, each two vectors wide, with zeros past its last column. A tile of the result
// stays in registers while a panel streams by. A factor that is used many times is laid out once, by a job of its own.
#include "../simd/transpose.h"
#include "../job.h"

namespace c2dropout {
namespace {

constexpr int64_t kPanel = 2 * kFloats;
constexpr int64_t kPieceDepth = 128;  // Of the panels that a product lays out as it goes, on the stack.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kMostRows = 10;  // These have 32 registers.
#else
constexpr int kMostRows = 6;
#endif
static_assert(kProductBlock % (2 * kPanel) == 0);

// Adjacent panels from `column` on, for the depths from `first`. Its sums are added to those of the earlier depths.
struct Piece {
  const float* panels;
  int64_t column, first, depth;
};

template <int kRows, int kPanels>
void multiply_tile(const ProductJob& job, const Piece& piece, int64_t row) {
  constexpr int kVectors = 2 * kPanels;
  const int64_t depth = piece.depth, down = job.left_down, along = job.left_across;
  const float *left = job.left + row * down + piece.first * along, *panel = piece.panels;
  Floats sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k, panel += kPanel, left += along) {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load_floats(panel + v / 2 * kPanel * depth + v % 2 * kFloats);
#pragma GCC unroll 10
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += left[r * down] * right[v];
    }
  }

  const int64_t count = job.columns - piece.column, stride = job.result_down;
  float* const result = job.result + row * stride + piece.column;
  const float* const addend = piece.first ? result : job.bias ? job.bias + piece.column : nullptr;
  const int64_t addend_stride = piece.first ? stride : 0;
  float spare[kRows][kVectors * kFloats];
  const bool is_whole = count >= kVectors * kFloats;
#pragma GCC unroll 10
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (is_whole && addend) sums[r][v] += load_floats(addend + r * addend_stride + v * kFloats);
      store_floats((is_whole ? result + r * stride : spare[r]) + v * kFloats, sums[r][v]);
    }
  }
  for (int r = 0; r < kRows && !is_whole; ++r) {
    for (int64_t j = 0; j < count; ++j) {
      result[r * stride + j] = addend ? spare[r][j] + addend[r * addend_stride + j] : spare[r][j];
    }
  }
}

template <int kRows>
C2D_INLINE void multiply_rows(const ProductJob& job, const Piece& piece, int64_t rows, int64_t row) {
  if constexpr (kRows > 3) {
    if (rows < kRows) return multiply_rows<kRows - 1>(job, piece, rows, row);
  }
  multiply_tile<kRows, 1>(job, piece, row);
}

// With fewer than three rows, one panel's sums would wait for each other, so a piece has two.
int64_t piece_width(const ProductJob& job) { return job.rows < 3 ? 2 * kPanel : kPanel; }

void multiply_piece(const ProductJob& job, const Piece& piece) {
  if (job.rows == 1) return multiply_tile<1, 2>(job, piece, 0);
  if (job.rows == 2) return multiply_tile<2, 2>(job, piece, 0);
  const int64_t tiles = (job.rows + kMostRows - 1) / kMostRows, least = job.rows / tiles, longer = job.rows % tiles;
  for (int64_t tile = 0, row = 0; tile < tiles; row += least + (tile++ < longer)) {
    multiply_rows<kMostRows>(job, piece, least + (tile < longer), row);
  }
}

void lay_out(const ProductJob& job, int64_t column, int64_t first, int64_t depth, float* panel) {
  const int64_t count = at_most(job.columns - column, kPanel);
  const int64_t down = job.right_down, across = job.right_across;
  if (count < kPanel) std::memset(panel, 0, depth * kPanel * sizeof(float));
  if (count <= 0) return;
  const float* const from = job.right + first * down + column * across;
  int64_t k = 0;
  if (count == kPanel && across == 1) {
    for (; k < depth; ++k) std::memcpy(panel + k * kPanel, from + k * down, kPanel * sizeof(float));
  } else if (count == kPanel && down == 1) {
    k = depth - depth % 4;
    for (int64_t j = 0; j < kPanel; j += kFloats) {
      for (int64_t i = 0; i < k; i += 4) transpose_four(from + i + j * across, across, panel + i * kPanel + j, kPanel);
    }
  }
  for (; k < depth; ++k) {
    for (int64_t j = 0; j < count; ++j) panel[k * kPanel + j] = from[k * down + j * across];
  }
}

}  // namespace

void C2D_ISA::product(const ProductJob& job, int64_t begin, int64_t end) {
  if (!job.left) {
    for (int64_t at = begin; at < end; at += kPanel) lay_out(job, at, 0, job.depth, job.panels + at * job.depth);
    return;
  }
  const int64_t width = piece_width(job);
  alignas(64) float panels[2 * kPanel * kPieceDepth];
  for (int64_t column = begin; column < at_most(end, job.columns); column += width) {
    if (job.panels) multiply_piece(job, {job.panels + column * job.depth, column, 0, job.depth});
    for (int64_t first = 0; first < job.depth && !job.panels; first += kPieceDepth) {
      const int64_t depth = at_most(job.depth - first, kPieceDepth);
      for (int64_t j = 0; j < width; j += kPanel) lay_out(job, column + j, first, depth, panels + j * depth);
      multiply_piece(job, {panels, column, first, depth});
    }
  }
}

}  // namespace c2dropout
