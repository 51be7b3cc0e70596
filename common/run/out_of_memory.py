"""Notes that a run has run out of memory, so that its next start asks for less."""

from pathlib import Path
from typing import Any

import torch

from common import ranks
from common.data.batches import BatchSampler
from common.files import read_json, write_json
from common.flags import Flags

NOTE = "out_of_memory.json"


def _circumstances(config: Flags) -> list[Any]:
    names = ("micro_batch_size", "per_device_train_batch_size", "micro_batch_tokens")
    asked = [getattr(config, name) if name in config.given else None for name in names]
    return [*asked, config.planned_ranks, torch.cuda.get_device_name() if ranks.on_gpu() else "cpu"]


def read_limit(run_folder: Path, config: Flags) -> dict[str, Any] | None:
    """Returns what an earlier start noted, unless the hardware or the micro-batch flags have changed."""
    note = read_json(run_folder / NOTE) if (run_folder / NOTE).exists() else None
    return note if note and note["circumstances"] == _circumstances(config) else None


def write_limit(
    run_folder: Path, config: Flags, sampler: BatchSampler, step: int, planned_bytes: int, new_tokens: int
) -> tuple[int, str]:
    """Notes half the tokens of this rank's fullest micro-batch in the step. Returns those tokens, and what the next
    start will do about them."""
    limits = sampler.limits
    micro_batches = limits.split(sampler.rows(step), ranks.world_size(), sampler.micro_batches)[ranks.rank()]
    fullest = max(micro_batches, key=limits.tokens_of)
    tokens = limits.tokens_of(fullest) + new_tokens * len(fullest)
    note = {"tokens": max(1, tokens // 2), "was_one_row": len(fullest) < 2, "planned_bytes": planned_bytes}
    write_json(run_folder / NOTE, note | {"circumstances": _circumstances(config)})
    if len(fullest) < 2:
        return tokens, "any further flag that saves memory; if it has none, lower --max_length"
    return tokens, "smaller micro-batches"
