// The Python binding. Its only caller is cpu/__init__.py, with addresses of tensors that have been checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include <cstring>

#include "dispatch.h"

namespace nb = nanobind;
using namespace c2dropout;

namespace {

void run_job(size_t isa, int threads, int dtype, uintptr_t x, uintptr_t y, int64_t size, double scale,
             bool draw, uintptr_t bits, uint64_t threshold, uint64_t seed, uint64_t counter, uint64_t start) {
  const InstructionSet& chosen = instruction_sets().at(isa);
  const Job job{static_cast<DType>(dtype), reinterpret_cast<const void*>(x), reinterpret_cast<void*>(y), size, scale,
                draw, reinterpret_cast<uint8_t*>(bits), threshold, seed, counter, start};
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
  module.def("run", &run_job);
  module.def("run_cell", &run_cell);
  module.def("instruction_sets", &instruction_set_names);
  module.def("has_threads", &has_threads);
  module.def("advise_huge_pages", &advise_huge_pages);
}
