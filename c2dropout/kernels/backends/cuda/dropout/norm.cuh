// sum = x * factor + residual, and y = sum normalised along each row, where x is an In and both results are Outs.
//
// A team of kTeam threads takes a row: part of a warp, or a whole block. Each thread holds kOctets of it in registers.
// If kOctets is 0 the row is too wide for that, and each pass over it reads memory again.
#pragma once

#include "octets.cuh"

// In the backward pass the job's x is the gradient of y, and its y is that of x.
struct NormJob {
  Masking masking;
  const void* extra;  // Null, or the residual, or in the backward pass the gradient of the sum as a result.
  void* sum;
  void* residual_grad;
  const void* weight;
  const void* bias;  // May be null.
  // For each row: a first estimate of the mean, what that missed, and 1 / sqrt(variance + eps). Keeping the two parts
  // of the mean apart preserves the digits of the deviations when the mean is large.
  void* statistics;
  void* sums;  // For each team: its parts of the gradients of the weight and of the bias.
  u64 rows, width, teams;
  double eps;
};

// Adds up each value over a team. Every thread of the block must call it.
template <int kTeam, typename R, int kCount>
__device__ __forceinline__ void add_up(R (&values)[kCount], u32& turn) {
  constexpr int kWarps = kTeam > kWarp ? kTeam / kWarp : 1;
  const auto among = [&](int lanes) {
#pragma unroll
    for (int distance = lanes / 2; distance; distance /= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], distance);
    }
  };
  among(kTeam / kWarps);
  if (kWarps == 1) return;
  // Calls take turns with two buffers, so that one barrier each is enough.
  __shared__ R parts[2][kCount][kWarps];
  turn ^= 1;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (threadIdx.x % kWarp == 0) parts[turn][i][threadIdx.x / kWarp] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = parts[turn][i][threadIdx.x % kWarps];
  among(kWarps);
}

// One thread's share of one row.
template <int kTeam, int kOctets, bool kAligned>
struct Share {
  static constexpr int kHeld = kOctets ? kOctets : 1;
  u64 start, width;  // The width is 0 past the last row.

  // Calls work(where the octet is held, its column, how many of its elements exist) on each octet.
  template <typename Work>
  __device__ __forceinline__ void each(const Work& work) const {
    const auto one = [&](int held, u64 column) { work(held, column, count_valid<kAligned>(column, width)); };
#pragma unroll
    for (int k = 0; k < kOctets; ++k) one(k, 8 * (k * kTeam + threadIdx.x % kTeam));
    for (u64 column = 8 * (threadIdx.x % kTeam); !kOctets && column < width; column += 8 * kTeam) one(0, column);
  }

  template <Mask kMask>
  __device__ __forceinline__ u32 mask(const Job& job, u64 column, u32 valid) const {
    const u64 index = start + column;
    const u32 bits = mask_byte<kMask, false>(job, index / 8, valid);
    if (kAligned || index % 8 == 0) return bits;
    return (bits | mask_byte<kMask, false>(job, index / 8 + 1, valid > 8 - index % 8) << 8) >> index % 8;
  }
};

template <typename In, typename Out, typename Parameter, bool kCentred, Mask kMask, bool kIndirect, bool kAligned,
          int kTeam, int kOctets>
__device__ __forceinline__ void norm_forward(const NormJob& all) {
  using R = Real<Out>;
  using Own = Share<kTeam, kOctets, kAligned>;
  const Job job = start_masking<kIndirect>(all.masking);
  const u64 row = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / kTeam;
  const Own own{row * all.width, row < all.rows ? all.width : 0};
  const R share = R(1) / R(all.width);
  Octet<In> inputs[Own::kHeld];
  Octet<Out> held[Own::kHeld];
  u32 turn = 0;

  const auto load = [&](int k, u64 column, u32 valid) {
    inputs[k] = load_octet<In, kAligned>(job.x, own.start + column, valid);
    held[k] = load_octet<Out, kAligned>(all.extra, own.start + column, all.extra ? valid : 0);
  };
  // The sum as it was stored, so that the result is what a separate norm would give.
  const auto recall = [&](int k, u64 column, u32 valid, R(&values)[8]) {
    widen_octet(kOctets ? held[k] : load_octet<Out, kAligned>(all.sum, own.start + column, valid), values);
  };

  R mean[1] = {};
  if (kOctets) own.each(load);
  own.each([&](int k, u64 column, u32 valid) {
    if (!kOctets) load(k, column, valid);
    const u32 bits = own.template mask<kMask>(job, column, valid);
    R values[8], residual[8];
    widen_octet(inputs[k], values);
    widen_octet(held[k], residual);
#pragma unroll
    for (int i = 0; i < 8; ++i) mean[0] += values[i] = masked_value<kMask>(job, values[i], bits, i) + residual[i];
    store_octet<kAligned>(all.sum, own.start + column, valid, held[k] = narrow_octet<Out>(values));
  });
  if (kCentred) add_up<kTeam>(mean, turn);
  const R estimate = kCentred ? mean[0] * share : 0;

  R moments[2] = {};
  own.each([&](int k, u64 column, u32 valid) {
    R values[8];
    recall(k, column, valid, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if ((kAligned ? 0 : i) >= valid) continue;
      const R deviation = values[i] - estimate;
      moments[0] += deviation;
      moments[1] = fma(deviation, deviation, moments[1]);
    }
  });
  add_up<kTeam>(moments, turn);
  const R missed = kCentred ? moments[0] * share : 0, variance = moments[1] * share - missed * missed;
  const R inverse = rsqrt((variance < 0 ? R(0) : variance) + R(all.eps));
  if (threadIdx.x % kTeam == 0 && row < all.rows) {
    R* statistics = static_cast<R*>(all.statistics) + 3 * row;
    statistics[0] = estimate, statistics[1] = missed, statistics[2] = inverse;
  }

  own.each([&](int k, u64 column, u32 valid) {
    R values[8], weight[8], bias[8];
    recall(k, column, valid, values);
    widen_octet(load_octet<Parameter, kAligned>(all.weight, column, valid), weight);
    widen_octet(load_octet<Parameter, kAligned>(all.bias, column, all.bias ? valid : 0), bias);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = fma((values[i] - estimate - missed) * inverse, weight[i], bias[i]);
    store_octet<kAligned>(job.y, own.start + column, valid, narrow_octet<Out>(values));
  });
}

// Team t takes rows t, t + teams and so on, and sums the parameters' gradients in that order.
template <typename In, typename Out, typename Parameter, bool kCentred, Mask kMask, bool kIndirect, bool kAligned,
          int kTeam, int kOctets>
__device__ __forceinline__ void norm_backward(const NormJob& all) {
  using R = Real<Out>;
  using Own = Share<kTeam, kOctets, kAligned>;
  const Job job = start_masking<kIndirect>(all.masking);
  const u64 team = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / kTeam;
  const R share = R(1) / R(all.width);
  R parts[Own::kHeld][2][8] = {};
  u32 turn = 0;

  const auto part_at = [&](int which, u64 column) { return (2 * team + which) * all.width + column; };
  const auto store_parts = [&](int k, u64 column, u32 valid) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      store_octet<kAligned>(all.sums, part_at(which, column), valid, narrow_octet<R>(parts[k][which]));
    }
  };

  for (u64 first = 0; first < all.rows; first += all.teams) {
    const u64 row = first + team;
    const bool active = team < all.teams && row < all.rows;
    const Own own{row * all.width, active ? all.width : 0};
    Octet<Out> grads[Own::kHeld], sums[Own::kHeld], extras[Own::kHeld];
    const auto load = [&](int k, u64 column, u32 valid) {
      grads[k] = load_octet<Out, kAligned>(job.x, own.start + column, valid);
      sums[k] = load_octet<Out, kAligned>(all.sum, own.start + column, valid);
      extras[k] = load_octet<Out, kAligned>(all.extra, own.start + column, all.extra ? valid : 0);
    };
    if (kOctets) own.each(load);
    // With 16-bit types too few bytes are in flight, and the registers have no room for the next row. The cache has.
    const auto prefetch = [&](int, u64 column, u32 valid) {
      const void* const tensors[] = {job.x, all.sum, all.extra};
#pragma unroll
      for (const void* tensor : tensors) {
        const Out* next = static_cast<const Out*>(tensor) + own.start + all.teams * all.width + column;
        if (tensor && valid) asm("prefetch.global.L2 [%0];" ::"l"(next));
      }
    };
    if (kOctets && sizeof(Out) == 2 && row + all.teams < all.rows) own.each(prefetch);
    const R* statistics = static_cast<const R*>(all.statistics) + 3 * (active ? row : 0);
    const R estimate = statistics[0], missed = statistics[1], inverse = statistics[2];
    // Drawn while the loads are in flight.
    u32 masks[Own::kHeld];
    const auto draw = [&](int k, u64 column, u32 valid) { masks[k] = own.template mask<kMask>(job, column, valid); };
    if (kOctets) own.each(draw);
    const auto recall = [&](int k, u64 column, u32 valid, R(&grad)[8], R(&normal)[8], R(&weight)[8]) {
      if (!kOctets) load(k, column, valid);
      widen_octet(grads[k], grad);
      widen_octet(sums[k], normal);
      widen_octet(load_octet<Parameter, kAligned>(all.weight, column, valid), weight);
#pragma unroll
      for (int i = 0; i < 8; ++i) normal[i] = (normal[i] - estimate - missed) * inverse;
    };

    R means[2] = {};
    own.each([&](int k, u64 column, u32 valid) {
      R grad[8], normal[8], weight[8];
      recall(k, column, valid, grad, normal, weight);
#pragma unroll
      for (int which = 0; which < 2 && !kOctets; ++which) {
        widen_octet(load_octet<R, kAligned>(all.sums, part_at(which, column), first ? valid : 0), parts[k][which]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if ((kAligned ? 0 : i) >= valid) continue;
        parts[k][0][i] = fma(grad[i], normal[i], parts[k][0][i]);
        parts[k][1][i] += grad[i];
        means[0] = fma(grad[i], weight[i], means[0]);
        means[1] = fma(grad[i] * weight[i], normal[i], means[1]);
      }
      if (!kOctets) store_parts(k, column, valid);
    });
    add_up<kTeam>(means, turn);
    const R level = kCentred ? means[0] * share : 0, tilt = means[1] * share;

    own.each([&](int k, u64 column, u32 valid) {
      R grad[8], normal[8], weight[8], extra[8];
      recall(k, column, valid, grad, normal, weight);
      if (!kOctets) draw(k, column, valid);
      widen_octet(extras[k], extra);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        grad[i] = fma(fma(-normal[i], tilt, fma(grad[i], weight[i], -level)), inverse, extra[i]);
      store_octet<kAligned>(all.residual_grad, own.start + column, valid, narrow_octet<Out>(grad));
#pragma unroll
      for (int i = 0; i < 8; ++i) grad[i] = masked_value<kMask>(job, grad[i], masks[k], i);
      store_octet<kAligned>(job.y, own.start + column, valid, narrow_octet<In>(grad));
    });
  }
  if (kOctets) Own{0, team < all.teams ? all.width : 0}.each(store_parts);
}
