"""Takes a run folder for this start: locks it, checks that any run in it is this one, and makes it ready."""

import fcntl
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from common.checkpoint.resume import Checkpoint, checkpoint_folders
from common.checks import Finding, accepted_names, require_accepted
from common.console import say
from common.errors import UserError
from common.files import discard, read_json, set_aside
from common.flags import RecipeFlags
from common.run.identity import differences, is_edited, refuse_differences
from common.run.record import DATA, MODEL, has_recorded_model
from common.run.rewind import rewind

# What a run writes. A folder with one of these and no run.json belongs to another tool.
OURS = """checkpoint-* final metrics.jsonl metrics.csv samples.jsonl curves.png completed hparams.json
    lora_config.json trained_rows.bin held_out_rows.safetensors""".split()
OUR_PARTIALS = re.compile(r"\.partial-([0-9a-f]{8}-|probe-|checkpoint-\d|weights-\d|final$|stall$|trained_rows)")


def require_no_foreign_plan(folder: Path, config: RecipeFlags) -> None:
    """Stops if a file of the user's has the name of one that a run or a dry run writes."""
    plan, preview = folder / "plan.json", folder / "preview.jsonl"
    has_our_plan = plan.is_file() and bool(re.match(rb'\{\s*"rows": \d+,\s*"held_out_rows"', plan.read_bytes()))
    data = [Path(name).expanduser().resolve() for name in config.train_sources + config.eval_sources]
    foreign = [plan] if plan.exists() and not has_our_plan else []
    if config.dry_run and preview.exists() and (not has_our_plan or preview.resolve() in data):
        foreign.append(preview)
    if foreign:
        raise UserError(f"{foreign[0]} would be replaced. Move it, or choose another --output_dir.")


def lock(folder: Path) -> IO[bytes]:
    """Locks the folder until the process ends, however it ends, and clears what a killed start left half written."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    if not (folder / "run.json").exists():
        if foreign := [path.name for pattern in OURS for path in folder.glob(pattern)]:
            raise UserError(f"{folder} is not a run folder, but holds {foreign[0]}. Choose another --output_dir.")
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another process is training in {folder}. Stop it, or choose another --output_dir.") from None
    for partial in [path for path in folder.iterdir() if OUR_PARTIALS.match(path.name)]:
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink()
    return file


def require_same_run(folder: Path, config: RecipeFlags, recipe: Path, facts: dict[str, Any]) -> dict[str, list[Any]]:
    """Stops unless the stored run is the one of these `facts`. Returns the settings that --rewind_to changes."""
    record, identity = config.found.record, facts["identity"]
    stored = dict(record["identity"])
    if has_recorded_model(record, config.base, config.cache):
        stored[MODEL] = identity[MODEL]
    if "other_rows" in accepted_names(config.accept):  # its files may need an --encoding now
        stored |= {name: identity[name] for name in (DATA, "encoding")}
    refuse_differences(folder, stored, identity, config)
    was, now = ((each.get("layers") or {}).get("fingerprint") for each in (record, facts))
    if was and was != now:
        raise UserError(
            f"{folder} holds a run with other adapters, trained weights or quantisation than {recipe.name} "
            f"now has. Restore the recipe from {folder / 'src'}, or choose another --output_dir."
        )
    if is_edited(record, recipe, config):
        message = (
            f"The code of {recipe.name} has changed since the run in {folder} last started. Restore it from "
            f"{folder / 'src' / record['source_file']}, or choose another --output_dir."
        )
        require_accepted([Finding("edited_recipe", message)], config.accept)
    return differences(stored, identity, config)


def is_finished(folder: Path, config: RecipeFlags, steps: int) -> bool:
    """Whether the stored run has this many steps, and has written its result."""
    return steps == config.found.record["steps"] and (folder / "completed").exists() and (folder / "final").exists()


def rewind_and_check_length(
    folder: Path, config: RecipeFlags, steps: int, changes: dict[str, list[Any]]
) -> list[dict[str, Any]]:
    """Carries out any --rewind_to, and refuses a run of fewer `steps` than it has made. Returns the run's rewinds."""

    def require_steps(reached: int) -> None:
        if steps < reached:
            raise UserError(
                f"The run in {folder} has reached step {reached}, so it cannot be shortened to {steps}. "
                "Give at least that many steps, or go back with --rewind_to."
            )

    rewinds = config.found.record.get("rewinds", [])
    if config.rewind_to:
        require_steps(config.rewind_to)
        rewinds = rewind(folder, config.rewind_to, changes, rewinds)
    require_steps(max(checkpoint_folders(folder), default=config.found.record["steps"]))
    return rewinds


def reopen(folder: Path, steps_before: int, steps: int, newest: Path | None) -> None:
    """Makes a stored run ready for more steps. The result of a run that had another length is set aside."""
    if (folder / "completed").exists() and not newest:
        raise UserError(f"{folder} is finished and has no checkpoint to resume from. Choose another --output_dir.")
    if newest and steps > steps_before and Checkpoint(newest).notes.get("ended_early"):
        raise UserError(
            f"{folder} ended early at {newest.name}, so a longer schedule would add no step. "
            "Start a new run in another --output_dir, with a later limit or from this one's result."
        )
    if newest and steps != steps_before:
        verb = "Extending" if steps > steps_before else "Shortening"
        say(f"{verb} the run from {steps_before} to {steps} steps; the learning rate follows the new length.")
    (folder / "completed").unlink(missing_ok=True)
    if steps != steps_before and (folder / "final").exists():
        if (folder / f"weights-{steps_before}").exists():
            set_aside(folder / f"weights-{steps_before}", f"final-{steps_before}-fp32")
        say(f"The earlier result is now {set_aside(folder / 'final', f'final-{steps_before}')}")
    if not (folder / "final").exists():
        for stale in list(folder.glob("weights-[0-9]*/checkpoint.json")):
            discard(stale.parent)


def other_rows(folder: Path, plan: dict[str, Any], record: Mapping[str, Any], facts: dict[str, Any]) -> list[Finding]:
    """Returns the check that fails if the same files no longer give the rows that the run began with."""
    before = read_json(folder / "plan.json") if (folder / "plan.json").exists() else plan
    counts = ("rows", "held_out_rows", "tokens", "trained_tokens")
    changes = [f"{key} {before[key]:,}, now {plan[key]:,}" for key in counts if before[key] != plan[key]]
    if any(was and was != facts["tokens"].get(key, was) for key, was in record.get("tokens", {}).items()):
        changes.append("other tokens")
    if not changes:
        return []
    message = (
        f"The token cache of this run is gone, and its files now give other rows ({'; '.join(changes)}). "
        "Restore the cache, or give its place as --cache_dir."
    )
    return [Finding("other_rows", message)]
