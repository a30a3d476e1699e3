PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest lint docs bench

demo: .venv/.core
	$(BIN)/lobule demo -o lobule-demo

test: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The core tests, with each core dependency at its lower bound and no extra installed.
test-lowest: .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --system-certs --python .venv/lowest --resolution lowest-direct \
		--only-binary :all: -r pyproject.toml "pytest>=8.3" "hypothesis>=6.120"
	PYTHONPATH=$(CURDIR)/src OMP_NUM_THREADS=1 .venv/lowest/bin/pytest tests/core/test_geometry.py tests/io/test_arrays.py \
		tests/analysis/test_findings.py tests/docs/test_python_interface.py tests/docs/test_notebook.py \
		tests/docs/test_manual.py::test_analysis_tutorial_runs_without_pytorch_or_network

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

# The manual, as site/index.html.
docs: .venv/.dev
	$(BIN)/python scripts/write_reference.py
	$(BIN)/mkdocs build --strict

# Needs LOBULE_DATA and dcm2niix; see docs/figures.md. ARGS="--only mri" runs one group.
bench: .venv/.dev
	$(BIN)/python benchmarks/bench.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[train,pacs,cluster,review,radiomics,dev]"
	touch $@
