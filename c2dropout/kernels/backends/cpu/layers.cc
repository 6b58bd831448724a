// The elementwise float32 kernels of a net's layers. Compiled once per instruction set, like kernel.cc.
#include "floats.h"
#include "job.h"

// These need C2D_INLINE.
#include "../cells.h"
#include "../momentum.h"

namespace c2dropout {
namespace {

using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

// e^x - 1, to a few units in the last place. Beyond the clamp, both of its users have saturated. A NaN stays one.
C2D_INLINE Floats exp_minus_one(Floats x) {
  const Floats limit = Floats{} + 80.f;
  x = x < -limit ? -limit : x > limit ? limit : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves that in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Floats r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  const Floats power = reinterpret<Floats>((reinterpret<Bits>(rounded) + 127) << 23);
  const Floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  return power * (r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail))) + (power - 1.f);
}

template <bool kWhole>
struct Lanes {
  using R = float;
  using V = Floats;
  C2D_INLINE V load(const float* from) const { return load_floats(from + first, kWhole ? kFloats : count); }
  C2D_INLINE void store(float* to, V value) const { store_floats(to + first, value, kWhole ? kFloats : count); }
  static C2D_INLINE V logistic(V x) { return 1.f / (2.f + exp_minus_one(-x)); }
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

}  // namespace

void C2D_ISA::cell(const Cell<float>& cell, int64_t row) {
  static constexpr void (*kKinds[])(Cell<float>, int64_t) = {
      along_row<CellKind::kLstm>,      along_row<CellKind::kGruReset>, along_row<CellKind::kGru>,
      along_row<CellKind::kLinearGru>, along_row<CellKind::kTanh>,     along_row<CellKind::kRelu>};
  kKinds[cell.kind](cell, row);
}

void C2D_ISA::momentum(const Momentum<float>& given, int64_t begin, int64_t end) {
  const Momentum<float> job = given;
  for (; begin + kFloats <= end; begin += kFloats) update_with_momentum(job, Lanes<true>{begin, kFloats});
  if (begin < end) update_with_momentum(job, Lanes<false>{begin, end - begin});
}

}  // namespace c2dropout
