// Launches CUDA kernels. The driver's functions arrive as addresses, so nothing here needs CUDA to build or to load.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "profiler.h"

namespace c2dropout {

// Launches on one device, whose primary context this holds.
class Context {
 public:
  // The addresses of cuLaunchKernel, cuCtxGetCurrent, cuCtxGetDevice, cuCtxPushCurrent, cuCtxPopCurrent and
  // cuGetErrorName.
  Context(const std::array<uintptr_t, 6>& functions, uintptr_t context, int device)
      : functions_(functions), context_(context), device_(device) {}

  int device() const { return device_; }

  // `kernel` is a CUkernel, which runs in any context. It has one argument, which the driver copies during the call.
  void launch(const char* name, uintptr_t kernel, uint64_t blocks, unsigned threads, uintptr_t stream,
              const void* argument) const {
    if (blocks >> 31) throw std::length_error("the tensor is too large for one CUDA launch");
    const Profiled profiled(name);
    nb::gil_scoped_release unlocked;  // A launch waits when the stream's queue is full.
    uintptr_t current = 0;
    call(kGetCurrent, &current);
    // The tensor's device need not be the current one, and a new thread has no context at all. Another context on this
    // device, such as a green one, stays current: torch's kernels run there, and its default stream is not ours.
    int device = -1;
    const bool foreign = current != context_ && (call(kGetDevice, &device) != 0 || device != device_);
    if (foreign) check(call(kPush, context_));
    const int result = call(kLaunch, kernel, unsigned(blocks), 1u, 1u, threads, 1u, 1u, 0u, stream, &argument,
                            static_cast<void*>(nullptr));
    if (foreign) call(kPop, &current);
    check(result);
  }

 private:
  enum Function { kLaunch, kGetCurrent, kGetDevice, kPush, kPop, kErrorName };

  template <typename... Arguments>
  int call(Function function, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(functions_[function])(arguments...);
  }

  void check(int result) const {
    if (result == 0) return;
    const char* name = nullptr;
    call(kErrorName, result, &name);
    throw std::runtime_error("the CUDA driver failed with " + (name ? name : "error " + std::to_string(result)) +
                             " on cuda:" + std::to_string(device_));
  }

  std::array<uintptr_t, 6> functions_;
  uintptr_t context_;
  int device_;
};

}  // namespace c2dropout
