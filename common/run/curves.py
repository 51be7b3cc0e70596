"""Draws the loss curves of one run or of several."""

from pathlib import Path
from typing import Any


def plot_curves(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """Draws the training and held-out losses of the named runs into a PNG file."""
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
