// Reads torch's tensors through their Python interface, so that one build serves every version of torch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

#include "job.h"

namespace c2dropout {

namespace nb = nanobind;

constexpr int kBytesType = 4;  // After the values of DType.

// Looked up when the module loads, and never freed.
struct Torch {
  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor = module.attr("Tensor"), parameter = module.attr("nn").attr("Parameter");
  nb::object empty_like = module.attr("empty_like"), get_num_threads = module.attr("get_num_threads");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  nb::object types[5] = {module.attr("float16"), module.attr("bfloat16"), module.attr("float32"),
                         module.attr("float64"), module.attr("uint8")};
#define C2D_NAME(name) nb::object name = nb::steal(PyUnicode_InternFromString(#name));
  C2D_NAME(data_ptr)
  C2D_NAME(dtype)
  C2D_NAME(get_device)
  C2D_NAME(is_contiguous) C2D_NAME(is_cpu) C2D_NAME(is_cuda) C2D_NAME(is_neg) C2D_NAME(is_nested) C2D_NAME(nbytes)
      C2D_NAME(numel) C2D_NAME(shape) C2D_NAME(storage_offset) C2D_NAME(untyped_storage) C2D_NAME(requires_grad)
          C2D_NAME(get_offset) C2D_NAME(set_offset) C2D_NAME(initial_seed) C2D_NAME(_words)
              C2D_NAME(graphsafe_get_state)
#undef C2D_NAME
};
inline const Torch* torch;

inline nb::object call(nb::handle object, nb::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

// A contiguous tensor's memory.
struct Run {
  uintptr_t address;
  int64_t size;
  int type;
  int device;  // -1 is the CPU.

  int64_t bytes() const { return size * kItemSizes[type]; }
  bool overlaps(const Run& other) const {
    return address < other.address + other.bytes() && other.address < address + bytes();
  }
};

// Nothing, unless `x` has elements and passes the checks of checks.py.
inline std::optional<Run> run_of(nb::handle x) {
  if (!x.type().is(torch->tensor) && !x.type().is(torch->parameter)) return {};
  try {
    if (is_true(nb::getattr(x, torch->is_nested)) || !is_true(call(x, torch->is_contiguous))) return {};
    if (is_true(call(x, torch->is_neg))) return {};
    Run run{nb::cast<uintptr_t>(call(x, torch->data_ptr)), nb::cast<int64_t>(call(x, torch->numel)), 0, -1};
    const nb::object dtype = nb::getattr(x, torch->dtype);
    while (!dtype.is(torch->types[run.type])) {
      if (++run.type > kBytesType) return {};
    }
    if (is_true(nb::getattr(x, torch->is_cuda))) {
      run.device = nb::cast<int>(call(x, torch->get_device));
    } else if (!is_true(nb::getattr(x, torch->is_cpu))) {
      return {};
    }
    const int64_t skipped = nb::cast<int64_t>(call(x, torch->storage_offset)) * kItemSizes[run.type];
    const int64_t held = nb::cast<int64_t>(call(call(x, torch->untyped_storage), torch->nbytes));
    if (!run.size || !run.address || run.address % kItemSizes[run.type] || held < skipped + run.bytes()) return {};
    return run;
  } catch (const nb::python_error& error) {
    // Sparse tensors and the wrappers of torch.func have no memory to show.
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};
  }
}

}  // namespace c2dropout
