// functional.dropout with its default options, as functional/direct.py defines it, without the interpreter.
// Between torch's operators a bytecode costs several times what it does in a loop, since it misses every cache.
#include <deque>

#include "shortcut.h"

namespace c2dropout {
namespace {

// Takes a seed and an offset from a CUDA generator. No other thread comes between the reading and the writing, since
// neither gives up the GIL. A Key holds them as signed words, and its constructor takes unsigned ones.
template <typename Word>
nb::tuple reserve(nb::handle generator) {
  constexpr uint64_t kOffsetStep = 8;
  const uint64_t offset = nb::cast<uint64_t>(call(generator, torch->get_offset));
  // Through a twin that shares its state: set_offset also tells cuDNN's RNNs that the generator was seeded again, and
  // each would then wait for the GPU to draw a new seed, which cannot be captured in a graph.
  nb::getattr(call(generator, torch->graphsafe_get_state), torch->set_offset)(offset + kOffsetStep);
  const uint64_t seed = nb::cast<uint64_t>(call(generator, torch->initial_seed));
  return nb::make_tuple(static_cast<Word>(seed), static_cast<Word>(offset));
}

class Eager {
 public:
  // _native.pyi lists the parts.
  explicit Eager(const nb::kwargs& parts)
      : observers_(parts["observers"]),
        tools_for_(parts["tools_for"]),
        rule_for_(parts["rule_for"]),
        key_type_(parts["key_type"]),
        draw_seed_(parts["draw_seed"]),
        is_capturing_(parts["is_capturing"]),
        attach_(parts["attach"]),
        largest_to_redraw_(nb::cast<int64_t>(parts["largest_to_redraw"])) {}

  nb::object forward(nb::handle x, nb::handle p) {
    const double ratio = PyFloat_CheckExact(p.ptr()) ? PyFloat_AS_DOUBLE(p.ptr()) : 0;
    if (!(ratio > 0 && ratio <= 1) || is_observed()) return nb::none();
    const std::optional<Run> source = run_of(x);
    if (!source || source->type == kBytesType) return nb::none();
    const bool records = is_true(nb::getattr(x, torch->requires_grad)) && is_true(torch->is_grad_enabled());
    const bool on_cpu = source->device < 0;
    if (on_cpu ? records && source->size > largest_to_redraw_ : is_true(is_capturing_())) return nb::none();
    const Tools& tools = tools_for(source->device);
    if (!tools.shortcut) return nb::none();

    const nb::object key = nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(key_type_.ptr()), 0));
    if (!key) throw nb::python_error();
    nb::setattr(key, torch->_words, on_cpu ? nb::make_tuple(draw_seed_(), 0) : reserve<int64_t>(tools.generator));
    nb::object y = tools.shortcut->run(x, *source, rule_for(p), key, nb::none(), nb::none());
    if (!records || y.is_none()) return y;
    return attach_(x, nb::make_tuple(y, nb::none(), nb::make_tuple(p, key, nb::tuple(), false, nb::tuple())));
  }

  nb::object backward(nb::handle grad, nb::handle p, nb::handle key) {
    if (!PyFloat_CheckExact(p.ptr()) || is_true(torch->is_grad_enabled()) || is_observed()) return nb::none();
    const std::optional<Run> source = run_of(grad);
    Shortcut* shortcut = source ? tools_for(source->device).shortcut : nullptr;
    return shortcut ? shortcut->run(grad, *source, rule_for(p), key, nb::none(), nb::none()) : nb::none();
  }

 private:
  struct Tools {
    nb::object owner, generator;
    Shortcut* shortcut = nullptr;
  };

  bool is_observed() const {
    for (nb::handle observer : observers_) {
      if (nb::bool_(observer())) return true;
    }
    return false;
  }

  const Tools& tools_for(int device) {
    while (tools_.size() < size_t(device) + 2) tools_.emplace_back();
    Tools& tools = tools_[device + 1];
    if (!tools.owner) {
      const nb::object both = tools_for_(device);
      if (!tools.owner) tools = {both[0], both[1], both[0].is_none() ? nullptr : nb::cast<Shortcut*>(both[0])};
    }
    return tools;
  }

  Rule rule_for(nb::handle p) {
    if (PyFloat_AS_DOUBLE(p.ptr()) != last_ratio_) {
      last_rule_ = to_rule(nb::cast<RuleFields>(rule_for_(p)));
      last_ratio_ = PyFloat_AS_DOUBLE(p.ptr());
    }
    return last_rule_;
  }

  nb::tuple observers_;
  nb::object tools_for_, rule_for_, key_type_, draw_seed_, is_capturing_, attach_;
  int64_t largest_to_redraw_;
  std::deque<Tools> tools_;  // By device, from the CPU's -1. Growing it moves none of them.
  double last_ratio_ = -1;
  Rule last_rule_{};
};

}  // namespace

void bind_eager(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("reserve", &reserve<uint64_t>);
  nb::class_<Eager>(module, "Eager")
      .def(nb::init<const nb::kwargs&>())
      .def("forward", &Eager::forward, any, any)
      .def("backward", &Eager::backward, any, any, any);
}

}  // namespace c2dropout
