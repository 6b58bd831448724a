// What the CPU kernels are asked to do. Callers have checked every pointer and size.
#pragma once

#include <cstdint>

#include "../jobs.h"

namespace c2dropout {

// In the order of DTYPES in operands.py.
enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };
constexpr int64_t kItemSizes[] = {2, 2, 4, 8};

// Elements whose mask is drawn at once. Threads divide a tensor at multiples of this.
constexpr int64_t kTile = 256;

// Every axis has two elements or more, and there are fewer than 2^63 in all.
constexpr int kMaxRank = 64;

// As in shards.py.
struct Gap {
  uint64_t period, length;
};

// A rule over contiguous elements. y is x, or does not overlap it. If x is null, only the mask is drawn.
struct Job {
  Draw draw;
  DType dtype;
  const void* x;
  void* y;
  int64_t size;
  bool shifted;
  uint8_t* bits;
  bool draws;    // If true the mask is drawn, and `bits` receives it unless null. If false it is read from `bits`.
  bool streams;  // Whether to write y past the caches, which saves reading it first. It must start at a line.
  // If not 0, the index starts again after so many bytes of the mask, and the counter grows by step_counter.
  int64_t step_bytes;
  uint64_t step_counter;
  int64_t first;   // Which element of the mask x starts at.
  uint64_t start;  // With the gaps, the mask's place in the stream.
  int gap_count;
  Gap gaps[kMaxRank];
};

// Does elements [begin, end) of a job, where begin is a multiple of kTile.
using FlatKernel = void(const Job& job, int64_t begin, int64_t end);

// As in layout.py: a size, and three strides in elements.
struct Axis {
  int64_t size, x, y, mask;
};

// A strided tensor is cut into pieces, at most so long in `along` and so high in `across`.
constexpr int64_t kPieceWidth = 1024;
constexpr int64_t kPieceHeight = 8;

// The bytes of a mask that needs no memory from the caller.
constexpr int64_t kSmallMask = 4096;

// A rule over any layout. The whole mask is drawn first, if at all: drawing is the larger cost, and the mask is a small
// part of the memory traffic.
struct StridedJob {
  Job mask;  // It has no elements to apply the rule to. Its bits may be null if it draws a small mask.
  DType dtype;
  const void* x;
  void* y;
  int64_t size;
  int64_t bytes;
  int rank;
  Axis along, across;
  Axis steps[kMaxRank];  // From piece to piece: in `along`, in `across` if that is longer than 1, and in the rest.
};

// Does pieces [begin, end) of a job.
using StridedKernel = void(const StridedJob& job, int64_t begin, int64_t end);

// As in jobs.py. `mask` has the source as x and the target as y, and the type of all but the input and its gradient.
// If it neither draws nor has bits, every element is kept.
struct FusedJob {
  Job mask;
  DType narrow;
  bool backward;
  int activation;
  const void* second;
  const void* bias;
  uint8_t* saved_bits;
  int64_t width;
  // If `parts` is not 0, the job is cut into so many, and each has a row of `sums` of its own.
  void* sums;
  int64_t parts;
};

// Does elements [begin, end), where begin is a multiple of kTile, and adds the results to `sums` by column unless null.
using FusedKernel = void(const FusedJob& job, int64_t begin, int64_t end, void* sums);

// As in jobs.py. `dropout` leads from the input to the sum, or from the residual's gradient to the input's.
// Its sums are the norm's.
struct NormJob {
  FusedJob dropout;
  const void* sum;
  void* normalised;      // In the backward pass, its gradient.
  const void* sum_grad;  // May be null, as may the bias.
  void* residual_grad;
  const void* weight;  // The parameters and the statistics have the type that arithmetic is done in.
  const void* bias;
  void* statistics;
  int64_t width;
  bool centred;
  double eps;
};

// Does rows [begin, end). The backward pass adds to `sums`: the weight's gradient, and then the bias's.
using NormKernel = void(const NormJob& job, int64_t begin, int64_t end, void* sums);

struct TypedSumJob {
  SumJob job;
  DType dtype;  // Of the targets.
};
using SumKernel = void(const TypedSumJob& job);

// Does one sequence of the batch.
using CellKernel = void(const Cell<float>& cell, int64_t row);

// A product's columns are padded to a multiple of this, and threads divide them at those.
constexpr int64_t kProductBlock = 64;

// result = left * right + bias, where `right` is depth x columns. No size is 0, and the bias may be null.
// If there is no `left`, `right` is only laid out in `panels`. A later job may give those in its place.
struct ProductJob {
  const float* left;
  const float* right;
  float* panels;
  const float* bias;
  float* result;
  int64_t left_down, left_across, right_down, right_across, result_down;  // Strides, in elements.
  int64_t rows, depth, columns;
};

// Does columns [begin, end), which are multiples of kProductBlock.
using ProductKernel = void(const ProductJob& job, int64_t begin, int64_t end);

// Does elements [begin, end).
using MomentumKernel = void(const Momentum<float>& job, int64_t begin, int64_t end);

// Does elements [begin, end).
using ElementwiseKernel = void(const ElementwiseJob& job, int64_t begin, int64_t end);

using SoftmaxLossKernel = void(const SoftmaxLossJob& job);

// Attention's scores are cut into tiles of at most so many queries and keys, and a tile into strips of queries.
constexpr int64_t kMostQueries = 512;
constexpr int64_t kMostKeys = 256;
constexpr int64_t kStrip = 64;
constexpr int64_t kLargestHead = 128;

// The memory that each thread works in, whatever the lengths.
struct alignas(64) AttentionScratch {
  char bytes[1892 << 10];
};

// A tensor with four axes. The stride of one that is broadcast is 0.
struct Matrices {
  void* data;
  DType dtype;
  bool boolean;  // If true, `dtype` means nothing.
  int64_t batch, head, row, column;
};

// As in jobs.py. A task of the forward pass is `tile_queries` queries of one head, with all their keys.
struct AttentionJob {
  Draw draw;
  Matrices query, key, value, mask, output;  // The mask's data may be null.
  float* statistics;                         // Each query's largest score, and the reciprocal of its softmax's sum.
  uint8_t* bits;
  bool draws;  // As in Job.
  bool causal;
  float scale;
  uint64_t start, batch_step, head_step;  // With `first_query`, the MaskPlace.
  int64_t first_query;
  int64_t batch, key_heads, group;  // Each head of the keys serves a group of the queries' heads.
  int64_t queries, keys, key_size, value_size;
  int64_t tile_keys;            // Both passes must have the same, since it decides the order of the bits.
  int64_t tile_queries, tasks;  // The forward pass chooses its own.
};

// Does tasks [begin, end).
using AttentionKernel = void(const AttentionJob& job, int64_t begin, int64_t end, AttentionScratch& scratch);

// A gradient that is a sum over tasks. Those that share a part of it take turns, in the order of their numbers.
struct OrderedSum {
  Matrices target;
  int summed_axes;  // Bit i says whether it is a sum over axis i of the tasks.
  float* partial;   // The sums so far, laid out like the target. This and `turns` are null if no part is shared.
  int64_t* turns;   // How many tasks have added to each part.
};

// A task is one tile. The axes of the tasks are: batch, key head, tile of queries, tile of keys, head in the group.
struct AttentionBackwardJob {
  AttentionJob forward;
  Matrices output;                     // Its gradient.
  OrderedSum query, key, value, mask;  // The mask's target may be null.
};

// Does tasks [begin, end). It may wait for earlier tasks, so other threads must have taken all of those.
using AttentionBackwardKernel = void(const AttentionBackwardJob& job, int64_t begin, int64_t end,
                                     AttentionScratch& scratch);

// Each instruction set has its own copy of the kernels, in a namespace of its name.
#define C2D_DECLARE_KERNELS(isa)              \
  namespace isa {                             \
  FlatKernel flat;                            \
  StridedKernel strided;                      \
  FusedKernel fused;                          \
  NormKernel norm;                            \
  SumKernel column_sums;                      \
  CellKernel cell;                            \
  ProductKernel product;                      \
  MomentumKernel momentum;                    \
  ElementwiseKernel elementwise;              \
  SoftmaxLossKernel softmax_loss;             \
  AttentionKernel attention;                  \
  AttentionBackwardKernel attention_backward; \
  }
C2D_DECLARE_KERNELS(baseline)
C2D_DECLARE_KERNELS(avx2)
C2D_DECLARE_KERNELS(avx512)
C2D_DECLARE_KERNELS(neon)

}  // namespace c2dropout
