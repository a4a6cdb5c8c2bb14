# Every target sets up what it needs in .venv, so each works on a fresh clone.
#
#   make demo [TEXT=book.txt]            train a character language model
#   make test [ARGS="-k lstm"]           run the tests
#   make test-newest                     run a quick selection on the newest torch and Triton
#   make test-gpu, make bench-gpu        the same on an NVIDIA GPU; see docs/gpu.md
#   make test-arm                        run generated AArch64 code under qemu-user
#   make lint                            check style, types and the order of imports between packages
#   make bench [ARGS="--suite cells"]    time cellfuse beside its peers; ARGS=--help lists the other benchmarks
#   make bench-packages [ARGS=snntorch]  time models from other packages, before and after `fuse`

PYTHON ?= python3
BIN := .venv/bin
# Development is pinned to one torch. It is named in every install so that pip never picks another.
INSTALL := $(BIN)/python -m pip install --quiet torch==2.13.0
# ONNX Runtime, which the tests and benchmarks compare with, would otherwise report its use.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-newest test-arm test-gpu lint bench bench-gpu bench-packages

demo: .venv/installed
	$(BIN)/python examples/char_lm.py $(if $(TEXT),"$$TEXT") $(ARGS)

test: .venv/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

# Nothing is pinned here, so a new release of torch is tried as soon as it is out. `NEWEST=tests` runs everything.
NEWEST ?= tests/compat tests/capture/test_*.py tests/capture/lowering/test_ops.py \
	tests/capture/lowering/test_ops_nested.py tests/capture/lowering/test_ops_special.py \
	tests/run/test_scan.py tests/run/test_training_tools.py tests/run/test_checkpointed_caches.py \
	tests/nn/test_modules_interface.py tests/nn/test_recurrent.py tests/nn/test_stream.py \
	tests/nn/test_stored_files.py tests/deploy/test_export.py \
	tests/native/test_native_targets.py tests/loops tests/gpu/test_gpu_compile.py tests/gpu/launch/test_gpu_runtime.py \
	tests/gpu/launch/test_gpu_launcher.py tests/gpu/test_gpu_races.py tests/gpu/test_gpu_barrier.py

test-newest: | .venv-newest/bin/pip
	.venv-newest/bin/python -m pip install --quiet --no-compile --upgrade torch llvmlite --editable ".[test]"
	.venv-newest/bin/python -m pip install --quiet --no-compile --upgrade --no-deps "triton; sys_platform == 'linux'"
	.venv-newest/bin/python -m pip list | grep -E '^(torch|triton|llvmlite) '
	OMP_WAIT_POLICY=passive .venv-newest/bin/python -m pytest --numprocesses 2 --dist worksteal $(NEWEST) $(ARGS)

# Emulation is slow, so this is a selection. QEMU_CPU names another processor.
test-arm: .venv-arm/python
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive PYTHONPATH=src .venv-arm/python -m pytest @tests/arm/selection.txt $(ARGS)

# These two take the torch that $(PYTHON) already has, as GPU machines come with a build that suits them.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest --gpu tests/gpu $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks gpu $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-packages: .venv/installed-bench .venv/packages/installed
	PYTHONPATH=.venv/packages $(BIN)/python -m benchmarks packages $(ARGS)

# They lie in a folder of their own, which nothing else imports from.
.venv/packages/installed: benchmarks/packages/requirements.txt | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	@touch $@

$(BIN)/pip .venv-newest/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cellfuse needs Python 3.11 or newer: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/installed

.venv-arm/python: tests/arm/setup.sh | $(BIN)/pip
	PYTHON=$(BIN)/python tests/arm/setup.sh .venv-arm

# OpenVINO depends on numpy, which is here already, and on a telemetry client, which --no-deps leaves out.
.venv/installed-bench: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[bench]"
	$(INSTALL) --no-deps openvino
	@touch $@ .venv/installed
