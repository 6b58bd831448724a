// The two image layers that take many passes in ATen. Each thread has one element of the input.
#pragma once

#include "elements.cuh"

// The windows along one spatial axis.
struct Span {
  i64 size, windows, kernel, stride, before;
};

// The tensors are [outer, depth, height, width, inner].
struct Pool {
  const void* x;
  const void* y;
  const void* dy;
  void* dx;
  u64 size, inner;
  Span spans[3];
};

// Index is u32 if every count is under 2^31.
template <typename T, typename Index>
__device__ __forceinline__ void max_pool_gradient(const Pool& pool) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x, inner = pool.inner;
  if (i >= pool.size) return;
  Index rest = inner == 1 ? i : i / inner, first[3], end[3], windows[3];
  const Index channel = i - rest * inner;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const Span& span = pool.spans[axis];
    const Index size = span.size, kernel = span.kernel, stride = span.stride;
    first[axis] = 0, end[axis] = windows[axis] = span.windows;
    if (size == 1) continue;  // No window holds only padding.
    // A negative pad skips elements. Their positions wrap around, to beyond every window.
    const Index at = rest % size + Index(span.before);
    rest /= size;
    first[axis] = at < kernel ? 0 : (at - kernel) / stride + 1;
    end[axis] = min(Index(at / stride + 1), windows[axis]);
  }

  const Real<T> x = get<T>(pool.x, i);
  Real<T> sum = 0;
  for (Index d = first[0]; d < end[0]; ++d) {
    for (Index h = first[1]; h < end[1]; ++h) {
#pragma unroll 1
      for (Index w = first[2]; w < end[2]; ++w) {
        const Index window = (((rest * windows[0] + d) * windows[1] + h) * windows[2] + w) * inner + channel;
        sum += get<T>(pool.dy, window) * Real<T>(get<T>(pool.y, window) == x);
      }
    }
  }
  put<T>(pool.dx, i, sum);
}

// The tensors are [outer, channels, inner], and `scale` holds Real<T>.
struct Response {
  const void* x;
  void* y;
  void* scale;
  const void* dy;
  void* dx;
  u64 size, channels, inner, below, above;
  double weight, beta, bias;
};

// The sum of term(j) over the elements j from `below` channels before element i to `above` after it.
template <typename R, typename Index, typename Term>
__device__ __forceinline__ R sum_around(const Response& job, Index i, Index below, Index above, const Term& term) {
  const Index inner = job.inner, channels = job.channels, channel = i / inner % channels;
  const Index before = min(below, channel), count = before + 1 + min(above, Index(channels - 1 - channel));
  R sum = 0;
  for (Index k = 0, j = i - before * inner; k < count; ++k, j += inner) sum += term(j);
  return sum;
}

// Writes whichever of y and scale is not null.
template <typename T, typename Index>
__device__ __forceinline__ void lrn(const Response& job) {
  using R = Real<T>;
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= job.size) return;
  const auto square = [&](Index j) { return get<T>(job.x, j) * get<T>(job.x, j); };
  const R scale = sum_around<R, Index>(job, i, job.below, job.above, square) * R(job.weight) + R(job.bias);
  if (job.scale) put<R>(job.scale, i, scale);
  if (job.y) put<T>(job.y, i, get<T>(job.x, i) * pow(scale, -R(job.beta)));
}

template <typename T, typename Index>
__device__ __forceinline__ void lrn_gradient(const Response& job) {
  using R = Real<T>;
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= job.size) return;
  const auto share = [&](Index j) { return get<T>(job.dy, j) * get<T>(job.y, j) / get<R>(job.scale, j); };
  // The windows that hold a channel are the mirror image of its own.
  const R sum = sum_around<R, Index>(job, i, job.above, job.below, share);
  const R direct = get<T>(job.dy, i) * pow(get<R>(job.scale, i), -R(job.beta));
  put<T>(job.dx, i, direct - 2 * R(job.weight) * R(job.beta) * get<T>(job.x, i) * sum);
}
