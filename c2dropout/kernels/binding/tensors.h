// Reads torch's tensors through their Python interface, so that one build serves every version of torch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

#include "job.h"

namespace c2dropout {

namespace nb = nanobind;

// After the values of DType: the types of a packed mask, and of a key.
constexpr int kBytesType = 4, kWordsType = 5;

inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

// Looked up when the module loads, and never freed.
struct Torch {
  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor = module.attr("Tensor"), parameter = module.attr("nn").attr("Parameter");
  nb::object empty_like = module.attr("empty_like"), get_num_threads = module.attr("get_num_threads");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  nb::object generator_type = module.attr("Generator"), dtype_type = module.attr("dtype"),
             size_type = module.attr("Size");
  nb::object types[6] = {module.attr("float16"), module.attr("bfloat16"), module.attr("float32"),
                         module.attr("float64"), module.attr("uint8"),    module.attr("int64")};
  // Names of attributes.
  nb::object data_ptr = interned("data_ptr"), dtype = interned("dtype"), get_device = interned("get_device"),
             is_contiguous = interned("is_contiguous"), is_cpu = interned("is_cpu"), is_cuda = interned("is_cuda"),
             is_neg = interned("is_neg"), is_nested = interned("is_nested"), nbytes = interned("nbytes"),
             numel = interned("numel"), requires_grad = interned("requires_grad"), shape = interned("shape"),
             storage_offset = interned("storage_offset"), stride = interned("stride"),
             untyped_storage = interned("untyped_storage"), get_offset = interned("get_offset"),
             initial_seed = interned("initial_seed"), set_offset = interned("set_offset"), _words = interned("_words");
};
inline const Torch* torch;

inline nb::object call(nb::handle object, nb::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

// Whether any of torch_private.OBSERVERS must see this thread's operations.
inline bool is_observed(const nb::tuple& observers) {
  for (nb::handle observer : observers) {
    if (nb::bool_(observer())) return true;
  }
  return false;
}

// The memory from a tensor's first element to its last.
struct Run {
  uintptr_t address;
  int64_t size;
  int type;
  int device;  // -1 is the CPU.

  int64_t item_size() const { return type == kWordsType ? 8 : kItemSizes[type]; }
  int64_t bytes() const { return size * item_size(); }
  bool overlaps(const Run& other) const {
    return address < other.address + other.bytes() && other.address < address + bytes();
  }
};

inline bool is_plain_tensor(nb::handle x) { return x.type().is(torch->tensor) || x.type().is(torch->parameter); }

// Nothing, unless `x` passes `check_plain` of checks.py. measure() gives the size, or -1 to decline.
template <typename Measure>
std::optional<Run> span_of(nb::handle x, const Measure& measure) {
  if (!is_plain_tensor(x)) return {};
  try {
    if (is_true(nb::getattr(x, torch->is_nested)) || is_true(call(x, torch->is_neg))) return {};
    Run run{nb::cast<uintptr_t>(call(x, torch->data_ptr)), measure(), 0, -1};
    const nb::object dtype = nb::getattr(x, torch->dtype);
    while (!dtype.is(torch->types[run.type])) {
      if (++run.type > kWordsType) return {};
    }
    if (is_true(nb::getattr(x, torch->is_cuda))) {
      run.device = nb::cast<int>(call(x, torch->get_device));
    } else if (!is_true(nb::getattr(x, torch->is_cpu))) {
      return {};
    }
    const int64_t skipped = nb::cast<int64_t>(call(x, torch->storage_offset));
    const int64_t held = nb::cast<int64_t>(call(call(x, torch->untyped_storage), torch->nbytes)) / run.item_size();
    if (run.size < 0 || (run.size && !run.address) || run.address % run.item_size() || held - skipped < run.size)
      return {};
    return run;
  } catch (const nb::python_error& error) {
    // Sparse tensors and the wrappers of torch.func have no memory to show.
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};
  }
}

// As `span_of`, for a contiguous tensor that has elements.
inline std::optional<Run> run_of(nb::handle x) {
  return span_of(x, [&] {
    const int64_t size = is_true(call(x, torch->is_contiguous)) ? nb::cast<int64_t>(call(x, torch->numel)) : 0;
    return size ? size : -1;
  });
}

}  // namespace c2dropout
