#include "dispatch.h"

#include <algorithm>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

#define C2D_KERNELS(isa) \
  InstructionSet { #isa, isa::flat, isa::strided, isa::fused, isa::norm, isa::cell }

namespace c2dropout {
namespace {

// Calls work(begin, end) on shares of [0, count) that start at multiples of `unit`. It covers so many elements.
template <typename Work>
void share_out(int64_t count, [[maybe_unused]] int64_t unit, [[maybe_unused]] int64_t elements,
               [[maybe_unused]] int threads, const Work& work) {
#ifdef _OPENMP
  if (threads > 1 && elements >= kThreadedSize && !omp_in_parallel()) {
    // The team keeps torch's size even if some members idle: libgomp ends threads when a team shrinks.
#pragma omp parallel num_threads(threads)
    {
      const int64_t workers = std::min<int64_t>(omp_get_num_threads(), 2 * elements / kThreadedSize);
      const int64_t share = (count + workers * unit - 1) / (workers * unit) * unit;
      const int64_t begin = omp_get_thread_num() * share;
      if (begin < count) work(begin, std::min(begin + share, count));
    }
    return;
  }
#endif
  work(0, count);
}

// Calls work(begin, end, row) on so many parts of [0, count), each with its own row of `sums`. With 0 parts there are
// no sums, and each thread has one share.
template <typename Work>
void in_parts(const Job& job, int64_t count, int64_t unit, int threads, void* sums, int64_t parts, int64_t row_size,
              const Work& work) {
  if (!parts)
    return share_out(count, unit, job.size, threads, [&](int64_t from, int64_t to) { work(from, to, nullptr); });
  const int64_t share = (count + parts * unit - 1) / (parts * unit) * unit;
  const int64_t row_bytes = row_size * (job.dtype == DType::kFloat64 ? 8 : 4);
  share_out(parts, 1, job.size, threads, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last && part * share < count; ++part) {
      work(part * share, std::min((part + 1) * share, count), static_cast<char*>(sums) + part * row_bytes);
    }
  });
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found{C2D_KERNELS(baseline)};
#if defined(__x86_64__)
    // Every processor with AVX2 has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(C2D_KERNELS(avx2));
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back(C2D_KERNELS(avx512));
    }
#elif defined(__aarch64__)
    found.push_back(C2D_KERNELS(neon));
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

void run(const InstructionSet& isa, const Job& job, int threads) {
  share_out(job.size, kTile, job.size, threads, [&](int64_t begin, int64_t end) { isa.flat(job, begin, end); });
}

void run(const InstructionSet& isa, const StridedJob& job, int threads) {
  int64_t pieces = 1;
  for (int i = 0; i < job.rank; ++i) pieces *= job.steps[i].size;
  share_out(pieces, 1, job.size, threads, [&](int64_t begin, int64_t end) { isa.strided(job, begin, end); });
}

void run(const InstructionSet& isa, const FusedJob& job, int threads, void* sums, int64_t parts) {
  in_parts(job.mask, job.mask.size, kTile, threads, sums, parts, job.width,
           [&](int64_t begin, int64_t end, void* row) { isa.fused(job, begin, end, row); });
}

void run(const InstructionSet& isa, const NormJob& job, int threads, void* sums, int64_t parts) {
  const Job& whole = job.dropout.mask;
  in_parts(whole, whole.size / job.width, 1, threads, sums, parts, 2 * job.width,
           [&](int64_t begin, int64_t end, void* row) { isa.norm(job, begin, end, row); });
}

void run(const InstructionSet& isa, const Cell& cell, [[maybe_unused]] int threads) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) if (cell.size >= 2048)
#endif
  for (int64_t row = 0; row < cell.size / cell.width; ++row) isa.cell(cell, row);
}

uint64_t fewest_bytes_to_stream() {
#if defined(__x86_64__)
  // No cache holds so much. But on a Skylake Xeon such stores take a quarter longer than plain ones.
  if (__builtin_cpu_is("amd")) return 64 << 20;
#endif
  return UINT64_MAX;
}

void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uint64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (address + bytes) / kHugePage * kHugePage;
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace c2dropout
