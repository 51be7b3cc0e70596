"""The losses of a few fixed tokens. A run records them, so that a loaded result can show that it is the same model."""

import json
from pathlib import Path

import torch

from common import ranks
from common.checks import Finding
from common.data.batches import Batch
from common.files import read_json, write_json
from common.flags import DTYPE_NAMES
from fast_lm.model.check import probe_rows
from fast_lm.model.packed_lm import PackedLM

PROBE = "probe.json"
# Of the median token's loss, as a share of the mean loss.
TOLERANCE = {"fp32": 5e-4, "fp16": 5e-3, "bf16": 2e-2}


@torch.no_grad()
def _losses(model: PackedLM) -> torch.Tensor:
    was_training = model.training
    rows = probe_rows(model.lm.get_output_embeddings().out_features)
    try:
        return model.eval()(Batch(rows, 0.0, ranks.device())).float().cpu()
    finally:
        model.train(was_training)
        getattr(model, "reshard", lambda: None)()  # as in `held_out_metrics`


def probe_files(model: PackedLM) -> dict[str, str]:
    """Returns the record, as a checkpoint's file. Call it on every rank."""
    return {PROBE: json.dumps({"dtype": DTYPE_NAMES[model.dtype], "losses": _losses(model).tolist()})}


def copy_probe(source: Path, folder: Path, rounded_to: str = "fp32") -> None:
    """Copies any record to a folder with the same weights, which may have been rounded."""
    if (source / PROBE).exists():
        probe = read_json(source / PROBE)
        write_json(folder / PROBE, probe | {"dtype": max(probe["dtype"], rounded_to, key=TOLERANCE.__getitem__)})


def other_model(model: PackedLM, folder: Path) -> list[Finding]:
    """Returns the check that fails if the model does not give the losses that the folder has on record."""
    if not (folder / PROBE).exists():
        return []
    probe = read_json(folder / PROBE)
    recorded, found = torch.tensor(probe["losses"]), _losses(model)
    dtypes = [probe["dtype"], DTYPE_NAMES[model.dtype], "fp16" if ranks.on_gpu() else "fp32"]  # a GPU may use tf32
    if not (found - recorded).abs().median() > max(TOLERANCE[name] for name in dtypes) * recorded.mean().clamp(min=1):
        return []
    message = (
        f"{folder} does not compute what its run did: on some fixed tokens its loss is {found.mean():.4f}, and the "
        f"run's was {recorded.mean():.4f}. If the recipe changes the forward pass, as a hook does, only that recipe "
        "can run this model: score it there, with --eval_score."
    )
    return [Finding("other_model", message)]
