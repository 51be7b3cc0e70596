"""Each step's line in `metrics.jsonl`, and in Weights & Biases and TensorBoard."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import ranks
from common.console import say, warn
from common.errors import UserError
from common.files import read_json, sync, write_file, write_json

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


def read_metrics(run_folder: Path, name: str = METRICS) -> list[dict[str, Any]]:
    """Returns the complete lines of a run's metrics.jsonl."""
    path = run_folder / name
    lines = path.read_text("utf-8", "replace").split("\n")[:-1] if path.exists() else []  # a kill may cut the last line
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def _drop_lines_after(step: int | None, path: Path) -> None:
    """Keeps a file's lines up to this step; without a step, none."""
    kept = [line for line in read_metrics(path.parent, path.name) if step is not None and line["step"] <= step]
    write_file(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in kept).encode())


class Metrics:
    """Collects each step's values into one line, which rank 0 writes. A resumed run's lines past its checkpoint are
    removed, since they are about to be made again."""

    def __init__(self, run_folder: Path, resumed_step: int | None, on_evaluation: Callable[[float], None]) -> None:
        self.on_evaluation = on_evaluation  # gets each held-out loss
        self.path = run_folder / METRICS
        self.line: dict[str, Any] = {}  # of the current step
        self.wandb: Any = None
        self.tensorboard: Any = None
        self._written_step = resumed_step
        if ranks.is_main():
            _drop_lines_after(resumed_step, self.path)
            if (run_folder / SAMPLES).exists():
                _drop_lines_after(resumed_step, run_folder / SAMPLES)

    def report_to_tensorboard(self, name: str) -> None:
        """Writes every later line to runs/NAME too, and hides the steps that a resumed run makes again."""
        from torch.utils.tensorboard import SummaryWriter

        first = 0 if self._written_step is None else self._written_step + 1
        self.tensorboard = SummaryWriter(self.path.parent / "runs" / re.sub(r"[^\w-]", "_", name), purge_step=first)

    def report_to_wandb(self, run_id: str, settings: dict[str, Any]) -> None:
        """Sends every later line to the W&B run of this id too."""
        import wandb

        folder = self.path.parent
        name = settings.get("run_name") or folder.name
        # W&B's own record of the command line would keep any secret in it.
        options = wandb.Settings(quiet=True, console="off", x_disable_meta=True)
        try:
            self.wandb = wandb.init(id=run_id, name=name, dir=folder, resume="allow", settings=options)
        except wandb.Error as error:
            raise UserError(f"W&B cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        self.wandb.config.update(settings, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="step")  # W&B's own counter cannot go back to a checkpoint

    def log(self, step: int, values: dict[str, Any]) -> None:
        """Adds values to the step's line, and prints any held-out loss among them."""
        self.line |= {"step": step, **values}
        if "eval/loss" in values:
            parts = {key.removeprefix("eval/loss/"): x for key, x in values.items() if key.startswith("eval/loss/")}
            by_corpus = "".join(f", {name} {loss:.4f}" for name, loss in parts.items())
            others = {
                key: x for key, x in values.items() if key.startswith("eval/") and not key.startswith("eval/loss")
            }
            more = "".join(
                f", {key.removeprefix('eval/')} {x:.4g}" for key, x in others.items() if isinstance(x, float)
            )
            say(f"step {step}: held-out loss {values['eval/loss']:.4f}{by_corpus}{more}")
            self.on_evaluation(values["eval/loss"])

    def lines(self) -> list[dict[str, Any]]:
        """Returns the lines that are written."""
        return read_metrics(self.path.parent)

    def write_samples(self, samples: list[dict[str, Any]]) -> None:
        """Appends an evaluation's answers to samples.jsonl."""
        if ranks.is_main():
            with self.path.with_name(SAMPLES).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)

    def store(self, line: dict[str, Any]) -> None:
        """Appends a line to the file."""
        if ranks.is_main() and line.get("step") == self._written_step:  # more about a step that has been saved
            lines = self.lines()
            earlier = lines.pop() if lines and lines[-1]["step"] == line["step"] else {}
            write_file(self.path, "".join(json.dumps(entry) + "\n" for entry in [*lines, earlier | line]).encode())
        elif ranks.is_main():
            with self.path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        self._written_step = line.get("step", -1)

    def write(self, line: dict[str, Any]) -> None:
        """Stores a line, and sends it to the trackers."""
        self.store(line)
        for key, value in line.items():
            if self.tensorboard and key != "step" and isinstance(value, int | float):
                self.tensorboard.add_scalar(key, value, line["step"])
        try:
            if self.wandb:
                self.wandb.log(line)
        except Exception as error:  # a signal to every process ends its service, and must not cost the save
            self.wandb = None
            warn(f"W&B has failed ({error!r}), so later steps are only in {self.path}.")

    def flush(self) -> None:
        """Writes the current line and begins the next."""
        if self.line:
            self.write(self.line)
        self.line = {}

    def sync(self) -> None:
        """Brings all lines to the disk, so that no checkpoint is ahead of them."""
        self.flush()
        if ranks.is_main():
            sync(self.path)
        if self.tensorboard:
            self.tensorboard.flush()

    def close(self) -> None:
        """Writes the last line and ends the trackers' runs."""
        self.flush()
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()


def record_fallbacks(by_rank: list[list[str]], run_folder: Path) -> None:
    """Adds the slower paths that each rank has taken to fallbacks.json, and prints those that rank 0 has not taken."""
    path = run_folder / "fallbacks.json"
    stored = read_json(path) if path.exists() else {}
    for rank, messages in enumerate(by_rank):
        for message in messages:
            if message not in stored and message not in by_rank[0]:
                say(f"On rank {rank}: {message}")
            stored[message] = sorted({*stored.get(message, ()), rank})
    write_json(path, stored)
