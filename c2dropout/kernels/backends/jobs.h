// The jobs, and the part of a job, that the CPU's kernels and the GPU's share.
//
// A job is a kernel's one argument. structs.py reads these declarations, and those beside each kernel, to fill jobs in
// from Python. So a struct that is part of a job starts with its fields, as plain declarations.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The key and the rule of one call. A plan leaves this blank, and the binding fills it in at each run.
struct Draw {
  u64 seed;
  u64 counter;  // offset / 4
  // If not null, a seed and an offset on the GPU to add, so that a CUDA graph can draw new masks at each replay.
  const u64* key;
  // As in rules.py.
  u64 threshold;
  double scale, kept_shift, dropped_shift;
  float scale32, kept_shift32, dropped_shift32;  // Converting on the GPU is slow on most models.
};

// Adds up `parts` by column, in an order that depends only on the shape, and rounds the sums to the targets' type.
struct SumJob {
  void* parts;  // The CPU's kernel overwrites them.
  u64 size, width;
  void* first;  // Receives the columns before `split`, and `second` the others.
  void* second;
  u64 split;
};

// As in CELLS in jobs.py. A GRU whose reset gate comes before a product takes two in each step, kGruReset and kGru.
enum class CellKind : int { kLstm, kGruReset, kGru, kLinearGru, kTanh, kRelu };

// One time step of a recurrent layer, between its matrix products. layers/recurrent.py says what each tensor holds.
// A kind leaves alone those that it does not need, and cells.h shows which may be null.
template <typename T>
struct Cell {
  int kind;  // With `backward`, it is for the CPU. The GPU's kernel has both as template parameters.
  bool backward;
  const T* input;
  const T* product;  // Forward, this step's. Backward, the last one that was made, with one value for each unit.
  const T* bias;
  T* gates;
  const T* h_before;
  T* h;
  const T* c_before;
  T* c;
  const T* factors;
  const T* next_factors;
  T* next_fed;
  const T* dh_above;
  const T* dc_above;
  T* dh;  // This and dc go back one step, in place.
  T* dc;
  T* dgates;
  T* dproduct;
  const i64* lengths;
  i64 step, steps;
  u64 size, width;
  double forget_bias;
  bool drop_states;
  bool carries;  // Whether dh and dc come with gradients in them.
};

// One update of SGD with momentum. Each result is its input, or overlaps none. The parameter's two may be null.
template <typename T>
struct Momentum {
  const T* grad;
  const T* velocity;
  const T* param;
  const float* rate;
  T* step;
  T* new_velocity;
  T* new_param;
  u64 size;
  double momentum;
  bool nesterov;
};

// In the order of FUNCTIONS in jobs.py.
enum class Function : int { kAdd, kRelu, kTanh, kSigmoid, kReluGradient, kTanhGradient, kSigmoidGradient };

// result = function(first[, second]). A gradient takes dY and then Y. The result is an input, or overlaps none.
struct ElementwiseJob {
  int function;  // For the CPU.
  const float* first;
  const float* second;
  float* result;
  i64 size;
};

// Forward, `result` is the softmax of each row of `input`, and `loss` is `factor` times the sum of the cross entropies.
// Backward, `input` is that softmax, and `result` the gradient of that loss, times *dloss.
struct SoftmaxLossJob {
  const float* input;
  const void* labels;
  float* result;
  float* loss;
  const float* dloss;  // Null in the forward pass.
  i64 rows, columns;
  double factor;
  bool long_labels;
};
