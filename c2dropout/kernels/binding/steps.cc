// The steps of a net's operator, and the test of whether they still apply. core/runtime/prepared.py describes them.
// In Python, that test would take as long as most of the operators of a small net.
#include "plans.h"

namespace c2dropout {
namespace {

class Steps {
 public:
  // `values` are what `inputs` held when the steps were prepared. `outputs` hold their results now.
  Steps(nb::tuple steps, nb::list inputs, nb::list values, nb::list outputs, nb::list readings) : steps_(steps) {
    if (inputs.size() != values.size()) throw nb::value_error("each input needs a value");
    inputs_.reserve(inputs.size()), outputs_.reserve(outputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) inputs_.push_back({inputs[i], Sighting(values[i])});
    for (nb::handle blob : outputs) {
      outputs_.push_back({nb::borrow(blob), C2D_GET(blob, room), Sighting(C2D_GET(blob, value))});
    }
    for (nb::handle each : readings) readings_.push_back({each[0], each[1]});
  }

  // Returns false, and does nothing, if anything is not as it was.
  bool run() const {
    for (const auto& [blob, value] : inputs_) {
      if (!C2D_GET(blob, value).is(value.object) || !value.is_unmoved()) return false;
    }
    for (const auto& [blob, room, value] : outputs_) {
      if (!C2D_GET(blob, room).is(room) || !value.is_unmoved()) return false;
    }
    for (const auto& [read, result] : readings_) {
      if (!read().equal(result)) return false;
    }
    for (const auto& [blob, room, value] : outputs_) {
      if (!C2D_GET(blob, value).is(value.object)) nb::setattr(blob, C2D_NAME(value), value.object);
    }
    for (nb::handle step : steps_) {
      checked(PyObject_CallNoArgs(step.ptr()));
      if (PyErr_CheckSignals()) throw nb::python_error();
    }
    return true;
  }

 private:
  struct Input {
    nb::object blob;
    Sighting value;
  };
  struct Output {
    nb::object blob, room;
    Sighting value;
  };
  struct Reading {
    nb::object read, result;
  };

  nb::tuple steps_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Reading> readings_;
};

}  // namespace

void bind_steps(nb::module_& module) {
  nb::class_<Steps>(module, "Steps")
      .def(nb::init<nb::tuple, nb::list, nb::list, nb::list, nb::list>())
      .def("run", &Steps::run);
}

}  // namespace c2dropout
