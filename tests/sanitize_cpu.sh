#!/usr/bin/env bash
# Runs the tests of the CPU kernels and the binding under AddressSanitizer and UBSan. Needs Linux and GCC.
# Usage: sanitize_cpu.sh [PYTHON]
set -euo pipefail
python=$("${1:-python}" -c 'import sys; print(sys.executable)')
cd "$(dirname "$0")/.."
work=$PWD/build/sanitize

cmake -S . -B "$work/objects" -DC2DROPOUT_SANITIZE=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER=g++ \
  -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)"
cmake --build "$work/objects" -j "$(nproc)"

# A copy of the tree gets the sanitized module, so that child processes load it too, and the usual one stays.
rm -rf "$work/tree"
mkdir "$work/tree"
cp -RL c2dropout tests docs pyproject.toml "$work/tree"
rm -f "$work"/tree/c2dropout/kernels/_native*.so
cp "$work"/objects/_native*.so "$work/tree/c2dropout/kernels"
cd "$work/tree"

# Python is not built with the sanitizer, so its runtime is loaded first, with the C++ library whose throw it wraps.
# With Python's own allocator off, the binding cannot touch a freed object unseen. Python and torch leak by design.
sanitized() {
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" PYTHONPATH=$PWD \
    PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0 \
    UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=passive CUDA_VISIBLE_DEVICES='' "$python" "$@"
}
run_tests() {
  sanitized -m pytest -q -x --capture=sys -p no:cacheprovider -p tests.sanitizing.plugin \
    -m 'not cuda and not slow' -k 'not portable' "$@"
}

for short in input output bits; do
  if report=$(sanitized -m tests.sanitizing.overrun cpu $short 2>&1) || [[ $report != *heap-buffer-overflow* ]]; then
    printf '%s\nAddressSanitizer missed a deliberate overrun of the %s\n' "$report" $short >&2
    exit 1
  fi
done

running=()
start() {
  run_tests "${@:2}" >"$work/$1.log" 2>&1 &
  running+=("$1 $!")
}
# The kernels' tests go through every instruction set by themselves. Habits reach the rest of the binding.
# NVRTC cannot find its second library through the sanitizer's dlopen, and OpenMP's tests are about the build.
start kernels tests/kernels --ignore=tests/kernels/backends/test_{cuda_compiler,launcher,openmp}.py
start binding tests/functional/test_{habits,plans}.py tests/acceleration/test_{dropout,keyed}.py \
  tests/core/runtime/test_prepared.py
sets=$(sanitized -c 'from c2dropout.kernels.backends import cpu; print(*cpu.instruction_sets())')
for set in $sets; do
  C2DROPOUT_ISA=$set start "$set" tests/functional/test_{dropout,fused,shards,modules}.py \
    tests/operators/dropout/test_{plain,forms,fused}.py tests/rnn/test_running.py
done

status=0
for each in "${running[@]}"; do
  read -r name process <<<"$each"
  if wait "$process"; then
    echo "$name: $(tail -n 1 "$work/$name.log")"
  else
    cat "$work/$name.log"
    echo "$name FAILED"
    status=1
  fi
done
exit $status
