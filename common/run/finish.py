"""After training: writes `final/` with its model card, the curves, and the mark of a finished run."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file

from common import ranks, stall
from common.checkpoint.resume import KEPT, REFERENCE, Checkpoint, damaged_file, save_checkpoint, weights_of_step
from common.checkpoint.run_state import RunState
from common.console import say, warn
from common.errors import UserError
from common.files import discard, staged, write_file
from common.hints import hint
from common.hub import model_fingerprint
from common.run.curves import plot_curves
from common.run.metrics import read_metrics
from common.run.model_card import describe_result
from common.run.record import MODEL

if TYPE_CHECKING:
    from common.run.training import TrainingRun


def finish_run(
    run: "TrainingRun", write_result: Callable[[Path, Checkpoint], None], step: int | None = None, then: str = ""
) -> None:
    """Has rank 0 write `final/` from the model as it stands, or from the checkpoint of the best `step`, unless the run
    was stopped. Call it on every rank. `then` is the command to suggest next."""
    stall.allow(None)
    is_measured = "eval/loss" in run.metrics.line
    run.metrics.close()
    run.progress.bar.close()
    if run.stopping and not run.ended_early:
        way = "Remove --stop_after_steps, and the" if run.config.stop_after_steps else "The"
        say(f"Stopped and saved after step {run.step}. {way} same command goes on.")
        return
    is_changed = _save_later_changes(run, keeps_best=bool(step))
    note = " The recipe changed the weights after that." if is_changed and not is_measured else ""
    ranks.on_main(lambda: _write_final(run, write_result, step or run.step, note))
    say(f"The result is in {run.folder / 'final'}\nNext: {then or hint('chat', run.folder)}")


def outcome(lines: list[dict[str, Any]], step: int) -> str:
    """Says in a sentence what the steps up to `step` have gained."""
    if not (measured := [line for line in lines if "eval/loss" in line and line["step"] <= step]):
        return f"{step:,} steps, with no held-out rows."
    first, last = measured[0], measured[-1]
    text = f"{step:,} steps took the held-out loss from {first['eval/loss']:.4f} to {last['eval/loss']:.4f}"
    for key, name in (
        ("eval/exact_match", "exact match"),
        ("eval/score", "the score"),
        ("test/acceptance_length", "the acceptance length"),
    ):
        text += f", and {name} from {first[key]:.3f} to {last[key]:.3f}" if key in first and key in last else ""
    return text + ("." if last["step"] == step else f", as last measured at step {last['step']:,}.")


def _require_same_model(run: "TrainingRun") -> None:
    if model_fingerprint(run.config.model, run.config.cache) != run.record["identity"][MODEL]:
        raise UserError(
            f"{run.config.model} has changed since this run began, so no result was written. The checkpoints are "
            "intact: restore that model, or give a copy of it as --model with the same --output_dir."
        )


def _save_later_changes(run: "TrainingRun", keeps_best: bool) -> bool:
    """Saves the weights if they are not those of the last checkpoint, which stays as it is for a longer run."""
    folder, last = run.folder / f"weights-{run.step}", run.folder / f"checkpoint-{run.step}"
    if not isinstance(run.state, RunState) or ranks.on_main((run.folder / "final").exists):
        return False
    ranks.on_main(lambda: discard(folder) if folder.exists() else None)
    is_whole = ranks.on_main(lambda: last.exists() and not damaged_file(last))
    if is_whole and not run.state.differs_from(Checkpoint(last)):
        return False
    if keeps_best:
        if is_whole:
            warn("the result is the best checkpoint, so it lacks what the recipe has changed after the last step.")
        return False
    live: Any = SimpleNamespace(own_tensors=run.state.live_tensors, scalars=dict)
    save_checkpoint(folder, run.step, live, run.notes, {})
    return is_whole


def write_kept(folder: Path, checkpoint: Checkpoint) -> None:
    """Writes what `run.keep` was given, apart from the weights, where no loader takes it for a part of the model."""
    for title in checkpoint.kept.keys() - {REFERENCE}:
        (folder / "state").mkdir(exist_ok=True)
        tensors = {name: checkpoint.read(f"{KEPT}{title}", name) for name in checkpoint.kept[title]}
        save_file(tensors, folder / "state" / f"{title}.safetensors")


def _write_final(run: "TrainingRun", write_result: Callable[[Path, Checkpoint], None], step: int, note: str) -> None:
    if step != run.step and not (run.folder / f"checkpoint-{step}").exists() and not (run.folder / "final").exists():
        warn(f"the checkpoint of the best step, {step}, is gone, so the result is that of the last step.")
        step = run.step
    lines, final = read_metrics(run.folder), run.folder / "final"
    result = outcome(lines, step) + note
    if not final.exists():  # else a kill came between publishing it and the mark below
        checkpoint = weights_of_step(run.folder, step)
        if name := damaged_file(checkpoint):
            raise UserError(
                f"{checkpoint / name} is damaged, so no result was written. Restore it and run the same command; or "
                "delete that checkpoint, and the same command ends with the last step's weights."
            )
        _require_same_model(run)
        with staged(final) as staging:
            write_result(staging, Checkpoint(checkpoint))
            write_kept(staging, Checkpoint(checkpoint))
            _require_same_model(run)
            describe_result(staging, run.record, run.config, result)
    plot_curves({"": lines}, run.folder / "curves.png")
    write_file(run.folder / "completed", f"{step}\n".encode())
    say(f"Done: {result}")
