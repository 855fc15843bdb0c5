PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/ringattn demo

# Each file stays on one worker, so that its servers and models start once.
# Threads that spin while they wait would take the cores from the other worker.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

# pip would compile on one core. Some libraries ship files that are not valid Python, which does no harm.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	$(BIN)/python -m compileall -q ringattn
	touch $@
