#!/usr/bin/env bash
# Installs the last commit as users do, and tests the installed package from outside the checkout.
#
#   tests/installs.sh oldest|newest PYTHON ENVIRONMENT [PYTEST ARGUMENTS]
#
# `oldest` takes the lower bounds in pyproject.toml, and `newest` the latest releases. ENVIRONMENT is a folder, which
# is made with PYTHON unless it exists: torch is several gigabytes. The package goes in twice, from a git URL and then
# from a wheel that is built from the sdist. The examples in the README and docs run on both, and tests on the wheel.
set -euo pipefail

if [[ $# -lt 3 || ! $1 =~ ^(oldest|newest)$ ]]; then
  echo "usage: $0 oldest|newest PYTHON ENVIRONMENT [PYTEST ARGUMENTS]" >&2
  exit 2
fi
age=$1
[[ -d $3 ]] || "$2" -m venv "$3"
bin=$(cd "$3" && pwd)/bin
shift 3

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "$(dirname "$0")/.." "$work/clone"
cp -R "$work/clone" "$work/outside"
cd "$work/outside"
rm -rf .git c2dropout helpers operators
unset PYTHONPATH

read -ra wanted <<<"$(sed -n 's/^dependencies = \[\(.*\)\]$/\1/p' pyproject.toml | tr -d '",')"
[[ $age == newest ]] || wanted=("${wanted[@]/>=/==}")
"$bin/pip" install -q --upgrade "${wanted[@]}" build hypothesis lmdb "peft<0.23" pydot pytest scikit-learn tqdm

install() {
  "$bin/pip" uninstall -qy c2dropout
  "$bin/pip" install -q --no-cache-dir "$1"
  "$bin/pip" check
  "$bin/python" -c 'import sys, c2dropout; assert c2dropout.__file__.startswith(sys.prefix), c2dropout.__file__'
  "$bin/c2dropout" info
  "$bin/python" -m pytest -q tests/test_docs.py::test_code_blocks_run_in_order
}

echo "== From a git URL"
install "git+file://$work/clone"
echo "== From a wheel"
"$bin/python" -m build --outdir "$work/dist" "$work/clone" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
install "$work"/dist/*.whl
[[ $# -gt 0 ]] || set -- -m "not slow" --ignore tests/kernels/backends/test_neon.py tests/{acceleration,api,core,proto,files,functional,kernels,recorded} \
  tests/{operators/dropout,torch_names} tests/test_{compat,tools}.py tests/workspace/test_workspace.py
"$bin/python" -m pytest -q "$@"
