PYTHON ?= python3
BIN := .venv/bin
QUICK := tests/numerics/test_numerics.py tests/program tests/explain tests/checks/test_check.py \
	tests/adapters/tensorflow/test_recording.py tests/judge
LOWEST := absl-py==2.1.0 hypothesis==6.132.0 jinja2==3.1.0 keras==3.10.0 ml-dtypes==0.4.0 \
	numpy==1.26.0 packaging==22.0 psutil==5.9.4 pytest==8.1.1 pytest-xdist==3.6.1 \
	tensorflow==2.18.0 wrapt==1.16.0
SHORT := -q -n 2 --dist worksteal -m "not long and not gradcheck_slow"
# `make highest` takes the first of these that is on the path, and for which all frameworks install.
NEWEST ?= $(foreach minor,19 18 17 16 15 14 13 12 11,python3.$(minor))
DEVICE ?= auto

.PHONY: run test field long quick lint audit bench lowest highest gpu

run: .venv/installed
	$(BIN)/gradcheck run --report gradcheck-report

test: .venv/dev
	$(BIN)/pytest $(SHORT) --ignore tests/field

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

highest:
	for python in $(NEWEST); do \
		$$python -m venv --clear .venv-highest 2>/dev/null && \
		.venv-highest/bin/pip install --quiet --editable ".[dev,torch,jax]" && exit; \
	done; exit 1
	.venv-highest/bin/python --version
	.venv-highest/bin/pip list | grep -E '^(jax|keras|numpy|tensorflow|torch) '
	.venv-highest/bin/pytest $(SHORT) --ignore tests/field

# It runs in the environment of $(PYTHON), which has the builds for its accelerator, and adds no
# framework to that.
gpu:
	$(PYTHON) -m pip install --quiet absl-py hypothesis jinja2 ml-dtypes numpy packaging psutil \
		pytest pytest-xdist wrapt
	$(PYTHON) -m pip install --quiet --no-deps --editable .
	$(PYTHON) -m pytest $(SHORT) --device $(DEVICE) --gradcheck-report gradcheck-report/gpu \
		--junitxml gradcheck-report/gpu/tests.xml tests/corpus tests/adapters/torch tests/adapters/jax \
		tests/adapters/tensorflow/test_devices.py tests/adapters/tensorflow/test_models.py \
		tests/field/test_triton.py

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
