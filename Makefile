# `make help` lists the targets. NODES, GPUS, DEVICE and the other launcher variables pass through the environment.
SHELL := bash
.DEFAULT_GOAL := help
PY = "$$(bash launch/python.sh)"
DEV = "$$(bash launch/python.sh dev)"

# Paths reach the recipes through the environment, so spaces, quotes and dollar signs in them stay as they are.
$(foreach name,MODEL DATA OUT RUN FROM NAME,$(eval override $(name) := $$(value $(name)))$(eval export $(name)))
FLAGS = $${MODEL:+--model "$$MODEL"} $${DATA:+--data "$$DATA"} $${OUT:+--output_dir "$$OUT"} $(ARGS)

.PHONY: help setup doctor qlora-moe eagle-draft coder-sft zero-lora lit-lora-pretrain chat compare merge new \
	test test-all test-gpu gpu-check lint bench soak

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-18s %s\n", $$1, $$2 }' Makefile
	@echo "Training targets take MODEL=, DATA=, OUT=, NODES=, GPUS=, DEVICE=cpu and ARGS='--flag value'."

setup: ## make .venv and install everything; any target does this when it has to
	@bash launch/python.sh dev

doctor: ## check Python, the compiler, the GPUs and the library versions
	@python=$${PYTHON:-.venv/bin/python}; command -v "$$python" >/dev/null || python=python3; "$$python" -m common.tools.doctor

qlora-moe: ## QLoRA on a mixture-of-experts model
	@exec bash launch/accelerate.sh recipes/qlora_moe.py $(FLAGS)

eagle-draft: ## an EAGLE-3 draft for speculative decoding
	@exec bash launch/deepspeed.sh recipes/eagle_draft.py $(FLAGS)

coder-sft: ## full, LoRA or QLoRA instruction tuning on transformers' Trainer
	@exec bash launch/deepspeed.sh recipes/coder_sft.py $(FLAGS)

zero-lora: ## full or LoRA tuning on a corpus larger than memory
	@exec bash launch/deepspeed.sh recipes/zero_lora.py $(FLAGS)

lit-lora-pretrain: ## continued pretraining on weighted corpora
	@exec bash launch/torchrun.sh recipes/lit_lora_pretrain.py $(FLAGS)

chat: ## talk to a result: RUN=folder [ARGS=--base]
	@$(PY) -m common.tools.chat "$$RUN" $(ARGS)

compare: ## plot runs together and list the settings that differ: RUNS='a b' [OUT=file.png]
	@$(PY) -m common.tools.compare $(RUNS) $${OUT:+--output "$$OUT"}

merge: ## fold an adapter into a bf16 model: RUN=folder [OUT=folder]
	@$(PY) -m common.tools.merge "$$RUN" $${OUT:+--output_dir "$$OUT"} $${MODEL:+--model "$$MODEL"} $(ARGS)

new: ## copy a recipe to edit: FROM=coder_sft NAME=my_experiment
	@$${PYTHON:-python3} -m common.tools.new "$$FROM" "$$NAME"

test: ## the quick tests: units, the release's stored runs, and one run of each recipe
	@$(DEV) -m pytest -n 2 -m quick $(ARGS)

test-all: ## every test on the CPU but the soak
	@$(DEV) -m pytest -n 2 -m "not gpu and not soak" $(ARGS)

test-gpu: ## hold the CUDA paths to the same references
	@$(DEV) -m pytest -m gpu $(ARGS)

gpu-check: ## at most 8 minutes on one GPU: is it right, how fast is it, does the plan hold? [OUT=folder]
	@$(DEV) -m benchmarks.gpu_check $${OUT:+--output_dir "$$OUT"} $(ARGS)

lint: ## ruff and mypy
	@$(DEV) -m ruff check . && $(DEV) -m ruff format --check . && $(DEV) -m mypy

bench: ## speed and memory against peers: [ARGS='qlora_moe data ...']
	@$(DEV) -m benchmarks.run $(ARGS)

soak: ## kill every recipe at 20 random moments and compare the results
	@$(DEV) -m pytest -n 2 -m soak $(ARGS)
