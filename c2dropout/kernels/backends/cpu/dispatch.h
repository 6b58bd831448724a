// Chooses an instruction set, and spreads a job over threads.
#pragma once

#include <cstddef>
#include <vector>

#include "job.h"

namespace c2dropout {

struct InstructionSet {
  const char* name;
  FlatKernel* flat;
  StridedKernel* strided;
  FusedKernel* fused;
  NormKernel* norm;
  SumKernel* column_sums;
  CellKernel* cell;
  ProductKernel* product;
  MomentumKernel* momentum;
  ElementwiseKernel* elementwise;
  SoftmaxLossKernel* softmax_loss;
  AttentionKernel* attention;
  AttentionBackwardKernel* attention_backward;
};

// Those that this processor can run, slowest first.
const std::vector<InstructionSet>& instruction_sets();

// A kernel by its name. `run` may change the job.
struct Entry {
  const char* name;
  size_t job_size;
  void (*run)(const InstructionSet& isa, void* job, int threads);
};

const std::vector<Entry>& entries();

// Whether the process has an OpenMP runtime. Torch must be loaded before this is called, or any kernel is run.
bool has_threads();

// With fewer elements than this, a second thread costs more to wake than it saves. It must not be below the size at
// which torch starts threads: they hang in a forked child whose parent has used them.
constexpr int64_t kThreadedSize = 32769;

// The size from which an existing output is best written past the caches, on this processor.
uint64_t fewest_bytes_to_stream();

// Asks for huge pages behind a large, new tensor, whose page faults would cost more than the dropout. It is a hint.
void advise_huge_pages(uintptr_t address, uint64_t bytes);

}  // namespace c2dropout
