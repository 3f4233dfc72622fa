# Each target makes the virtual environment that it needs. Only Python 3.11 or later must be there.

PYTHON ?= python3
# For test-packages, which runs the lowest versions of the dependencies on PYTHON, and the newest on this.
NEWEST_PYTHON ?= $(PYTHON)
VENV ?= .venv
TICKIT_VENV ?= .venv-tickit
DIALS_PREFIX ?= .venv-dials
# A third worker keeps two cores busy while a test waits for a timer.
PYTEST_ARGS ?= -n 3 --dist worksteal
FUZZ_SECONDS ?= 60
# The full path of uv, to install with it and not with pip: seconds in place of minutes.
UV ?=

# Modules are compiled when first imported, not when installed. The tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
install_into = $(if $(UV),$(UV) pip install --quiet --python $(1)/bin/python,\
	$(1)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check)
INSTALL := $(call install_into,$(VENV))
HAS_DEVICE := $(BIN)/python -c 'from ingestd.device.choice import *; \
	raise SystemExit(all(probe_device(device) for device in list_devices()))'
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: docs pictures fuzz soak benchmark help demo test-dials test test-packages lint device tickit clean
.NOTPARALLEL:

help:
	@echo "make demo    run the daemon against a simulated detector, and save a series in build/demo"
	@echo "make test    run the tests"
	@echo "make test-packages   run the demo from a wheel, an sdist and a git URL, at the lowest and newest versions"
	@echo "make test-dials   have DIALS index kept hits; needs micromamba, and installs 3.3 GB"
	@echo "make soak    send ten million frames with faults mixed in, and a step scan of 100,000 series"
	@echo "make benchmark  measure the daemon, the sender's limit and the alternatives"
	@echo "make fuzz    fuzz the parsers and the receiving threads, FUZZ_SECONDS each; needs clang"
	@echo "make docs    write the reference of keys and commands from the code"
	@echo "make pictures   follow the tutorials and keep their pictures; needs root and systemd"
	@echo "make lint    run ruff, mypy and import-linter"
	@echo "make clean   remove the virtual environments and caches"

demo: device
	$(BIN)/ingestd demo --output build/demo

# The EIGER simulator pins old libraries, and p4p needs a compiler where it has no wheel. Where one of them
# does not install, only its own tests are lost.
test: $(VENV)/.has-test $(VENV)/.has-cluster $(VENV)/.has-bluesky device
	@$(MAKE) --no-print-directory $(VENV)/.has-epics || echo "p4p did not install: its tests will be skipped"
	@$(MAKE) --no-print-directory tickit || echo "tickit-devices did not install: its tests will be skipped"
	if [ -f $(TICKIT_VENV)/.installed ]; then export INGESTD_TICKIT="$(abspath $(TICKIT_VENV))/bin/tickit"; fi; \
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-packages:
	UV=$(UV) tests/packages.sh $(PYTHON) $(NEWEST_PYTHON)

test-dials: $(VENV)/.has-test device $(DIALS_PREFIX)/bin/dials.import
	INGESTD_DIALS="$(abspath $(DIALS_PREFIX))" $(BIN)/python -m pytest -s tests/files/test_dials.py

$(DIALS_PREFIX)/bin/dials.import:
	micromamba create --quiet --yes --prefix "$(abspath $(DIALS_PREFIX))" --override-channels -c conda-forge dials

soak: $(VENV)/.has-test device
	$(BIN)/python -m tests.soak

benchmark: $(VENV)/.has-cluster $(VENV)/.has-benchmark device
	$(BIN)/python -m benchmarks $(BENCHMARK_ARGS)

fuzz: $(VENV)/.has-fuzz
	for target in handshake reader scanner side_stream cbor parser; do \
	    $(BIN)/python -m fuzz $$target -max_total_time=$(FUZZ_SECONDS) || exit; \
	done
	clang -g -O1 -fsanitize=thread fuzz/threads.c -o build/fuzz/threads.out -lm
	TSAN_OPTIONS=halt_on_error=1 build/fuzz/threads.out $(FUZZ_SECONDS)

docs: $(VENV)/.installed
	$(BIN)/python -m docs.generate

pictures: $(VENV)/.has-test device
	mkdir -p build
	INGESTD_TEST_SYSTEMD=1 $(BIN)/python -m pytest --basetemp=build/pictures \
	    tests/docs/test_tutorials.py tests/service/test_real_systemd.py
	cp build/pictures/*0/*.png docs/tutorials

lint: $(VENV)/.has-dev $(VENV)/.has-cluster $(VENV)/.has-bluesky
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs a CPU driver only if no device runs a kernel.
device: $(VENV)/.installed
	@$(HAS_DEVICE) || { \
	    if [ "$$(uname -m)" = x86_64 ]; then \
	        echo "No OpenCL device works: installing Intel's CPU runtime (870 MB) into $(VENV)"; \
	        $(INSTALL) --editable '.[cpu]'; \
	    elif command -v apt-get >/dev/null; then \
	        echo "No OpenCL device works: installing the package pocl-opencl-icd"; \
	        $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -y pocl-opencl-icd; \
	    elif command -v dnf >/dev/null; then \
	        echo "No OpenCL device works: installing the package pocl"; \
	        $(AS_ROOT) dnf install -y pocl; \
	    fi; \
	    $(HAS_DEVICE) || $(BIN)/ingestd doctor; \
	}

tickit: $(TICKIT_VENV)/.installed

clean:
	rm -rf $(VENV) $(TICKIT_VENV) .venv-dials .venv-newest .mypy_cache .pytest_cache .ruff_cache build dist ingestd/receive/libcore.so

$(VENV)/.installed: pyproject.toml $(wildcard core/*.[ch])
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	    echo "ingestd needs Python 3.11 or later; name one, as in: make demo PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.has-%: $(VENV)/.installed
	$(INSTALL) --editable '.[$*]'
	@touch $@

$(TICKIT_VENV)/.installed:
	$(PYTHON) -m venv --clear $(if $(UV),--without-pip) $(TICKIT_VENV)
	$(call install_into,$(TICKIT_VENV)) tickit-devices==0.4.1 'cbor2<6'
	$(TICKIT_VENV)/bin/python -c 'import tickit.cli, tickit_devices.eiger'
	@touch $@
