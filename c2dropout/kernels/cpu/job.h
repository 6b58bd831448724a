// What the CPU kernels are asked to do. Callers have checked every pointer and size.
#pragma once

#include <cstdint>

namespace c2dropout {

// In the order of kernels.checks.DTYPES.
enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

// Elements whose mask is drawn at once. Threads divide a tensor at multiples of this.
constexpr int64_t kTile = 256;

// y = x * (kept ? scale : 0) over contiguous elements. y is x, or does not overlap it.
struct Job {
  DType dtype;
  const void* x;
  void* y;
  int64_t size;
  double scale;
  // If true the mask is drawn from the fields below, and `bits` receives it unless null.
  // If false the mask is read from `bits`.
  bool draw;
  uint8_t* bits;
  uint64_t threshold;  // round(p * 2^32)
  uint64_t seed;
  uint64_t counter;  // offset / 4
  uint64_t start;    // The stream's index for element 0.
};

// Does elements [begin, end) of a job, where begin is a multiple of kTile.
using Kernel = void(const Job& job, int64_t begin, int64_t end);
Kernel run_baseline, run_avx2, run_avx512, run_neon;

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
CellKernel cell_baseline, cell_avx2, cell_avx512, cell_neon;

}  // namespace c2dropout
