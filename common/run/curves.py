"""Draws the curves of one run or of several."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

TITLES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm"}
NOT_DRAWN = {"tokens", "seconds", "skipped_steps", "tokens_per_second", "peak_memory_gb", "mfu"}


def panels_of(runs: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """Returns each panel's curves by their labels. A metric's training and held-out values share a panel."""
    panels: dict[str, Any] = {name: defaultdict(list) for name in TITLES}
    for run, lines in runs.items():
        for line, key in ((own, key) for own in lines for key in own if key != "step"):
            name = re.sub(r"^epoch|_\d+$", "", [*key.split("/"), key][1])
            if isinstance(line[key], int | float) and name not in NOT_DRAWN:
                panels.setdefault(name, defaultdict(list))[f"{run} {key}".strip()].append((line["step"], line[key]))
    return panels


def plot_curves(runs: dict[str, list[dict[str, Any]]], path: Path, only: list[str] | None = None) -> None:
    """Draws the metrics of the named runs into a PNG file: `only` these, or all but those of speed."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = panels_of(runs)
    if only:
        points = {
            run: {key: [(x["step"], x[key]) for x in lines if key in x] for key in only} for run, lines in runs.items()
        }
        panels = {key: {run: own[key] for run, own in points.items() if own[key]} for key in only}
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(14, 3.8 * rows))
    figure.subplots_adjust(0.05, 0.14 / rows, 0.99, 1 - 0.09 / rows, wspace=0.2, hspace=0.35)
    for place, (name, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, 3, place, title=TITLES.get(name, name).replace("$", r"\$"), xlabel="step")
        for label, curve in curves.items():
            axes.plot(
                *zip(*curve, strict=True), marker="o" if len(curve) < 30 else None, label=label.replace("$", r"\$")
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if 1 < len(curves) <= 12:
            axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
