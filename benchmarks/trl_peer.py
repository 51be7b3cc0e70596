"""TRL's SFTTrainer on ready rows, in their order. It writes each step's loss and time as the recipes do."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Clock(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:  # reading the loss has waited for the device
            line = {"train/loss": logs["loss"], "train/seconds": time.perf_counter() - self.started}
            with self.path.open("a") as file:
                file.write(json.dumps(line) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "data", "output_dir", "dtype", "batching"):
        parser.add_argument(f"--{name}")
    for name in ("global_batch_size", "micro_batch_size", "max_steps", "lora_r", "bits", "gradient_checkpointing"):
        parser.add_argument(f"--{name}", type=int)
    flags = parser.parse_args()
    dtype, on_cpu = torch.bfloat16 if flags.dtype == "bf16" else torch.float32, not torch.cuda.is_available()
    quantization = None
    if flags.bits == 4:
        quantization = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(
        flags.model, dtype=dtype, quantization_config=quantization, device_map="cpu" if on_cpu else 0
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # that path passes no gradient to its input
    experts = sorted({".".join(name.split(".")[-2:]) for name, weight in model.named_parameters() if weight.dim() == 3})
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] + ([] if experts else ["gate_proj", "up_proj", "down_proj"])
    lora = LoraConfig(
        r=flags.lora_r, lora_alpha=16, target_modules=targets, target_parameters=experts or None, task_type="CAUSAL_LM"
    )

    rows = [json.loads(line) for line in Path(flags.data).read_text().splitlines()]
    rows = [
        {"input_ids": row["input_ids"], "completion_mask": [int(label != -100) for label in row["labels"]]}
        for row in rows
    ]
    micro_batch_size = 1 if flags.batching == "single" else flags.micro_batch_size
    config = SFTConfig(
        flags.output_dir, use_cpu=on_cpu, bf16=flags.dtype == "bf16", max_steps=flags.max_steps, learning_rate=1e-4,
        lr_scheduler_type="constant", per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=flags.global_batch_size // micro_batch_size,
        padding_free=flags.batching == "packed",
        activation_checkpointing=bool(flags.gradient_checkpointing), completion_only_loss=True, max_length=None,
        train_sampling_strategy="sequential", logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = SFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(flags.model),
        peft_config=lora, callbacks=[Clock(Path(flags.output_dir) / "metrics.jsonl")],
    )  # fmt: skip
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data = weight.data.float()  # TRL rounds the adapters of a quantised model to bf16
    plan = {"trainable_parameters": sum(weight.numel() for weight in trained)}
    (Path(flags.output_dir) / "plan.json").write_text(json.dumps(plan))
    trainer.train()


if __name__ == "__main__":
    main()
