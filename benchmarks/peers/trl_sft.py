"""TRL's SFTTrainer. `--setting` is single (one row at a time), padded, packed, or packed by 4 rows."""

from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.peers import DEVICE, PROJECTIONS, read_flags, report_step, report_trained


class Clock(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = perf_counter()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:  # reading the loss has waited for the device
            report_step(self.folder, logs["loss"], self.started)


def load_model(name: str, dtype: torch.dtype, bits: int) -> Any:
    quantization = None
    if bits == 4:
        quantization = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=quantization, device_map=DEVICE)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # that path passes no gradient to its input
    return model


def adapters_for(model: Any, rank: int) -> Any:
    experts = sorted({".".join(name.split(".")[-2:]) for name, weight in model.named_parameters() if weight.dim() == 3})
    targets = PROJECTIONS[:4] if experts else PROJECTIONS
    return LoraConfig(
        r=rank, lora_alpha=16, target_modules=targets, target_parameters=experts or None, task_type="CAUSAL_LM"
    )


def train(trainer: Any, folder: Path) -> None:
    for weight in trainer.model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()  # TRL rounds the adapters of a quantised model to bf16
    report_trained(folder, trainer.model.parameters())
    trainer.train()


def main() -> None:
    flags, rows = read_flags()
    model = load_model(flags.model, flags.dtype, flags.bits)
    rows = [
        {"input_ids": row["input_ids"], "completion_mask": [int(label != -100) for label in row["labels"]]}
        for row in rows
    ]
    micro_batch_size = {"single": 1, "packed by 4": 4}.get(flags.setting, flags.micro_batch_size)
    config = SFTConfig(
        str(flags.output_dir), use_cpu=DEVICE.type == "cpu", bf16=flags.dtype == torch.bfloat16,
        max_steps=flags.max_steps, learning_rate=1e-4, lr_scheduler_type="constant",
        per_device_train_batch_size=micro_batch_size, padding_free="packed" in flags.setting,
        gradient_accumulation_steps=flags.global_batch_size // micro_batch_size,
        activation_checkpointing=bool(flags.gradient_checkpointing), completion_only_loss=True, max_length=None,
        train_sampling_strategy="sequential", logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = SFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows), peft_config=adapters_for(model, flags.lora_r),
        processing_class=AutoTokenizer.from_pretrained(flags.model), callbacks=[Clock(flags.output_dir)],
    )  # fmt: skip
    train(trainer, flags.output_dir)


if __name__ == "__main__":
    main()
