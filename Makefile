# `make gpu-check PY=python3` uses an environment that already has the dependencies.
PYTHON ?= python3
PY ?= .venv/bin/python
ARGS ?=

SOURCES := pyproject.toml setup.py $(wildcard csrc/*)
READY := $(if $(filter .venv/%,$(PY)),.venv/installed,extension)

.PHONY: run test lint bench gpu-check extension

run: $(READY)
	$(PY) -m robfast evaluate $(ARGS)

test: $(READY)
	$(PY) -m pytest $(ARGS)

lint: $(READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy --strict

bench: $(READY)
	$(PY) -m pip install --quiet --editable ".[bench]"
	$(PY) -m pytest benchmarks $(ARGS)

gpu-check: $(READY)
	$(PY) -m robfast selftest
	$(PY) -m pytest --device=cuda tests benchmarks/test_step.py benchmarks/test_passes.py \
		benchmarks/test_evaluations.py::test_wrn_28_10_on_a_gpu $(ARGS)

.venv/installed: $(SOURCES)
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet --editable ".[dev]"
	touch $@

extension:
	$(PY) setup.py --quiet build_ext --inplace
