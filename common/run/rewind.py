"""--rewind_to: goes back to a checkpoint, and sets aside all that came after it."""

import shutil
from pathlib import Path
from typing import Any

from common.checkpoint.resume import checkpoint_folders, damaged_file
from common.console import say
from common.errors import UserError
from common.files import set_aside
from common.run.metrics import METRICS, SAMPLES


def rewind(
    folder: Path, step: int, changes: dict[str, list[Any]], earlier: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Returns the run's rewinds for its record. The same command rewinds only once, so it can be repeated."""
    if earlier and earlier[-1]["step"] == step and not changes:
        say(f"This run has been rewound to step {step} already, so it resumes from its newest checkpoint.")
        return earlier
    checkpoints = checkpoint_folders(folder)
    if step not in checkpoints:
        raise UserError(
            f"--rewind_to {step}: {folder} has checkpoints only of the steps {list(checkpoints)}. Choose one."
        )
    if name := damaged_file(checkpoints[step]):
        raise UserError(f"--rewind_to {step}: {checkpoints[step] / name} is damaged. Choose another step.")
    (kept := folder / f"before-rewind-{len(earlier) + 1}").mkdir(exist_ok=True)
    for log in filter(Path.exists, [folder / METRICS, folder / SAMPLES]):
        shutil.copyfile(log, kept / log.name)
    later = [path for number, path in checkpoints.items() if number > step]
    later += folder.glob("weights-[0-9]*")
    for path in filter(Path.exists, [folder / "completed", folder / "final", *later]):
        if (kept / path.name).exists():
            set_aside(kept / path.name, f"{path.name}_")
        path.rename(kept / path.name)
    listed = "".join(f", {name} from {was} to {now}" for name, (was, now) in changes.items())
    say(f"Rewound to step {step}{listed}. What came after it is in {kept}.")
    return [*earlier, {"step": step, "changes": changes}]
