PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# For `make test-gpu`. Name an interpreter that has the dependencies already, and nothing is installed.
GPU_PYTHON ?= $(BIN)/python

.PHONY: demo test lint test-narrow test-cuda test-programs test-gpu bench docs proto

demo: $(VENV)/.installed
	$(BIN)/recaffe bench

# Many tests start a process, which without bytecode would compile the sources again.
test test-narrow: export PYTHONDONTWRITEBYTECODE :=
test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The CPU kernels again, for each processor with narrower vectors that this one can stand in for.
test-narrow: $(VENV)/.installed-dev
	$(BIN)/python tests/narrow.py -q -n auto --maxprocesses 4

# Compiles and assembles every GPU kernel. It needs no GPU.
test-cuda: $(VENV)/.installed-dev $(VENV)/.installed-cuda
	$(BIN)/pytest -q -m toolchain -n auto --maxprocesses 4

# Draws with Graphviz, and opens the benchmark page in Chromium.
test-programs: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m programs

# Runs from the checkout, installed or not. The timings follow even if a test failed.
test-gpu: export PYTHONPATH := $(CURDIR)/.typing$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(addprefix $(VENV)/.installed-,dev cuda gpu-bench))
	$(GPU_PYTHON) -m pytest -q --gpu tests/cuda; tests=$$?; $(GPU_PYTHON) benchmarks/gpu.py && exit $$tests

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/race.py nets wide int8 small changing operators --chart race.svg
	$(BIN)/python benchmarks/memory_limit.py

docs: $(VENV)/.installed
	$(BIN)/python docs/list_operators.py > docs/operators.md
	$(BIN)/python docs/list_api.py > docs/api.md

# Code from this old generator imports on every protobuf from 4.21 up; it needs Python 3.11.
proto:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.49.1 mypy-protobuf==3.3.0 'setuptools<80'
	PATH=$(CURDIR)/.venv-protoc/bin:$$PATH python -m grpc_tools.protoc -I .typing \
		--python_out=.typing --mypy_out=.typing recaffe/proto/caffe2.proto
	.venv-protoc/bin/python -m grpc_tools.protoc -I .typing --python_out=.typing recaffe/proto/caffe1.proto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
