// What every dropout kernel is told, where it gets its mask, and what the mask does to a vector.
#pragma once

#include "elements.cuh"
#ifdef C2D_LEAPS
#include "runs.cuh"
#endif

// kAll keeps every element, and is for the fused kernels only.
enum class Mask { kRead, kDraw, kDrawAndSave, kAll };

// As in rules.py.
template <typename R>
struct Rule {
  R scale, kept_shift, dropped_shift;
};

// job.py packs this. It comes first in every kernel's argument.
struct Job {
#ifdef C2D_LEAPS
  Runs runs;
#endif
  const void* x;
  void* y;
  u8* bits;
  u64 size;   // Of the mask.
  u64 start;  // The stream's index for the mask's element 0. Without runs, a multiple of 8.
  Stream stream;
  // If not null, a seed and an offset to add, so that a CUDA graph can draw new masks at each replay.
  const u64* key;
  // If not 0, the index starts again after so many bytes of the mask, and the counter grows by step_counter.
  u64 step_bytes;
  u64 step_counter;
  Rule<double> rule64;
  Rule<float> rule32;  // Converting on the GPU is slow on most models.
};

__device__ __forceinline__ const Rule<double>& rule_in(const Job& job, double) { return job.rule64; }
__device__ __forceinline__ const Rule<float>& rule_in(const Job& job, float) { return job.rule32; }

// Which of the eight elements from `first` on lie before `size`.
__device__ __forceinline__ u32 valid_bits(u64 first, u64 size) {
  return first >= size ? 0 : first + 8 <= size ? 0xFF : (1u << (size - first)) - 1;
}

// Only with kGeneral may the job have a key or steps.
template <bool kGeneral>
__device__ __forceinline__ Stream stream_of(const Job& job) {
  Stream stream = job.stream;
  if (kGeneral && job.key) stream.seed = job.key[0], stream.counter += job.key[1] / 4;
  return stream;
}

// The mask of elements 8 * byte and up, of which `valid` has the bits that are inside the tensor.
template <Mask kMask, bool kGeneral>
__device__ __forceinline__ u32 mask_byte(const Job& job, u64 byte, u32 valid) {
  if (kMask == Mask::kAll) return 0xFF;
  if (kMask == Mask::kRead) return valid ? job.bits[byte] : 0;
  Stream stream = stream_of<kGeneral>(job);
#ifdef C2D_LEAPS
  if (C2D_RAGGED && !valid) return 0;
  const u32 bits = job.runs.draw(stream, job.start, byte);
#else
  u64 block = job.start / 8 + byte;
  if (kGeneral && job.step_bytes) {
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
