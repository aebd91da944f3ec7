PYTHON ?= python3
BIN := .venv/bin
# `make test MARKS=` runs the slow tests too.
MARKS ?= not slow
QUICK := $(addprefix tests/,envs/test_session.py envs/test_listwise.py envs/test_retention.py \
	envs/test_metrics.py data/test_prepare.py simulator/test_chain.py studies/test_dialogue.py)

.PHONY: install demo quick test lint wheel

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kuaisim needs Python 3.11 or newer: name one with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/kuaisim demo

wheel: install
	rm -rf build dist
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile $(QUICK)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m '$(MARKS)'
