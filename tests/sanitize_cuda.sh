#!/usr/bin/env bash
# Runs the tests that launch our CUDA kernels or cuDNN's under compute-sanitizer, about one process to a core.
# Usage: sanitize_cuda.sh [PYTHON]
set -euo pipefail
python=$("${1:-python}" -c 'import sys; print(sys.executable)')
cd "$(dirname "$0")/.."
logs=${LOGS:-build/sanitize/cuda}
mkdir -p "$logs"
rm -f "$logs"/*.log "$logs"/*.launched

# With torch's allocator off, each tensor is an allocation of its own, and an overrun leaves it.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 HYPOTHESIS_EXAMPLES=6 OMP_NUM_THREADS=1
# The name of each of our kernels starts with c2dropout. cuda-bindings asks the driver for functions that it may lack,
# which is no fault of ours.
sanitized() {
  compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no --kernel-name kns=dropout "$python" "${@:2}"
}

declare -A running
# Usage: run_tests TOOL PROCESSES KEYWORDS
run_tests() {
  for ((share = 0; share < $2; ++share)); do
    sanitized "$1" -m pytest -q -p no:cacheprovider -p tests.sanitizing.plugin --share "$share/$2" \
      --launched="$logs/$1-$share.launched" -m sanitize -k "cuda and not portable and ($3)" \
      tests/{kernels,functional,operators,rnn} >"$logs/$1-$share.log" 2>&1 &
    running[$1-$share]=$!
  done
}
finds_overrun() {
  local report
  if report=$(sanitized memcheck -m tests.sanitizing.overrun cuda "$1" 2>&1) || [[ $report != *'Invalid __global__'* ]]; then
    printf '%s\ncompute-sanitizer missed a deliberate overrun of the %s\n' "$report" "$1"
    return 1
  fi
  echo 'found the deliberate overrun'
}

for short in output bits; do
  finds_overrun $short >"$logs/overrun-$short.log" &
  running[overrun-$short]=$!
done
eighth=$((($(nproc) + 7) / 8))
run_tests memcheck $((5 * eighth)) cuda
# Attention, the norm, the recurrent product and the loss have shared memory. They, the flat kernel and ragged shards
# have shuffles.
shared='test_cuda_attention or test_the_norm or test_wide_rows or test_products_by_steps or test_the_loss'
run_tests racecheck $eighth "$shared or test_the_fused_kernels_draw"
run_tests synccheck $eighth "$shared or test_each_kind_of_run or test_any_alignment"

status=0
for name in "${!running[@]}"; do
  if wait "${running[$name]}"; then
    echo "$name: $(tail -n 2 "$logs/$name.log" | tr '\n' ' ')"
  else
    echo "$name FAILED. The end of $logs/$name.log:"
    tail -n 40 "$logs/$name.log"
    status=1
  fi
done
"$python" -m tests.sanitizing.forms "$logs"/memcheck-*.launched
exit $status
