"""Plots the curves of several runs together, and lists the settings in which they differ."""

from argparse import Namespace
from pathlib import Path

from common.errors import UserError
from common.files import check_output
from common.run.curves import plot_curves
from common.run.metrics import read_metrics
from common.run.record import read_record
from common.run.result import final_step


def loss_of_result(folder: Path) -> str:
    """Returns the held-out loss of the step that `final/` holds, which need not be the last."""
    step = final_step(folder)
    lines = [line for line in read_metrics(folder) if line["step"] == step and "eval/loss" in line]
    return f"{lines[-1]['eval/loss']:.4f} (step {lines[-1]['step']})" if lines else "-"


def run(arguments: Namespace) -> None:
    arguments.runs, arguments.output = list(map(Path, arguments.runs)), Path(arguments.output)
    if len(arguments.runs) < 2:
        raise UserError("Name at least two run folders, such as runs/a runs/b.")
    if arguments.output.suffix.lower() not in ("", ".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps", ".webp", ".tiff"):
        raise UserError(f"--output {arguments.output} is not the name of a picture. Give one such as compare.png.")
    check_output(arguments.output, [])
    records = {folder: read_record(folder) or {} for folder in arguments.runs}
    if empty := [folder for folder, record in records.items() if not record]:
        raise UserError(f"{empty[0]} has no run.json. Give the folders of runs that have started.")
    titles = [record["settings"].get("run_name") or folder.resolve().name for folder, record in records.items()]
    titles = titles if len(set(titles)) == len(titles) else list(map(str, records))
    curves, columns = {}, {}
    for name, (folder, record) in zip(titles, records.items(), strict=True):
        curves[name] = read_metrics(folder)
        columns[name] = {"recipe": record["recipe"], "ranks": record["world_size"], "steps": record["steps"]}
        columns[name] |= (
            record["settings"] | record["identity"] | {"rows_per_rank": None, "output_dir": None, "run_name": None}
        )
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(str(column.get(name, "-")) for column in columns.values())] for name in names]
    held_out = [
        [f"{line['eval/loss']:.4f}" for line in lines if "eval/loss" in line] or ["-"] for lines in curves.values()
    ]
    rows = [
        ["", *columns],
        *(row for row in rows if len(set(row[1:])) > 1),
        ["last held-out loss", *(losses[-1] for losses in held_out)],
        ["held-out loss of final/", *map(loss_of_result, records)],
    ]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    measured = sorted({key for lines in curves.values() for line in lines for key in line} - {"step"})
    if unknown := set(arguments.metric or ()) - set(measured):
        raise UserError(f"No run has the metric {min(unknown)}. They have: {', '.join(measured)}.")
    differing = [row for row in rows[1:-2] if "fingerprint" not in row[0] and max(map(len, row[1:])) < 24][:3]
    labels = {}
    for place, (name, record) in enumerate(zip(titles, records.values(), strict=True), start=1):
        settings = ", ".join(f"{row[0]}={row[place]}" for row in differing)
        labels[name] = f"{name} ({settings})" if settings and not record["settings"].get("run_name") else name
    plot_curves({labels[name]: lines for name, lines in curves.items()}, arguments.output, arguments.metric)
    print(f"The curves are in {arguments.output}")
