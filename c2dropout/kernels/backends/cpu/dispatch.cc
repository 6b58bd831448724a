#include "dispatch.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#define C2D_KERNELS(isa)                                                                                            \
  InstructionSet {                                                                                                  \
    #isa, isa::flat, isa::strided, isa::fused, isa::norm, isa::column_sums, isa::cell, isa::product, isa::momentum, \
        isa::elementwise, isa::softmax_loss, isa::attention, isa::attention_backward                                \
  }

namespace c2dropout {
namespace {

// A function of torch's OpenMP runtime, or null. The order of the search is the dynamic linker's.
template <typename Function>
Function* openmp_function(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (void* torch = found ? nullptr : dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) found = dlsym(torch, name);
  return reinterpret_cast<Function*>(found);
}

// A pragma would link the compiler's own runtime, whose threads would compete with torch's. These are the calls that
// GCC makes for one, and the runtimes of GNU, LLVM and Intel all have them.
struct OpenMp {
  using Parallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  Parallel* parallel = openmp_function<Parallel>("GOMP_parallel");
  int (*in_parallel)() = openmp_function<int()>("omp_in_parallel");
  int (*team_size)() = openmp_function<int()>("omp_get_num_threads");
  int (*member)() = openmp_function<int()>("omp_get_thread_num");
};

const OpenMp& openmp() {
  static const OpenMp runtime;
  return runtime;
}

// Calls work(begin, end) on at most `most` shares of [0, count), which start at multiples of `unit`.
template <typename Work>
void in_shares(int64_t count, int64_t unit, int64_t most, int threads, const Work& work) {
  if (threads < 2 || most < 2 || !has_threads() || openmp().in_parallel()) return work(0, count);
  auto take_share = [&] {
    const int64_t workers = std::min<int64_t>(openmp().team_size(), most);
    const int64_t share = (count + workers * unit - 1) / (workers * unit) * unit;
    const int64_t begin = openmp().member() * share;
    if (begin < count) work(begin, std::min(begin + share, count));
  };
  // The team keeps torch's size even if some members idle: libgomp ends threads when a team shrinks.
  openmp().parallel([](void* body) { (*static_cast<decltype(take_share)*>(body))(); }, &take_share, threads, 0);
}

// As in_shares, with as many shares as repay their threads in a job of so many elements.
template <typename Work>
void share_out(int64_t count, int64_t unit, int64_t elements, int threads, const Work& work) {
  in_shares(count, unit, 2 * elements / kThreadedSize, threads, work);
}

// Calls work(begin, end, row) on the job's parts of [0, count), each with its own row of sums, which starts at zero.
// With no parts there are no sums, and each thread has one share.
template <typename Work>
void in_parts(const FusedJob& job, int64_t count, int64_t unit, int64_t row_size, int threads, const Work& work) {
  const int64_t size = job.mask.size, parts = job.parts;
  if (!parts) return share_out(count, unit, size, threads, [&](int64_t from, int64_t to) { work(from, to, nullptr); });
  const int64_t share = (count + parts * unit - 1) / (parts * unit) * unit;
  const int64_t row_bytes = row_size * (job.mask.dtype == DType::kFloat64 ? 8 : 4);
  share_out(parts, 1, size, threads, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part) {
      void* row = std::memset(static_cast<char*>(job.sums) + part * row_bytes, 0, row_bytes);
      if (part * share < count) work(part * share, std::min((part + 1) * share, count), row);
    }
  });
}

void run(const InstructionSet& isa, Job& job, int threads) {
  const int64_t steps = job.step_bytes ? job.size / (8 * job.step_bytes) : 1;
  job.size /= steps;
  for (int64_t step = 1;; ++step) {
    share_out(job.size, kTile, job.size, threads, [&](int64_t begin, int64_t end) { isa.flat(job, begin, end); });
    if (step == steps) return;
    const int64_t bytes = job.size * kItemSizes[static_cast<int>(job.dtype)];
    job.x = static_cast<const char*>(job.x) + bytes, job.y = static_cast<char*>(job.y) + bytes;
    job.bits += job.step_bytes, job.draw.counter += job.step_counter;
  }
}

void run(const InstructionSet& isa, StridedJob& job, int threads) {
  uint8_t small[kSmallMask];
  if (!job.mask.bits) job.mask.bits = small;
  if (job.mask.draws) run(isa, job.mask, threads);
  int64_t pieces = 1;
  for (int i = 0; i < job.rank; ++i) pieces *= job.steps[i].size;
  share_out(pieces, 1, job.size, threads, [&](int64_t begin, int64_t end) { isa.strided(job, begin, end); });
}

void run(const InstructionSet& isa, const FusedJob& job, int threads) {
  in_parts(job, job.mask.size, kTile, job.width, threads,
           [&](int64_t begin, int64_t end, void* row) { isa.fused(job, begin, end, row); });
}

void run(const InstructionSet& isa, const NormJob& job, int threads) {
  in_parts(job.dropout, job.dropout.mask.size / job.width, 1, 2 * job.width, threads,
           [&](int64_t begin, int64_t end, void* row) { isa.norm(job, begin, end, row); });
}

void run(const InstructionSet& isa, const TypedSumJob& job, int) { isa.column_sums(job); }

void run(const InstructionSet& isa, const Cell<float>& cell, int threads) {
  in_shares(cell.size / cell.width, 1, threads, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) isa.cell(cell, row);
  });
}

// Threads share out the columns, so that each reads its own part of the right factor, unless there are too few.
void run(const InstructionSet& isa, const ProductJob& job, int threads) {
  const int64_t blocks = (job.columns + kProductBlock - 1) / kProductBlock;
  if (job.rows <= job.columns || blocks >= 4 * threads) {
    return in_shares(blocks, 1, threads, threads,
                     [&](int64_t begin, int64_t end) { isa.product(job, begin * kProductBlock, end * kProductBlock); });
  }
  in_shares(job.rows, 1, job.rows / 8, threads, [&](int64_t begin, int64_t end) {
    ProductJob part = job;
    part.left += begin * job.left_down, part.result += begin * job.result_down, part.rows = end - begin;
    isa.product(part, 0, blocks * kProductBlock);
  });
}

void run(const InstructionSet& isa, const Momentum<float>& job, int threads) {
  share_out(job.size, kTile, job.size, threads, [&](int64_t begin, int64_t end) { isa.momentum(job, begin, end); });
}

void run(const InstructionSet& isa, const ElementwiseJob& job, int threads) {
  share_out(job.size, kTile, job.size, threads, [&](int64_t begin, int64_t end) { isa.elementwise(job, begin, end); });
}

void run(const InstructionSet& isa, const SoftmaxLossJob& job, int) { isa.softmax_loss(job); }

// Calls work(begin, end, scratch) on all tasks. Threads take them in order as they become free, some `unit`s at a time
// if `in_runs`, and otherwise singly.
template <typename Work>
void take_tasks(int64_t tasks, int64_t unit, bool in_runs, int threads, const Work& work) {
  const int64_t step = in_runs ? std::max<int64_t>(1, tasks / unit / (32 * threads)) * unit : 1;
  std::atomic<int64_t> next{0};
  in_shares(threads, 1, tasks, threads, [&](int64_t, int64_t) {
    // No exception may leave a thread. One that has no memory leaves the tasks to the others.
    const std::unique_ptr<AttentionScratch> scratch(new (std::nothrow) AttentionScratch);
    for (int64_t at; scratch && (at = next.fetch_add(step)) < tasks;) work(at, std::min(at + step, tasks), *scratch);
  });
  if (next < tasks) throw std::bad_alloc();
}

// Each query's result is its own, so here the tiles may depend on the threads. Tall ones copy the keys less often.
void run(const InstructionSet& isa, AttentionJob& job, int threads) {
  for (job.tile_queries = kMostQueries;; job.tile_queries /= 2) {
    job.tasks = job.batch * job.key_heads * job.group * ((job.queries + job.tile_queries - 1) / job.tile_queries);
    if (threads == 1 || job.tasks >= 8 * threads || job.tile_queries == kStrip) break;
  }
  take_tasks(job.tasks, 1, true, threads,
             [&](int64_t begin, int64_t end, AttentionScratch& scratch) { isa.attention(job, begin, end, scratch); });
}

// A thread that takes whole heads of the keys never waits for its turn, unless heads share the mask's gradient.
void run(const InstructionSet& isa, const AttentionBackwardJob& job, int threads) {
  const int64_t tasks = job.forward.tasks, heads = job.forward.batch * job.forward.key_heads;
  const bool by_heads = !job.mask.turns && (heads % threads == 0 || heads >= 8 * threads);
  take_tasks(tasks, tasks / heads, by_heads, threads, [&](int64_t begin, int64_t end, AttentionScratch& scratch) {
    isa.attention_backward(job, begin, end, scratch);
  });
}

template <typename AnyJob>
Entry entry(const char* name) {
  return {name, sizeof(AnyJob),
          [](const InstructionSet& isa, void* job, int threads) { run(isa, *static_cast<AnyJob*>(job), threads); }};
}

}  // namespace

const std::vector<Entry>& entries() {
  static const std::vector<Entry> all{entry<Job>("plain"),
                                      entry<StridedJob>("strided"),
                                      entry<FusedJob>("fused"),
                                      entry<NormJob>("norm"),
                                      entry<TypedSumJob>("sums"),
                                      entry<Cell<float>>("cell"),
                                      entry<ProductJob>("product"),
                                      entry<Momentum<float>>("momentum"),
                                      entry<ElementwiseJob>("elementwise"),
                                      entry<SoftmaxLossJob>("softmax_loss"),
                                      entry<AttentionJob>("attention"),
                                      entry<AttentionBackwardJob>("attention_backward")};
  return all;
}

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

bool has_threads() { return openmp().parallel != nullptr; }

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
