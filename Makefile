PYTHON ?= python3
BIN := .venv/bin
QUICK := numerics check hard_cases shortcuts explanations nothing_excused blame_and_counts private

.PHONY: run test quick lint audit bench

run: .venv/installed
	$(BIN)/gradcheck run --report gradcheck-report

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

quick: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal $(QUICK:%=tests/test_%.py)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: .venv/installed
	$(BIN)/gradcheck audit --quiet --report gradcheck-report/audit

bench: .venv/installed
	$(BIN)/python benchmarks/run.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
