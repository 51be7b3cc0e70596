"""When a run runs out of memory: saves what it safely can, and has its next start ask for less."""

import contextlib
import gc
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from common import ranks
from common.files import read_json, write_json
from common.flags import Flags

if TYPE_CHECKING:
    from common.run.training import TrainingRun

NOTE = "out_of_memory.json"


def _circumstances(config: Flags) -> list[Any]:
    asked = [
        config.found.arguments.get(name)
        for name in ("micro_batch_size", "per_device_train_batch_size", "micro_batch_tokens")
    ]
    return [*asked, config.planned_ranks, torch.cuda.get_device_name() if ranks.on_gpu() else "cpu"]


def shortage_of(run_folder: Path, config: Flags) -> dict[str, Any] | None:
    """Returns what an earlier start noted when its memory ran out, unless the hardware or those flags have changed."""
    note = read_json(run_folder / NOTE) if (run_folder / NOTE).exists() else None
    return note if note and note["circumstances"] == _circumstances(config) else None


def survive(run: "TrainingRun", error: Exception) -> str:
    """Returns the message with which the run ends. Only the rank that has failed calls it."""
    cause = (str(error).splitlines() or [type(error).__name__])[0][:160]
    traceback.clear_frames(error.__traceback__)  # they hold the activations
    gc.collect()
    limits, step = run.sampler.limits, max(run.step, 1)
    micro_batches = limits.split(run.sampler.rows(step), ranks.world_size(), run.sampler.micro_batches)[ranks.rank()]
    fullest = max(micro_batches, key=limits.tokens_of)
    tokens = limits.tokens_of(fullest)
    note = {"tokens": max(1, tokens // 2), "was_one_row": len(fullest) < 2, "planned_bytes": run.planned_bytes}
    write_json(run.folder / NOTE, note | {"circumstances": _circumstances(run.config)})

    place = f"Out of memory on rank {ranks.rank()} at step {run.step}, with micro-batches of up to {tokens:,} tokens"
    saved = "from its last checkpoint"
    with contextlib.suppress(Exception):  # it may be just as short of memory now
        if run.save_last_whole_step():
            saved = f"from step {run.step}, which is saved"
    less = (
        "any further flag that saves memory; if it has none, lower --max_length"
        if len(fullest) < 2
        else "smaller micro-batches"
    )
    return f"{place} ({cause}). The same command goes on {saved}, with {less}."
