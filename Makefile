PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-gpu lint bench docs

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/torchrun --nproc_per_node 2 src/train.py configs/demo.yaml \
		$$($(BIN)/python -c "import torch; print('--use_cpu' if torch.cuda.device_count() < 2 else '')")

test: $(INSTALLED)
	$(BIN)/pytest

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/gpu --gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.ring_efficiency
	$(BIN)/python -m benchmarks.data_scale

docs: $(INSTALLED)
	$(BIN)/python -m llamafactory_sp.config.reference > docs/options.md
