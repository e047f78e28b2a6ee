# Each target builds the virtual environment that it needs.
#
#   make demo                the main job, on the best engine present
#   make test-quick          every layer, without the slow tests, the large frameworks or the rigs
#   make test                the tests, then the conformance suite in every rig
#   make test-install        a wheel and a git URL, on each supported Python and the oldest dependencies
#   make test-dpctl          dpctl, dpnp and oneDNN on Intel's GPU driver, with no GPU (a 2 GB install)
#   make test-jax            JAX's oneAPI plug-in there too, on Python 3.12 (another 2 GB)
#   make test-free-threaded  the threaded tests with no GIL, on the machine's python3.14t or conda-forge's
#   make lint                ruff and mypy, and whether docs/api.md is stale
#   make reference           write docs/api.md from the docstrings
#   make kernels             compile the drivers' kernels again; the results are committed
#   make released-api        at a release, record the public API that later code must keep
#
# `make test EXTRAS=test` leaves out PyTorch and the other large frameworks, and skips their tests.
# `JOBS=8` runs pytest in more processes, and `JOBS=0` in one.

PYTHON ?= python3
EXTRAS ?= test,lint,frameworks,bench
JOBS ?= 2

BIN := .venv/bin
READY := .venv/.installed-$(EXTRAS)
QUICK_READY := .venv/.installed-test
PYTEST := $(BIN)/python -m pytest --numprocesses $(JOBS)
NO_GIL := PYTHON_GIL=0 .venv-free-threaded/bin/python
THREADED := --free-threaded -m 'not frameworks'
# The SYCL tests import the checkout, which needs these.
FOR_SYCL_TESTS := numpy attrs pytest pytest-timeout

.PHONY: demo test-quick test test-install test-dpctl test-jax test-free-threaded lint reference kernels released-api

demo: .venv-demo/.installed
	@.venv-demo/bin/python examples/demo.py

test-quick: $(QUICK_READY)
	$(PYTEST) --quick

test: $(READY)
	$(PYTEST)
	$(BIN)/python -m tests.rigs

test-install: $(READY)
	$(BIN)/python -m pytest tests/test_install.py

test-dpctl: .venv-dpctl/.installed
	.venv-dpctl/bin/python -m tests.backends.level_zero.sycl_rigs

test-jax: .venv-jax/.installed
	.venv-jax/bin/python -m tests.backends.level_zero.sycl_rigs jax_oneapi

test-free-threaded: .venv-free-threaded/.installed
	$(NO_GIL) -m pytest --numprocesses $(JOBS) $(THREADED)
	$(NO_GIL) -m tests.rigs fake_cuda fake_level_zero fake_ascend -- $(THREADED)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python docs/reference.py | diff --unified docs/api.md - || { echo 'docs/api.md is stale: run `make reference`' >&2; exit 1; }

reference: $(READY)
	$(BIN)/python docs/reference.py > docs/api.md

released-api: $(QUICK_READY)
	$(BIN)/python -m tests.public_api

# The rules in drivers/level_zero/kernels/kernels.mk define `kernels-level-zero`, and so on.
KERNEL_RULES := $(wildcard dnnl_mem/drivers/*/kernels/kernels.mk)
include $(KERNEL_RULES)

kernels: $(subst _,-,$(KERNEL_RULES:dnnl_mem/drivers/%/kernels/kernels.mk=kernels-%))

.venv-demo/.installed: pyproject.toml | .venv-demo/bin/pip
	.venv-demo/bin/python -m pip install --quiet --editable .
	@touch $@

# dpnp's tensors and oneDNN need none of their dependencies but those of the first line.
.venv-dpctl/.installed: pyproject.toml | .venv-dpctl/bin/pip
	.venv-dpctl/bin/python -m pip install $(FOR_SYCL_TESTS) \
		dpctl==0.22.1 'intel-sycl-rt==2026.2.*' 'intel-opencl-rt==2026.2.*'
	.venv-dpctl/bin/python -m pip install --no-deps dpnp==0.20.0 onednn==2026.1.0
	@touch $@

# The plug-in needs oneAPI 2025.1, so it cannot share dpctl's environment. The rig stands in for MKL and MPI.
.venv-jax/.installed: pyproject.toml | .venv-jax/bin/pip
	.venv-jax/bin/python -m pip install $(FOR_SYCL_TESTS) \
		jax==0.11.2 jax-oneapi-plugin==0.11.2 intel-sycl-rt==2025.1.1
	.venv-jax/bin/python -m pip install --no-deps intel-opencl-rt==2025.1.1
	@touch $@

# Wheels only: a release without one for this Python would need its compiler.
.venv-free-threaded/.installed: pyproject.toml | .venv-free-threaded/bin/pip
	.venv-free-threaded/bin/python -m pip install --only-binary :all: --editable '.[test]'
	@touch $@

.venv-jax/bin/pip: VERSION := 3.12
.venv-free-threaded/bin/pip: VERSION := 3.14t
.venv-jax/bin/pip .venv-free-threaded/bin/pip: %/bin/pip:
	python=$$($(PYTHON) -m tests.pythons $(VERSION)) && "$$python" -m venv $*

$(sort $(READY) $(QUICK_READY)): .venv/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable '.[$*]'
	@touch $@

.venv/bin/pip .venv-demo/bin/pip .venv-dpctl/bin/pip: %/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'dnnl_mem needs Python 3.11 or later. Name one: make PYTHON=python3.11 $(MAKECMDGOALS)' >&2; exit 1; }
	$(PYTHON) -m venv $*
