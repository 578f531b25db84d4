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

.PHONY: run test test-oldest lint manual sanitize bench gpu-check wheels extension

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

# `make gpu-check PY=python3` uses that Python's torch, and installs nothing into it. For a machine
# with no network, `make wheels` gathers the small packages that one with torch may well lack.
REPORT ?= gpu-check.txt
WHEELS_PYTHON ?= 3.12
WHEELS_MACHINE ?= x86_64
CARRIED := $(CURDIR)/build/carried
download = $(PYTHON) -m pip download --quiet --dest .wheels --only-binary=:all: \
	--python-version $(WHEELS_PYTHON) \
	--platform manylinux_2_28_$(WHEELS_MACHINE) --platform manylinux2014_$(WHEELS_MACHINE)

# The last three lines drop an example model of 42 MB.
wheels:
	rm -rf .wheels
	$(download) msgspec typer rich safetensors nanobind ninja setuptools \
		pytest pytest-benchmark pytest-xdist
	$(download) --no-deps timm "pyautoattack<0.3"
	cd .wheels && $(PYTHON) -m zipfile --extract pyautoattack-*.whl . && rm -r pyautoattack/examples
	cd .wheels && $(PYTHON) -m zipfile --create pyautoattack-*.whl pyautoattack pyautoattack-*-info
	rm -r .wheels/pyautoattack .wheels/pyautoattack-*-info

build/carried: $(wildcard .wheels/*.whl)
	rm -rf $@
	$(PY) -m pip install --quiet --no-index --no-deps --target $@ $^

ifneq ($(wildcard .wheels/*.whl),)
extension: build/carried
extension gpu-check: export PYTHONPATH := $(CARRIED)$(PYTHONPATH:%=:%)
extension gpu-check: export PATH := $(PATH):$(CARRIED)/bin
endif

gpu-check: $(READY)
	$(PY) -m scripts.gpu_check $(REPORT) $(ARGS)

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
