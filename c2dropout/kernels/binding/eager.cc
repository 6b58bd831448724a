// functional.dropout with its default options, as functional/direct.py defines it, without the interpreter.
// Between torch's operators a bytecode costs several times what it does in a loop, since it misses every cache.
#include <deque>

#include "shortcut.h"

namespace c2dropout {
namespace {

// A Key, without the checks of its constructor. It holds signed words.
nb::object key_of(nb::handle type, nb::handle seed, int64_t offset) {
  if (!PyType_Check(type.ptr())) throw nb::type_error("expected the type of a key");
  nb::object key = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  nb::setattr(key, torch->_words, nb::make_tuple(seed, offset));
  return key;
}

// Takes keys from CUDA generators, for functional/keys.py.
class Reserver {
 public:
  Reserver(nb::object key_type, nb::tuple waits, nb::callable among_threads)
      : key_type_(key_type), waits_(waits), among_threads_(among_threads) {}

  nb::object operator()(nb::handle generator) const {
    return is_alone() ? move_offset(generator) : among_threads_(generator);
  }

  // Reads the offset, and then writes it. Neither gives up the GIL, so no other thread starts an operator in between.
  nb::object move_offset(nb::handle generator) const {
    constexpr uint64_t kOffsetStep = 8;
    // Through a twin that shares its state: set_offset also tells cuDNN's RNNs that the generator was seeded again, and
    // each would then wait for the GPU to draw a new seed, which cannot be captured in a graph.
    const nb::object set_offset = nb::getattr(call(generator, torch->graphsafe_get_state), torch->set_offset);
    const uint64_t offset = nb::cast<uint64_t>(call(generator, torch->get_offset));
    set_offset(offset + kOffsetStep);
    const uint64_t seed = nb::cast<uint64_t>(call(generator, torch->initial_seed));
    return key_of(key_type_, nb::int_(static_cast<int64_t>(seed)), static_cast<int64_t>(offset));
  }

 private:
  // Whether every other thread is in one of the waits. Any other may be inside an operator, which runs without the GIL.
  bool is_alone() const {
    const auto frames = nb::cast<nb::dict>(current_frames_());
    for (const auto [thread, frame] : frames) {
      if (nb::cast<unsigned long>(thread) == PyThread_get_thread_ident()) continue;
      if (!is_wait(nb::getattr(frame, f_code_))) return false;
    }
    return true;
  }

  bool is_wait(nb::handle code) const {
    for (nb::handle wait : waits_) {
      if (wait.is(code)) return true;
    }
    return false;
  }

  nb::object key_type_;
  nb::tuple waits_;
  nb::callable among_threads_;
  nb::object current_frames_ = nb::module_::import_("sys").attr("_current_frames"), f_code_ = interned("f_code");
};

// The `forward` of a Function that gives gradients to results that are there already. It takes the context, the inputs,
// and a tuple of the results, the tensors to save and the options, which the context keeps under that name.
nb::object adopt(const nb::args& arguments) {
  const auto made = arguments.size() < 3 ? nb::tuple() : nb::cast<nb::tuple>(arguments[arguments.size() - 1]);
  if (made.size() != 3) throw nb::type_error("expected a context, inputs, and results with what to keep of them");
  const nb::handle context = arguments[0], results = made[0], saved = made[1];
  nb::setattr(context, torch->options, made[2]);
  if (nb::len(saved)) nb::getattr(context, torch->save_for_backward)(*saved);
  if (results.is(arguments[1])) nb::getattr(context, torch->mark_dirty)(results);
  if (PyTuple_Check(results.ptr())) nb::getattr(context, torch->set_materialize_grads)(false);
  return nb::borrow(results);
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
        reserve_(nb::cast<Reserver>(parts["reserve"])),
        is_capturing_(parts["is_capturing"]),
        attach_(parts["attach"]),
        any_backward_(parts["any_backward"]),
        largest_to_redraw_(nb::cast<int64_t>(parts["largest_to_redraw"])) {}

  nb::object forward(nb::handle x, nb::handle p) {
    const double ratio = PyFloat_CheckExact(p.ptr()) ? PyFloat_AS_DOUBLE(p.ptr()) : 0;
    if (!(ratio > 0 && ratio <= 1) || is_observed(observers_)) return nb::none();
    const std::optional<Span> source = run_of(x);
    if (!source || source->type >= kBytesType) return nb::none();
    const bool records = is_true(nb::getattr(x, torch->requires_grad)) && is_true(torch->is_grad_enabled());
    const bool on_cpu = source->device < 0;
    if (on_cpu ? records && source->size > largest_to_redraw_ : is_true(is_capturing_())) return nb::none();
    const Tools& tools = tools_for(source->device);
    if (!tools.shortcut) return nb::none();

    const nb::object key = on_cpu ? key_of(key_type_, draw_seed_(), 0) : reserve_(tools.generator);
    nb::object y = tools.shortcut->run(x, *source, rule_for(p), key, nb::none(), nb::none());
    if (!records || y.is_none()) return y;
    return attach_(x, nb::make_tuple(y, nb::tuple(), nb::make_tuple(p, key)));
  }

  // The node of C2Dropout, which has just these two options after `forward`.
  nb::object backward(nb::handle context, nb::handle grad) {
    const auto options = nb::cast<nb::tuple>(nb::getattr(context, torch->options));
    const bool usual = options.size() == 2 && !is_true(torch->is_grad_enabled()) && !is_observed(observers_);
    const std::optional<Span> source = usual && PyFloat_CheckExact(options[0].ptr()) ? run_of(grad) : std::nullopt;
    if (Shortcut* shortcut = source ? tools_for(source->device).shortcut : nullptr) {
      const nb::object dx = shortcut->run(grad, *source, rule_for(options[0]), options[1], nb::none(), nb::none());
      if (!dx.is_none()) return nb::make_tuple(dx, nb::none());
    }
    return any_backward_(context, grad);
  }

 private:
  struct Tools {
    nb::object owner, generator;
    Shortcut* shortcut = nullptr;
  };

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
  nb::object tools_for_, rule_for_, key_type_, draw_seed_;
  Reserver reserve_;
  nb::object is_capturing_, attach_, any_backward_;
  int64_t largest_to_redraw_;
  std::deque<Tools> tools_;  // By device, from the CPU's -1. Growing it moves none of them.
  double last_ratio_ = -1;
  Rule last_rule_{};
};

}  // namespace

void bind_eager(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Reserver>(module, "Reserver")
      .def(nb::init<nb::object, nb::tuple, nb::callable>())
      .def("__call__", &Reserver::operator())
      .def("move_offset", &Reserver::move_offset);
  module.def("adopt", &adopt);
  module.def("as_method", [](nb::callable function) { return checked(PyInstanceMethod_New(function.ptr())); });
  nb::class_<Eager>(module, "Eager")
      .def(nb::init<const nb::kwargs&>())
      .def("forward", &Eager::forward, any, any)
      .def("backward", &Eager::backward, any, any);
}

}  // namespace c2dropout
