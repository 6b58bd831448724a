// Reads torch's tensors through DLPack and their Python interface, so that one build serves every version of torch.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <string>
#include <vector>

#include "dlpack.h"

namespace c2dropout {

namespace nb = nanobind;

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// The name of an attribute, made once.
#define C2D_NAME(name)                                         \
  ([] {                                                        \
    static PyObject* made = PyUnicode_InternFromString(#name); \
    return nb::handle(made);                                   \
  }())
#define C2D_GET(object, name) nb::getattr(object, C2D_NAME(name))
#define C2D_CALL(object, name) checked(PyObject_CallMethodNoArgs(nb::handle(object).ptr(), C2D_NAME(name).ptr()))

inline bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

inline const dlpack::Exchange* exchange_of(nb::handle tensor_type) {
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  auto* table = static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!table) throw nb::python_error();
  while (table && table->major != 1) table = table->older;
  if (!table || !table->view) throw nb::import_error("c2dropout needs a torch with version 1 of DLPack's C interface");
  return table;
}

// Looked up when the module loads, and never freed.
struct Torch {
  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor = module.attr("Tensor"), parameter = module.attr("nn").attr("Parameter");
  nb::object get_num_threads = module.attr("get_num_threads"), is_grad_enabled = module.attr("is_grad_enabled");
  nb::object increment_version = module.attr("autograd").attr("graph").attr("increment_version");
  const dlpack::Exchange* exchange = exchange_of(tensor);
};
inline const Torch* torch;

inline uintptr_t current_stream(int device) {
  void* stream = nullptr;
  if (torch->exchange->current_stream(dlpack::kCuda, device, &stream)) throw nb::python_error();
  return reinterpret_cast<uintptr_t>(stream);
}

// Why a kernel cannot be given a tensor's address.
enum class Flaw { kNone, kNotPlain, kNotDense, kShortStorage, kNoMemory, kMisaligned };

// The memory behind a tensor.
struct Memory {
  dlpack::View view{};
  uintptr_t address = 0;
  int64_t item_size = 1, size = 1;
  int64_t bytes = 0;  // From the start of the first element to the end of the last.
  bool contiguous = true;

  bool is_beside(const Memory& other) const {
    return view.device_kind == other.view.device_kind && view.device_index == other.view.device_index;
  }

  bool overlaps(const Memory& other) const {
    return address < other.address + other.bytes && other.address < address + bytes && bytes && other.bytes &&
           is_beside(other);
  }

  // Sparse, nested and meta tensors, and the wrappers of torch.func, have no memory to show.
  Flaw locate(nb::handle x) {
    if (!x.type().is(torch->tensor) && !x.type().is(torch->parameter)) return Flaw::kNotPlain;
    if (torch->exchange->view(x.ptr(), &view)) return PyErr_Clear(), Flaw::kNotDense;
    address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
    item_size = std::max(view.type_bits * view.type_lanes / 8, 1);
    if (std::count(view.shape, view.shape + view.rank, 0)) return size = 0, Flaw::kNone;
    int64_t span = 1;
    for (int axis = view.rank; axis--; size *= view.shape[axis]) {
      contiguous &= view.shape[axis] == 1 || view.strides[axis] == size;
      int64_t reach = 0;
      if (__builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &reach) ||
          __builtin_add_overflow(span, reach, &span)) {
        return Flaw::kNotDense;
      }
    }
    return __builtin_mul_overflow(span, item_size, &bytes) ? Flaw::kNotDense : Flaw::kNone;
  }

  // Whether every element is really there. Sharded training frees the storage of tensors that keep their shapes.
  Flaw verify(nb::handle x) const {
    if (!size) return Flaw::kNone;
    const int64_t skipped = skipped_bytes(x);
    if (held_bytes(x) - skipped < bytes) return Flaw::kShortStorage;
    // The storage of a zero tensor or a functional one starts at null, though a view of it does not.
    if (address <= static_cast<uintptr_t>(skipped)) return Flaw::kNoMemory;
    return address % item_size ? Flaw::kMisaligned : Flaw::kNone;
  }

  Flaw inspect(nb::handle x) {
    const Flaw flaw = locate(x);
    return flaw == Flaw::kNone ? verify(x) : flaw;
  }

  [[noreturn]] void refuse(nb::handle x, Flaw flaw, const std::string& name) const {
    const auto text = [](const nb::object& value) { return std::string(nb::str(value).c_str()); };
    const auto number = [](int64_t value) { return std::to_string(value); };
    if (flaw == Flaw::kNotPlain) {
      throw nb::type_error((name + " must be a plain torch.Tensor, got " + text(x.type().attr("__name__"))).c_str());
    }
    if (flaw == Flaw::kNotDense) {
      const std::string kind = is_true(x.attr("is_nested")) ? "nested" : text(x.attr("layout"));
      const std::string got = "got a " + kind + " one on " + text(x.attr("device"));
      throw nb::type_error((name + " must be a dense tensor with memory of its own, " + got).c_str());
    }
    const std::string problem =
        flaw == Flaw::kShortStorage
            ? " needs " + number(skipped_bytes(x) + bytes) + " bytes of storage, but has " + number(held_bytes(x))
        : flaw == Flaw::kNoMemory ? " has no memory behind it"
                                  : " must start at a multiple of its element size, " + number(item_size) + " bytes";
    throw nb::value_error((name + problem).c_str());
  }

 private:
  int64_t skipped_bytes(nb::handle x) const { return nb::cast<int64_t>(C2D_CALL(x, storage_offset)) * item_size; }
  int64_t held_bytes(nb::handle x) const { return nb::cast<int64_t>(C2D_CALL(C2D_CALL(x, untyped_storage), nbytes)); }
};

// An object, and if it is a tensor with memory, where its elements were. Torch can change that under the same object.
class Sighting {
 public:
  explicit Sighting(nb::handle seen) : object(nb::borrow(seen)) {
    Memory memory;
    if (memory.locate(seen) != Flaw::kNone) return;
    has_memory_ = true, address_ = memory.address, item_size_ = memory.item_size;
    sizes_.reserve(2 * memory.view.rank);
    sizes_.assign(memory.view.shape, memory.view.shape + memory.view.rank);
    sizes_.insert(sizes_.end(), memory.view.strides, memory.view.strides + memory.view.rank);
  }

  bool is_unmoved() const {
    if (!has_memory_) return true;
    dlpack::View now;
    if (torch->exchange->view(object.ptr(), &now)) return PyErr_Clear(), false;
    return reinterpret_cast<uintptr_t>(now.data) + now.byte_offset == address_ &&
           std::max(now.type_bits * now.type_lanes / 8, 1) == item_size_ &&
           2 * static_cast<size_t>(now.rank) == sizes_.size() &&
           std::equal(now.shape, now.shape + now.rank, sizes_.begin()) &&
           std::equal(now.strides, now.strides + now.rank, sizes_.begin() + now.rank);
  }

  nb::object object;

 private:
  bool has_memory_ = false;
  uintptr_t address_ = 0;
  int64_t item_size_ = 0;
  std::vector<int64_t> sizes_;  // The shape, and then the strides.
};

}  // namespace c2dropout
