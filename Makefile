PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo demo-vision test test-sweep test-gpu lint bench bench-gpu docs models soak oracle

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

DEMO_WITH_0_GPUS := --nproc_per_node 2 src/train.py --use_cpu
DEMO_WITH_1_GPUS := --nproc_per_node 1 src/train.py --sequence_parallel_size 1
DEMO_WITH_2_GPUS := --nproc_per_node 2 src/train.py
TRAIN = $(BIN)/torchrun $(DEMO_WITH_$(shell $(BIN)/python -c "import torch; print(min(torch.cuda.device_count(), 2))")_GPUS)

demo: $(INSTALLED)
	$(TRAIN) configs/demo.yaml $(ARGS)

demo-vision: $(INSTALLED)
	$(TRAIN) configs/demo_vision.yaml $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not sweep"

test-sweep: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m sweep

test-gpu: $(INSTALLED)
	$(BIN)/pytest --gpu -m on_gpus_too $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# These peers pin older libraries than ours.
PEER_llama-factory := llamafactory==0.9.5 liger-kernel
PEER_unsloth := unsloth

.venv-%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PEER_$*)
	touch $@

bench: $(INSTALLED) .venv-llama-factory/.installed
	for name in roofline steps trees tree_plans preferences memory checkpoint_memory precision balance widths \
		expert_parallel distillation sharded_loading indexed ring_efficiency data_scale stream_memory planned_memory; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

bench-gpu: $(INSTALLED) .venv-llama-factory/.installed .venv-unsloth/.installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python scripts/options_page.py > docs/options.md
	$(BIN)/python scripts/models_page.py
	$(BIN)/python scripts/planning_page.py

models: $(INSTALLED)
	$(BIN)/python -m tests.models.every_type.record $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m scripts.soak $(ARGS)

oracle: .venv-llama-factory/.installed
	.venv-llama-factory/bin/python tests/data/oracle/record.py $(ARGS)
	.venv-llama-factory/bin/python tests/data/oracle/record_templates.py
	.venv-llama-factory/bin/python -m tests.data.oracle.record_media
