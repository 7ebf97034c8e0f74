PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint docs bench reference installs

demo: $(VENV)/.demo
	$(VENV)/bin/jupyter lab notebooks/quickstart.ipynb $$([ "$$(id -u)" = 0 ] && echo --allow-root)

test: $(VENV)/.dev
	@.ci/find-browser $(VENV)
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.dev
	$(VENV)/bin/mkdocs build --strict

bench: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks $(ROW)

reference: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.reference

installs: $(VENV)/.dev
	@.ci/find-browser $(VENV)
	RLEVAL_TORCH='$(TORCH)' $(VENV)/bin/python -m pytest -rP tests/view/browser/installs.py

# torch goes first, so that nothing else picks its version.
$(VENV)/.demo: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[video]'
	touch $@

# The click tests also run on ipykernel 6, from a folder of its own.
$(VENV)/.dev: $(VENV)/.demo
	$(PIP) --editable '.[dev]'
	$(VENV)/bin/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/ipykernel6 ipykernel==6.31.0 nest-asyncio==1.6.0
	.ci/find-axe $(VENV)
	touch $@
