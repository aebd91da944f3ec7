PYTHON ?= python3
BIN := .venv/bin
# `make install TORCH=cpu` takes torch from PyTorch's CPU index, without the CUDA libraries.
TORCH =
# The marks of the tests that `make test` leaves out. CONTRIBUTING.md describes them.
SLOW := browser or cluster or compiler or fault or integration or learning or real_data or storage
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
# The slow tests take turns in CI. Each commit has the next turn.
TURNS := 20
TURN = $(shell expr $$(git rev-list --count HEAD) % $(TURNS) + 1)
QUICK := $(addprefix tests/,core envs/test_session.py envs/test_listwise.py envs/test_retention.py \
	envs/test_metrics.py data/test_prepare.py simulator/models/test_joint_behaviours.py extras/studies/test_dialogue.py)

# Most of what is installed is never imported, so modules are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo docs quick test test-all test-group test-turn lint wheel

# The second step compiles only if a source of the native library has changed.
install: .venv/installed
	@.venv/bin/python -P kuaisim/core/native/build.py

.venv/installed: pyproject.toml setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "kuaisim needs Python 3.11 to 3.14, which Ray has wheels for, but this is %d.%d. Name another, as in: make install PYTHON=python3.12" % sys.version_info[:2])'
	$(PYTHON) cluster/make_venv.py .venv $(TORCH:%=--torch-backend=%) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/kuaisim demo

wheel: install
	rm -rf build dist
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	$(PYTEST) -q -m 'not ($(SLOW))' $(QUICK)

test: lint docs
	$(PYTEST) -m 'not ($(SLOW))'

test-all: lint docs
	$(PYTEST)

test-group: install
	$(PYTEST) -m '$(or $(GROUP),$(SLOW))' $(TESTS)

test-turn: install
	$(PYTEST) --no-loadscope-reorder -m '$(SLOW)' --splits $(TURNS) --group $(TURN)
