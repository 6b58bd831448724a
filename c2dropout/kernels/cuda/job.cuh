// What every dropout kernel is told, where it gets its mask, and what the mask does to a vector.
#pragma once

#include "elements.cuh"

constexpr u32 kWarp = 32, kAllLanes = 0xFFFFFFFFu;

// kAll keeps every element, and is for the fused kernels only.
enum class Mask { kRead, kDraw, kDrawAndSave, kAll };

// As in rules.py.
template <typename R>
struct Rule {
  R scale, kept_shift, dropped_shift;
};

// job.py packs this.
struct Job {
  const void* x;
  void* y;
  u8* bits;
  u64 size;   // Of the mask.
  u64 start;  // The stream's index for the mask's element 0.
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

// The mask of elements 8 * byte and up, of which `valid` has the bits that are inside the tensor.
// Only with kGeneral may the start be inside a Philox block, or the job have a key or steps.
template <Mask kMask, bool kGeneral>
__device__ __forceinline__ u32 mask_byte(const Job& job, u64 byte, u32 valid) {
  if (kMask == Mask::kAll) return 0xFF;
  if (kMask == Mask::kRead) return valid ? job.bits[byte] : 0;
  Stream stream = job.stream;
  u64 block = job.start / 8 + byte;
  if (kGeneral && job.key) stream.seed = job.key[0], stream.counter += job.key[1] / 4;
  if (kGeneral && job.step_bytes) {
    const u64 step = byte / job.step_bytes;
    block -= step * job.step_bytes;
    stream.counter += step * job.step_counter;
  }
  u32 bits = draw_block(stream, block);
  if (kGeneral && job.start % 8) bits = (bits | draw_block(stream, block + 1) << 8) >> job.start % 8 & 0xFF;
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
