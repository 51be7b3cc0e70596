"""After training: writes `final/` with its model card, the curves, and the mark of a finished run."""

from collections.abc import Callable
from pathlib import Path

from common import ranks
from common.checkpoint.resume import Checkpoint
from common.console import say
from common.export.model_card import write_model_card
from common.files import publish, stage, write_file
from common.run.curves import plot_curves
from common.run.metrics import read_metrics
from common.run.training import TrainingRun


def finish_run(
    run: TrainingRun, write_result: Callable[[Path, Checkpoint], None], step: int | None = None, then: str = ""
) -> None:
    """Has rank 0 write `final/` from the checkpoint of `step`, by default the last, unless the run was stopped.
    Call it on every rank. `then` is the command to suggest next."""
    run.metrics.close()
    run.progress.bar.close()
    if run.stopping and not run.ended_early:
        without = ", without --stop_after_steps" if run.config.stop_after_steps else ""
        say(f"Stopped and saved after step {run.step}. The same command goes on{without}.")
        return
    ranks.on_main(lambda: _write_final(run, write_result, step or run.step))
    say(f"The result is in {run.folder / 'final'}\nNext: {then or f'make chat RUN={run.folder}'}")


def _write_final(run: TrainingRun, write_result: Callable[[Path, Checkpoint], None], step: int) -> None:
    lines = read_metrics(run.folder)
    held_out = [line["eval/loss"] for line in lines if "eval/loss" in line and line["step"] <= step]
    result = f"{step:,} steps, with no held-out rows."
    if held_out:
        result = f"{step:,} steps took the held-out loss from {held_out[0]:.4f} to {held_out[-1]:.4f}."
    final = run.folder / "final"
    if not final.exists():  # else a kill came between publishing it and the mark below
        staging = stage(final)
        write_result(staging, Checkpoint(run.folder / f"checkpoint-{step}"))
        write_model_card(staging, run.record, result)
        publish(final)
    plot_curves({"": lines}, run.folder / "curves.png")
    write_file(run.folder / "completed", f"{step}\n".encode())
    say(f"Done: {result}")
