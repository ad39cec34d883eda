PYTHON ?= python3
BIN := .venv/bin
QUICK := tests/numerics/test_numerics.py tests/program tests/explain tests/checks/test_check.py \
	tests/adapters/tensorflow/test_recording.py tests/judge
LOWEST := absl-py==2.1.0 hypothesis==6.132.0 jinja2==3.1.0 keras==3.10.0 ml-dtypes==0.4.0 \
	numpy==1.26.0 psutil==5.9.4 pytest==8.1.1 pytest-xdist==3.6.1 tensorflow==2.18.0

.PHONY: run test field long quick lint audit bench lowest

run: .venv/installed
	$(BIN)/gradcheck run --report gradcheck-report

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not long and not gradcheck_slow" --ignore tests/field

field: .venv/field
	$(BIN)/pytest -q -n 2 --dist worksteal tests/field

long: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "long or gradcheck_slow" --ignore tests/field

quick: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal $(QUICK)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: .venv/installed
	$(BIN)/gradcheck audit --quiet --report gradcheck-report/audit

bench: .venv/dev
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/run.py

lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet --editable . $(LOWEST)
	.venv-lowest/bin/pytest -q -n 2 -m "not long" $(QUICK) tests/registry/test_search.py
	.venv-lowest/bin/gradcheck audit --quiet --shard 7/29

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests run on the lowest PyTorch that is declared.
.venv/dev: .venv/installed
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev,torch,jax]"
	touch $@

.venv/field: .venv/dev
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[field]"
	touch $@
