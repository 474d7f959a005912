PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo demo-vision test test-gpu lint bench bench-gpu docs

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

TRAIN_ON_TWO_RANKS = $(BIN)/torchrun --nproc_per_node 2 src/train.py \
	$$($(BIN)/python -c "import torch; print('--use_cpu' if torch.cuda.device_count() < 2 else '')")

demo: $(INSTALLED)
	$(TRAIN_ON_TWO_RANKS) configs/demo.yaml

demo-vision: $(INSTALLED)
	$(TRAIN_ON_TWO_RANKS) configs/demo_vision.yaml

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/gpu --gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# LLaMA-Factory pins older libraries than ours.
.venv-llama-factory/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet llamafactory==0.9.5
	touch $@

bench: $(INSTALLED) .venv-llama-factory/.installed
	for name in steps short_samples preferences memory balance ring_efficiency data_scale; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

bench-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu

docs: $(INSTALLED)
	$(BIN)/python -m llamafactory_sp.config.reference > docs/options.md
