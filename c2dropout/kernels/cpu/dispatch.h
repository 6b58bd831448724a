// Chooses an instruction set, and spreads a job over threads.
#pragma once

#include <vector>

#include "job.h"

namespace c2dropout {

struct InstructionSet {
  const char* name;
  Kernel* flat;
  StridedKernel* strided;
  FusedKernel* fused;
  NormKernel* norm;
  CellKernel* cell;
};

// Those that this processor can run, slowest first.
const std::vector<InstructionSet>& instruction_sets();

// Whether the process has an OpenMP runtime. Torch must be loaded before this or any `run` is called.
bool has_threads();

// With fewer elements than this, a second thread costs more to wake than it saves. It must not be below the size at
// which torch starts threads: they hang in a forked child whose parent has used them.
constexpr int64_t kThreadedSize = 32769;

void run(const InstructionSet& isa, const Job& job, int threads);
void run(const InstructionSet& isa, const StridedJob& job, int threads);
void run(const InstructionSet& isa, const Cell& cell, int threads);
// If `parts` is not 0, the job is cut into so many, and each adds to a row of `sums` of its own.
void run(const InstructionSet& isa, const FusedJob& job, int threads, void* sums, int64_t parts);
void run(const InstructionSet& isa, const NormJob& job, int threads, void* sums, int64_t parts);

// The size from which an existing output is best written past the caches, on this processor.
uint64_t fewest_bytes_to_stream();

// Asks for huge pages behind a large, new tensor, whose page faults would cost more than the dropout. It is a hint.
void advise_huge_pages(uintptr_t address, uint64_t bytes);

}  // namespace c2dropout
