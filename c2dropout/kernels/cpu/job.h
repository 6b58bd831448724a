// What the CPU kernels are asked to do. Callers have checked every pointer and size.
#pragma once

#include <cstdint>

namespace c2dropout {

// In the order of kernels.checks.DTYPES.
enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };
constexpr int64_t kItemSizes[] = {2, 2, 4, 8, 1};  // The last is a packed mask's.

// Elements whose mask is drawn at once. Threads divide a tensor at multiples of this.
constexpr int64_t kTile = 256;

// y = x * (kept ? scale : 0), and then + (kept ? kept_shift : dropped_shift) if `shifted`.
struct Rule {
  uint64_t threshold;  // round(p * 2^32)
  double scale;
  bool shifted;
  double kept_shift;
  double dropped_shift;
};

// As in shards.py.
struct Leap {
  uint64_t period, gap;
};

// A rule over contiguous elements. y is x, or does not overlap it. If x is null, only the mask is drawn.
struct Job {
  DType dtype;
  const void* x;
  void* y;
  int64_t size;
  Rule rule;
  uint8_t* bits;
  // If true the mask is drawn from the fields below, and `bits` receives it unless null.
  // If false the mask is read from `bits`.
  bool draw;
  uint64_t seed;
  uint64_t counter;    // offset / 4
  uint64_t start = 0;  // With the leaps, the mask's place in the stream.
  const Leap* leaps = nullptr;
  int leap_count = 0;
  int64_t first = 0;     // Which element of that mask x starts at.
  bool streams = false;  // Whether to write y past the caches, which saves reading it first. It must start at a line.
};

// Does elements [begin, end) of a job, where begin is a multiple of kTile.
using Kernel = void(const Job& job, int64_t begin, int64_t end);

// As in layout.py: a size, and three strides in elements.
struct Axis {
  int64_t size, x, y, mask;
};

// A strided tensor is cut into pieces, at most so long in `along` and so high in `across`.
constexpr int64_t kPieceWidth = 1024, kPieceHeight = 8;
// Every axis has two elements or more, and there are fewer than 2^63 in all.
constexpr int kMaxRank = 64;

// A rule over any layout, with a mask that has been drawn already.
struct StridedJob {
  DType dtype;
  const void* x;
  void* y;
  int64_t size;
  Rule rule;
  const uint8_t* bits;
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
};

// Does elements [begin, end), where begin is a multiple of kTile, and adds the results to `sums` by column unless null.
using FusedKernel = void(const FusedJob& job, int64_t begin, int64_t end, void* sums);

// As in jobs.py. `dropout` leads from the input to the sum, or from the residual's gradient to the input's.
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

// One step of an LSTM, with the fields of cuda/lstm.cuh. It is the backward pass if there are dgates.
struct Cell {
  float* gates;
  const float* c_before;
  float* c;
  const float* h_before;
  float* h;
  const float* dh_above;
  const float* dc_above;
  float* dh;
  float* dc;
  float* dgates;
  const int64_t* lengths;
  int64_t step;
  int64_t size;
  int64_t width;
  int64_t drop_states;
};

// Does one sequence of the batch.
using CellKernel = void(const Cell& cell, int64_t row);

// Each instruction set has its own copy of the kernels, in a namespace of its name.
#define C2D_DECLARE_KERNELS(isa) \
  namespace isa {                \
  Kernel flat;                   \
  StridedKernel strided;         \
  FusedKernel fused;             \
  NormKernel norm;               \
  CellKernel cell;               \
  }
C2D_DECLARE_KERNELS(baseline)
C2D_DECLARE_KERNELS(avx2)
C2D_DECLARE_KERNELS(avx512)
C2D_DECLARE_KERNELS(neon)

}  // namespace c2dropout
