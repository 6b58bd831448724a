// An update of SGD with momentum, for the GPU's numbers and the CPU's vectors alike. cells.h describes `Lanes`.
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
