// Runs CPU kernels without Python, so that another architecture's can be tested under an emulator.
//
// Usage: runner ISA. Each job on standard input is a Header, its leaps, the elements, then the mask if it is not drawn.
// Each answer on standard output is the elements and then the mask.
#include <cstdio>
#include <cstring>
#include <vector>

#include "dispatch.h"

struct Header {
  uint64_t dtype, activation, size, draw, seed, counter, start, leaps, threads, threshold;
  double scale;
  uint64_t shifted;
  double kept_shift, dropped_shift;
};

int main(int count, char** words) {
  using namespace c2dropout;
  const InstructionSet* isa = nullptr;
  for (const InstructionSet& each : instruction_sets()) {
    if (count == 2 && std::strcmp(each.name, words[1]) == 0) isa = &each;
  }
  if (!isa) return 2;

  for (Header h; std::fread(&h, sizeof h, 1, stdin) == 1;) {
    const size_t widths[] = {2, 2, 4, 8};
    std::vector<uint8_t> x(h.size * widths[h.dtype]), y(x.size()), bits((h.size + 7) / 8);
    std::vector<Leap> leaps(h.leaps);
    if (std::fread(leaps.data(), sizeof(Leap), h.leaps, stdin) != h.leaps) return 3;
    if (std::fread(x.data(), 1, x.size(), stdin) != x.size()) return 3;
    if (!h.draw && std::fread(bits.data(), 1, bits.size(), stdin) != bits.size()) return 3;
    const Rule rule{h.threshold, h.scale, h.shifted != 0, h.kept_shift, h.dropped_shift};
    const Job job{static_cast<DType>(h.dtype),
                  x.data(),
                  y.data(),
                  static_cast<int64_t>(h.size),
                  rule,
                  bits.data(),
                  h.draw != 0,
                  h.seed,
                  h.counter,
                  h.start,
                  leaps.data(),
                  static_cast<int>(h.leaps)};
    const FusedJob fused{job, job.dtype, false, static_cast<int>(h.activation), nullptr, nullptr, nullptr, job.size};
    const int threads = static_cast<int>(h.threads);
    h.activation ? run(*isa, fused, threads, nullptr, 0) : run(*isa, job, threads);
    std::fwrite(y.data(), 1, y.size(), stdout);
    std::fwrite(bits.data(), 1, bits.size(), stdout);
  }
}
