"""`metrics.jsonl`, its curves, and Weights & Biases."""

import json
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import sync, write_file

METRICS = "metrics.jsonl"


def read_metrics(run_folder: Path) -> list[dict[str, Any]]:
    path = run_folder / METRICS
    lines = path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []  # a kill may cut the last line
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


class Metrics:
    """One line for each step. Lines past the checkpoint that a run resumes from are about to be made again."""

    def __init__(self, run_folder: Path, resumed_step: int | None) -> None:
        self.path = run_folder / METRICS
        kept = [line for line in read_metrics(run_folder) if resumed_step is not None and line["step"] <= resumed_step]
        write_file(self.path, "".join(json.dumps(line) + "\n" for line in kept).encode())
        self.wandb: Any = None

    def report_to_wandb(self, run_id: str, settings: dict[str, Any]) -> None:
        import wandb

        folder = self.path.parent
        # W&B's own record of the command line would keep any secret in it.
        options = wandb.Settings(quiet=True, console="off", x_disable_meta=True)
        try:
            self.wandb = wandb.init(id=run_id, name=folder.name, dir=folder, resume="allow", settings=options)
        except wandb.Error as error:
            raise UserError(f"W&B cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        self.wandb.config.update(settings, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="step")  # W&B's own counter cannot go back to a checkpoint

    def write(self, line: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if self.wandb:
            self.wandb.log(line)

    def sync(self) -> None:
        sync(self.path)

    def close(self) -> None:
        if self.wandb:
            self.wandb.finish()


def plot_curves(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, prefix, title in zip(
        figure.subplots(1, 2), ("train/loss", "eval/loss"), ("training", "held-out"), strict=True
    ):
        for name, lines in runs.items():
            for key in dict.fromkeys(key for line in lines for key in line if key.startswith(prefix)):
                points = [(line["step"], line[key]) for line in lines if key in line]
                label = f"{name} {key.removeprefix(prefix).lstrip('/')}".strip() or "all"
                axes.plot(
                    *zip(*points, strict=True),
                    marker="o" if len(points) < 30 else None,
                    label=label.replace("$", r"\$"),
                )
        axes.set(title=f"{title} loss", xlabel="step", ylabel="nats a token")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend()
    figure.savefig(path, dpi=120)
