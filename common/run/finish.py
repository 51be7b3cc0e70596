"""After training: writes `final/` with its model card, the curves, and the mark of a finished run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common import ranks, stall
from common.checkpoint.resume import Checkpoint, damaged_file
from common.console import say, warn
from common.errors import UserError
from common.files import staged, write_file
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
    """Has rank 0 write `final/` from the checkpoint of `step`, by default the last, unless the run was stopped.
    Call it on every rank. `then` is the command to suggest next."""
    stall.allow(None)
    run.metrics.close()
    run.progress.bar.close()
    if run.stopping and not run.ended_early:
        without = ", without --stop_after_steps" if run.config.stop_after_steps else ""
        say(f"Stopped and saved after step {run.step}. The same command goes on{without}.")
        return
    ranks.on_main(lambda: _write_final(run, write_result, step or run.step))
    say(f"The result is in {run.folder / 'final'}\nNext: {then or hint('chat', run.folder)}")


def outcome(lines: list[dict[str, Any]], step: int) -> str:
    """Says in a sentence what the steps up to `step` have gained."""
    if not (measured := [line for line in lines if "eval/loss" in line and line["step"] <= step]):
        return f"{step:,} steps, with no held-out rows."
    first, last = measured[0], measured[-1]
    text = f"{step:,} steps took the held-out loss from {first['eval/loss']:.4f} to {last['eval/loss']:.4f}"
    for key, name in (("eval/exact_match", "exact match"), ("test/acceptance_length", "the acceptance length")):
        text += f", and {name} from {first[key]:.3f} to {last[key]:.3f}" if key in first and key in last else ""
    return text + ("." if last["step"] == step else f", as last measured at step {last['step']:,}.")


def _require_same_model(run: "TrainingRun") -> None:
    if model_fingerprint(run.config.model, run.config.cache) != run.record["identity"][MODEL]:
        raise UserError(
            f"{run.config.model} has changed since this run began, so no result was written. The checkpoints are "
            "intact: restore that model, or give a copy of it as --model with the same --output_dir."
        )


def _write_final(run: "TrainingRun", write_result: Callable[[Path, Checkpoint], None], step: int) -> None:
    if step != run.step and not (run.folder / f"checkpoint-{step}").exists() and not (run.folder / "final").exists():
        warn(f"the checkpoint of the best step, {step}, is gone, so the result is that of the last step.")
        step = run.step
    lines, final = read_metrics(run.folder), run.folder / "final"
    result = outcome(lines, step)
    if not final.exists():  # else a kill came between publishing it and the mark below
        if name := damaged_file(checkpoint := run.folder / f"checkpoint-{step}"):
            raise UserError(
                f"{checkpoint / name} is damaged, so no result was written. Restore it and run the same command; or "
                "delete that checkpoint, and the same command ends with the last step's weights."
            )
        _require_same_model(run)
        with staged(final) as staging:
            write_result(staging, Checkpoint(checkpoint))
            _require_same_model(run)
            describe_result(staging, run.record, run.config, result)
    plot_curves({"": lines}, run.folder / "curves.png")
    write_file(run.folder / "completed", f"{step}\n".encode())
    say(f"Done: {result}")
