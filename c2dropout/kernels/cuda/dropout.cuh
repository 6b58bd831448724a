// The dropout kernel: y = x * (kept ? scale : 0) over contiguous elements, where y may be x.
//
// A warp works in rounds of 256 elements. In each round a lane owns one byte of the mask, which is one Philox block.
// Neighbouring lanes move neighbouring vectors, so a lane gets the bits for its vector from their owner by a shuffle.
#pragma once

#include "elements.cuh"

enum class Mask { kRead, kDraw, kDrawAndSave };

// variants.py packs this.
struct Job {
  const void* x;
  void* y;
  u8* bits;
  u64 size;
  u64 start;  // The stream's index for element 0.
  Stream stream;
  // If not null, a seed and an offset to add, so that a CUDA graph can draw new masks at each replay.
  const u64* key;
  // If not 0, the index starts again after so many bytes of the mask, and the counter grows by step_counter.
  u64 step_bytes;
  u64 step_counter;
  double scale;
  float scale32;
};

constexpr u32 kWarp = 32, kRound = 8 * kWarp, kAllLanes = 0xFFFFFFFFu;

// The mask of elements 8 * byte and up, of which `valid` has the bits that are inside the tensor.
template <Mask kMask, bool kGeneral>
__device__ __forceinline__ u32 mask_byte(const Job& job, u64 byte, u32 valid) {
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

// The bits for the elements at `position` and up within a round.
template <int kWidth>
__device__ __forceinline__ u32 bits_at(u32 own_byte, u32 position) {
  return kWidth == 8 ? own_byte : __shfl_sync(kAllLanes, own_byte, position / 8) >> position % 8;
}

// kWidth elements make a vector, which x and y are aligned to.
// Only with kGeneral may the start be inside a Philox block, or the job have a key or steps.
template <typename T, int kWidth, int kRounds, Mask kMask, bool kGeneral>
__device__ __forceinline__ void dropout(const Job& job) {
  using Wide = Vector<T, kWidth>;
  using Single = Vector<T, 1>;
  constexpr int kLoads = 8 / kWidth;
  const u32 lane = threadIdx.x % kWarp;
  const u64 first = (u64(blockIdx.x) * (blockDim.x / kWarp) + threadIdx.x / kWarp) * (kRounds * kRound);
  const Real<T> scale = sizeof(T) == 8 ? Real<T>(job.scale) : Real<T>(job.scale32);

  if (first + kRounds * kRound <= job.size) {
    const Wide* x = static_cast<const Wide*>(job.x) + first / kWidth + lane;
    Wide* y = static_cast<Wide*>(job.y) + first / kWidth + lane;
    // Every load is in flight before the first mask is drawn.
    Wide values[kRounds * kLoads];
    u32 bytes[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds * kLoads; ++i) values[i] = x[i * kWarp];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) bytes[i] = mask_byte<kMask, kGeneral>(job, first / 8 + i * kWarp + lane, 0xFF);
#pragma unroll
    for (int i = 0; i < kRounds * kLoads; ++i) {
      const u32 bits = bits_at<kWidth>(bytes[i / kLoads], (i % kLoads * kWarp + lane) * kWidth);
      y[i * kWarp] = scaled(values[i], bits, scale);
    }
    return;
  }

  // At most one warp has a ragged end.
#pragma unroll 1
  for (u64 round = first; round < job.size; round += kRound) {
    const u64 own = round + 8 * lane;
    const u32 valid = own >= job.size ? 0 : own + 8 <= job.size ? 0xFF : (1u << (job.size - own)) - 1;
    const u32 own_byte = mask_byte<kMask, kGeneral>(job, own / 8, valid);
#pragma unroll 1
    for (u32 position = lane; position < kRound; position += kWarp) {
      const u32 bits = bits_at<1>(own_byte, position);
      const u64 i = round + position;
      if (i < job.size) static_cast<Single*>(job.y)[i] = scaled(static_cast<const Single*>(job.x)[i], bits, scale);
    }
  }
}
