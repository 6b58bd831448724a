#include "shortcut.h"

#include <nanobind/stl/pair.h>

#include "dispatch.h"
#include "driver.h"

namespace c2dropout {

nb::object Shortcut::run(nb::handle x, const Span& source, const Rule& rule, nb::handle key, nb::handle bits,
                         nb::handle out) {
  if (source.type >= kBytesType || source.device != device_) return nb::none();
  Job job{
      DType{source.type}, reinterpret_cast<void*>(source.address), nullptr, source.size, rule, nullptr, false, 0, 0, 0};

  job.draw = !key.is_none();
  if (job.draw) {
    const nb::object words = nb::getattr(key, torch->_words, nb::none());
    if (!PyTuple_Check(words.ptr()) || PyTuple_GET_SIZE(words.ptr()) != 2) return nb::none();
    job.seed = nb::cast<int64_t>(words[0]);
    job.counter = static_cast<uint64_t>(nb::cast<int64_t>(words[1])) / 4;
  }

  std::optional<Span> mask;
  if (!job.draw || !bits.is_none()) {
    mask = run_of(bits);
    if (!mask || mask->type != kBytesType || mask->size != (job.size + 7) / 8) return nb::none();
    if (mask->device != device_ || mask->overlaps(source)) return nb::none();
    job.bits = reinterpret_cast<uint8_t*>(mask->address);
  }

  const nb::object y = out.is_none() ? torch->empty_like(x) : nb::borrow(out);
  uintptr_t address = source.address;
  if (out.is_none()) {
    const std::optional<View> view = view_of(y);
    if (!view || !view->data) return nb::none();
    address = reinterpret_cast<uintptr_t>(view->data) + view->byte_offset;
    if (device_ < 0) advise_huge_pages(address, source.bytes());
  } else if (!out.is(x)) {
    const std::optional<Span> target = run_of(out);
    if (!target || target->type != source.type || target->device != device_) return nb::none();
    if (!nb::getattr(out, torch->shape).equal(nb::getattr(x, torch->shape))) return nb::none();
    if ((target->address != address && target->overlaps(source)) || (mask && mask->overlaps(*target)))
      return nb::none();
    // A new tensor never streams, since the system has just cleared each page.
    job.streams = target->address != address && target->address % 64 == 0 && uint64_t(target->bytes()) >= stream_from_;
    address = target->address;
  }
  job.y = reinterpret_cast<void*>(address);
  launch(job);
  return y;
}

namespace {

class CpuShortcut : public Shortcut {
 public:
  CpuShortcut(size_t isa, uint64_t stream_from) : Shortcut(-1, stream_from), isa_(instruction_sets().at(isa)) {}

 private:
  void launch(const Job& job) override {
    const Profiled profiled(kDropoutName);
    if (job.size < kThreadedSize) return isa_.flat(job, 0, job.size);
    const int threads = nb::cast<int>(torch->get_num_threads());
    nb::gil_scoped_release unlocked;
    c2dropout::run(isa_, job, threads);
  }

  const InstructionSet& isa_;
};

class CudaShortcut : public Shortcut {
 public:
  // load(dtype, mask, aligned, shifted) gives a function of dropout.cuh, and the elements in each of its blocks.
  CudaShortcut(const Context& context, unsigned threads, nb::callable load, nb::callable current_stream)
      : Shortcut(context.device()),
        context_(context),
        threads_(threads),
        load_(load),
        current_stream_(current_stream) {}

 private:
  using Loaded = std::pair<uintptr_t, int64_t>;

  void launch(const Job& job) override {
    const int dtype = static_cast<int>(job.dtype), mask = !job.draw ? 0 : job.bits ? 2 : 1;
    const bool aligned = (reinterpret_cast<uintptr_t>(job.x) | reinterpret_cast<uintptr_t>(job.y)) % 16 == 0;
    Loaded& kernel = kernels_[dtype][mask][aligned][job.rule.shifted];
    if (!kernel.first) kernel = nb::cast<Loaded>(load_(dtype, mask, aligned, job.rule.shifted));

    // The Job of job.cuh.
    const auto [threshold, scale, shifted, kept, dropped] = job.rule;
    const struct {
      const void *x, *y, *bits;
      uint64_t size, start, seed, counter, threshold, general[3];
      double rule64[3];
      float rule32[3];
    } argument{job.x,
               job.y,
               job.bits,
               uint64_t(job.size),
               0,
               job.seed,
               job.counter,
               threshold,
               {},
               {scale, kept, dropped},
               {float(scale), float(kept), float(dropped)}};
    const uintptr_t stream = nb::cast<uintptr_t>(current_stream_(context_.device()));
    const uint64_t blocks = (job.size + kernel.second - 1) / kernel.second;
    context_.launch(kDropoutName, kernel.first, blocks, threads_, stream, &argument);
  }

  Context context_;
  unsigned threads_;
  nb::callable load_, current_stream_;
  Loaded kernels_[4][3][2][2] = {};
};

nb::object try_to_run(Shortcut& shortcut, nb::handle x, const RuleFields& rule, nb::handle key, nb::handle bits,
                      nb::handle out) {
  const std::optional<Span> source = run_of(x);
  return source ? shortcut.run(x, *source, to_rule(rule), key, bits, out) : nb::none();
}

}  // namespace

void bind_shortcuts(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Shortcut>(module, "Shortcut").def("run", &try_to_run, any, nb::arg(), any, any, any);
  nb::class_<CpuShortcut, Shortcut>(module, "CpuShortcut").def(nb::init<size_t, uint64_t>());
  nb::class_<CudaShortcut, Shortcut>(module, "CudaShortcut")
      .def(nb::init<const Context&, unsigned, nb::callable, nb::callable>());
}

}  // namespace c2dropout
