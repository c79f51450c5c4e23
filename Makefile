# Each target sets up what it needs in .venv. For another torch: make demo TORCH=torch==2.14.1
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo demo-cuda test test-all test-cuda lint test-clients test-install benchmark \
  benchmark-embedder benchmark-fairseq benchmark-trl dist

demo: $(VENV)/examples.installed
	$(BIN)/python examples/finetune_bert.py $(ARGS)

# The emulator behind the simulated device needs cuda.h, which `dev` brings.
demo-cuda: $(VENV)/dev.installed
	$(BIN)/python tools/demo_cuda.py $(ARGS)

# One thread for each worker: pools that share cores slow each other tenfold.
test test-all test-cuda: export OMP_NUM_THREADS = 1
# The tests start many Pythons, each of which would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test: $(VENV)/dev.installed
	$(PYTEST) -m "not extended" $(ARGS)

test-all: $(VENV)/dev.installed
	$(PYTEST) $(ARGS)

test-cuda: $(VENV)/dev.installed
	$(BIN)/python -m tools.simulated_cuda $(PYTEST) --backend cuda --backend cuda-torch $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tools/check_imports.py
	find csrc tools tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

test-clients: $(VENV)/dev.installed
	$(BIN)/python tools/clients.py $(ARGS)

test-install: $(VENV)/dev.installed
	$(BIN)/python -m tools.install_matrix $(ARGS)

# glibc would return freed memory to the system, and page faults would then decide the times.
benchmark benchmark-embedder benchmark-fairseq benchmark-trl: export MALLOC_MMAP_MAX_ ?= 0
benchmark benchmark-embedder benchmark-fairseq benchmark-trl: export MALLOC_TRIM_THRESHOLD_ ?= 68719476736
benchmark: $(VENV)/dev.installed
	$(BIN)/python -m tools.benchmark $(ARGS)
	$(if $(ARGS),,$(MAKE) benchmark-embedder)

benchmark-embedder: $(VENV)/dev.installed
	$(BIN)/python tools/clients.py --install sentence_transformers
	PYTHONPATH=build/editable build/clients/sentence_transformers/bin/python \
	  -m tools.benchmark.embedder_step $(ARGS)

benchmark-trl: $(VENV)/dev.installed
	$(BIN)/python tools/clients.py --install trl
	PYTHONPATH=build/editable build/clients/trl/bin/python -m tools.benchmark.trl_step $(ARGS)

# `make test-clients ARGS=fairseq` makes this environment.
benchmark-fairseq: $(VENV)/dev.installed
	PYTHONPATH=build/editable build/clients/fairseq/bin/python tools/benchmark/fairseq_step.py $(ARGS)

dist: $(VENV)/dev.installed
	$(BIN)/python tools/packaging/build_dist.py

# Install again when the metadata changes, or when a package gains a top-level name: the editable
# install has one link for each such name.
INSTALL_INPUTS := pyproject.toml packages/core/src/halfstep/_packages.py \
  $(wildcard packages/*/pyproject.toml packages/*/src/halfstep packages/apex/src)

$(VENV)/%.installed: $(INSTALL_INPUTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
