"""After training: writes `final/` with its model card, the curves, and the mark of a finished run."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from safetensors.torch import save_file

from common import ranks
from common.checkpoint.resume import KEPT, REFERENCE, Checkpoint, damaged_file, save_checkpoint, weights_of_step
from common.checkpoint.run_state import RunState
from common.console import say, warn
from common.errors import UserError
from common.files import discard, staged, write_file
from common.flags import Flags
from common.run.curves import plot_curves
from common.run.metrics import read_metrics
from common.run.model_card import describe_result
from common.run.record import has_recorded_model

Writer = Callable[[Path, Checkpoint], None]  # writes a checkpoint's weights into a folder, as a result
GAINS = {
    "eval/loss": "the held-out loss",
    "eval/reward": "the held-out reward",
    "eval/exact_match": "exact match",
    "eval/score": "the score",
    "test/acceptance_length": "the acceptance length",
}


def outcome(lines: list[dict[str, Any]], step: int) -> str:
    """Says in a sentence what the steps up to `step` have gained."""
    measured = [line for line in lines if GAINS.keys() & line.keys() and line["step"] <= step]
    if not measured:
        return f"{step:,} steps, with no held-out rows."
    first, last = measured[0], measured[-1]
    changes = []
    for key, name in GAINS.items():
        if key in first and key in last:
            digits = 4 if key == "eval/loss" else 3
            changes.append(f"{name} from {first[key]:.{digits}f} to {last[key]:.{digits}f}")
    text = f"{step:,} steps took {', and '.join(changes)}"
    return text + ("." if last["step"] == step else f", as last measured at step {last['step']:,}.")


def save_later_changes(
    run_folder: Path, step: int, state: RunState, notes: dict[str, Any], files: Callable[[], dict[str, str]]
) -> bool:
    """Saves the weights as weights-N/, if they are not those of the last checkpoint, which stays as it is for a longer
    run. Returns whether the recipe has changed them since that checkpoint. Call it on every rank."""
    folder, last = run_folder / f"weights-{step}", run_folder / f"checkpoint-{step}"
    if ranks.on_main((run_folder / "final").exists):
        return False
    ranks.on_main(lambda: discard(folder) if folder.exists() else None)
    is_complete = ranks.on_main(lambda: last.exists() and not damaged_file(last))
    if is_complete and not state.differs_from(Checkpoint(last)):
        return False
    if notes.get("best_step"):
        if is_complete:
            warn("the result is the best checkpoint, so it lacks what the recipe has changed after the last step.")
        return False
    live: Any = SimpleNamespace(own_tensors=state.live_tensors, scalars=dict)
    save_checkpoint(folder, step, live, notes, files())
    return is_complete


def write_kept(folder: Path, checkpoint: Checkpoint) -> None:
    """Writes what `run.keep` was given, apart from the weights, where no loader takes it for a part of the model."""
    for title in checkpoint.kept.keys() - {REFERENCE}:
        (folder / "state").mkdir(exist_ok=True)
        tensors = {name: checkpoint.read(f"{KEPT}{title}", name) for name in checkpoint.kept[title]}
        save_file(tensors, folder / "state" / f"{title}.safetensors")


def write_final(run_folder: Path, config: Flags, record: dict[str, Any], write: Writer, step: int, remark: str) -> None:
    """Writes `final/` from the weights of a step, and marks the run as finished. Call it on rank 0."""

    def require_same_model() -> None:
        if not has_recorded_model(record, config.base, config.cache):
            raise UserError(
                f"{config.base.name} has changed since this run began, so no result was written. The checkpoints are "
                "intact: restore that model, or give a copy of it as --model with the same --output_dir."
            )

    lines, final = read_metrics(run_folder), run_folder / "final"
    summary = outcome(lines, step) + remark
    if not final.exists():  # else a kill came between publishing it and the mark below
        checkpoint = weights_of_step(run_folder, step)
        if name := damaged_file(checkpoint):
            raise UserError(
                f"{checkpoint / name} is damaged, so no result was written. Restore it and run the same command; or "
                "delete that checkpoint, and add --accept lost_best to end with the last step's weights."
            )
        require_same_model()
        with staged(final) as staging:
            write(staging, Checkpoint(checkpoint))
            write_kept(staging, Checkpoint(checkpoint))
            require_same_model()
            describe_result(staging, record, config, summary)
    plot_curves({"": lines}, run_folder / "curves.png")
    write_file(run_folder / "completed", f"{step}\n".encode())
    say(f"Done: {summary}")
