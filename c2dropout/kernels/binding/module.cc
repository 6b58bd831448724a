// The Python binding. Only the back ends call what takes addresses, and only with tensors that have been checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include <cstring>

#include "dispatch.h"
#include "driver.h"
#include "shortcut.h"

using namespace c2dropout;

namespace {

template <typename T = void>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void run_job(size_t isa, int threads, int dtype, uintptr_t x, uintptr_t y, int64_t size, const RuleFields& rule,
             uintptr_t bits, const std::tuple<bool, uint64_t, uint64_t, uint64_t>& draws) {
  const InstructionSet& chosen = instruction_sets().at(isa);
  const auto [draw, seed, counter, start] = draws;
  const Job job{DType{dtype}, at(x), at(y), size, to_rule(rule), at<uint8_t>(bits), draw, seed, counter, start};
  nb::gil_scoped_release unlocked;
  run(chosen, job, threads);
}

void run_strided(size_t isa, int threads, int dtype, uintptr_t x, uintptr_t y, int64_t size, const RuleFields& rule,
                 uintptr_t bits, int64_t bytes, const nb::bytes& axes) {
  const InstructionSet& chosen = instruction_sets().at(isa);
  const int rank = static_cast<int>(axes.size() / sizeof(Axis)) - 2;
  if (rank < 1 || rank > kMaxRank) throw nb::value_error("the layout has too many axes, or none");
  StridedJob job{DType{dtype}, at(x), at(y), size, to_rule(rule), at<uint8_t>(bits), bytes, rank, {}, {}, {}};
  std::memcpy(&job.along, axes.c_str(), sizeof(Axis));
  std::memcpy(&job.across, axes.c_str() + sizeof(Axis), sizeof(Axis));
  std::memcpy(job.steps, axes.c_str() + 2 * sizeof(Axis), rank * sizeof(Axis));
  nb::gil_scoped_release unlocked;
  run(chosen, job, threads);
}

void run_cell(size_t isa, int threads, const std::array<int64_t, 15>& fields) {
  const InstructionSet& chosen = instruction_sets().at(isa);
  Cell cell;
  static_assert(sizeof cell == sizeof fields);
  std::memcpy(&cell, fields.data(), sizeof cell);
  nb::gil_scoped_release unlocked;
  run(chosen, cell, threads);
}

nb::list instruction_set_names() {
  nb::list names;
  for (const InstructionSet& isa : instruction_sets()) names.append(isa.name);
  return names;
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("PIECE_WIDTH") = kPieceWidth;
  module.attr("PIECE_HEIGHT") = kPieceHeight;
  module.def("run", &run_job);
  module.def("run_strided", &run_strided);
  module.def("run_cell", &run_cell);
  module.def("instruction_sets", &instruction_set_names);
  module.def("has_threads", &has_threads);
  module.def("advise_huge_pages", &advise_huge_pages);
  nb::class_<Context>(module, "Context")
      .def(nb::init<const std::array<uintptr_t, 5>&, uintptr_t, int>())
      .def("launch", [](const Context& context, uintptr_t function, uint64_t blocks, unsigned threads, uintptr_t stream,
                        const nb::bytes& argument) {
        context.launch(function, blocks, threads, stream, argument.c_str());
      });
  torch = new Torch;
  bind_shortcuts(module);
  bind_eager(module);
  nb::set_leak_warnings(false);  // The back ends last as long as the process.
}
