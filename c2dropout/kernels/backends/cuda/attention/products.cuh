// The two matrix products of attention, on the tensor cores. With C2D_WARPGROUPS, four warps start one together and
// must later `await` it. Otherwise each warp does its own at once. The results lie in the same registers either way.
#pragma once

#include "tiles.cuh"

// The rows that must take part in a product together.
constexpr int kTeamRows = C2D_WARPGROUPS ? 64 : 16;
constexpr bool kIsFloat = kSame<Element, float>;

// A warp's part of one tile of scores, or of what is made from them.
using Scores = float[kColumns / 2];

// The same as a left factor.
struct Weights {
  u32 words[kColumns / 2 * sizeof(Element) / 4];

  // Values i and i + 1, where i is even.
  C2D_FUNCTION void set(int i, float left, float right) {
    if constexpr (kIsFloat) {
      words[i] = __float_as_uint(left), words[i + 1] = __float_as_uint(right);
    } else {
      words[i / 2] = rounded_pair<Element>(left, right);
    }
  }

  C2D_FUNCTION void set(const Scores& values) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) set(i, values[i], values[i + 1]);
  }
};

// Four squares of eight chunks. Each lane names one chunk.
template <bool kTransposed = false>
C2D_FUNCTION void load_squares(u32 (&words)[4], u32 chunk) {
#define C2D_LOAD(form)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(shared_address(chunk))                                               \
               : "memory")
  if constexpr (kTransposed) {
    C2D_LOAD(".trans");
  } else {
    C2D_LOAD("");
  }
#undef C2D_LOAD
}

#if C2D_WARPGROUPS

// An instruction names each register of its result, so every width has its own text.
#define C2D_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define C2D_NAMES_32 C2D_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define C2D_NAMES_48 C2D_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define C2D_NAMES_64 C2D_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define C2D_NAMES_80 C2D_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define C2D_NAMES_96 C2D_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define C2D_NAMES_112 C2D_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define C2D_NAMES_128 C2D_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define C2D_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define C2D_SUMS_16 C2D_FOUR(0), C2D_FOUR(4)
#define C2D_SUMS_32 C2D_SUMS_16, C2D_FOUR(8), C2D_FOUR(12)
#define C2D_SUMS_48 C2D_SUMS_32, C2D_FOUR(16), C2D_FOUR(20)
#define C2D_SUMS_64 C2D_SUMS_48, C2D_FOUR(24), C2D_FOUR(28)
#define C2D_SUMS_80 C2D_SUMS_64, C2D_FOUR(32), C2D_FOUR(36)
#define C2D_SUMS_96 C2D_SUMS_80, C2D_FOUR(40), C2D_FOUR(44)
#define C2D_SUMS_112 C2D_SUMS_96, C2D_FOUR(48), C2D_FOUR(52)
#define C2D_SUMS_128 C2D_SUMS_112, C2D_FOUR(56), C2D_FOUR(60)
#define C2D_START(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." C2D_PTX_TYPES " {" C2D_NAMES_##n "}, "

// One step of 16 along the depth: from two tiles, and from registers and a tile whose rows are the depth.
#define C2D_STEPS(n, a, b, c, d, e)                                                        \
  template <bool kAccumulates>                                                             \
  C2D_FUNCTION void product_step(float (&sums)[n / 2], u64 left, u64 right) {              \
    asm volatile(C2D_START(n) "%" #a ", %" #b ", %" #c ", 1, 1, 0, 0;"                     \
                 : C2D_SUMS_##n                                                            \
                 : "l"(left), "l"(right), "n"(int(kAccumulates)));                         \
  }                                                                                        \
  C2D_FUNCTION void product_step(float (&sums)[n / 2], const u32* left, u64 right) {       \
    asm volatile(C2D_START(n) "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", 1, 1, 1, 1;" \
                 : C2D_SUMS_##n                                                            \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));    \
  }
C2D_STEPS(16, 8, 9, 10, 11, 12)
C2D_STEPS(32, 16, 17, 18, 19, 20)
C2D_STEPS(48, 24, 25, 26, 27, 28)
C2D_STEPS(64, 32, 33, 34, 35, 36)
C2D_STEPS(80, 40, 41, 42, 43, 44)
C2D_STEPS(96, 48, 49, 50, 51, 52)
C2D_STEPS(112, 56, 57, 58, 59, 60)
C2D_STEPS(128, 64, 65, 66, 67, 68)

// How an instruction finds a tile, `bytes` past its start: the distance between panels, that between groups of eight
// rows, and the permutation.
template <typename AnyTile>
C2D_FUNCTION u64 descriptor(AnyTile tile, u32 bytes) {
  const u32 low = shared_address(tile.start) / kChunk + (bytes / kChunk + (AnyTile::kPanel / kChunk << 16));
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "n"(8 * kLine / kChunk | 1 << 30));
  return both;
}

// Keeps the compiler from moving what reads or writes these registers across this point.
template <int kCount>
C2D_FUNCTION void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// scores = (the rows of `left` from `warp_row`) @ right.T
// Keeping `left` in registers from tile to tile is no faster, and CUDA 13.0's assembler may then overwrite them.
template <typename Left, typename Right>
C2D_FUNCTION void multiply_transposed(Scores& scores, Left left, int warp_row, Right right) {
  left.start += warp_row / kTeamRows * kTeamRows * kLine;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  product_step<false>(scores, descriptor(left, 0), descriptor(right, 0));
#pragma unroll
  for (int step = 1; step < Left::kPadded / 16; ++step) {
    const u32 panel = step / 4, bytes = step % 4 * 2 * kChunk;
    product_step<true>(scores, descriptor(left, panel * Left::kPanel + bytes),
                       descriptor(right, panel * Right::kPanel + bytes));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// sums += left @ right
template <typename Right>
C2D_FUNCTION void add_product(float (&sums)[Right::kPadded / 2], Weights& left, Right right) {
  pin(sums);
#pragma unroll
  for (u32& word : left.words) asm volatile("" : "+r"(word));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    product_step(sums, left.words + 4 * step, descriptor(right, step * 16 * kLine));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for the product that gives `result`, after which kLater others were started.
template <int kLater = 0, int kCount>
C2D_FUNCTION void await(float (&result)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(result);
}

#else

// Adds the product of 16 rows, two chunks deep, and eight columns.
C2D_FUNCTION void product_step(float* sums, const u32* left, u32 upper, u32 lower) {
#define C2D_STEP(shape, types)                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." types              \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
      "{%0, %1, %2, %3};"                                          \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower))
  if constexpr (kIsFloat) {
    C2D_STEP("m16n8k8", C2D_PTX_TYPES);
  } else {
    C2D_STEP("m16n8k16", C2D_PTX_TYPES);
  }
#undef C2D_STEP
}

// The tensor cores read 11 bits of a float's significand. The nearest such number and what it leaves have 22 between
// them, so three products give nearly all the precision of float32.
template <int kCount>
struct Split {
  u32 large[kCount], small[kCount];

  C2D_FUNCTION void set(int i, u32 word) {
    // The sum would carry the usual NaN over into zero, but then the difference is NaN.
    large[i] = (word + 0x1000) & 0xFFFFE000;
    small[i] = __float_as_uint(__uint_as_float(word) - __uint_as_float(large[i]));
  }
};

// Each addition rounds towards zero. Over a long depth, the small products therefore need sums of their own.
C2D_FUNCTION void product_step(float* sums, float* small_sums, const Split<4>& left, u32 upper, u32 lower) {
  Split<2> right;
  right.set(0, upper), right.set(1, lower);
  product_step(small_sums, left.small, right.large[0], right.large[1]);
  product_step(sums, left.large, right.large[0], right.large[1]);
  product_step(small_sums, left.large, right.small[0], right.small[1]);
}

template <typename Left, typename Right>
C2D_FUNCTION void multiply_transposed(Scores& scores, Left left, int warp_row, Right right) {
#pragma unroll
  for (float& score : scores) score = 0;
  Scores small = {};
#pragma unroll
  for (int chunk = 0; chunk < Left::kPadded / Left::kPerChunk; chunk += 2) {
    u32 rows[4];
    load_squares(rows, left.chunk(lane() % 16, chunk % 8 + lane() / 16) + chunk / 8 * Left::kPanel + warp_row * kLine);
    Split<4> split;
#pragma unroll
    for (int i = 0; i < 4; ++i) split.set(i, rows[i]);
    const u32 own = right.chunk(lane() % 8 + lane() / 16 * 8, chunk % 8 + lane() / 8 % 2) + chunk / 8 * Right::kPanel;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      u32 columns[4];
      load_squares(columns, own + column * kLine);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        if constexpr (kIsFloat) {
          product_step(scores + column / 2 + 2 * i, small + column / 2 + 2 * i, split, columns[i], columns[i + 1]);
        } else {
          product_step(scores + column / 2 + 2 * i, rows, columns[i], columns[i + 1]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kColumns / 2 && kIsFloat; ++i) scores[i] += small[i];
}

template <typename Right>
C2D_FUNCTION void add_product(float (&sums)[Right::kPadded / 2], Weights& left, Right right) {
  if constexpr (kIsFloat) {
    // The instruction expects a thread to hold depths t and t + 4. It has 2t and 2t + 1, and reads those rows to match.
    Split<4> split[kColumns / 8];
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) split[i / 4].set(half_of(i) + i % 2 * 2, left.words[i]);
#pragma unroll
    for (int column = 0; column < Right::kPadded; column += 8) {
      float part[4] = {};  // Over a long row, rounding towards zero would add up.
#pragma unroll
      for (int depth = 0; depth < kColumns; depth += 8) {
        product_step(part, part, split[depth / 8], right.template at<u32>(left_column(), upper_row(), depth, column),
                     right.template at<u32>(left_column() + 1, upper_row(), depth, column));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[column / 2 + i] += part[i];
    }
  } else {
#pragma unroll
    for (int depth = 0; depth < kColumns; depth += 16) {
#pragma unroll
      for (int chunk = 0; chunk < Right::kPadded / 8; chunk += 2) {
        u32 columns[4];
        const u32 own = right.chunk(lane() % 16, chunk % 8 + lane() / 16) + chunk / 8 * Right::kPanel;
        load_squares<true>(columns, own + depth * kLine);
        product_step(sums + 4 * chunk, left.words + depth / 4, columns[0], columns[1]);
        product_step(sums + 4 * chunk + 4, left.words + depth / 4, columns[2], columns[3]);
      }
    }
  }
}

template <int kLater = 0, int kCount>
C2D_FUNCTION void await(float (&)[kCount]) {}

template <int kCount>
C2D_FUNCTION void pin(float (&)[kCount]) {}

#endif
