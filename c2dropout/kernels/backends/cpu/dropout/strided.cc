// Applies a packed mask to any layout, in the order of the output's memory. Compiled like kernel.cc.
#include C2D_SHIMS

#include "rules.h"

namespace c2dropout {
namespace {

using RowMask = uint16_t[kPieceWidth / 16];

// At least 16 bits of the mask, from bit `index` on. Those past its end are zero.
C2D_INLINE uint32_t window(const StridedJob& job, uint64_t index) {
  const int64_t byte = index / 8;
  uint32_t word = 0;
  if (__builtin_expect(byte + 4 <= job.bytes, 1)) {
    std::memcpy(&word, job.mask.bits + byte, 4);
  } else {
    for (int i = 0; byte + i < job.bytes; ++i) word |= uint32_t{job.mask.bits[byte + i]} << 8 * i;
  }
  return word >> index % 8;
}

// Bit j of byte i becomes bit i of byte j. Each step swaps the off-diagonal quarters of blocks twice the size.
C2D_INLINE uint64_t transpose_bits(uint64_t square) {
  constexpr uint64_t kQuarters[] = {0x00AA00AA00AA00AA, 0x0000CCCC0000CCCC, 0x00000000F0F0F0F0};
  for (int step = 0; step < 3; ++step) {
    const uint64_t difference = (square ^ square >> (7 << step)) & kQuarters[step];
    square ^= difference | difference << (7 << step);
  }
  return square;
}

// The masks of eight rows, where the mask runs across them: each column's bits are neighbours.
C2D_INLINE void gather_columns(const StridedJob& job, int64_t index, int64_t width, RowMask* rows) {
  for (int64_t first = 0; first < width; first += 8) {
    uint64_t square = 0;
    for (int i = 0; i < 8 && first + i < width; ++i) {
      square |= uint64_t{window(job, index + (first + i) * job.along.mask) & 0xFF} << 8 * i;
    }
    square = transpose_bits(square);
    for (int row = 0; row < kPieceHeight; ++row) reinterpret_cast<uint8_t*>(rows[row])[first / 8] = square >> 8 * row;
  }
}

// bits(i) gives the mask of the sixteen elements from i on.
template <typename Masker, typename T, typename Bits>
C2D_INLINE void do_row(const Masker& masker, const Axis& along, const T* x, T* y, int64_t width, const Bits& bits) {
  int64_t at = 0;
  if (along.x == 1 && along.y == 1) {
    for (; at + 16 <= width; at += 16) masker.sixteen(x + at, y + at, bits(at));
  }
  for (; at + 16 <= width; at += 16) {
    T values[16];
    for (int i = 0; i < 16; ++i) values[i] = x[(at + i) * along.x];
    masker.sixteen(values, along.y == 1 ? y + at : values, bits(at));
    for (int i = 0; i < 16 && along.y != 1; ++i) y[(at + i) * along.y] = values[i];
  }
  for (uint32_t rest = at < width ? bits(at) : 0; at < width; ++at, rest >>= 1) {
    masker.one(x + at * along.x, y + at * along.y, rest & 1);
  }
}

// So many rows, `inner` apart. bits(index, i) is as above, for the row whose mask starts at `index`.
template <typename Masker, typename T, typename Bits>
C2D_INLINE void do_rows(const Masker& masker, const Axis& along, const Axis& inner, const T* x, T* y, int64_t width,
                        int64_t count, int64_t index, const Bits& bits) {
  if (width >= 16 || along.x != 1 || along.y != 1 || inner.x != width || inner.y != width) {
    for (; count--; x += inner.x, y += inner.y, index += inner.mask) {
      do_row(masker, along, x, y, width, [&](int64_t i) { return bits(index, i); });
    }
    return;
  }
  // Short rows that follow on are joined, to fill the vectors.
  uint32_t joined = 0, held = 0;
  for (; count--; index += inner.mask) {
    joined |= (bits(index, 0) & ((1u << width) - 1)) << held;
    if ((held += width) >= 16) masker.sixteen(x, y, joined), x += 16, y += 16, joined >>= 16, held -= 16;
  }
  do_row(masker, along, x, y, held, [=](int64_t) { return joined; });
}

// Where a piece starts. It counts through the steps as an odometer does.
class Cursor {
 public:
  int64_t x = 0, y = 0, mask = 0;
  int64_t counts[kMaxRank];

  Cursor(const StridedJob& job, int64_t piece) : job_(job) {
    for (int i = 0; i < job.rank; ++i) {
      move(i, counts[i] = piece % job.steps[i].size);
      piece /= job.steps[i].size;
    }
  }

  C2D_INLINE void advance() {
    for (int i = 0; i < job_.rank; ++i) {
      if (++counts[i] < job_.steps[i].size) return move(i, 1);
      move(i, 1 - counts[i]);
      counts[i] = 0;
    }
  }

  C2D_INLINE void skip(int axis, int64_t count) { counts[axis] += count, move(axis, count); }

 private:
  C2D_INLINE void move(int axis, int64_t count) {
    const Axis& step = job_.steps[axis];
    x += count * step.x, y += count * step.y, mask += count * step.mask;
  }

  const StridedJob& job_;
};

template <typename Masker>
void apply(const StridedJob& job, int64_t begin, int64_t end, const Masker masker) {
  using T = typename Masker::Element;
  const Axis along = job.along, across = job.across;
  RowMask rows[kPieceHeight] = {};
  Cursor at(job, begin);
  // Where a row is one piece, those of the next axis are taken in a loop of their own, since rows may be short.
  const bool has_inner = job.rank > 1 && job.steps[0].size == 1 && along.mask <= 1;
  const Axis inner = has_inner ? job.steps[1] : Axis{1, 0, 0, 0};
  for (int64_t piece = begin; piece < end; ++piece, at.advance()) {
    const T* x = static_cast<const T*>(job.x) + at.x;
    T* y = static_cast<T*>(job.y) + at.y;
    const int64_t width = at_most(along.size - at.counts[0] * kPieceWidth, kPieceWidth);
    const int64_t count = has_inner ? at_most(inner.size - at.counts[1], end - piece) : 1;
    const int64_t index = at.mask;
    if (has_inner) at.skip(1, count - 1), piece += count - 1;
    if (along.mask == 0) {
      do_rows(masker, along, inner, x, y, width, count, index,
              [bits = job.mask.bits](int64_t row, int64_t) { return uint16_t(-(bits[row >> 3] >> (row & 7) & 1)); });
    } else if (along.mask == 1) {
      do_rows(masker, along, inner, x, y, width, count, index,
              [&](int64_t row, int64_t i) { return uint16_t(window(job, row + i)); });
    } else {
      gather_columns(job, index, width, rows);
      const int64_t height = at_most(across.size - at.counts[1] * kPieceHeight, kPieceHeight);
      for (int64_t row = 0; row < height; ++row) {
        do_row(masker, along, x + row * across.x, y + row * across.y, width,
               [&](int64_t i) { return rows[row][i / 16]; });
      }
    }
  }
}

}  // namespace

void C2D_ISA::strided(const StridedJob& job, int64_t begin, int64_t end) {
  with_masker(job.dtype, job.mask, [&](const auto& masker) { apply(job, begin, end, masker); });
}

}  // namespace c2dropout
