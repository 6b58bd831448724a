// Finds the plan for a call, and runs it. plans.py describes plans, and makes them.
#pragma once

#include <array>
#include <vector>

#include "kernels.h"

namespace c2dropout {

constexpr size_t kMostSlots = 32;
constexpr size_t kMostTensors = 18;  // Of a call. A word of its signature has two bits for each.
// The rule and the key have the first two slots. The call's tensors follow, and then those that the plan makes.
constexpr size_t kRuleSlot = 0, kKeySlot = 1, kFirstTensor = 2;

// A Plan of plans.py, in the form in which it is run.
struct Plan {
  struct Address {
    size_t position;
    int slot;
    int64_t offset, stride;
  };

  // A Launch if there is a kernel, and otherwise a Call.
  struct Step {
    nb::object function;
    std::vector<int> arguments;
    int result = -1;
    int64_t result_bytes = 0;
    const Kernel* kernel = nullptr;
    std::string job;
    std::vector<Address> addresses;
    int draw_at = -1;
    uint64_t blocks = 0;
  };

  explicit Plan(nb::handle plan);

  std::vector<Step> steps;
  std::vector<int> results, saved, overwritten;  // Slots, with -1 for None.
  int64_t time_steps;
  nb::object form, gradient;
};

// The values of one call.
class Frame {
 public:
  // Reads each tensor's layout and checks its memory. After a flaw, only `refuse` may be called.
  bool add_tensors(const nb::tuple& tensors, bool with_gradients);
  [[noreturn]] void refuse(nb::handle name) const { memory[count].refuse(values[count], flaw_, nb::str(name).c_str()); }

  // All that a plan may depend on, of the tensors.
  const std::vector<int64_t>& signature() const { return signature_; }
  // The same, as the arguments of each `Operand`.
  nb::list operands() const;
  PyObject* at(int slot) const { return slot < 0 || !values[slot] ? Py_None : values[slot].ptr(); }
  nb::tuple pick(const std::vector<int>& slots) const;
  // The first tensor that is not None, on whose device the plan runs.
  const Memory& home() const {
    return *std::find_if(&memory[kFirstTensor], &memory.back(),
                         [](const Memory& each) { return each.view.device_kind; });
  }
  bool records() const { return requires_grad_ != 0; }

  std::array<nb::object, kMostSlots> values;
  std::array<Memory, kMostSlots> memory;
  size_t count = kFirstTensor;

 private:
  std::vector<int64_t> signature_;
  uint32_t negated_ = 0, requires_grad_ = 0;  // A bit for each slot.
  Flaw flaw_ = Flaw::kNone;
};

class Runner {
 public:
  Runner(nb::callable make_plan, nb::callable operand_name, nb::type_object key_type, nb::type_object device_key_type,
         size_t most_plans)
      : key_type(key_type),
        device_key_type(device_key_type),
        make_plan_(make_plan),
        operand_name_(operand_name),
        most_plans_(most_plans) {}

  // A Plan, or None if the planner declines.
  nb::object plan_for(nb::handle planner, nb::handle options, const Frame& frame, nb::handle key_type,
                      nb::handle backend);
  // The frame has its rule and its key by now.
  void execute(const Plan& plan, Frame& frame, int64_t time_step = 0);
  nb::tuple run(nb::handle planner, nb::tuple options, nb::tuple tensors, nb::handle rule, nb::handle key,
                nb::handle backend);
  // Fills an empty frame with the tensors, and returns their Plan.
  nb::object admit(Frame& frame, nb::handle planner, nb::tuple options, nb::tuple tensors, nb::handle key_type,
                   nb::handle backend);

  const nb::type_object key_type, device_key_type;
  nb::dict plans;

 private:
  Draw draw_for(const Frame& frame);

  nb::callable make_plan_, operand_name_;
  size_t most_plans_;
  nb::object last_rule_;
  Draw last_draw_{};  // Of that rule, with no key.
};

// A call that is made again and again on the same tensors. It finds its plan once, and again only if one of them moves.
class BoundCall {
 public:
  BoundCall(Runner& runner, nb::object planner, nb::tuple options, nb::tuple tensors, nb::object rule,
            nb::object backend)
      : runner_(runner), planner_(planner), rule_(rule), backend_(backend), options_(options), tensors_(tensors) {}

  void run(nb::handle key, int64_t time_step);

 private:
  Runner& runner_;
  nb::object planner_, rule_, backend_, key_type_, plan_;
  nb::tuple options_, tensors_;
  std::vector<Sighting> seen_;
  Frame frame_;
};

void bind_eager(nb::module_& module);
void bind_steps(nb::module_& module);

}  // namespace c2dropout
