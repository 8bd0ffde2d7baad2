PYTHON_VERSION := $(shell cat .python-version)
VERSION_CHECK := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'
# The first interpreter of that version. Override it with: make PYTHON=/path/to/python
PYTHON ?= $(shell for name in python$(PYTHON_VERSION) python3 python; do \
	$$name $(VERSION_CHECK) 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin

.PHONY: demo test lint wheel-check weights benchmarks FORCE

demo: .venv/.installed
	$(BIN)/rlgc demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the wheel and runs its demo outside the checkout.
wheel-check: .venv/.dev
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; python=$$PWD/$(BIN)/python; \
	$$python -m pip wheel -q --no-deps --wheel-dir "$$scratch" .; cd "$$scratch"; \
	$$python -m pip install -q --no-deps --target site rlgc-*.whl; export PYTHONPATH="$$scratch/site"; \
	$$python -c 'import os, rlgc; assert os.path.samefile("site/rlgc", rlgc.__path__[0]); rlgc.load_detector("reference-hardened"); rlgc.load_detector("reference-diffusion")'; \
	$$python -m rlgc demo; test -s runs/demo/report.html

weights: .venv/.installed
	$(BIN)/pip install -q -e ".[diffusion]"
	$(BIN)/python recipes/build_weights.py $(or $(PHOTOS),$(error Pass PHOTOS=a directory of authentic photos)) $(addprefix --only ,$(ONLY))

benchmarks: .venv/.dev
	$(BIN)/pip install -q -e ".[benchmarks]"
	$(BIN)/pip install -q --no-deps ttach grad-cam
	$(BIN)/python benchmarks/run.py $(ONLY)

# A virtual environment that is missing, broken or of another Python version is created afresh.
.venv/pyvenv.cfg: $(shell $(BIN)/python $(VERSION_CHECK) 2>/dev/null || echo FORCE)
	$(or $(PYTHON),$(error rlgc needs Python $(PYTHON_VERSION): install it, for example with `uv python install $(PYTHON_VERSION)`, or pass PYTHON=/path/to/python$(PYTHON_VERSION))) -m venv --clear .venv

.venv/.installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -q -e .
	touch $@

# These projects pin old libraries and a second OpenCV, so they are installed without their dependencies.
.venv/.dev: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip install -q --no-deps pyIFD==0.0.3 imdlbenco==0.1.45 albumentations==1.3.0 qudida==0.0.4 torchattacks==3.5.1
	touch $@ .venv/.installed
