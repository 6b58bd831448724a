# Every target makes the environment in .venv first. To test on another torch: make TORCH=torch==2.11.0 VENV=.venv-2.11
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt setup.py $(shell find c2dropout/kernels -name '*.cc' -o -name '*.h')

.PHONY: demo check test lint benchmark benchmark-avx2 installs statistics sanitize sanitize-cpu sanitize-cuda proto

demo: $(VENV)/built
	$(BIN)/python examples/digits.py

check: lint
	HYPOTHESIS_EXAMPLES=3 $(BIN)/python -m pytest -q --quick -n 2

test: lint
	$(BIN)/python -m pytest

lint: $(VENV)/built $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p c2dropout -p benchmarks
	$(BIN)/mypy docs examples setup.py
	$(BIN)/lint-imports

benchmark benchmark-avx2: $(VENV)/built
	$(BIN)/pip install -q -e '.[benchmarks]'
	$(BIN)/python -m benchmarks $(ARGS)

# On a processor with AVX-512: we and torch's libraries all keep to AVX2.
benchmark-avx2: export C2DROPOUT_ISA = avx2
benchmark-avx2: export ATEN_CPU_CAPABILITY = avx2
benchmark-avx2: export MKL_ENABLE_INSTRUCTIONS = AVX2
benchmark-avx2: export ONEDNN_MAX_CPU_ISA = AVX2
# Inductor would reuse the code that it wrote for AVX-512's vectors, and crash.
benchmark-avx2: export TORCHINDUCTOR_CACHE_DIR = $(CURDIR)/build/inductor-avx2
benchmark-avx2: ARGS += --device cpu

statistics: $(VENV)/built $(VENV)/tools
	$(BIN)/python -m benchmarks.randomness --page docs/statistics.md
	$(BIN)/python -m benchmarks.randomness --page docs/statistics.md --weakened

sanitize: sanitize-cpu
	@if command -v compute-sanitizer >/dev/null && $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'; \
	then $(MAKE) sanitize-cuda; else echo 'sanitize-cuda is left out: it needs a GPU and compute-sanitizer'; fi

sanitize-cpu sanitize-cuda: sanitize-%: $(VENV)/built $(VENV)/tools
	tests/sanitize_$*.sh $(BIN)/python

installs:
	tests/installs.sh oldest $(OLDEST_PYTHON) build/oldest
	tests/installs.sh newest $(NEWEST_PYTHON) build/newest

proto: $(VENV)/tools
	cd c2dropout/proto && $(abspath $(BIN))/python -m grpc_tools.protoc -I. --descriptor_set_out=caffe2.binpb caffe2.proto

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --upgrade 'pip>=25.1'
	$(BIN)/pip install -q '$(TORCH)'
	touch $@

$(VENV)/built: $(VENV)/created pyproject.toml $(NATIVE)
	$(BIN)/pip install -q -e '.[examples]'
	touch $@

$(VENV)/tools: $(VENV)/created pyproject.toml
	$(BIN)/pip install -q --group dev
	touch $@
