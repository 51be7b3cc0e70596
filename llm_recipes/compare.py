"""Plots the curves of several runs together, and lists the settings in which they differ."""

import sys
from argparse import Namespace
from pathlib import Path

from common.errors import UserError
from common.files import check_output
from common.run.curves import plot_curves
from common.run.metrics import read_metrics
from common.run.record import read_record
from common.run.result import final_step
from llm_recipes import cli


def loss_of_result(folder: Path) -> str:
    """Returns the held-out loss of the step that `final/` holds, which need not be the last."""
    lines = [line for line in read_metrics(folder) if line["step"] == final_step(folder) and "eval/loss" in line]
    return f"{lines[-1]['eval/loss']:.4f} (step {lines[-1]['step']})" if lines else "-"


def run(arguments: Namespace) -> None:
    arguments.runs, arguments.output = list(map(Path, arguments.runs)), Path(arguments.output)
    if len(arguments.runs) < 2:
        raise UserError("Name at least two run folders, such as runs/a runs/b.")
    if arguments.output.suffix.lower() not in ("", ".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps", ".webp", ".tiff"):
        raise UserError(f"--output {arguments.output} is not the name of a picture. Give one such as compare.png.")
    check_output(arguments.output, [])
    short = len({folder.resolve().name for folder in arguments.runs}) == len(arguments.runs)
    curves, columns = {}, {}
    for folder in arguments.runs:
        if (record := read_record(folder)) is None:
            raise UserError(f"{folder} has no run.json. Give the folders of runs that have started.")
        name = folder.resolve().name if short else str(folder)
        curves[name] = read_metrics(folder)
        columns[name] = {"recipe": record["recipe"], "ranks": record["world_size"], "steps": record["steps"]}
        columns[name] |= record["settings"] | record["identity"] | {"output_dir": None}
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(str(column.get(name, "-")) for column in columns.values())] for name in names]
    held_out = [
        [f"{line['eval/loss']:.4f}" for line in lines if "eval/loss" in line] or ["-"] for lines in curves.values()
    ]
    rows = [
        ["", *columns],
        *(row for row in rows if len(set(row[1:])) > 1),
        ["last held-out loss", *(losses[-1] for losses in held_out)],
        ["held-out loss of final/", *map(loss_of_result, arguments.runs)],
    ]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    plot_curves(curves, arguments.output)
    print(f"The curves are in {arguments.output}")


def main() -> None:
    cli.main(["compare", *sys.argv[1:]])


if __name__ == "__main__":
    main()
