"""TRL's DPOTrainer. `--setting` is the number of pairs in a forward pass."""

from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from benchmarks.peers import DEVICE, read_flags
from benchmarks.peers.trl_sft import Clock, adapters_for, load_model, train


class OnReadyTokens(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset


def as_pair(chosen: dict[str, list[int]], rejected: dict[str, list[int]]) -> dict[str, list[int]]:
    start = next(place for place, label in enumerate(chosen["labels"]) if label != -100)
    answers = ([label for label in row["labels"] if label != -100] for row in (chosen, rejected))
    return dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), (chosen["input_ids"][:start], *answers), strict=True))


def main() -> None:
    flags, rows = read_flags()
    model, size = load_model(flags.model, flags.dtype, flags.bits), int(flags.setting)
    config = DPOConfig(
        str(flags.output_dir), use_cpu=DEVICE.type == "cpu", bf16=flags.dtype == torch.bfloat16, beta=0.1,
        max_steps=flags.max_steps, learning_rate=1e-4, lr_scheduler_type="constant", per_device_train_batch_size=size,
        gradient_accumulation_steps=flags.global_batch_size // size, router_aux_loss_coef=0, max_length=None,
        activation_checkpointing=bool(flags.gradient_checkpointing), train_sampling_strategy="sequential",
        logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = OnReadyTokens(
        model, args=config, train_dataset=Dataset.from_list(list(map(as_pair, rows[::2], rows[1::2]))),
        peft_config=adapters_for(model, flags.lora_r), processing_class=AutoTokenizer.from_pretrained(flags.model),
        callbacks=[Clock(flags.output_dir)],
    )  # fmt: skip
    train(trainer, flags.output_dir)


if __name__ == "__main__":
    main()
