// What a plan launches: a kernel of the CPU's, or one that NVRTC has compiled.
#pragma once

#include <stdexcept>
#include <string>

#include "dispatch.h"
#include "tensors.h"

namespace c2dropout {

class Kernel {
 public:
  Kernel(const std::string& name, size_t job_size) : job_size(job_size), name_(name.c_str()) {}
  virtual ~Kernel() = default;

  // Torch's profiler sees by itself only what goes through the dispatcher.
  void launch(void* job, uint64_t blocks) const {
    if (!is_profiling()) return start(job, blocks);
    const nb::object range = profiler->range(name_);
    range.attr("__enter__")();
    try {
      start(job, blocks);
    } catch (...) {
      range.attr("__exit__")(nb::none(), nb::none(), nb::none());
      throw;
    }
    range.attr("__exit__")(nb::none(), nb::none(), nb::none());
  }

  // That attribute of the owner says whether a profile is being taken, and range(name) is a context. It is never freed.
  struct Profiler {
    nb::object owner, flag, range;
  };
  static inline const Profiler* profiler;

  const size_t job_size;

 private:
  static bool is_profiling() { return profiler && is_true(nb::getattr(profiler->owner, profiler->flag)); }
  virtual void start(void* job, uint64_t blocks) const = 0;

  nb::str name_;
};

class CpuKernel : public Kernel {
 public:
  CpuKernel(const std::string& name, const std::string& instruction_set)
      : Kernel("c2dropout_" + name, named(entries(), name).job_size),
        entry_(named(entries(), name)),
        isa_(named(instruction_sets(), instruction_set)) {}

 private:
  template <typename T>
  static const T& named(const std::vector<T>& all, const std::string& name) {
    for (const T& each : all) {
      if (name == each.name) return each;
    }
    throw std::invalid_argument("this build has no " + name);
  }

  void start(void* job, uint64_t elements) const override {
    if (elements < kThreadedSize) return entry_.run(isa_, job, 1);
    const int threads = nb::cast<int>(torch->get_num_threads());
    nb::gil_scoped_release unlocked;
    entry_.run(isa_, job, threads);
  }

  const Entry& entry_;
  const InstructionSet& isa_;
};

// One device and its primary context. The driver's functions arrive as addresses, so that nothing here needs CUDA to
// build or to load.
struct Driver {
  Driver(nb::callable address_of, uintptr_t context, int device) : context(context), device(device) {
    const auto find = [&](auto*& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(nb::cast<uintptr_t>(address_of(name)));
    };
    find(launch, "cuLaunchKernel"), find(error_name, "cuGetErrorName");
    find(get_context, "cuCtxGetCurrent"), find(get_device, "cuCtxGetDevice");
    find(push, "cuCtxPushCurrent_v2"), find(pop, "cuCtxPopCurrent_v2");
  }

  void check(int result) const {
    if (result == 0) return;
    const char* name = nullptr;
    error_name(result, &name);
    throw std::runtime_error("the CUDA driver failed with " + (name ? name : "error " + std::to_string(result)) +
                             " on cuda:" + std::to_string(device));
  }

  uintptr_t context;
  int device;
  int (*launch)(uintptr_t kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                uintptr_t stream, void** arguments, void* extra);
  int (*error_name)(int, const char**);
  int (*get_context)(uintptr_t*), (*get_device)(int*), (*push)(uintptr_t), (*pop)(uintptr_t*);
};

// It runs where torch's kernels would: in the current stream and context.
class CudaKernel : public Kernel {
 public:
  // `handle` is a CUkernel, which runs in any context.
  CudaKernel(const std::string& name, const Driver& driver, uintptr_t handle, unsigned threads, unsigned shared_bytes,
             size_t job_size)
      : Kernel(name, job_size), driver_(driver), handle_(handle), threads_(threads), shared_bytes_(shared_bytes) {}

 private:
  void start(void* job, uint64_t blocks) const override {
    if (blocks >> 31) throw std::length_error("the tensor is too large for one CUDA launch");
    const uintptr_t stream = current_stream(driver_.device);
    nb::gil_scoped_release unlocked;  // A launch waits when the stream's queue is full.
    uintptr_t current = 0;
    driver_.get_context(&current);
    // The tensor's device need not be the current one, and a new thread has no context at all. Another context on this
    // device, such as a green one, stays current: torch's kernels run there, and its default stream is not ours.
    int device = -1;
    const bool foreign = current != driver_.context && (driver_.get_device(&device) != 0 || device != driver_.device);
    if (foreign) driver_.check(driver_.push(driver_.context));
    const int result = driver_.launch(handle_, blocks, 1, 1, threads_, 1, 1, shared_bytes_, stream, &job, nullptr);
    if (foreign) driver_.pop(&current);
    driver_.check(result);
  }

  Driver driver_;
  uintptr_t handle_;
  unsigned threads_, shared_bytes_;
};

}  // namespace c2dropout
