// Chooses an instruction set, and spreads a job over threads.
#pragma once

#include <vector>

#include "job.h"

namespace c2dropout {

struct InstructionSet {
  const char* name;
  Kernel* kernel;
  CellKernel* cell;
};

// Those that this processor can run, slowest first.
const std::vector<InstructionSet>& instruction_sets();

bool has_threads();

void run(const InstructionSet& isa, const Job& job, int threads);
void run(const InstructionSet& isa, const Cell& cell, int threads);

// Asks for huge pages behind memory that nothing has touched yet. It is only a hint.
void advise_huge_pages(uintptr_t address, uint64_t bytes);

}  // namespace c2dropout
