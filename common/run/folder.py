"""The run folder: its lock, and the record that decides whether a run may go on in it."""

import fcntl
import math
import shutil
from pathlib import Path
from typing import IO, Any

from common.checkpoint.resume import Checkpoint, checkpoint_folders, newest_whole
from common.console import say, warn
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.errors import UserError
from common.files import read_json, set_aside
from common.flags import Flags
from common.model.family import Family
from common.run.identity import default_folder, differences, refuse_differences
from common.run.plan import planned_ranks
from common.run.record import read_record, write_record
from common.run.result import read_first_stage
from common.run.rewind import rewind
from common.weights.hub import commit_of, pin_revision

# What a run writes. A folder with one of these and no run.json belongs to another tool.
OURS = "checkpoint-* final metrics.jsonl metrics.csv curves.png completed hparams.json lora_config.json".split()
OURS += ["samples.jsonl"]


class RunFolder:
    """Where this command's run lives, and the record that an earlier start left there. Making one writes nothing."""

    def __init__(self, config: Flags, recipe: str, rows_per_rank: int) -> None:
        self.config, self.recipe, self.rows_per_rank = config, Path(recipe), rows_per_rank
        if config.output_dir:
            self.path = Path(config.output_dir).expanduser()
        else:
            self.path = default_folder(config, self.recipe, None if config.global_batch_size else rows_per_rank)
        self.record = read_record(self.path)
        self._lock: IO[bytes] | None = None
        recorded_dtype = None
        if config.common_flag("rewind_to") and not (self.record and checkpoint_folders(self.path)):
            raise UserError(f"--rewind_to finds no checkpoint in {self.path}. Name the run's folder with --output_dir.")
        stored = self.record if self.record and checkpoint_folders(self.path) else None
        self._check_asked_checkpoint(stored)
        if config.common_flag("init_adapter"):
            read_first_stage(config, stored)
        # It goes on with the model, the layers and the dtype that it began with.
        if self.record and checkpoint_folders(self.path):
            config.layer_rules, recorded_dtype = self.record.get("layer_rules", 1), self.record["identity"]["dtype"]
            config.reading, config.is_resumed = self.record.get("reading", 1), True
            if all(self.record["settings"].get(name) == getattr(config, name) for name in ("model", "revision")):
                pin_revision(config.model, self.record.get("model_commit"), again=True)
        config.settle_dtype(recorded_dtype)

    def _check_asked_checkpoint(self, stored: dict[str, Any] | None) -> None:
        if (asked := self.config.asked_checkpoint) is None:
            return
        newest = [path.resolve() for path in checkpoint_folders(self.path).values()][-1:]
        is_repeated = stored and asked in stored["command"]  # the run has come further since
        if not (is_repeated or asked.lower() in ("true", "false") or Path(asked).resolve() in newest):
            raise UserError(
                f"--resume_from_checkpoint {asked} is not the newest checkpoint of this run, in {self.path}. For an "
                "earlier one, use --rewind_to; for another run, give its folder as --output_dir; to start a new run "
                "from it, give it as --init_adapter, or its export as --model."
            )
        say("--resume_from_checkpoint is not needed: a run goes on from its newest checkpoint, if it has one.")

    def batch_sampler(
        self, data: Data, micro_batch_size: int, family: Family | None = None, fixed_count: bool = False
    ) -> BatchSampler:
        """Returns the run's steps. A stored run keeps its global batch on any number of ranks. A token budget takes the
        place of a `micro_batch_size` that is only a default. DeepSpeed and Trainer need a `fixed_count`."""
        config, tokens = self.config, self.config.common_flag("micro_batch_tokens")
        size = config.global_batch_size or self.rows_per_rank * planned_ranks(config)
        if self.record and not config.global_batch_size and not config.dry_run:
            if size != (before := self.record["identity"]["global_batch_size"]):
                say(f"Keeping this run's global batch of {before} rows; a new run would have {size}.")
                size = before
        if micro_batch_size > (rows := math.ceil(size / planned_ranks(config))):
            if "micro_batch_size" in config.given:
                say(f"A step has {rows} rows for each rank, which caps --micro_batch_size. See --global_batch_size.")
            micro_batch_size = rows
        if tokens and not config.given & {"micro_batch_size", "per_device_train_batch_size"}:
            micro_batch_size = rows
        sampler = BatchSampler(data.train, config.seed, size, micro_batch_size, config.num_epochs, config.max_steps)
        sampler.micro_batch_tokens, sampler.is_padded = tokens, lambda: bool(family and family.batching == "padded")
        if fixed_count:
            sampler.fix_count(data.sizes.lengths, planned_ranks(config))
        return sampler

    def claim(self, identity: dict[str, Any], plan: dict[str, Any], facts: dict[str, Any]) -> tuple[bool, Path | None]:
        """Locks the folder, checks that any run in it is this one, and writes the record with these `facts`. Call it on
        rank 0. Returns whether the run is finished, and its newest whole checkpoint."""
        path, completed, steps = self.path, self.path / "completed", plan["steps"]
        self._lock = lock(path)
        before, rewind_to = read_record(path), self.config.common_flag("rewind_to")
        rewinds = before.get("rewinds", []) if before else []
        # Until there is a checkpoint nothing can be lost, so a failed start may be repeated with other settings.
        if before and (checkpoint_folders(path) or completed.exists()):
            refuse_differences(path, before["identity"], identity, self.config)
            if not (completed.exists() and (path / "final").exists() and steps == before["steps"]):
                refuse_other_rows(path, plan)
            warn_if_edited(path, self.recipe)
            reached = rewind_to or max(checkpoint_folders(path), default=before["steps"])
            if steps < reached:
                raise UserError(
                    f"The run in {path} has reached step {reached}, so it cannot be shortened to {steps}. "
                    "Give at least that many steps, or go back with --rewind_to."
                )
            if rewind_to:
                rewinds = rewind(path, rewind_to, differences(before["identity"], identity, self.config), rewinds)
                if steps < max(checkpoint_folders(path), default=0):  # it was rewound before, and has come further
                    raise UserError(
                        f"The run in {path} has passed step {steps}. Give more steps, or another --rewind_to."
                    )
            if steps == before["steps"] and completed.exists() and (path / "final").exists():
                return True, None
        newest = newest_whole(path)
        if completed.exists() and not newest:
            raise UserError(f"{path} is finished and has no checkpoint to go on from. Choose another --output_dir.")
        if before and newest and steps > before["steps"]:
            if Checkpoint(newest).notes.get("ended_early"):
                raise UserError(
                    f"{path} ended early at {newest.name}, so a longer schedule would add no step. "
                    "Start a new run in another --output_dir, with a later limit or from this one's result."
                )
            say(f"Extending the run from {before['steps']} to {steps} steps; the learning rate follows the new length.")
        if before and newest and steps < before["steps"]:
            say(
                f"Shortening the run from {before['steps']} to {steps} steps; the learning rate follows the new length."
            )
        completed.unlink(missing_ok=True)
        if before and steps != before["steps"] and (path / "final").exists():
            say(f"The earlier result is now {set_aside(path / 'final', 'final-' + str(before['steps']))}")
        facts = {"steps": steps, "identity": identity, **facts}
        facts |= {"model_commit": commit_of(self.config.model), "layer_rules": self.config.layer_rules}
        facts |= {"reading": self.config.reading, "rewinds": rewinds}
        self.record = write_record(path, self.config, self.recipe, before, facts)
        return False, newest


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
    for partial in folder.glob(".partial-*"):
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
    return file


def refuse_other_rows(folder: Path, plan: dict[str, Any]) -> None:
    """Stops if the same files no longer give the rows that the run's plan.json counted."""
    before = read_json(folder / "plan.json") if (folder / "plan.json").exists() else plan
    counts = ("rows", "held_out_rows", "tokens", "trained_tokens")
    if changes := [f"{key} {before[key]:,}, now {plan[key]:,}" for key in counts if before[key] != plan[key]]:
        raise UserError(
            f"The token cache of the run in {folder} is gone, and today's reading of the same data gives other rows "
            f"({'; '.join(changes)}). Restore that cache or its --cache_dir, or choose another --output_dir."
        )


def warn_if_edited(folder: Path, recipe: Path) -> None:
    """Warns if the recipe's source differs from the copy that the run began with."""
    copy = folder / "src" / recipe.name
    if not copy.exists() or copy.read_bytes() != recipe.read_bytes():
        warn(
            f"{recipe.name} is not the recipe that this run began with, which is in {copy.parent}. "
            "If the change affects training, give it another --output_dir."
        )
