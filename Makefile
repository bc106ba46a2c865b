PYTHON ?= python3
BIN := .venv/bin
FOLDERS := utils targets heads inference evaluation training serving cli

KINDS := eagle3 eagle medusa mtp dflash dspark dflash2
EVERY ?= 10
MINUTES ?= 4
COMPARED := --target HuggingFaceTB/SmolLM2-135M-Instruct --cpu quantize=int8 data.tokens=90000 data.held_out=64 \
	data.store=runs/compare/data/store train.evaluations=1

DEVICE = cuda
RESULT = runs/gpu-check.json
PATIENCE = 1
AS_IT_IS = PYTHONPATH="$(CURDIR)/.typing$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

.PHONY: demo test lint typecheck docs compare interop bench-gpu gpu-check

demo: .venv/installed
	$(BIN)/drafthead generate "Write a Python function that checks whether a number is prime."
	rm -rf runs/demo
	$(BIN)/drafthead train demo --out runs/demo
	$(BIN)/drafthead bench --head runs/demo --max-new-tokens 64

# make -j2 compare PROMPTS=question.jsonl: one set of data, then each kind on one core, then the figures.
compare: $(KINDS:%=runs/compare/%.done)
	for script in head_tau compare_heads; do \
		$(BIN)/python benchmarks/training/$$script.py $(KINDS:%=runs/compare/%) $(PROMPTS:%=--prompts % --every $(EVERY)) || exit; \
	done

runs/compare/data/done: | .venv/installed
	$(BIN)/drafthead train $(COMPARED) --out runs/compare/data/run train.max_steps=1
	touch $@

runs/compare/%.done: runs/compare/data/done
	OMP_NUM_THREADS=1 $(BIN)/drafthead train $(COMPARED) --out runs/compare/$* head.kind=$* train.minutes=$(MINUTES) train.batch_tokens=512
	touch $@

# These two install and download nothing, and run on $(PYTHON) as it is. See docs/contributing.md.
# Where a command has ten minutes, run ONLY="tests exact steps traffic" and ONLY="load products train learn".
gpu-check: .typing/drafthead
	$(AS_IT_IS) benchmarks/gpu/check.py --device $(DEVICE) --result "$(RESULT)" --patience $(PATIENCE) \
		$(if $(ONLY),--only $(ONLY)) $(if $(COMMIT),--commit "$(COMMIT)")

bench-gpu: .typing/drafthead
	$(AS_IT_IS) benchmarks/gpu/step.py --device $(DEVICE) $(ARGS)

# Exports against real engines, each in an environment of its own.
interop: .venv/installed
	$(MAKE) -C interop

# Rewrites docs/reference.md from the flags' help and the recipe keys' docstrings.
docs: .venv/installed
	$(BIN)/python docs/reference.py

test: lint typecheck
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: .venv/installed
	cd .typing && ../$(BIN)/mypy --config-file ../pyproject.toml -m drafthead.__main__ $(FOLDERS:%=-p drafthead.%)

# The checkout is the package, so mypy, an editor or a bare Python needs a link that bears the package's name.
.typing/drafthead:
	mkdir -p .typing && ln -sfn .. .typing/drafthead

.venv/installed: pyproject.toml constraints.txt | .typing/drafthead
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
