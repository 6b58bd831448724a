// Runs CPU kernels without Python, so that another architecture's can be tested under an emulator.
//
// Usage: runner ISA. A request on standard input is made of 64-bit words: the number of memory regions; each region's
// address in the caller, size and bytes; a Kind; the number of threads; and the job's fields in the order of job.h.
// The answer on standard output is the bytes of every region afterwards. emulated.py is the caller.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "dispatch.h"

using namespace c2dropout;

namespace {

enum class Kind { kFlat, kStrided, kFused, kNorm, kCell };

void read(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(3);
}

template <typename T = int64_t>
T word() {
  int64_t value;
  read(&value, sizeof value);
  return static_cast<T>(value);
}

double real() {
  double value;
  read(&value, sizeof value);
  return value;
}

// The functions that read jobs rely on the elements of a braced list being evaluated in order.
class Request {
 public:
  explicit Request(int64_t count) : regions_(count) {
    for (Region& region : regions_) {
      region.address = word<uint64_t>();
      region.bytes.resize(word());
      read(region.bytes.data(), region.bytes.size());
    }
  }

  void run_on(const InstructionSet& isa) {
    const Kind kind = word<Kind>();
    const int threads = word<int>();
    const auto with_sums = [&](const auto& job) {
      void* sums = pointer();
      run(isa, job, threads, sums, word());
    };
    if (kind == Kind::kFlat) run(isa, flat(), threads);
    if (kind == Kind::kStrided) run(isa, strided(), threads);
    if (kind == Kind::kFused) with_sums(fused());
    if (kind == Kind::kNorm) with_sums(norm());
    if (kind == Kind::kCell) run(isa, cell(), threads);
    for (const Region& region : regions_) std::fwrite(region.bytes.data(), 1, region.bytes.size(), stdout);
    std::fflush(stdout);
  }

 private:
  struct Region {
    uint64_t address;
    std::vector<uint8_t> bytes;
  };

  template <typename T = void>
  T* pointer() {
    const uint64_t address = word<uint64_t>();
    if (!address) return nullptr;
    for (Region& region : regions_) {
      const uint64_t offset = address - region.address;
      if (offset < region.bytes.size()) return reinterpret_cast<T*>(region.bytes.data() + offset);
    }
    std::exit(4);
  }

  Rule rule() { return {word<uint64_t>(), real(), word<bool>(), real(), real()}; }

  Axis axis() { return {word(), word(), word(), word()}; }

  Job flat() {
    return {word<DType>(), pointer(),        pointer(),        word(),           rule(),          pointer<uint8_t>(),
            word<bool>(),  word<uint64_t>(), word<uint64_t>(), word<uint64_t>(), pointer<Leap>(), word<int>()};
  }

  StridedJob strided() {
    StridedJob job{word<DType>(), pointer(),   pointer(), word(), rule(), pointer<uint8_t>(),
                   word(),        word<int>(), axis(),    axis(), {}};
    for (int i = 0; i < job.rank; ++i) job.steps[i] = axis();
    return job;
  }

  FusedJob fused() {
    return {flat(), word<DType>(), word<bool>(), word<int>(), pointer(), pointer(), pointer<uint8_t>(), word()};
  }

  NormJob norm() {
    return {fused(),   pointer(), pointer(), pointer(),    pointer(), pointer(),
            pointer(), pointer(), word(),    word<bool>(), real()};
  }

  Cell cell() {
    const auto floats = [&] { return pointer<float>(); };
    return {floats(), floats(), floats(),           floats(), floats(), floats(), floats(), floats(),
            floats(), floats(), pointer<int64_t>(), word(),   word(),   word(),   word()};
  }

  std::vector<Region> regions_;
};

}  // namespace

int main(int count, char** words) {
  for (const InstructionSet& isa : instruction_sets()) {
    if (count != 2 || std::strcmp(isa.name, words[1]) != 0) continue;
    for (int64_t regions; std::fread(&regions, sizeof regions, 1, stdin) == 1;) Request(regions).run_on(isa);
    return 0;
  }
  return 2;
}
