# Each target makes the virtual environment that it needs.
PYTHON ?= python3
# Installed first, to choose a build: make test TORCH=torch==2.13.0
TORCH ?=
# A command to run the tests under, such as a network sandbox.
UNDER ?=

.PHONY: run test lint test-slow benchmark stubs

run: .venv/ready
	.venv/bin/fedopt simulate data=digits partition=dirichlet partition.clients=20 partition.alpha=0.3 rounds=40

test: lint
	$(UNDER) .venv-dev/bin/pytest -q -n 2

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

test-slow: .venv-dev/ready
	$(UNDER) .venv-dev/bin/pytest -q -m slow

benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python experiments/benchmark/run.py core --repeats 3

# An old protoc on purpose: its output loads on every protobuf from 4.25 up.
stubs:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install -q grpcio-tools==1.62.3 'setuptools<81'
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. fedopt/transport/federation.proto

.venv-dev/ready: EXTRAS = [dev]
.venv-benchmark/ready: EXTRAS = [benchmark]
.venv/ready .venv-dev/ready .venv-benchmark/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(if $(TORCH),$(@D)/bin/pip install -q $(TORCH))
	$(@D)/bin/pip install -q -e '.$(EXTRAS)'
	touch $@
