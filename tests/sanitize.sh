#!/usr/bin/env bash
# Runs the tests that launch our CUDA kernels or cuDNN's under compute-sanitizer. Usage: sanitize.sh [PYTHON]
set -euo pipefail
cd "$(dirname "$0")/.."

# With torch's allocator off, each tensor is an allocation of its own, and an overrun leaves it.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 HYPOTHESIS_EXAMPLES=6
# cuda-bindings asks the driver for functions that it may lack, which is no fault of ours.
compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name kns=dropout "${1:-python}" -m pytest -q -m sanitize -k "cuda and not portable"
