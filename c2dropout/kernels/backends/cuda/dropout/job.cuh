// What every dropout kernel is told, where it gets its mask, and what the mask does to a vector.
#pragma once

#include "elements.cuh"
#ifdef C2D_GAPS
#include "runs.cuh"
#endif

// kAll keeps every element, and is for the fused kernels only.
enum class Mask { kRead, kDraw, kDrawAndSave, kAll };

// As in rules.py.
template <typename R>
struct Rule {
  R scale, kept_shift, dropped_shift;
};

// It comes first in the argument of every kernel that masks.
struct Job {
#ifdef C2D_GAPS
  Runs runs;
#endif
  const void* x;
  void* y;
  u8* bits;
  u64 size;   // Of the mask.
  u64 start;  // The stream's index for the mask's element 0. Without runs, a multiple of 8.
  Draw draw;
  // If not 0, the index starts again after so many bytes of the mask, and the counter grows by step_counter.
  u64 step_bytes;
  u64 step_counter;
};

__device__ __forceinline__ Rule<double> rule_in(const Job& job, double) {
  return {job.draw.scale, job.draw.kept_shift, job.draw.dropped_shift};
}
__device__ __forceinline__ Rule<float> rule_in(const Job& job, float) {
  return {job.draw.scale32, job.draw.kept_shift32, job.draw.dropped_shift32};
}

// Which of the eight elements from `first` on lie before `size`.
__device__ __forceinline__ u32 valid_bits(u64 first, u64 size) {
  return first >= size ? 0 : first + 8 <= size ? 0xFF : (1u << (size - first)) - 1;
}

// Only with kIndirect may the job have steps, or a key in the GPU's memory.
template <bool kIndirect>
__device__ __forceinline__ Stream stream_of(const Job& job) {
  Stream stream{job.draw.seed, job.draw.counter, job.draw.threshold};
  if (kIndirect && job.draw.key) stream.seed = job.draw.key[0], stream.counter += job.draw.key[1] / 4;
  return stream;
}

// The mask of elements 8 * byte and up, of which `valid` has the bits that are inside the tensor.
template <Mask kMask, bool kIndirect>
__device__ __forceinline__ u32 mask_byte(const Job& job, u64 byte, u32 valid) {
  if (kMask == Mask::kAll) return 0xFF;
  if (kMask == Mask::kRead) return valid ? job.bits[byte] : 0;
  Stream stream = stream_of<kIndirect>(job);
#ifdef C2D_GAPS
  if (C2D_RAGGED && !valid) return 0;
  const u32 bits = job.runs.draw(stream, job.start, byte);
#else
  u64 block = job.start / 8 + byte;
  if (kIndirect && job.step_bytes) {
    const u64 step = byte / job.step_bytes;
    block -= step * job.step_bytes;
    stream.counter += step * job.step_counter;
  }
  const u32 bits = draw_blocks(stream, block);
#endif
  if (kMask == Mask::kDrawAndSave && valid) job.bits[byte] = bits & valid;
  return bits;
}

struct Bits {
  u32 bits;
  __device__ __forceinline__ bool operator()(int i) const { return bits >> i & 1; }
};

// Applies the job's rule, where kept(i) says whether element i is kept.
template <bool kShifted, typename T, int kCount, typename Kept>
__device__ __forceinline__ Vector<T, kCount> masked(const Job& job, Vector<T, kCount> x, const Kept& kept) {
  const Rule<Real<T>> rule = rule_in(job, Real<T>());
  Real<T> values[kCount];
  unpack(x, values);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] *= kept(i) ? rule.scale : Real<T>(0);
    if (kShifted) values[i] += kept(i) ? rule.kept_shift : rule.dropped_shift;
  }
  pack(values, x);
  return x;
}
