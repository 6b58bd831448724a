// The Python binding. Only the back ends call what takes addresses, and only with tensors that have been checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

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

using Leaps = std::vector<std::pair<uint64_t, uint64_t>>;
using Draws = std::tuple<bool, uint64_t, uint64_t, std::pair<uint64_t, Leaps>>;

std::vector<Leap> to_leaps(const Draws& draws) {
  std::vector<Leap> leaps;
  for (const auto& [period, gap] : std::get<3>(draws).second) {
    if (!period) throw nb::value_error("a run must have elements");
    leaps.push_back({period, gap});
  }
  return leaps;
}

// A job that Python holds, with the leaps that it points to.
struct HeldJob {
  std::vector<Leap> leaps;
  FusedJob job;
};

Job to_job(int dtype, uintptr_t x, uintptr_t y, int64_t size, const RuleFields& rule, uintptr_t bits,
           const Draws& draws, const std::vector<Leap>& leaps) {
  const auto& [draw, seed, counter, runs] = draws;
  Job job{DType{dtype}, at(x), at(y), size, to_rule(rule), at<uint8_t>(bits), draw, seed, counter, runs.first};
  job.leaps = leaps.data(), job.leap_count = static_cast<int>(leaps.size());
  return job;
}

template <typename... Arguments>
void run_unlocked(const char* name, size_t isa, const Arguments&... arguments) {
  const InstructionSet& chosen = instruction_sets().at(isa);
  const Profiled profiled(name);
  nb::gil_scoped_release unlocked;
  run(chosen, arguments...);
}

void run_job(size_t isa, int threads, int dtype, uintptr_t x, uintptr_t y, int64_t size, const RuleFields& rule,
             uintptr_t bits, const Draws& draws) {
  run_unlocked(kDropoutName, isa, to_job(dtype, x, y, size, rule, bits, draws, to_leaps(draws)), threads);
}

void make_fused_job(HeldJob* held, int dtype, uintptr_t x, uintptr_t y, int64_t size, const RuleFields& rule,
                    uintptr_t bits, const Draws& draws, int narrow, bool backward, int activation, uintptr_t second,
                    uintptr_t bias, uintptr_t saved_bits, int64_t width) {
  new (held) HeldJob{to_leaps(draws), {}};
  const Job mask = to_job(dtype, x, y, size, rule, bits, draws, held->leaps);
  held->job = {mask, DType{narrow}, backward, activation, at(second), at(bias), at<uint8_t>(saved_bits), width};
}

void run_fused(size_t isa, int threads, const HeldJob& held, uintptr_t sums, int64_t parts) {
  run_unlocked("c2dropout_fused", isa, held.job, threads, at(sums), parts);
}

void run_norm(size_t isa, int threads, const HeldJob& dropout, const std::array<uintptr_t, 7>& addresses, int64_t width,
              bool centred, double eps, uintptr_t sums, int64_t parts) {
  const NormJob job =
      std::apply([&](auto... each) { return NormJob{dropout.job, at(each)..., width, centred, eps}; }, addresses);
  run_unlocked("c2dropout_norm", isa, job, threads, at(sums), parts);
}

void run_strided(size_t isa, int threads, int dtype, uintptr_t x, uintptr_t y, int64_t size, const RuleFields& rule,
                 uintptr_t bits, int64_t bytes, const nb::bytes& axes) {
  const int rank = static_cast<int>(axes.size() / sizeof(Axis)) - 2;
  if (rank < 1 || rank > kMaxRank) throw nb::value_error("the layout has too many axes, or none");
  StridedJob job{DType{dtype}, at(x), at(y), size, to_rule(rule), at<uint8_t>(bits), bytes, rank, {}, {}, {}};
  std::memcpy(&job.along, axes.c_str(), sizeof(Axis));
  std::memcpy(&job.across, axes.c_str() + sizeof(Axis), sizeof(Axis));
  std::memcpy(job.steps, axes.c_str() + 2 * sizeof(Axis), rank * sizeof(Axis));
  run_unlocked("c2dropout_strided", isa, job, threads);
}

void run_cell(size_t isa, int threads, const std::array<int64_t, 15>& fields) {
  Cell cell;
  static_assert(sizeof cell == sizeof fields);
  std::memcpy(&cell, fields.data(), sizeof cell);
  run_unlocked("c2dropout_lstm", isa, cell, threads);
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
  module.attr("FEWEST_BYTES_TO_STREAM") = fewest_bytes_to_stream();
  module.def("run", &run_job);
  module.def("run_strided", &run_strided);
  nb::class_<HeldJob>(module, "FusedJob").def("__init__", &make_fused_job);
  module.def("run_fused", &run_fused);
  module.def("run_norm", &run_norm);
  module.def("run_cell", &run_cell);
  module.def("instruction_sets", &instruction_set_names);
  module.def("has_threads", &has_threads);
  module.def("advise_huge_pages", &advise_huge_pages);
  nb::class_<Context>(module, "Context")
      .def(nb::init<const std::array<uintptr_t, 6>&, uintptr_t, int>())
      .def("launch", [](const Context& context, const char* name, uintptr_t kernel, uint64_t blocks, unsigned threads,
                        uintptr_t stream, const nb::bytes& argument) {
        context.launch(name, kernel, blocks, threads, stream, argument.c_str());
      });
  module.def("use_profiler", [](nb::object owner, const char* flag, nb::object range) {
    profiler = new Profiler{owner, interned(flag), range};
  });
  torch = new Torch;
  bind_shortcuts(module);
  bind_eager(module);
  bind_replay(module);
  nb::set_leak_warnings(false);  // The back ends last as long as the process.
}
