// What the attention kernels are told: the job, and the variant as macros, which kernels.py defines.
//
// All four kernels have one shape. A block stays with kRows rows of the matrix of scores, 16 for each warp, and walks
// along them in tiles of kColumns. The rows are queries, except in the kernel for the keys' and values' gradients.
#pragma once

#include "elements.cuh"

struct NoBias {};
struct Allowed {
  u8 flag;
};

using Element = C2D_ELEMENT;
using Bias = C2D_BIAS;  // NoBias, Allowed, Element or float.
// The head sizes, rounded up to whole chunks.
constexpr int kKeySize = C2D_KEY_SIZE, kValueSize = C2D_VALUE_SIZE;
constexpr int kRows = C2D_ROWS, kColumns = C2D_COLUMNS, kThreads = 2 * kRows;
static_assert(kColumns == 32 || kColumns == 64);
constexpr int kStages = C2D_STAGES;
constexpr bool kCausal = C2D_CAUSAL;
constexpr bool kDraws = C2D_DRAWS;        // If not, the mask is read from `bits`.
constexpr bool kIndirect = C2D_INDIRECT;  // Whether the key is in the GPU's memory.
constexpr bool kRagged = C2D_RAGGED;      // Whether a row of the mask may start inside a Philox block.
constexpr bool kBiasGradient = C2D_BIAS_GRADIENT;
constexpr bool kSumsHeads = C2D_SUMS_HEADS;  // Whether summed_heads is above 1.

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

constexpr bool kHasBias = !kSame<Bias, NoBias>, kAdds = kHasBias && !kSame<Bias, Allowed>;

// One for each batch entry and head. The strides are in bytes, and the elements of a row are adjacent.
struct Matrices {
  char* start;
  i64 batch, head;
  u32 row;
};

// As `divisor` in variants.py makes it.
struct Divisor {
  u32 number, magic, shift;

  // Returns the remainder of `n`, which becomes the quotient.
  __device__ __forceinline__ int take(u32& n) const {
    const u32 whole = n;
    n = quotient(n, magic, shift);
    return whole - n * number;
  }
};

struct AttentionJob {
  Draw draw;
  // Each row of an input starts at a multiple of 16 bytes, and is padded to one. Those of the results need not.
  Matrices query, key, value, bias, output, output_grad, query_grad, key_grad, value_grad, bias_grad;
  float* statistics;  // For each query, the top score and the log of the sum of the weights.
  float* terms;       // For each head, kTerms rows of padded length, which the first backward kernel leaves.
  u32* bits;          // For each head and 32 keys, a word for each query. A kernel that draws may have none.
  u64 head_words;     // Of the bits. If causal from the first query, those queries are left out that precede the keys.
  u64* saved_key;
  u64 start, batch_step, head_step;  // As in MaskPlace.
  int first_query;
  int batches, heads, queries, keys, key_size, value_size;
  Divisor group;     // The queries' heads for each of the keys'.
  int bias_columns;  // How many there are in memory.
  int bias_step;     // 0 if they are all alike, and otherwise 1.
  // So many batch entries and heads add to one block's result.
  int summed_batches, summed_heads;
  Divisor together, pieces, result_heads;  // As in Share.
  u32 first_result;
  float scale;
};

#define C2D_FUNCTION __device__ __forceinline__

C2D_FUNCTION constexpr int parts(u32 whole, u32 part) { return (whole + part - 1) / part; }
C2D_FUNCTION constexpr int rounded_up(int number, int unit) { return parts(number, unit) * unit; }

struct Head {
  int batch, index;

  C2D_FUNCTION char* of(const Matrices& all) const { return all.start + batch * all.batch + index * all.head; }
  C2D_FUNCTION i64 number(const AttentionJob& job) const { return i64(batch) * job.heads + index; }
  C2D_FUNCTION Head of_keys(const AttentionJob& job) const {
    return {batch, int(quotient(index, job.group.magic, job.group.shift))};
  }
};

// Which of the pieces of which head a block takes. Neighbouring blocks share a head, and so find its tiles in the
// cache. Causal pieces differ in length, and those with low numbers must be the long ones. Several heads then start
// `together`, which leaves short pieces to fill the end.
struct Share {
  Head head;
  int piece;

  C2D_FUNCTION explicit Share(const AttentionJob& job) {
    u32 rest = blockIdx.x;
    const int turn = kCausal ? job.together.take(rest) : 0;
    piece = job.pieces.take(rest);
    if (kCausal) rest = rest * job.together.number + turn;
    rest += job.first_result;
    head.index = job.result_heads.take(rest) * (kSumsHeads ? job.summed_heads : 1), head.batch = rest;
  }
};

// A thread holds a part of its warp's 16 rows, in the order of the matrix instructions' results. Its value i is in row
// upper_row() + 8 * half_of(i), and in column left_column() + column_of(i).
C2D_FUNCTION int lane() { return threadIdx.x % kWarp; }
C2D_FUNCTION int upper_row() { return lane() / 4; }
C2D_FUNCTION int left_column() { return lane() % 4 * 2; }
C2D_FUNCTION constexpr int half_of(int i) { return i / 2 % 2; }
C2D_FUNCTION constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// The shuffle tells the compiler that the whole warp has one value.
C2D_FUNCTION int first_row_of_warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) * 16; }

// The four threads that share a row each get their sum, or their maximum.
C2D_FUNCTION float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

C2D_FUNCTION float row_maximum(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}
