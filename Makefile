PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint proto

demo: $(VENV)/.installed
	$(BIN)/recaffe bench

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Code from this old generator imports on every protobuf from 4.21 up; it needs Python 3.11.
proto:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.49.1 mypy-protobuf==3.3.0 'setuptools<80'
	PATH=$(CURDIR)/.venv-protoc/bin:$$PATH python -m grpc_tools.protoc -I .typing \
		--python_out=.typing --mypy_out=.typing recaffe/proto/caffe2.proto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.installed
