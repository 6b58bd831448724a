// The signatures of replay.py. Two calls with the same one pass the same checks, and take the same decisions.
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "shortcut.h"

namespace c2dropout {
namespace {

constexpr int kDeepest = 2;  // A shard is a pair of sequences.

class Signature {
 public:
  explicit Signature(nb::handle key_type) : key_type_(key_type) { bytes_.reserve(512); }

  nb::bytes bytes() const { return nb::bytes(bytes_.data(), bytes_.size()); }
  bool has_cuda() const { return has_cuda_; }

  template <typename Number>
  bool put(char kind, Number number) {
    bytes_.append(1, kind).append(reinterpret_cast<const char*>(&number), sizeof number);
    return true;
  }

  // Each of these is false if the value can have no signature.
  bool add_argument(nb::handle value) {
    if (is_plain_tensor(value)) return add_tensor(value);
    if (!value.type().is(key_type_) && !value.type().is(torch->generator_type)) return add_option(value, 0);
    // Only steps read it. With two, whether they are one object would count as well.
    return !std::exchange(has_source_, true) && put('k', value.type().ptr());
  }

 private:
  bool add_option(nb::handle value, int depth) {
    PyObject* object = value.ptr();
    // Each value of these types is one object, which lasts.
    if (value.is_none() || PyBool_Check(object) || value.type().is(torch->dtype_type)) return put('o', object);
    if (PyFloat_CheckExact(object)) return put('f', PyFloat_AS_DOUBLE(object));
    if (int64_t number; PyLong_CheckExact(object)) return nb::try_cast(value, number) && put('i', number);
    if (PyUnicode_CheckExact(object)) {
      Py_ssize_t length = 0;
      const char* text = PyUnicode_AsUTF8AndSize(object, &length);
      if (!text) return PyErr_Clear(), false;
      put('s', length);
      bytes_.append(text, length);
      return true;
    }
    const bool is_sequence =
        PyTuple_CheckExact(object) || PyList_CheckExact(object) || value.type().is(torch->size_type);
    if (!is_sequence || depth == kDeepest) return false;
    put('t', Py_TYPE(object));
    put('n', PySequence_Fast_GET_SIZE(object));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      if (!add_option(PySequence_Fast_GET_ITEM(object, i), depth + 1)) return false;
    }
    return true;
  }

  bool add_tensor(nb::handle x) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i].first.is(x)) return put('=', i);
    }
    const std::optional<Run> span = span_of(x, [&] { return add_layout(x); });
    if (!span) return false;
    for (const auto& [_, other] : tensors_) {
      if (span->overlaps(other)) return false;  // Whether that is allowed depends on just how they do.
    }
    tensors_.emplace_back(x, *span);
    has_cuda_ |= span->device >= 0;
    constexpr uintptr_t kWidestVector = 16;
    const bool requires_grad = is_true(nb::getattr(x, torch->requires_grad));
    return put('x', std::array<int, 4>{span->type, span->device, int(span->address % kWidestVector), requires_grad});
  }

  // Gives the elements from the first to the last, or -1 if they are past counting.
  int64_t add_layout(nb::handle x) {
    const auto shape = nb::cast<nb::tuple>(nb::getattr(x, torch->shape));
    const auto strides = nb::cast<nb::tuple>(call(x, torch->stride));
    if (strides.size() != shape.size()) return -1;
    int64_t elements = 1;
    bool empty = false;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const int64_t size = nb::cast<int64_t>(shape[axis]), stride = nb::cast<int64_t>(strides[axis]);
      int64_t reach = 0;
      if (__builtin_mul_overflow(size - 1, stride, &reach) || __builtin_add_overflow(elements, reach, &elements))
        return -1;
      empty |= size == 0;
      put('a', std::array<int64_t, 2>{size, stride});
    }
    return empty ? 0 : elements;
  }

  nb::handle key_type_;
  std::string bytes_;
  std::vector<std::pair<nb::handle, Run>> tensors_;
  bool has_source_ = false, has_cuda_ = false;
};

class Signer {
 public:
  Signer(nb::tuple observers, nb::object key_type, nb::callable is_capturing)
      : observers_(observers), key_type_(key_type), is_capturing_(is_capturing) {}

  nb::object sign(const nb::tuple& arguments) const {
    if (is_observed(observers_)) return nb::none();
    Signature signature(key_type_);
    for (nb::handle argument : arguments) {
      if (!signature.add_argument(argument)) return nb::none();
    }
    // Keys are then drawn in another way, and the graph will repeat the call anyway.
    if (signature.has_cuda() && is_true(is_capturing_())) return nb::none();
    signature.put('g', is_true(torch->is_grad_enabled()));
    return signature.bytes();
  }

 private:
  nb::tuple observers_;
  nb::object key_type_;
  nb::callable is_capturing_;
};

}  // namespace

void bind_signer(nb::module_& module) {
  nb::class_<Signer>(module, "Signer").def(nb::init<nb::tuple, nb::object, nb::callable>()).def("sign", &Signer::sign);
}

}  // namespace c2dropout
