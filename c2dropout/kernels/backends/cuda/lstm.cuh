// One time step of an LSTM, after its matrix product: a thread for each hidden unit of each sequence.
// The gates are in Caffe2's order: input, forget, output, candidate.
#pragma once

#include "elements.cuh"

template <typename R>
__device__ __forceinline__ R logistic(R value) {
  return 1 / (1 + exp(-value));
}

template <typename T, bool kForward>
__device__ __forceinline__ void lstm_cell(const Cell<T>& cell) {
  using R = Real<T>;
  const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x, width = cell.width;
  if (i >= cell.size) return;
  const u64 row = i / width, first = i + 3 * row * width;
  const bool running = !cell.lengths || cell.step < cell.lengths[row];
  const R c_before = get<T>(cell.c_before, i);
  R gate[4];
  for (int k = 0; k < 4; ++k) gate[k] = get<T>(cell.gates, first + k * width);

  if constexpr (kForward) {
    for (int k = 0; k < 4; ++k) {
      gate[k] = k < 3 ? logistic(gate[k]) : tanh(gate[k]);
      put<T>(cell.gates, first + k * width, gate[k]);
    }
    const R c = gate[1] * c_before + gate[0] * gate[3];
    put<T>(cell.c, i, running ? c : cell.drop_states ? R(0) : c_before);
    put<T>(cell.h, i, running ? gate[2] * tanh(c) : cell.drop_states ? R(0) : get<T>(cell.h_before, i));
  } else {
    const R dh = get<T>(cell.dh, i) + (cell.dh_above ? get<T>(cell.dh_above, i) : R(0));
    const R dc = get<T>(cell.dc, i) + (cell.dc_above ? get<T>(cell.dc_above, i) : R(0));
    const R squashed = tanh(get<T>(cell.c, i));
    const R total = dc + dh * gate[2] * (1 - squashed * squashed);
    const R slopes[4] = {total * gate[3], total * c_before, dh * squashed, total * gate[0]};
    for (int k = 0; k < 4; ++k) {
      const R derivative = k < 3 ? gate[k] * (1 - gate[k]) : 1 - gate[k] * gate[k];
      put<T>(cell.dgates, first + k * width, running ? slopes[k] * derivative : R(0));
    }
    put<T>(cell.dc, i, running ? total * gate[1] : cell.drop_states ? R(0) : dc);
    put<T>(cell.dh, i, running || cell.drop_states ? R(0) : dh);
  }
}
