#include "plans.h"

#include <nanobind/stl/vector.h>

#include <cstring>

namespace c2dropout {
namespace {

constexpr size_t kLargestJob = 4096;  // CUDA's limit.
constexpr uintptr_t kCacheLine = 64, kWidestVector = 16;

nb::tuple tuple_of(const int64_t* values, int count) {
  nb::list made;
  for (int i = 0; i < count; ++i) made.append(values[i]);
  return nb::tuple(made);
}

int slot_in(nb::handle value) {
  const int slot = value.is_none() ? -1 : nb::cast<int>(value);
  if (slot >= static_cast<int>(kMostSlots)) throw nb::value_error("the plan has too many tensors");
  return slot;
}

std::vector<int> slots_in(nb::handle values) {
  std::vector<int> slots;
  for (nb::handle each : values) slots.push_back(slot_in(each));
  if (slots.size() > kMostSlots) throw nb::value_error("the plan has too many tensors");
  return slots;
}

Plan::Step step_from(nb::handle given) {
  Plan::Step step;
  if (!nb::hasattr(given, C2D_NAME(kernel))) {
    step.function = C2D_GET(given, function), step.arguments = slots_in(C2D_GET(given, arguments));
    step.result = slot_in(C2D_GET(given, result)), step.result_bytes = nb::cast<int64_t>(C2D_GET(given, result_bytes));
    return step;
  }
  step.kernel = nb::cast<const Kernel*>(step.function = C2D_GET(given, kernel));
  const auto job = nb::cast<nb::bytes>(C2D_GET(given, job));
  if (job.size() != step.kernel->job_size || job.size() > kLargestJob) {
    throw nb::value_error("a job does not have the size of its kernel's: is the build older than the source?");
  }
  step.job.assign(job.c_str(), job.size());
  step.job.erase(step.job.find_last_not_of('\0') + 1);  // Zeros are quicker to write than to fetch.
  step.blocks = nb::cast<uint64_t>(C2D_GET(given, blocks));
  if (const nb::object at = C2D_GET(given, draw_at); !at.is_none()) step.draw_at = nb::cast<int>(at);
  for (nb::handle each : C2D_GET(given, addresses)) {
    const nb::object address = each[1];
    step.addresses.push_back({nb::cast<size_t>(each[0]), slot_in(C2D_GET(address, slot)),
                              nb::cast<int64_t>(C2D_GET(address, offset)),
                              nb::cast<int64_t>(C2D_GET(address, stride))});
  }
  return step;
}

}  // namespace

Plan::Plan(nb::handle plan)
    : results(slots_in(C2D_GET(plan, results))),
      saved(slots_in(C2D_GET(plan, saved))),
      overwritten(slots_in(C2D_GET(plan, overwritten))),
      time_steps(nb::cast<int64_t>(C2D_GET(plan, time_steps))),
      form(C2D_GET(plan, form)),
      gradient(C2D_GET(plan, gradient)) {
  for (nb::handle step : C2D_GET(plan, steps)) steps.push_back(step_from(step));
}

bool Frame::add_tensors(const nb::tuple& tensors, bool with_gradients) {
  if (tensors.size() > kMostTensors) throw nb::value_error("the call has too many tensors");
  signature_.reserve(64);
  for (nb::handle x : tensors) {
    values[count] = nb::borrow(x);
    if (Memory& own = memory[count]; x.is_none()) {
      signature_.push_back(-1);
    } else {
      if ((flaw_ = own.locate(x)) != Flaw::kNone) return false;
      const dlpack::View& view = own.view;
      signature_.push_back(int64_t{view.rank} << 32 | view.type_code << 24 | view.type_bits << 16 | view.type_lanes);
      signature_.push_back(int64_t{view.device_kind} << 32 | static_cast<uint32_t>(view.device_index));
      for (int axis = 0; axis < view.rank; ++axis)
        signature_.push_back(view.shape[axis]), signature_.push_back(view.strides[axis]);
      if ((flaw_ = own.verify(x)) != Flaw::kNone) return false;
      const bool negated = is_true(C2D_CALL(x, is_neg)), records = with_gradients && is_true(C2D_GET(x, requires_grad));
      negated_ |= uint32_t{negated} << count, requires_grad_ |= uint32_t{records} << count;
      int64_t traits = own.address % kCacheLine << 2 | negated << 1 | records;
      for (size_t other = kFirstTensor; other < count; ++other) {
        traits = traits << 2 | (own.overlaps(memory[other]) ? 1 + (own.address == memory[other].address) : 0);
      }
      signature_.push_back(traits);
    }
    ++count;
  }
  return true;
}

nb::list Frame::operands() const {
  nb::list all;
  for (size_t slot = kFirstTensor; slot < count; ++slot) {
    const nb::handle x = values[slot];
    Memory own;
    if (x.is_none() || own.locate(x) != Flaw::kNone) {
      all.append(nb::none());
      continue;
    }
    const nb::tuple shape = tuple_of(own.view.shape, own.view.rank),
                    strides = tuple_of(own.view.strides, own.view.rank);
    nb::dict fields, overlaps;
    for (size_t other = kFirstTensor; other < count; ++other) {
      if (other != slot && own.overlaps(memory[other]))
        overlaps[nb::int_(other)] = own.address == memory[other].address;
    }
    fields[C2D_NAME(slot)] = slot, fields[C2D_NAME(shape)] = shape, fields[C2D_NAME(strides)] = strides;
    fields[C2D_NAME(dtype)] = C2D_GET(x, dtype), fields[C2D_NAME(device)] = C2D_GET(x, device);
    fields[C2D_NAME(size)] = own.size, fields[C2D_NAME(contiguous)] = own.contiguous;
    fields[C2D_NAME(misalignment)] = own.address % kCacheLine, fields[C2D_NAME(overlaps)] = overlaps;
    fields[C2D_NAME(negated)] = bool(negated_ >> slot & 1);
    fields[C2D_NAME(requires_grad)] = bool(requires_grad_ >> slot & 1);
    all.append(fields);
  }
  return all;
}

nb::tuple Frame::pick(const std::vector<int>& slots) const {
  const nb::object made = checked(PyTuple_New(slots.size()));
  for (size_t i = 0; i < slots.size(); ++i) {
    PyTuple_SET_ITEM(made.ptr(), i, Py_NewRef(at(slots[i])));
  }
  return nb::borrow<nb::tuple>(made);
}

nb::object Runner::plan_for(nb::handle planner, nb::handle options, const Frame& frame, nb::handle type_of_key,
                            nb::handle backend) {
  const nb::bytes signature(frame.signature().data(), frame.signature().size() * sizeof(int64_t));
  const nb::object request =
      checked(PyTuple_Pack(5, signature.ptr(), planner.ptr(), options.ptr(), type_of_key.ptr(), backend.ptr()));
  if (PyObject* known = PyDict_GetItemWithError(plans.ptr(), request.ptr())) return nb::borrow(known);
  if (PyErr_Occurred()) return PyErr_Clear(), nb::none();  // The options cannot be hashed, so they are not valid.

  const nb::object made = make_plan_(planner, options, frame.operands(), type_of_key, backend);
  const nb::object plan = made.is_none() ? made : nb::cast(Plan(made));
  if (plans.size() >= most_plans_) nb::del(plans[nb::borrow((*plans.begin()).first)]);  // The oldest.
  plans[request] = plan;
  return plan;
}

Draw Runner::draw_for(const Frame& frame) {
  if (const nb::object& rule = frame.values[kRuleSlot]; !rule.is(last_rule_)) {
    Draw made{};
    made.scale = 1;
    if (!rule.is_none()) {
      made.threshold = nb::cast<u64>(C2D_GET(rule, threshold)), made.scale = nb::cast<double>(C2D_GET(rule, scale));
      made.kept_shift = nb::cast<double>(C2D_GET(rule, kept_shift));
      made.dropped_shift = nb::cast<double>(C2D_GET(rule, dropped_shift));
    }
    made.scale32 = made.scale, made.kept_shift32 = made.kept_shift, made.dropped_shift32 = made.dropped_shift;
    last_draw_ = made, last_rule_ = rule;
  }
  Draw draw = last_draw_;

  const nb::handle key = frame.values[kKeySlot];
  if (key.type().is(device_key_type)) {
    const nb::object base = C2D_GET(key, base);
    Memory both;
    if (const Flaw flaw = both.inspect(base); flaw != Flaw::kNone) both.refuse(base, flaw, "the key");
    if (both.size != 2 || both.bytes != 16 || both.view.type_code || !both.is_beside(frame.home())) {
      throw nb::value_error("a key in a tensor must be two contiguous int64s on the input's device");
    }
    draw.key = reinterpret_cast<const u64*>(both.address), draw.counter = nb::cast<u64>(C2D_GET(key, offset)) / 4;
  } else if (!key.is_none()) {
    const auto words = nb::cast<nb::tuple>(C2D_GET(key, _words));
    const bool is_folded = words.size() == 2;
    draw.seed = is_folded ? nb::cast<int64_t>(words[0]) : nb::cast<u64>(C2D_GET(key, seed));
    draw.counter = is_folded ? static_cast<u64>(nb::cast<int64_t>(words[1])) / 4 : 0;
  }
  return draw;
}

void Runner::execute(const Plan& plan, Frame& frame, int64_t time_step) {
  if (time_step < 0 || time_step >= plan.time_steps) throw nb::index_error("the sequence has no such time step");
  for (const Plan::Step& step : plan.steps) {
    if (step.kernel) {
      alignas(8) char job[kLargestJob];
      std::memcpy(job, step.job.data(), step.job.size());
      std::memset(job + step.job.size(), 0, step.kernel->job_size - step.job.size());
      for (const auto& [position, slot, offset, stride] : step.addresses) {
        const uintptr_t address = (slot < 0 ? 0 : frame.memory[slot].address) + offset + time_step * stride;
        std::memcpy(job + position, &address, sizeof address);
      }
      if (step.draw_at >= 0) new (job + step.draw_at) Draw(draw_for(frame));
      step.kernel->launch(job, step.blocks);
      continue;
    }
    PyObject* arguments[kMostSlots];
    std::transform(step.arguments.begin(), step.arguments.end(), arguments, [&](int slot) { return frame.at(slot); });
    const nb::object result =
        checked(PyObject_Vectorcall(step.function.ptr(), arguments, step.arguments.size(), nullptr));
    if (step.result < 0) continue;
    // A torch function mode could have answered with anything.
    Memory& made = frame.memory[step.result];
    if (made.locate(result) != Flaw::kNone || made.bytes != step.result_bytes || (made.size && !made.address) ||
        made.address % kWidestVector || !made.is_beside(frame.home())) {
      throw nb::type_error("dropout asked torch for a new, plain tensor, and was given something else");
    }
    if (made.view.device_kind == dlpack::kCpu) advise_huge_pages(made.address, made.bytes);
    frame.values[step.result] = result;
  }
  // Autograd cannot see a write through a pointer.
  if (!plan.overwritten.empty()) torch->increment_version(frame.pick(plan.overwritten));
}

nb::object Runner::admit(Frame& frame, nb::handle planner, nb::tuple options, nb::tuple tensors, nb::handle type_of_key,
                         nb::handle backend) {
  if (!frame.add_tensors(tensors, false)) frame.refuse(operand_name_(planner, options, frame.count - kFirstTensor));
  const nb::object plan = plan_for(planner, options, frame, type_of_key, backend);
  if (plan.is_none()) throw nb::type_error("a kernel cannot take these options");
  return plan;
}

nb::tuple Runner::run(nb::handle planner, nb::tuple options, nb::tuple tensors, nb::handle rule, nb::handle key,
                      nb::handle backend) {
  Frame frame;
  const nb::object held = admit(frame, planner, options, tensors, key.type(), backend);
  frame.values[kRuleSlot] = nb::borrow(rule), frame.values[kKeySlot] = nb::borrow(key);
  const Plan& plan = nb::cast<const Plan&>(held);
  execute(plan, frame);
  return frame.pick(plan.results);
}

void BoundCall::run(nb::handle key, int64_t time_step) {
  const auto is_unmoved = [](const Sighting& each) { return each.is_unmoved(); };
  if (!key.type().is(key_type_) || !std::all_of(seen_.begin(), seen_.end(), is_unmoved)) {
    key_type_.reset(), seen_.clear(), frame_ = Frame();
    plan_ = runner_.admit(frame_, planner_, options_, tensors_, key.type(), backend_);
    for (nb::handle tensor : tensors_) {
      if (!tensor.is_none()) seen_.emplace_back(tensor);
    }
    key_type_ = nb::borrow(key.type()), frame_.values[kRuleSlot] = rule_;
  }
  frame_.values[kKeySlot] = nb::borrow(key);
  runner_.execute(*nb::inst_ptr<Plan>(plan_), frame_, time_step);
  // What the plan allocated lasts for one run.
  for (size_t slot = frame_.count; slot < kMostSlots && frame_.values[slot]; ++slot) {
    frame_.values[slot].reset(), frame_.memory[slot] = Memory();
  }
}

}  // namespace c2dropout
