PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The uv on PATH, or else a private copy in .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: setup run test lint test-unit test-processes upgrade

setup: $(READY)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet --only-binary :all: uv

$(READY): pyproject.toml uv.lock | $(UV)
	$(UV) sync --locked
	touch $@

upgrade: | $(UV)
	$(UV) lock --upgrade

run: $(READY)
	$(BIN)/icj run quick

# The process tests mostly wait, so the linters run beside them.
test: test-unit
	$(MAKE) --jobs=2 lint test-processes

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-unit: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m 'not processes'

test-processes: $(READY)
	$(BIN)/pytest -q -m processes
