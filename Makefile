# Every target creates the environment if it is missing. VENV=... names another.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
BENCH ?= --batch 1 --batch 8 --batch 64
KERNEL = setup.py $(wildcard lisa_models/ops/native/csrc/*)
# One thread for each test process: threads that outnumber the cores spin.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 8 --dist worksteal
INTERPRETED = tests/ops/test_triton_without_gpu.py tests/training/test_interpreted.py -k interpreted
# timm's training scripts are not in its package. TIMM_CHECKOUT=... names a clone that you have.
TIMM_CHECKOUT ?= $(VENV)/pytorch-image-models
TIMM_VERSION = $(shell sed -n 's/^timm==//p' constraints.txt)
# The lowest versions that setup.cfg allows. They are laid over the environment, which keeps its own torch.
LOWEST ?= $(VENV)/lowest
FLOORS = $(shell sed -nE '/torch|mkdocs/d; s/^    ([a-z_-]+)>=([0-9.]+).*/\1==\2/p' setup.cfg)
LOWEST_TESTS = tests/test_first_commands.py tests/promises/test_saved_files.py tests/training/test_baselines.py \
    tests/sharing/test_transformers.py tests/pictures/test_reading.py tests/mhla/test_manual.py
BROWSERS = chromium-headless-shell chromium chromium-browser google-chrome

.PHONY: browser demo dist docs lint release test test-all test-gpu test-lowest test-quick

demo: $(VENV)/.installed
	$(BIN)/lisa train --demo

docs: $(VENV)/.test-tools
	$(BIN)/mkdocs build

dist: $(VENV)/.test-tools
	rm -rf dist
	$(BIN)/python -m build

# Publishes the tag's archives on GitHub. The wheel holds a kernel for this platform; the source builds anywhere.
release: dist
	test "$$TAG" = "v$$(sed -n 's/^version = //p' setup.cfg)" || { echo "TAG must be v and setup.cfg's version"; exit 1; }
	gh release create "$$TAG" dist/* --verify-tag --generate-notes

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test: MARKERS = not gpu and not slow
test-all: MARKERS = not gpu
test-all: export TIMM_CHECKOUT := $(abspath $(TIMM_CHECKOUT))
test-all: | $(TIMM_CHECKOUT)
test test-all: lint browser
	$(BIN)/lisa mm install --no-cuda
	$(PYTEST) -m "$(MARKERS)" -k "not interpreted"
	TRITON_INTERPRET=1 $(PYTEST) -m "$(MARKERS)" $(INTERPRETED)

test-quick: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(PYTEST) -m "not gpu and not slow" -k "not interpreted and not compile" tests/ops tests/layers tests/swap \
	    tests/promises/test_saved_files.py --ignore tests/ops/test_native_builds.py

test-gpu: $(VENV)/.test-tools
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no NVIDIA GPU')"
	$(PYTEST) -m gpu
	LISA_BACKEND=triton $(BIN)/lisa bench $(BENCH)

# Without the two commands that check OpenMMLab, whose packages were chosen for the environment's own NumPy.
# The lowest hub brings typer-slim, whose files would replace the lowest typer's.
test-lowest: $(VENV)/.test-tools
	rm -rf $(LOWEST)
	$(BIN)/python -m pip install --no-compile --target $(LOWEST) $(filter-out timm==%,$(FLOORS)) \
	    $(patsubst typer==%,typer-slim==%,$(filter typer==%,$(FLOORS)))
	$(BIN)/python -m pip install --no-compile --target $(LOWEST) --no-deps $(filter timm==%,$(FLOORS))
	PYTHONPATH=$(CURDIR):$(abspath $(LOWEST)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 \
	    $(BIN)/python -m pytest -m "not gpu and not slow" -k "not doctor and not install" $(LOWEST_TESTS)

# For the tests of `lisa show --html`. Only root on Debian, as in a container, gets one installed.
browser:
	@for name in $(BROWSERS); do command -v $$name > /dev/null && exit; done; \
	if [ "$$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release; then \
	    apt-get update -qq && apt-get install -qq --no-install-recommends chromium-headless-shell; \
	else echo "Chromium is not on PATH, so the tests of the attention page will be skipped."; fi

$(TIMM_CHECKOUT): | $(BIN)/python
	git clone --depth 1 --branch v$(TIMM_VERSION) https://github.com/huggingface/pytorch-image-models $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg constraints.txt $(KERNEL) | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/.test-tools: setup.cfg constraints.txt $(KERNEL) | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[test]"
	touch $(VENV)/.installed $@
