PYTHON ?= python3
BIN := .venv/bin
FOLDERS := targets heads inference evaluation training cli

.PHONY: demo test lint typecheck

demo: .venv/installed
	$(BIN)/drafthead generate "Explain in a few sentences why the sky is blue."
	rm -rf runs/demo
	$(BIN)/drafthead train demo --out runs/demo
	$(BIN)/drafthead bench --head runs/demo --tree-nodes 8 --max-new-tokens 64

test: lint typecheck
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The checkout is the package, so mypy (and an editor) needs a link to it that bears the package's name.
typecheck: .venv/installed
	mkdir -p .typing && ln -sfn .. .typing/drafthead
	cd .typing && ../$(BIN)/mypy --config-file ../pyproject.toml -m drafthead.__main__ $(FOLDERS:%=-p drafthead.%)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
