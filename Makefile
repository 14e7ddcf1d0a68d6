PYTHON ?= python3
BIN := .venv/bin
TYPESCRIPT := clients/typescript

.PHONY: demo quick test lint lint-typescript bench chaos conformance pins

demo: .venv/installed
	@$(BIN)/callgate demo

quick: lint
	$(BIN)/python -m pytest -p tests.quick -n auto --maxprocesses 4 --dist worksteal

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/installed-dev lint-typescript
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Like a test whose program is missing, this is skipped without npm, except in CI.
ifneq ($(CI)$(shell command -v npm),)
lint-typescript: $(TYPESCRIPT)/node_modules/.installed
	cd $(TYPESCRIPT) && npm run --silent lint
else
lint-typescript:
	@echo "npm is missing, so $(TYPESCRIPT) is not checked"
endif

bench: .venv/installed-dev
	$(BIN)/python -m tests.bench $(ARGS)

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

conformance: .venv/installed-dev
	$(BIN)/python -m tests.conformance

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml deploy/requirements.txt | $(BIN)/python
	@echo "Installing Callgate into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check -c deploy/requirements.txt -e .
	@touch $@

.venv/installed-dev: pyproject.toml tests/requirements.txt | $(BIN)/python
	@echo "Installing Callgate and its test tools into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check -c tests/requirements.txt -e '.[dev]'
	@touch $@ .venv/installed

$(TYPESCRIPT)/node_modules/.installed: $(TYPESCRIPT)/package.json
	@echo "Installing the TypeScript client's tools"
	@cd $(TYPESCRIPT) && npm install --loglevel=error --no-audit --no-fund
	@touch $@

# Needs uv. Add ARGS=--upgrade for newer versions. The image gets the versions that are tested.
PIN := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command "make pins"
pins:
	$(PIN) $(ARGS) --extra dev -o tests/requirements.txt
	$(PIN) $(ARGS) -c tests/requirements.txt -o deploy/requirements.txt
