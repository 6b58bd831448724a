#include "dispatch.h"

#include <algorithm>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace c2dropout {

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found{{"baseline", run_baseline, cell_baseline}};
#if defined(__x86_64__)
    // Every processor with AVX2 has F16C too.
    if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", run_avx2, cell_avx2});
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", run_avx512, cell_avx512});
    }
#elif defined(__aarch64__)
    found.push_back({"neon", run_neon, cell_neon});
#endif
    return found;
  }();
  return sets;
}

bool has_threads() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

void run(const InstructionSet& isa, const Job& job, [[maybe_unused]] int threads) {
#ifdef _OPENMP
  // With fewer elements than this, a thread costs more to wake than it saves.
  constexpr int64_t kGrain = 16384;
  if (threads > 1 && job.size >= 2 * kGrain && !omp_in_parallel()) {
    // The team keeps torch's size even if some members idle: libgomp ends threads when a team shrinks.
#pragma omp parallel num_threads(threads)
    {
      const int64_t workers = std::min<int64_t>(omp_get_num_threads(), job.size / kGrain);
      const int64_t share = (job.size + workers * kTile - 1) / (workers * kTile) * kTile;
      const int64_t begin = omp_get_thread_num() * share;
      if (begin < job.size) isa.kernel(job, begin, std::min(begin + share, job.size));
    }
    return;
  }
#endif
  isa.kernel(job, 0, job.size);
}

void run(const InstructionSet& isa, const Cell& cell, [[maybe_unused]] int threads) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) if (cell.size >= 2048)
#endif
  for (int64_t row = 0; row < cell.size / cell.width; ++row) isa.cell(cell, row);
}

void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uint64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (address + bytes) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace c2dropout
