"""What the recipes are measured against. Each peer reads ready rows in order, and reports as the recipes do."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def read_flags() -> tuple[argparse.Namespace, list[dict[str, list[int]]]]:
    """The flags, and the rows of `--data`."""
    parser = argparse.ArgumentParser()
    for name in ("model", "data", "dtype", "setting"):
        parser.add_argument(f"--{name}")
    for name in ("global_batch_size", "micro_batch_size", "max_steps", "lora_r", "bits", "gradient_checkpointing"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--output_dir", type=Path)
    flags = parser.parse_args()
    flags.dtype = torch.bfloat16 if flags.dtype == "bf16" else torch.float32
    flags.output_dir.mkdir(exist_ok=True)
    return flags, [json.loads(line) for line in Path(flags.data).read_text().splitlines()]


def report_trained(folder: Path, weights: Iterable[torch.Tensor]) -> None:
    count = sum(weight.numel() for weight in weights if weight.requires_grad)
    (folder / "plan.json").write_text(json.dumps({"trainable_parameters": count}))


def report_step(folder: Path, loss: float, started: float) -> None:
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"train/loss": loss, "train/seconds": perf_counter() - started}) + "\n")


def train_row_by_row(folder: Path, rows: list[Any], step: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
    for row in rows:
        started = perf_counter()
        loss = step(*(torch.tensor([row[key]], device=DEVICE) for key in ("input_ids", "labels")))
        report_step(folder, loss.item(), started)
