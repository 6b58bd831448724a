// A net's elementwise work, for the GPU's numbers and the CPU's vectors alike. cells.h describes `Lanes`.
#pragma once

#include "jobs.h"

// As in Caffe2, the velocity has the learning rate in it.
template <typename T, typename Lanes>
C2D_INLINE void update_with_momentum(const Momentum<T>& job, const Lanes& lanes) {
  using R = typename Lanes::R;
  const auto scaled = lanes.load(job.grad) * R(*job.rate);
  const auto velocity = scaled + lanes.load(job.velocity) * R(job.momentum);
  const auto step = job.nesterov ? scaled + velocity * R(job.momentum) : velocity;
  if (job.param) lanes.store(job.new_param, lanes.load(job.param) - step);
  lanes.store(job.new_velocity, velocity);
  lanes.store(job.step, step);
}

template <Function kFunction, typename Lanes, typename V>
C2D_INLINE V evaluate(V x, [[maybe_unused]] V y) {
  if constexpr (kFunction == Function::kAdd)
    return x + y;
  else if constexpr (kFunction == Function::kRelu)
    return x < 0.f ? V{} : x;
  else if constexpr (kFunction == Function::kTanh)
    return Lanes::squash(x);
  else if constexpr (kFunction == Function::kSigmoid)
    return Lanes::logistic(x);
  else if constexpr (kFunction == Function::kReluGradient)
    return y <= 0.f ? V{} : x;
  else if constexpr (kFunction == Function::kTanhGradient)
    return x * (1.f - y * y);
  else
    return x * (1.f - y) * y;
}

// It is -1 if it names no class. The caller has checked them, but another thread or stream may have written since.
C2D_INLINE static i64 label_of(const SoftmaxLossJob& job, i64 row) {
  const i64 label =
      job.long_labels ? static_cast<const i64*>(job.labels)[row] : static_cast<const int*>(job.labels)[row];
  return label >= 0 && label < job.columns ? label : -1;
}
