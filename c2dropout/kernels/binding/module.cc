// The Python binding. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "plans.h"

using namespace c2dropout;
using namespace nb::literals;

namespace {

nb::list instruction_set_names() {
  nb::list names;
  for (const InstructionSet& isa : instruction_sets()) names.append(isa.name);
  return names;
}

void check_plain(nb::handle tensor, const std::string& name) {
  Memory memory;
  if (const Flaw flaw = memory.inspect(tensor); flaw != Flaw::kNone) memory.refuse(tensor, flaw, name);
}

void check_storage(nb::handle tensor, const std::string& name) {
  if (Memory memory; memory.inspect(tensor) == Flaw::kShortStorage) memory.refuse(tensor, Flaw::kShortStorage, name);
}

void advise_huge_pages_for(nb::handle tensor) {
  Memory memory;
  if (memory.locate(tensor) == Flaw::kNone && memory.view.device_kind == dlpack::kCpu) {
    advise_huge_pages(memory.address, memory.bytes);
  }
}

}  // namespace

NB_MODULE(_native, module) {
  torch = new Torch;
  module.attr("FEWEST_BYTES_TO_STREAM") = fewest_bytes_to_stream();
  module.def("instruction_sets", &instruction_set_names);
  module.def("has_threads", &has_threads);
  module.def("advise_huge_pages", &advise_huge_pages_for, "tensor"_a);
  module.def("current_stream", &current_stream, "device"_a);
  module.def("is_plain", [](nb::handle tensor) { return Memory().inspect(tensor) == Flaw::kNone; }, "tensor"_a.none());
  module.def("check_plain", &check_plain, "tensor"_a.none(), "name"_a);
  module.def("check_storage", &check_storage, "tensor"_a, "name"_a);
  module.def(
      "use_profiler",
      [](nb::object owner, nb::str flag, nb::callable range) {
        Kernel::profiler = new Kernel::Profiler{owner, flag, range};
      },
      "owner"_a, "flag"_a, "range"_a);

  nb::class_<Kernel>(module, "Kernel");
  nb::class_<CpuKernel, Kernel>(module, "CpuKernel")
      .def(nb::init<const std::string&, const std::string&>(), "name"_a, "instruction_set"_a);
  nb::class_<Driver>(module, "Driver")
      .def(nb::init<nb::callable, uintptr_t, int>(), "address_of"_a, "context"_a, "device"_a);
  nb::class_<CudaKernel, Kernel>(module, "CudaKernel")
      .def(nb::init<const std::string&, const Driver&, uintptr_t, unsigned, unsigned, size_t>(), "name"_a, "driver"_a,
           "handle"_a, "threads"_a, "shared_bytes"_a, "job_size"_a);

  nb::class_<Plan>(module, "Plan");
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<nb::callable, nb::callable, nb::type_object, nb::type_object, size_t>(), "make_plan"_a,
           "operand_name"_a, "key_type"_a, "device_key_type"_a, "most_plans"_a)
      .def_ro("plans", &Runner::plans)
      .def("run", &Runner::run, "planner"_a, "options"_a, "tensors"_a, "rule"_a = nb::none(), "key"_a = nb::none(),
           "backend"_a = nb::none());
  nb::class_<BoundCall>(module, "BoundCall")
      .def(nb::init<Runner&, nb::object, nb::tuple, nb::tuple, nb::object, nb::object>(), "runner"_a, "planner"_a,
           "options"_a, "tensors"_a, "rule"_a = nb::none(), "backend"_a = nb::none(), nb::keep_alive<1, 2>())
      .def("__call__", &BoundCall::run, "key"_a = nb::none(), "time_step"_a = 0);
  bind_eager(module);
  bind_steps(module);
  nb::set_leak_warnings(false);  // The back ends last as long as the process.
}
