// Shows our kernels to torch's profiler, which by itself sees only what goes through the dispatcher.
#pragma once

#include "tensors.h"

namespace c2dropout {

// What Python has told us of the profiler. It is never freed.
struct Profiler {
  nb::object module, flag;  // That attribute of the module says whether a profile is being taken.
  nb::object range;         // range(name) is a context manager.
};
inline const Profiler* profiler;

// A named range in the profile, for as long as this lives. It must be made and destroyed with the GIL held.
class Profiled {
 public:
  explicit Profiled(const char* name) {
    if (!profiler || !is_true(nb::getattr(profiler->module, profiler->flag))) return;
    const nb::object range = profiler->range(name);
    range.attr("__enter__")();
    range_ = range;
  }

  ~Profiled() {
    if (!range_) return;
    PyObject* result = PyObject_CallMethod(range_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
    result ? Py_DECREF(result) : PyErr_WriteUnraisable(range_.ptr());
  }

 private:
  nb::object range_;
};

}  // namespace c2dropout
