// The signatures and programs of replay.py.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "shortcut.h"

namespace c2dropout {
namespace {

constexpr int kDeepest = 2;  // A shard is a pair of sequences.

// Two calls with the same one pass the same checks, and take the same decisions.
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
    const std::optional<View> view = view_of(x);
    const std::optional<Span> span = view ? span_in(*view) : std::nullopt;
    if (!span) return false;
    for (int axis = 0; axis < view->rank; ++axis) put('a', std::array{view->shape[axis], view->strides[axis]});
    if (!is_backed(x, *span)) return false;
    for (const auto& [_, other] : tensors_) {
      if (span->overlaps(other)) return false;  // Whether that is allowed depends on just how they do.
    }
    tensors_.emplace_back(x, *span);
    has_cuda_ |= span->device >= 0;
    constexpr uintptr_t kWidestVector = 16;
    const bool requires_grad = is_true(nb::getattr(x, torch->requires_grad));
    return put('x', std::array<int, 4>{span->type, span->device, int(span->address % kWidestVector), requires_grad});
  }

  nb::handle key_type_;
  std::string bytes_;
  std::vector<std::pair<nb::handle, Span>> tensors_;
  bool has_source_ = false, has_cuda_ = false;
};

class Signer {
 public:
  Signer(nb::tuple observers, nb::object key_type, nb::object is_capturing)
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
  nb::object is_capturing_;
};

// Each step calls a function, or makes a tuple if that is None. Its operands are constants, counted from -1 down, or
// else the arguments and then the results of the steps before it.
class Program {
 public:
  using Step = std::pair<nb::object, std::vector<int>>;

  Program(size_t arguments, std::vector<nb::object> constants, std::vector<Step> steps, int result)
      : arguments_(arguments), constants_(std::move(constants)), steps_(std::move(steps)), result_(result) {}

  nb::object run(const nb::tuple& arguments) const {
    if (arguments.size() != arguments_) throw nb::value_error("the program was recorded for other arguments");
    std::vector<nb::object> values;
    values.reserve(arguments_ + steps_.size());
    for (nb::handle argument : arguments) values.push_back(nb::borrow(argument));
    const auto at = [&](int place) { return (place < 0 ? constants_.at(~place) : values.at(place)).ptr(); };
    std::vector<PyObject*> operands;
    operands.reserve(64);
    for (const auto& [function, places] : steps_) {
      operands.clear();
      for (int place : places) operands.push_back(at(place));
      values.push_back(function.is_none()
                           ? tuple_of(operands)
                           : checked(PyObject_Vectorcall(function.ptr(), operands.data(), operands.size(), nullptr)));
    }
    return nb::borrow(at(result_));
  }

 private:
  static nb::object tuple_of(const std::vector<PyObject*>& parts) {
    nb::object made = checked(PyTuple_New(parts.size()));
    for (size_t i = 0; i < parts.size(); ++i) PyTuple_SET_ITEM(made.ptr(), i, Py_NewRef(parts[i]));
    return made;
  }

  size_t arguments_;
  std::vector<nb::object> constants_;
  std::vector<Step> steps_;
  int result_;
};

}  // namespace

void bind_replay(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def(nb::init<size_t, std::vector<nb::object>, std::vector<Program::Step>, int>())
      .def("run", &Program::run);
  nb::class_<Signer>(module, "Signer")
      .def(nb::init<nb::tuple, nb::object, nb::object>(), nb::arg(), nb::arg(), nb::arg().none())
      .def("sign", &Signer::sign);
}

}  // namespace c2dropout
