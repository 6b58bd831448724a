// The float32 kernels of a net's layers, other than products. Compiled once per instruction set, like kernel.cc.
#include "../simd/floats.h"
#include "../job.h"

// These need C2D_INLINE.
#include "../../cells.h"
#include "../../elementwise.h"

namespace c2dropout {
namespace {

using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

// e^x = power * (1 + rest), for x within about 87 of 0.
struct Exponential {
  Floats power, rest;
};

C2D_INLINE Exponential exponential(Floats x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves that in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Floats r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  const Floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  return {reinterpret<Floats>((reinterpret<Bits>(rounded) + 127) << 23),
          r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail))};
}

// e^x - 1, to a few units in the last place. Beyond the clamp, tanh has saturated. A NaN stays one.
C2D_INLINE Floats exp_minus_one(Floats x) {
  const Floats limit = Floats{} + 80.f;
  const auto [power, rest] = exponential(x < -limit ? -limit : x > limit ? limit : x);
  return power * rest + (power - 1.f);
}

// e^x, for x up to 0. What would be subnormal is 0.
C2D_INLINE Floats decay(Floats x) {
  const auto [power, rest] = exponential(x);
  return x < -87.3f ? Floats{} : power * rest + power;
}

template <bool kWhole>
struct Lanes {
  using R = float;
  using V = Floats;
  C2D_INLINE V load(const float* from) const { return load_floats(from + first, kWhole ? kFloats : count); }
  C2D_INLINE void store(float* to, V value) const { store_floats(to + first, value, kWhole ? kFloats : count); }
  static C2D_INLINE V logistic(V x) {
    const V small = decay(x < 0.f ? x : -x);
    return (x < 0.f ? small : V{} + 1.f) / (1.f + small);
  }
  static C2D_INLINE V squash(V x) {
    const V grown = exp_minus_one(2.f * x);
    return grown / (grown + 2.f);
  }
  int64_t first, count;
};

template <CellKind kKind, bool kWhole>
C2D_INLINE void take_step(const Cell<float>& cell, int64_t row, const Lanes<kWhole>& lanes) {
  const CellStep<kKind, float, Lanes<kWhole>> step(cell, row, lanes);
  cell.backward ? step.backward() : step.forward();
}

// The job comes by value, so that the compiler knows that no store changes it.
template <CellKind kKind>
void along_row(const Cell<float> cell, int64_t row) {
  const int64_t width = cell.width, whole = width - width % kFloats;
  for (int64_t first = 0; first < whole; first += kFloats) take_step<kKind, true>(cell, row, {first, kFloats});
  if (whole < width) take_step<kKind, false>(cell, row, {whole, width - whole});
}

// Calls work(lanes) on each vector of elements [begin, end).
template <typename Work>
C2D_INLINE void in_vectors(int64_t begin, int64_t end, const Work& work) {
  for (; begin + kFloats <= end; begin += kFloats) work(Lanes<true>{begin, kFloats});
  if (begin < end) work(Lanes<false>{begin, end - begin});
}

template <Function kFunction>
void apply(const ElementwiseJob job, int64_t begin, int64_t end) {
  in_vectors(begin, end, [&](const auto& lanes) {
    const Floats x = lanes.load(job.first), y = job.second ? lanes.load(job.second) : Floats{};
    lanes.store(job.result, evaluate<kFunction, Lanes<true>>(x, y));
  });
}

// Returns the logarithm of the sum of the row's exponentials, less `chosen`.
double softmax_row(const float* input, float* result, int64_t count, float chosen) {
  const int64_t whole = count - count % kFloats;
  Floats peaks = Floats{} + input[0], sums{};
  for (int64_t k = 0; k < whole; k += kFloats) peaks = load_floats(input + k) > peaks ? load_floats(input + k) : peaks;
  float peak = input[0];
  for (int k = 0; k < kFloats; ++k) peak = peaks[k] > peak ? peaks[k] : peak;
  for (int64_t k = whole; k < count; ++k) peak = input[k] > peak ? input[k] : peak;

  in_vectors(0, count, [&](const auto& lanes) { lanes.store(result, decay(lanes.load(input) - peak)); });
  double total = 0;
  for (int64_t k = 0; k < count; k += kFloats) {
    sums += k < whole ? load_floats(result + k) : load_floats(result + k, count - k);
    if (k % 1024 == 1024 - kFloats || k + kFloats >= count) {  // Rounding would build up in a long row.
      for (int lane = 0; lane < kFloats; ++lane) total += sums[lane];
      sums = Floats{};
    }
  }
  const float share = 1 / total;
  in_vectors(0, count, [&](const auto& lanes) { lanes.store(result, lanes.load(result) * share); });
  return __builtin_log(total) + (peak - chosen);
}

}  // namespace

void C2D_ISA::cell(const Cell<float>& cell, int64_t row) {
  static constexpr void (*kKinds[])(Cell<float>, int64_t) = {
      along_row<CellKind::kLstm>,      along_row<CellKind::kGruReset>, along_row<CellKind::kGru>,
      along_row<CellKind::kLinearGru>, along_row<CellKind::kTanh>,     along_row<CellKind::kRelu>};
  kKinds[cell.kind](cell, row);
}

void C2D_ISA::momentum(const Momentum<float>& given, int64_t begin, int64_t end) {
  const Momentum<float> job = given;
  in_vectors(begin, end, [&](const auto& lanes) { update_with_momentum(job, lanes); });
}

void C2D_ISA::elementwise(const ElementwiseJob& job, int64_t begin, int64_t end) {
  static constexpr void (*kFunctions[])(ElementwiseJob, int64_t, int64_t) = {apply<Function::kAdd>,
                                                                             apply<Function::kRelu>,
                                                                             apply<Function::kTanh>,
                                                                             apply<Function::kSigmoid>,
                                                                             apply<Function::kReluGradient>,
                                                                             apply<Function::kTanhGradient>,
                                                                             apply<Function::kSigmoidGradient>};
  kFunctions[job.function](job, begin, end);
}

void C2D_ISA::softmax_loss(const SoftmaxLossJob& job) {
  double loss = 0;
  for (int64_t row = 0; row < job.rows; ++row) {
    const int64_t label = label_of(job, row);
    if (label < 0) continue;
    const float* const input = job.input + row * job.columns;
    float* const result = job.result + row * job.columns;
    if (job.dloss) {
      const float factor = *job.dloss * job.factor;
      in_vectors(0, job.columns, [&](const auto& lanes) { lanes.store(result, lanes.load(input) * factor); });
      result[label] = (input[label] - 1) * factor;
    } else {
      loss += softmax_row(input, result, job.columns, input[label]);
    }
  }
  if (!job.dloss) *job.loss = loss * job.factor;
}

}  // namespace c2dropout
