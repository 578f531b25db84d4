# `make gpu-check PY=python3` uses an environment that already has the dependencies.
PYTHON ?= python3
PY ?= .venv/bin/python
ARGS ?=

SOURCES := pyproject.toml setup.py $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*.*)
READY := $(if $(filter .venv/%,$(PY)),.venv/installed,extension)

# ninja cannot join make's job server, and would say so.
unexport MAKEFLAGS

# The drop-ins' tests need torchattacks, and none of the old dependencies that it pins. Its wheel
# overwrites robustbench with an old copy, so the real one is installed again after it.
ORIGINALS := torchattacks==3.5.1 robustbench==1.1.1
install_originals = for package in $(ORIGINALS); do \
	$(1) -m pip install --quiet --no-deps --force-reinstall $$package || exit; done
OLDEST ?= build/oldest
OLDEST_TORCH := $(shell sed -n 's/.*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)

.PHONY: run test test-oldest lint manual sanitize bench gpu-check extension

run: $(READY)
	$(PY) -m robfast evaluate $(ARGS)

# Two workers take a core each. Where a test asks for more threads, idle ones must sleep.
# `make test ARGS=--slow` adds the tests that are marked slow.
test: $(READY)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(PY) -m pytest -n 2 --dist=worksteal -p no:benchmark $(ARGS)

# The quick suite on the oldest declared torch. The extension links no libtorch, so one build serves.
test-oldest: $(OLDEST)/installed
	$(MAKE) test PY=$(OLDEST)/bin/python READY=

lint: $(READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy --strict
	$(dir $(PY))lint-imports --no-cache

manual: $(READY)
	$(PY) -m mkdocs build --strict

# Python is not built with ASan, so the runtime is preloaded, and the C++ library for exceptions.
sanitize: $(READY)
	CXXFLAGS="-g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
		-D_GLIBCXX_ASSERTIONS" $(PY) setup.py --quiet build_ext -b build/sanitize -t build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/sanitize/robfast ROBFAST_CORE=_core \
		$(PY) -m pytest --noconftest --capture=sys -o filterwarnings= tests/extension

bench: $(READY)
	$(PY) -m pip install --quiet --editable ".[bench]"
	$(PY) -m pytest benchmarks $(ARGS)

gpu-check: $(READY)
	$(PY) -m scripts.gpu_check gpu-check.txt $(ARGS)

.venv/installed: $(SOURCES) Makefile
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet --editable ".[dev]"
	$(call install_originals,$(PY))
	touch $@

$(OLDEST)/installed: $(SOURCES)
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet "torch==$(OLDEST_TORCH).*" --editable ".[dev]"
	$(call install_originals,$(OLDEST)/bin/python)
	touch $@

extension:
	$(PY) setup.py --quiet build_ext --inplace
