// One time step of a float32 LSTM, after its matrix product. Compiled once per instruction set, like kernel.cc.
// The loops are plain enough for the compiler to vectorise, which a call to the C library's exp would prevent.
#include "job.h"
#include "scalar.h"

namespace c2dropout {
namespace {

// e^x - 1, to a few units in the last place. Beyond the clamp, both of its users have saturated. A NaN stays one.
C2D_INLINE float exp_minus_one(float x) {
  x = x < -80.f ? -80.f : x > 80.f ? 80.f : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves that in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const float rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const float r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  const float power = reinterpret<float>((reinterpret<uint32_t>(rounded) + 127) << 23);
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  return power * (r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail))) + (power - 1);
}

C2D_INLINE float logistic(float x) { return 1 / (2 + exp_minus_one(-x)); }

C2D_INLINE float squash(float x) {
  const float grown = exp_minus_one(2 * x);
  return grown / (grown + 2);
}

void forward(int64_t width, float* __restrict gates, const float* __restrict c_before, float* __restrict c,
             float* __restrict h) {
  for (int64_t k = 0; k < 3 * width; ++k) gates[k] = logistic(gates[k]);
  for (int64_t k = 3 * width; k < 4 * width; ++k) gates[k] = squash(gates[k]);
  for (int64_t k = 0; k < width; ++k) {
    c[k] = gates[width + k] * c_before[k] + gates[k] * gates[3 * width + k];
    h[k] = gates[2 * width + k] * squash(c[k]);
  }
}

void backward(int64_t width, const float* __restrict gates, const float* __restrict c_before, const float* __restrict c,
              float* __restrict dh, float* __restrict dc, float* __restrict di, float* __restrict df,
              float* __restrict dout, float* __restrict dg) {
  for (int64_t k = 0; k < width; ++k) {
    const float i = gates[k], f = gates[width + k], o = gates[2 * width + k], g = gates[3 * width + k];
    const float squashed = squash(c[k]), total = dc[k] + dh[k] * o * (1 - squashed * squashed);
    di[k] = total * g * i * (1 - i);
    df[k] = total * c_before[k] * f * (1 - f);
    dout[k] = dh[k] * squashed * o * (1 - o);
    dg[k] = total * i * (1 - g * g);
    dc[k] = total * f;
    dh[k] = 0;
  }
}

void add(float* __restrict to, const float* __restrict from, int64_t at, int64_t width) {
  if (!from) return;
  for (int64_t k = at; k < at + width; ++k) to[k] += from[k];
}

}  // namespace

void C2D_ISA::cell(const Cell<float>& cell, int64_t row) {
  const int64_t width = cell.width, at = row * width;
  const size_t bytes = width * sizeof(float);
  const bool running = !cell.lengths || cell.step < cell.lengths[row];

  if (!cell.dgates) {
    if (running) return forward(width, cell.gates + 4 * at, cell.c_before + at, cell.c + at, cell.h + at);
    cell.drop_states ? std::memset(cell.c + at, 0, bytes) : std::memcpy(cell.c + at, cell.c_before + at, bytes);
    cell.drop_states ? std::memset(cell.h + at, 0, bytes) : std::memcpy(cell.h + at, cell.h_before + at, bytes);
    return;
  }

  add(cell.dh, cell.dh_above, at, width);
  add(cell.dc, cell.dc_above, at, width);
  float* slopes = cell.dgates + 4 * at;
  if (running) {
    return backward(width, cell.gates + 4 * at, cell.c_before + at, cell.c + at, cell.dh + at, cell.dc + at, slopes,
                    slopes + width, slopes + 2 * width, slopes + 3 * width);
  }
  std::memset(slopes, 0, 4 * bytes);
  if (cell.drop_states) {
    std::memset(cell.dh + at, 0, bytes);
    std::memset(cell.dc + at, 0, bytes);
  }
}

}  // namespace c2dropout
