// The eager route of functional/eager.py, for every form. Between torch's operators a Python bytecode costs several
// times what it does in a loop, since it misses every cache.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "plans.h"

namespace c2dropout {
namespace {

// Takes keys from generators, for functional/keys/generators.py.
class KeySource {
 public:
  KeySource(nb::type_object key_type, nb::object scratch, nb::callable is_wait, nb::callable among_threads)
      : key_type_(key_type), scratch_(scratch), is_wait_(is_wait), among_threads_(among_threads) {}

  // The CPU's generator gives a seed.
  nb::object from_cpu(nb::handle generator) const {
    const nb::object scratch = C2D_GET(scratch_, tensor);
    generator.is_none() ? C2D_CALL(scratch, random_) : scratch.attr("random_")(nb::arg("generator") = generator);
    Memory drawn;
    if (drawn.locate(scratch) != Flaw::kNone || drawn.bytes != 8) throw nb::type_error("expected one int64");
    return key_of(*reinterpret_cast<const int64_t*>(drawn.address), 0);
  }

  // A GPU's gives its seed and its offset, which it then moves on by one step.
  nb::object from_gpu(nb::handle generator) const {
    return is_alone() ? move_offset(generator) : among_threads_(generator);
  }

  // Reads the offset, and then writes it. Neither gives up the GIL, so no other thread starts an operator in between.
  nb::object move_offset(nb::handle generator) const {
    constexpr uint64_t kOffsetStep = 8;
    // Through a twin that shares its state: set_offset also tells cuDNN's RNNs that the generator was seeded again, and
    // each would then wait for the GPU to draw a new seed, which cannot be captured in a graph.
    const nb::object set_offset = C2D_GET(C2D_CALL(generator, graphsafe_get_state), set_offset);
    const uint64_t offset = nb::cast<uint64_t>(C2D_CALL(generator, get_offset));
    set_offset(offset + kOffsetStep);
    return key_of(nb::cast<uint64_t>(C2D_CALL(generator, initial_seed)), offset);
  }

 private:
  // Without the checks of Key's constructor. It holds signed words.
  nb::object key_of(int64_t seed, int64_t offset) const {
    nb::object key = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(key_type_.ptr()), 0));
    nb::setattr(key, C2D_NAME(_words), nb::make_tuple(seed, offset));
    return key;
  }

  // Whether every other thread is in one of the waits. Any other may be inside an operator, which runs without the GIL.
  bool is_alone() const {
    PyThreadState* const own = PyThreadState_Get();
    bool has_seen_own = false;
    for (auto* each = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); each; each = PyThreadState_Next(each)) {
      // A thread joins this list without the GIL. Until a call that takes the list's lock has passed, it may be
      // unready.
      if (const uint64_t id = PyThreadState_GetID(each); id == 0 || id > newest_ready_) {
        nb::module_::import_("sys").attr("_current_frames")();
        newest_ready_ = std::max(newest_ready_, id);
        return is_alone();
      }
      has_seen_own |= each == own;
      if (each == own) continue;
      const bool collects = PyGC_Disable();  // A finalizer could let the thread end, and its state go.
      PyFrameObject* const top = PyThreadState_GetFrame(each);
      if (collects) PyGC_Enable();
      const nb::object frame = nb::steal(reinterpret_cast<PyObject*>(top));
      if (!frame) continue;
      const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(top)));
      if (std::any_of(waits_.begin(), waits_.end(), [&](nb::handle wait) { return wait.is(code); })) continue;
      // Other threads may run during this call, so the walk starts again after it.
      if (!is_true(is_wait_(frame))) return false;
      waits_.push_back(code);
      return is_alone();
    }
    return has_seen_own;
  }

  nb::type_object key_type_;
  nb::object scratch_;
  nb::callable is_wait_;
  mutable std::vector<nb::object> waits_;  // The code objects that are known to be waits.
  nb::callable among_threads_;
  mutable uint64_t newest_ready_ = 0;
};

// The `forward` of the node in eager.py.
nb::object attach(const nb::args& arguments) {
  const auto made = arguments.size() < 3 ? nb::tuple() : nb::cast<nb::tuple>(arguments[arguments.size() - 1]);
  if (made.size() != 3) throw nb::type_error("expected a context, inputs, and results with what to keep of them");
  const nb::handle context = arguments[0], results = made[0], saved = made[1];
  nb::setattr(context, C2D_NAME(recipe), made[2]);
  if (nb::len(saved)) checked(PyObject_Call(C2D_GET(context, save_for_backward).ptr(), saved.ptr(), nullptr));
  if (results.is(arguments[1])) C2D_GET(context, mark_dirty)(results);
  if (PyTuple_Check(results.ptr())) C2D_GET(context, set_materialize_grads)(false);
  return nb::borrow(results);
}

nb::tuple joined(nb::handle first, nb::handle second) {
  return nb::borrow<nb::tuple>(checked(PySequence_Concat(first.ptr(), second.ptr())));
}

class Eager {
 public:
  Eager(Runner* runner, nb::callable signs_of_watchers, nb::callable is_recorded, nb::callable rule_for,
        nb::callable next_key, const KeySource& keys, nb::callable apply, nb::callable watched_backward)
      : owner_(nb::find(runner)),
        runner_(*runner),
        signs_of_watchers_(signs_of_watchers),
        is_recorded_(is_recorded),
        rule_for_(rule_for),
        next_key_(next_key),
        keys_(keys),
        apply_(apply),
        watched_backward_(watched_backward) {}

  bool is_watched() {
    if (signs_.empty()) {
      auto found = nb::cast<decltype(signs_)>(signs_of_watchers_());
      if (signs_.empty()) signs_ = std::move(found);  // Another thread may have been quicker.
    }
    for (const auto& [sign, usual] : signs_) {
      if (!checked(PyObject_Vectorcall(sign.ptr(), nullptr, 0, nullptr)).is(usual)) return true;
    }
    return is_true(has_torch_function_(nb::none())) && is_true(is_recorded_());
  }

  // From now on it is asked before every draw from a default generator.
  void decline_draws_if(nb::callable condition) { declines_draws_ = condition; }

  nb::object forward(nb::handle planner, nb::tuple options, nb::tuple tensors, nb::handle p, nb::handle key,
                     nb::handle generator) {
    const bool is_read = tensors.size() > 1 && !p.is_none() && p.is(tensors[tensors.size() - 1]);
    const double ratio = is_read ? 1 : PyFloat_CheckExact(p.ptr()) ? PyFloat_AS_DOUBLE(p.ptr()) : -1;
    const bool is_key = key.type().is(runner_.key_type) || key.type().is(runner_.device_key_type);
    const bool has_source =
        generator.is_none() ? is_key || key.is_none() : key.is_none() && generator.type().is(generator_type_);
    if (!(ratio >= 0 && ratio <= 1) || !has_source || is_watched()) return nb::none();
    if (declines_draws_ && ratio > 0 && !is_key && generator.is_none() && is_true(declines_draws_())) return nb::none();
    Frame frame;
    if (!frame.add_tensors(tensors, is_true(torch->is_grad_enabled())) || tensors[0].is_none()) return nb::none();
    const Memory& input = frame.home();
    if (!input.bytes) return nb::none();

    // The key is drawn only once there is a plan, so that a call which is declined or refused draws nothing.
    const bool draws = ratio > 0 && !is_key, on_gpu = input.view.device_kind == dlpack::kCuda;
    const int device = input.view.device_index;
    // The default stream is never captured.
    const bool captures =
        draws && on_gpu && current_stream(device) && is_true(C2D_CALL(cuda_, is_current_stream_capturing));
    nb::object& own_key = frame.values[kKeySlot] = ratio > 0 ? nb::borrow(key) : nb::none();
    const nb::handle key_type =
        !draws ? own_key.type() : nb::handle(captures ? runner_.device_key_type : runner_.key_type);
    const nb::object held = runner_.plan_for(planner, options, frame, key_type, nb::none());
    if (held.is_none()) return held;
    if (draws && generator.is_none() && !captures) {
      own_key =
          on_gpu ? keys_.from_gpu(nb::object(C2D_GET(cuda_, default_generators)[device])) : keys_.from_cpu(generator);
    } else if (draws) {
      own_key = next_key_(tensors[0], generator);
      if (!own_key.type().is(key_type)) throw nb::type_error("while a CUDA graph is captured, only its GPU has keys");
    }

    const Plan& plan = nb::cast<const Plan&>(held);
    const nb::object rule = frame.values[kRuleSlot] = rule_of(is_read ? 0 : ratio, plan.form);
    runner_.execute(plan, frame);
    const nb::object results = plan.results.size() == 1 ? frame.values[plan.results[0]] : frame.pick(plan.results);
    if (!frame.records()) return results;
    const nb::tuple recipe = nb::make_tuple(plan.gradient, rule, own_key, !plan.saved.empty());
    const nb::tuple made = nb::make_tuple(nb::make_tuple(results, frame.pick(plan.saved), recipe));
    return checked(PyObject_Call(apply_.ptr(), joined(tensors, made).ptr(), nullptr));
  }

  nb::object backward(nb::handle context, const nb::args& gradients) {
    const auto recipe = nb::cast<nb::tuple>(C2D_GET(context, recipe));
    if (recipe.size() != 4) throw nb::type_error("expected the context of a dropout");
    const nb::handle gradient = recipe[0], rule = recipe[1], key = recipe[2];
    const nb::tuple tensors =
        recipe[3].is(Py_True) ? joined(gradients, C2D_GET(context, saved_tensors)) : nb::borrow<nb::tuple>(gradients);
    if (Frame frame; !is_true(torch->is_grad_enabled()) && !is_watched() && frame.add_tensors(tensors, false)) {
      const nb::object planner = C2D_GET(gradient.type(), plan);
      const nb::object held = runner_.plan_for(planner, nb::make_tuple(gradient), frame, key.type(), nb::none());
      if (!held.is_none()) {
        const Plan& plan = nb::cast<const Plan&>(held);
        frame.values[kRuleSlot] = nb::borrow(rule), frame.values[kKeySlot] = nb::borrow(key);
        runner_.execute(plan, frame);
        return joined(frame.pick(plan.results), nb::make_tuple(nb::none()));
      }
    }
    return watched_backward_(recipe, tensors);
  }

 private:
  nb::object rule_of(double ratio, const nb::object& form) {
    if (ratio == last_ratio_ && form.is(last_form_)) return last_rule_;
    const nb::object rule = rule_for_(ratio, form);
    last_ratio_ = ratio, last_form_ = form;
    return last_rule_ = rule;
  }

  double last_ratio_ = -1;
  nb::object last_form_, last_rule_;
  nb::object owner_;
  Runner& runner_;
  nb::callable signs_of_watchers_, is_recorded_, rule_for_, next_key_;
  KeySource keys_;
  nb::callable apply_, watched_backward_;
  nb::object declines_draws_;
  std::vector<std::pair<nb::object, nb::object>> signs_;
  nb::object cuda_ = torch->module.attr("cuda"), generator_type_ = torch->module.attr("Generator");
  nb::object has_torch_function_ = torch->module.attr("overrides").attr("has_torch_function_unary");
};

}  // namespace

void bind_eager(nb::module_& module) {
  using namespace nb::literals;
  const auto any = nb::arg().none();
  nb::class_<KeySource>(module, "KeySource")
      .def(nb::init<nb::type_object, nb::object, nb::callable, nb::callable>(), "key_type"_a, "scratch"_a, "is_wait"_a,
           "among_threads"_a)
      .def("from_cpu", &KeySource::from_cpu, any)
      .def("from_gpu", &KeySource::from_gpu)
      .def("move_offset", &KeySource::move_offset);
  module.def("attach", &attach);
  module.def("as_method", [](nb::callable function) { return checked(PyInstanceMethod_New(function.ptr())); });
  nb::class_<Eager>(module, "Eager")
      .def(nb::init<Runner*, nb::callable, nb::callable, nb::callable, nb::callable, const KeySource&, nb::callable,
                    nb::callable>(),
           "runner"_a, "signs_of_watchers"_a, "is_recorded"_a, "rule_for"_a, "next_key"_a, "keys"_a, "apply"_a,
           "watched_backward"_a)
      .def("is_watched", &Eager::is_watched)
      .def("decline_draws_if", &Eager::decline_draws_if)
      .def("forward", &Eager::forward, nb::arg(), nb::arg(), nb::arg(), any, any, any)
      .def("backward", &Eager::backward);
}

}  // namespace c2dropout
