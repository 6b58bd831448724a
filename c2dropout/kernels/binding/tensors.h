// Reads torch's tensors through DLPack and their Python interface, so that one build serves every version of torch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

#include "job.h"

namespace c2dropout {

namespace nb = nanobind;

// DLPack's DLTensor. The shape and the strides belong to the tensor, and last until Python runs again.
struct View {
  static constexpr int32_t kCpu = 1, kCuda = 2;

  char* data;
  int32_t device_kind, device_index, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// The start of version 1 of DLPack's table of functions.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* others[3];
  int (*view)(void* tensor, View* filled);
};

inline const Exchange* exchange_of(nb::handle tensor_type) {
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  auto* table = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!table) throw nb::python_error();
  while (table && table->major != 1) table = table->older;
  if (!table || !table->view) throw nb::import_error("c2dropout needs a torch with version 1 of DLPack's C interface");
  return table;
}

inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

// Looked up when the module loads, and never freed.
struct Torch {
  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor = module.attr("Tensor"), parameter = module.attr("nn").attr("Parameter");
  nb::object generator_type = module.attr("Generator"), dtype_type = module.attr("dtype");
  nb::object size_type = module.attr("Size");
  nb::object empty_like = module.attr("empty_like"), get_num_threads = module.attr("get_num_threads");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  const Exchange* exchange = exchange_of(tensor);

  // Names of attributes: of tensors and storages, of generators, of autograd's contexts, and of a Key.
  nb::object is_neg = interned("is_neg"), nbytes = interned("nbytes"), requires_grad = interned("requires_grad"),
             shape = interned("shape"), storage_offset = interned("storage_offset"),
             untyped_storage = interned("untyped_storage");
  nb::object get_offset = interned("get_offset"), initial_seed = interned("initial_seed"),
             set_offset = interned("set_offset"), graphsafe_get_state = interned("graphsafe_get_state");
  nb::object mark_dirty = interned("mark_dirty"), options = interned("options"),
             save_for_backward = interned("save_for_backward"),
             set_materialize_grads = interned("set_materialize_grads");
  nb::object _words = interned("_words");
};
inline const Torch* torch;

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

inline bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

// Whether any of torch_private.OBSERVERS must see this thread's operations.
inline bool is_observed(const nb::tuple& observers) {
  for (nb::handle observer : observers) {
    if (nb::bool_(observer())) return true;
  }
  return false;
}

// After the values of DType: the types of a packed mask, and of a key.
constexpr int kBytesType = 4, kWordsType = 5;
// DLPack's code and bits for each.
constexpr uint8_t kTypes[][2] = {{2, 16}, {4, 16}, {2, 32}, {2, 64}, {1, 8}, {0, 64}};

// The memory from a tensor's first element to its last.
struct Span {
  uintptr_t address;
  int64_t size;
  int type;
  int device;  // -1 is the CPU.
  bool contiguous;

  int64_t item_size() const { return kTypes[type][1] / 8; }
  int64_t bytes() const { return size * item_size(); }
  bool overlaps(const Span& other) const {
    return address < other.address + other.bytes() && other.address < address + bytes();
  }
};

inline bool is_plain_tensor(nb::handle x) { return x.type().is(torch->tensor) || x.type().is(torch->parameter); }

// Sparse and nested tensors, and the wrappers of torch.func, have no memory to show.
inline std::optional<View> view_of(nb::handle x) {
  if (!is_plain_tensor(x)) return {};
  if (View view; torch->exchange->view(x.ptr(), &view) == 0) return view;
  PyErr_Clear();
  return {};
}

inline std::optional<Span> span_in(const View& view) {
  if (view.device_kind != View::kCpu && view.device_kind != View::kCuda) return {};
  const int device = view.device_kind == View::kCpu ? -1 : view.device_index;
  Span span{reinterpret_cast<uintptr_t>(view.data) + view.byte_offset, 1, 0, device, true};
  while (view.type_code != kTypes[span.type][0] || view.type_bits != kTypes[span.type][1]) {
    if (++span.type > kWordsType) return {};
  }
  for (int axis = view.rank; axis-- && span.size;) {
    const int64_t size = view.shape[axis], stride = view.strides[axis];
    span.contiguous &= size == 1 || stride == span.size;
    int64_t reach = 0;
    if (__builtin_mul_overflow(size - 1, stride, &reach) || __builtin_add_overflow(span.size, reach, &span.size))
      return {};
    if (size == 0) span.size = 0;
  }
  return span;
}

// The rest of `check_plain` in checks.py, and that no negation is pending.
inline bool is_backed(nb::handle x, const Span& span) {
  if (span.address % span.item_size() || is_true(call(x, torch->is_neg))) return false;
  const int64_t held = nb::cast<int64_t>(call(call(x, torch->untyped_storage), torch->nbytes)) / span.item_size();
  const int64_t skipped = nb::cast<int64_t>(call(x, torch->storage_offset));
  // The storage of a zero tensor or a functional one starts at null, though a view of it does not.
  const bool has_memory = span.address > static_cast<uintptr_t>(skipped) * span.item_size();
  return (has_memory || !span.size) && span.size <= held - skipped;
}

// Nothing, unless `x` is contiguous, has elements and passes the checks.
inline std::optional<Span> run_of(nb::handle x) {
  const std::optional<View> view = view_of(x);
  const std::optional<Span> span = view ? span_in(*view) : std::nullopt;
  return span && span->contiguous && span->size && is_backed(x, *span) ? span : std::nullopt;
}

}  // namespace c2dropout
