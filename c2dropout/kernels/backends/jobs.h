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

// One time step of an LSTM, after its matrix product. Backward reads the gates that forward activated.
template <typename T>
struct Cell {
  T* gates;
  const T* c_before;
  T* c;
  // Forward: h_before gives h. Backward: dh and dc go back one step in place, after taking what comes from above.
  const T* h_before;
  T* h;
  const T* dh_above;  // May be null, as may dc_above and lengths.
  const T* dc_above;
  T* dh;
  T* dc;
  T* dgates;  // Null in the forward pass.
  const i64* lengths;
  i64 step;
  u64 size, width;
  bool drop_states;
};
