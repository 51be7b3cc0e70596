# `make help` lists the targets. NODES, GPUS, DEVICE and the other launcher variables pass through the environment.
SHELL := bash
.DEFAULT_GOAL := help
PY = "$$(bash launch/python.sh)"
DEV = "$$(bash launch/python.sh dev)"

# Values reach the recipes through the environment, so spaces, quotes and dollar signs in them stay as they are.
$(foreach name,MODEL DATA OUT RUN RUNS FROM NAME EDIT FORMAT ARGS,$(eval override $(name) := $$(value $(name)))$(eval export $(name)))
WORDS = "$${PYTHON:-python3}" -S launch/with_words.py
WITH = exec $(WORDS)
FLAGS = $${MODEL:+--model "$$MODEL"} $${DATA:+--data "$$DATA"} $${OUT:+--output_dir "$$OUT"}

.PHONY: help setup doctor qlora-moe eagle-draft coder-sft zero-lora lit-lora-pretrain chat eval export compare merge new \
	test test-all test-gpu test-cluster test-engines gpu-check lint bench soak

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-18s %s\n", $$1, $$2 }' Makefile
	@echo "Training targets take MODEL=, DATA=, OUT=, NODES=, GPUS=, DEVICE=cpu and ARGS='--flag value'."

setup: ## make .venv and install everything; any target does this when it has to
	@bash launch/python.sh dev

doctor: ## check Python, the compiler, the GPUs and the library versions
	@python=$${PYTHON:-.venv/bin/python}; command -v "$$python" >/dev/null || python=python3; "$$python" -m llm_recipes doctor

qlora-moe: ## QLoRA on a mixture-of-experts model
	@$(WITH) ARGS bash launch/accelerate.sh recipes/qlora_moe.py $(FLAGS)

eagle-draft: ## an EAGLE-3 draft for speculative decoding
	@$(WITH) ARGS bash launch/deepspeed.sh recipes/eagle_draft.py $(FLAGS)

coder-sft: ## full, LoRA or QLoRA instruction tuning on transformers' Trainer
	@$(WITH) ARGS bash launch/deepspeed.sh recipes/coder_sft.py $(FLAGS)

zero-lora: ## full or LoRA tuning on a corpus larger than memory
	@$(WITH) ARGS bash launch/deepspeed.sh recipes/zero_lora.py $(FLAGS)

lit-lora-pretrain: ## continued pretraining on weighted corpora
	@$(WITH) ARGS bash launch/torchrun.sh recipes/lit_lora_pretrain.py $(FLAGS)

chat: ## talk to a result: RUN=folder [ARGS=--base]
	@$(WITH) ARGS $(PY) -m llm_recipes chat "$$RUN"

eval: ## loss and exact match of a result: RUN=folder DATA=file [ARGS=--base]
	@$(WITH) ARGS $(PY) -m llm_recipes eval "$$RUN" --data "$$DATA" $${OUT:+--output "$$OUT"}

export: ## write a result for another program: RUN=folder FORMAT=merged|peft|vllm|sglang|gguf OUT=folder
	@$(WITH) ARGS $(PY) -m llm_recipes export "$$RUN" $${FORMAT:+--format "$$FORMAT"} $${OUT:+--output_dir "$$OUT"}

compare: ## plot runs together and list the settings that differ: RUNS='a b' [OUT=file.png]
	@$(WITH) RUNS $(WORDS) ARGS $(PY) -m llm_recipes compare $${OUT:+--output "$$OUT"}

merge: ## fold an adapter into its base: RUN=folder [OUT=folder]
	@$(WITH) ARGS $(PY) -m llm_recipes merge "$$RUN" $${OUT:+--output_dir "$$OUT"} $${MODEL:+--model "$$MODEL"}

new: ## copy a recipe to edit: FROM=coder_sft NAME=my_experiment [EDIT=dpo]
	@$${PYTHON:-python3} -m llm_recipes new "$$FROM" "$$NAME" $${EDIT:+--edit "$$EDIT"}

test: ## the quick tests: units, the release's stored runs, and one run of each recipe
	@$(WITH) ARGS $(DEV) -m pytest -n 2 --dist worksteal -m quick

test-all: ## every test on the CPU but the soak, the cluster and the engines
	@$(WITH) ARGS $(DEV) -m pytest -n 2 --dist worksteal -m "not (gpu or soak or cluster or engines)"

test-gpu: ## hold the CUDA paths to the same references
	@$(WITH) ARGS $(DEV) -m pytest -m gpu

test-cluster: ## two hosts in network namespaces, sshd and Slurm; needs root (see CONTRIBUTING.md)
	@$(WITH) ARGS $(DEV) -m pytest -m cluster

test-engines: ## results in real vLLM, Ollama and llama.cpp; needs micromamba
	@$(WITH) ARGS $(DEV) -m pytest -m engines tests/engines

gpu-check: ## at most 8 minutes on one GPU: is it right, how fast is it, does the plan hold? [OUT=folder]
	@$(WITH) ARGS $(DEV) -m benchmarks.gpu_check $${OUT:+--output_dir "$$OUT"}

lint: ## ruff and mypy
	@$(DEV) -m ruff check . && $(DEV) -m ruff format --check . && $(DEV) -m mypy

bench: ## speed and memory against peers: [ARGS='qlora_moe data ...']
	@$(WITH) ARGS $(DEV) -m benchmarks.run

soak: ## kill or signal every recipe at 20 random moments and compare the results
	@$(WITH) ARGS $(DEV) -m pytest -n 2 -m soak
