"""Loads an export, and measures how much of the trained model's held-out gain it has kept."""

import gc
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import ranks
from common.checks import Finding
from common.console import quiet, say
from common.data.batches import Batch
from common.data.rows import Row
from common.run.known_rows import held_out_sample
from common.run.metrics import read_metrics
from fast_lm.export.opening import Loaded, Result, open_result
from fast_lm.inference.scores import student_interval
from fast_lm.model.build import parameter_counts
from fast_lm.plan.memory import free_device_bytes

LEAST_KEPT = 0.9
FEWEST_ROWS = 4
TOKENS = {"cuda": 32768, "cpu": 2048}  # to score, in whole rows


def _rows(result: Result) -> list[Row]:
    rows = held_out_sample(result.run_folder) if result.run_folder else []
    within_budget = (np.cumsum([len(row) for row in rows]) <= TOKENS[ranks.device().type]).sum()
    return rows[: max(FEWEST_ROWS, within_budget)]


def _fits(result: Result) -> bool:
    """Whether the trained model and its base fit together, with room to compute."""
    with quiet():
        size = sum(parameter_counts(result.skeleton()).values()) * result.flags.compute_dtype.itemsize
    copies = 1 if result.layers.loras and not result.layers.in_full else 2
    return copies * size < 0.7 * free_device_bytes(result.flags)


@torch.no_grad()
def _losses(loaded: Loaded, rows: list[Row]) -> np.ndarray:
    """Returns each row's part of the mean loss."""
    with loaded.active():
        sums = [float(loaded.model(Batch([row], 1.0, ranks.device())).sum()) for row in rows]
    return np.array(sums) / sum(row.trained_tokens for row in rows)


def _is_above_zero(parts: np.ndarray) -> bool:
    interval = student_interval(parts.tolist(), list(map(str, range(len(parts)))))
    return interval is not None and interval[0] > 0


def _held_out_losses(result: Result, folder: Path, rows: list[Row]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the losses of the base, of the trained model, and of the export as an engine loads it."""
    flags = result.flags
    models = result.load(with_base=not result.layers.tokens)
    trained = _losses(models["tuned"], rows)
    if "base" in models:
        base = _losses(models["base"], rows)
    else:  # the base cannot read new tokens, so the run's first evaluation stands for it
        assert result.run_folder
        first = next((line["eval/loss"] for line in read_metrics(result.run_folder) if "eval/loss" in line), 0)
        base = first * np.array([row.trained_tokens for row in rows]) / sum(row.trained_tokens for row in rows)
    del models
    gc.collect()
    given: dict[str, Any] = {
        "dtype": flags.dtype,
        "trust_remote_code": flags.trust_remote_code,
        "accept": "other_model",
    }
    exported = open_result(
        str(folder), model=flags.model if (folder / "adapter_config.json").exists() else None, **given
    )
    return base, trained, _losses(exported.load(quantized=False)["tuned"], rows)


def check_export(result: Result, folder: Path, share: float | None, fix: str) -> list[Finding]:
    """Says how much of the tuning the export in `folder` has kept, and returns the check that fails if that is too
    little. `share` is that of the update in its weights."""
    if share is not None and share < LEAST_KEPT:
        return [Finding("lossy_export", f"The export would hold only {share:.0%} of the update. {fix}")]
    rows = _rows(result)
    if not rows or result.layers.own:
        say("Its loss is not measured: the run's folder has no held-out rows with a plain loss.")
        return []
    if not _fits(result):
        say("Its loss is not measured: the model does not fit this machine.")
        return []

    say(f"Scoring the export on {len(rows)} held-out rows.")
    with quiet():
        base, trained, exported = _held_out_losses(result, folder, rows)
    losses = f"Held-out loss: base {base.sum():.4f}, trained {trained.sum():.4f}, exported {exported.sum():.4f}."
    if not _is_above_zero(base - trained):
        say(f"{losses} The gain is within noise.")
        return []
    kept = (base - exported).sum() / (base - trained).sum()
    say(f"{losses} It keeps {kept:.0%} of the gain.")
    if kept >= LEAST_KEPT:
        return []
    if not _is_above_zero(exported - trained):
        say("On these rows, its difference from the trained model is within noise.")
        return []
    return [Finding("lossy_export", f"The export would keep only {kept:.0%} of the held-out gain. {fix}")]
