// The commonest call, from its checks to its kernel, without the interpreter: contiguous tensors and a key on the
// host. For a small tensor, the same steps in Python take longer than all of torch's dropout.
#pragma once

#include <nanobind/stl/tuple.h>

#include "job.h"
#include "tensors.h"

namespace c2dropout {

// The plain kernel's name in a profile.
constexpr char kDropoutName[] = "c2dropout_plain";

// A Rule of rules.py.
using RuleFields = std::tuple<uint64_t, double, bool, double, double>;

inline Rule to_rule(const RuleFields& fields) {
  return std::apply([](auto... each) { return Rule{each...}; }, fields);
}

// Serves one device. It accepts only what checks.py would, and declines the rest with None for Python to explain.
class Shortcut {
 public:
  explicit Shortcut(int device, uint64_t stream_from = UINT64_MAX) : device_(device), stream_from_(stream_from) {}
  virtual ~Shortcut() = default;

  // Gives `out`, or a new tensor if that is None. `source` is the memory of `x`.
  nb::object run(nb::handle x, const Span& source, const Rule& rule, nb::handle key, nb::handle bits, nb::handle out);

 private:
  virtual void launch(const Job& job) = 0;

  int device_;
  uint64_t stream_from_;  // An existing output of so many bytes is written past the caches.
};

void bind_shortcuts(nb::module_& module);
void bind_eager(nb::module_& module);
void bind_replay(nb::module_& module);

}  // namespace c2dropout
