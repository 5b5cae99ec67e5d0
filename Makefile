# `make demo` and `make test` each set up all that they need, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint dev

demo: .venv/installed
	@set -e; out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/sagm-robust evaluate --model lenet5 --limit 200 --out $$out/before; \
	$(BIN)/sagm-robust train --adv --epochs 20 --out $$out/hardened; \
	$(BIN)/sagm-robust evaluate --model $$out/hardened --limit 200 --out $$out/after; \
	$(BIN)/sagm-robust compare $$out/before $$out/after --out $$out

test: dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dev: .venv/dev-installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# The peers pin old libraries that they do not need, so they come without their dependencies.
.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps torchattacks foolbox eagerpy pyautoattack
	touch $@
