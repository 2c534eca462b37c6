PYTHON ?= python3.14
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo docs test test-long test-recipes test-docs test-browser test-install test-slow test-gpu lint install

demo: $(INSTALLED)
	$(BIN)/wfm demo

docs: $(INSTALLED)
	$(BIN)/python -m tools.references

# With reordering, files with a few long tests would start last and leave a worker idle.
test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-long: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'long and not slow'

test-recipes: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m 'long or slow' tests/recipes

test-docs: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m slow tests/docs

test-browser: $(INSTALLED)
	$(BIN)/pytest -q -m slow tests/reports

test-install: $(INSTALLED)
	$(BIN)/pytest -q -m slow tests/install

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

test-gpu: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[cuda]'
	JAX_PLATFORMS=cuda $(BIN)/pytest -q -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check --python .venv
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
