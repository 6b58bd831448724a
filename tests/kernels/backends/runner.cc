// Runs CPU kernels without Python, so that another architecture's can be tested under an emulator.
//
// Usage: runner ISA. A request on standard input is made of 64-bit words and of strings, which start with their size:
// the kernel's name; the number of threads; the job; the number of memory regions, and each as a string; and the number
// of pointers in the job, with each one's position, region and offset. The answer on standard output is the bytes of
// every region afterwards. emulated.py is the caller.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "dispatch.h"

using namespace c2dropout;

namespace {

void read(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(std::feof(stdin) ? 0 : 3);
}

int64_t word() {
  int64_t value;
  read(&value, sizeof value);
  return value;
}

std::vector<char> bytes() {
  std::vector<char> value(word());
  read(value.data(), value.size());
  return value;
}

void serve(const InstructionSet& isa) {
  const std::vector<char> name = bytes();
  const int threads = word();
  std::vector<char> job = bytes();
  std::vector<std::vector<char>> regions(word());
  for (auto& region : regions) region = bytes();
  for (int64_t count = word(); count; --count) {
    const int64_t position = word(), region = word();
    const char* pointer = regions.at(region).data() + word();
    std::memcpy(&job.at(position), &pointer, sizeof pointer);
  }
  for (const Entry& entry : entries()) {
    if (std::string(name.begin(), name.end()) != entry.name) continue;
    if (job.size() != entry.job_size) std::exit(4);
    entry.run(isa, job.data(), threads);
  }
  for (const auto& region : regions) std::fwrite(region.data(), 1, region.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

int main(int count, char** words) {
  for (const InstructionSet& isa : instruction_sets()) {
    while (count == 2 && std::strcmp(isa.name, words[1]) == 0) serve(isa);
  }
  return 2;
}
