"""The run folder: the state in which a run starts, its lock, and whether a run may go on in it."""

import fcntl
import functools
import math
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from transformers import PreTrainedTokenizerFast, set_seed

from common import cleanup, ranks, released
from common.checkpoint.resume import Checkpoint, checkpoint_folders, find_whole, newest_whole
from common.console import quiet, say, warn
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.defaults import changed_defaults
from common.errors import UserError
from common.files import discard, read_json, set_aside
from common.flags import Flags, LanguageModelFlags
from common.hub import commit_of, is_same_model, pin_revision
from common.run.identity import default_folder, differences, older_runs, refuse_differences
from common.run.origin import require_same_input, settle_origin
from common.run.out_of_memory import shortage_of, survive
from common.run.record import MODEL, first_fingerprint, read_record, write_record
from common.run.rewind import rewind
from common.run.start import Engine, start_run
from common.run.training import Model, TrainingRun

# What a run writes. A folder with one of these and no run.json belongs to another tool.
OURS = "checkpoint-* final metrics.jsonl metrics.csv curves.png completed hparams.json lora_config.json".split()
OURS += ["samples.jsonl"]


class RunFolder:
    """Where this command's run lives, and the record that an earlier start left there. Making one writes nothing, and
    settles what the run starts from. Call it on every rank."""

    def __init__(self, config: Flags, recipe: str, rows_per_rank: int) -> None:
        self.config = config
        self.recipe = Path(recipe)
        self.rows_per_rank = rows_per_rank
        self.path = self._find()
        self.record = read_record(self.path)
        self._lock: IO[bytes] | None = None
        self._newest = ranks.on_main(lambda: find_whole(self.path)[0]) if self.record else None
        self._settle_start()

    @property
    def stored_identity(self) -> dict[str, Any]:
        return self.record["identity"] if self.record else {}

    def _find(self) -> Path:
        config = self.config
        named = Path(config.output_dir).expanduser() if config.output_dir else None
        if changed_defaults(type(config)):  # an earlier release has ignored some
            older = older_runs([named] if named else Path("runs").glob(f"{self.recipe.stem}-*"))
            if older and (found := released.load("flags").find_run_that_ignored_defaults(config, self.recipe, older)):
                return found
        if named:
            return named
        return default_folder(config, self.recipe, None if config.global_batch_size else self.rows_per_rank)

    def _settle_start(self) -> None:
        """Decides the starting state: the newest whole checkpoint, or else what the flags name. A stored run keeps the
        model, the rules and the dtype that it began with."""
        config, found = self.config, self.config.found
        stored = self.record if checkpoint_folders(self.path) else None
        if config.rewind_to and not stored:
            raise UserError(f"--rewind_to finds no checkpoint in {self.path}. Name the run's folder with --output_dir.")
        self._check_asked_checkpoint(stored)
        found.record = stored
        found.is_resumed = self._newest is not None
        settle_origin(config)
        for name, fingerprint in Checkpoint(self._newest).notes.get("inputs", {}).items() if self._newest else ():
            require_same_input(config, name, fingerprint)
        if stored:
            found.layer_rules = stored.get("layer_rules", 1)
            found.data_commits = dict(stored.get("data_commits", {}))
            found.reading = stored.get("reading", 1)
            if all(stored["settings"].get(name) == getattr(config, name) for name in ("model", "revision")):
                pin_revision(config.model, stored.get("model_commit"), again=True)
        config.settle_dtype(stored["identity"]["dtype"] if stored else None)

    def _check_asked_checkpoint(self, stored: dict[str, Any] | None) -> None:
        asked = self.config.found.asked_checkpoint
        if asked is None:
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

    def start(
        self,
        build_model: Callable[[Any], Model],
        data: Data,
        tokenizer: PreTrainedTokenizerFast,
        set_up_engine: Callable[[Any], Any] = lambda config: Engine(),
        identity: dict[str, Any] | None = None,
    ) -> TrainingRun | None:
        """Builds the empty model, plans the run's steps and memory, and opens it. Returns None after a dry run, or if
        the run is finished. Call it on every rank.

        `set_up_engine` returns a config's `Engine` or `DeepSpeedSetup`. It and `build_model` are also called with other
        flags, to make the run fit or to advise it. `identity` adds to what must stay the same for the run to go on."""

        def build(config: Flags) -> tuple[Model, Any]:
            set_seed(config.seed % 2**32)  # a recipe's own modules start alike on every rank
            model = build_model(config)
            with quiet():  # the recipe's own call has said all
                return model, set_up_engine(config)

        model, engine = build(self.config)
        model, sampler, plan = model.fit(self, data, engine, build)
        run = start_run(self, data, sampler, plan, tokenizer, engine.resume_identity | (identity or {}))
        if run:
            run.model = model
            run.config.found.on_out_of_memory = functools.partial(survive, run)
            model.before_training(run)
        return run

    def batch_sampler(
        self,
        data: Data,
        micro_batch_size: int,
        family: Any = None,
        fixed_count: bool = False,
        config: Flags | None = None,
    ) -> BatchSampler:
        """Returns the run's steps. A stored run keeps its global batch on any number of ranks. A token budget takes the
        place of a `micro_batch_size` that is only a default. The model's `family` says whether its rows are padded."""
        config = config or self.config
        sp_size = config.sp_size if isinstance(config, LanguageModelFlags) else 1
        if config.planned_ranks % sp_size:
            raise UserError(
                f"--sp_size {sp_size} must divide the {config.planned_ranks} ranks. Lower it, or add ranks."
            )
        size = config.global_batch_size or self.rows_per_rank * config.planned_ranks
        if self.record and not config.global_batch_size and not config.dry_run:
            before = self.record["identity"]["global_batch_size"]
            if size != before:
                say(f"Keeping this run's global batch of {before} rows; a new run would have {size}.")
                size = before

        rows = math.ceil(size * sp_size / config.planned_ranks)
        if micro_batch_size > rows:
            if "micro_batch_size" in config.given:
                say(f"A step has {rows} rows for each rank, which caps --micro_batch_size. See --global_batch_size.")
            micro_batch_size = rows
        if config.micro_batch_tokens and not config.given & {"micro_batch_size", "per_device_train_batch_size"}:
            micro_batch_size = rows

        sampler = BatchSampler(data.train, config.seed, size, micro_batch_size, config.num_epochs, config.max_steps)
        sampler.micro_batch_tokens = config.micro_batch_tokens
        sampler.sp_size = sp_size
        sampler.is_padded = lambda: bool(family and family.batching == "padded")
        if fixed_count:
            sampler.fix_count(data.sizes.lengths, config.planned_ranks)
        return sampler

    @functools.cached_property
    def shortage(self) -> dict[str, Any] | None:
        """What an earlier start noted when it ran out of memory."""
        return shortage_of(self.path, self.config)

    def settle_micro_batches(self, sampler: BatchSampler, data: Data, engine: Engine) -> None:
        """Makes micro-batches smaller after a `shortage`, and equally many in each step if the engine counts them."""
        if self.shortage:
            sampler.micro_batch_tokens = min(self.shortage["tokens"], sampler.micro_batch_tokens or sys.maxsize)
            say(f"Memory ran out before, so a micro-batch holds at most {sampler.micro_batch_tokens:,} tokens.")
        if engine.counts_micro_batches:
            sampler.fix_count(data.sizes.lengths, self.config.planned_ranks)

    def claim(self, identity: dict[str, Any], plan: dict[str, Any], facts: dict[str, Any]) -> tuple[bool, Path | None]:
        """Locks the folder, checks that any run in it is this one, and writes the record with these `facts`. Call it on
        rank 0. Returns whether the run is finished, and its newest whole checkpoint."""
        path, found, steps = self.path, self.config.found, plan["steps"]
        self._lock = lock(path)
        cleanup.at_end(self._lock.close)
        before = read_record(path)
        rewinds = before.get("rewinds", []) if before else []
        # Until there is a checkpoint nothing can be lost, so a failed start may be repeated with other settings.
        if before and (checkpoint_folders(path) or (path / "completed").exists()):
            stored_identity = self._require_same_run(before, identity, facts)
            if not self._is_finished(before, steps):
                warn_of_other_rows(path, plan)
            self._require_steps(steps, self.config.rewind_to or max(checkpoint_folders(path), default=before["steps"]))
            if self.config.rewind_to:
                changes = differences(stored_identity, identity, self.config)
                rewinds = rewind(path, self.config.rewind_to, changes, rewinds)
                self._require_steps(steps, max(checkpoint_folders(path)))  # if it was rewound before
            if self._is_finished(before, steps):
                return True, None

        newest = newest_whole(path, self._newest)
        if (path / "completed").exists() and not newest:
            raise UserError(f"{path} is finished and has no checkpoint to go on from. Choose another --output_dir.")
        if bool(newest) != found.is_resumed:
            raise UserError(f"The checkpoints in {path} changed while this run started. Run the same command again.")
        if before and steps != before["steps"]:
            self._change_length(before["steps"], steps, newest)
        (path / "completed").unlink(missing_ok=True)
        for stale in () if (path / "final").exists() else list(path.glob("weights-[0-9]*/checkpoint.json")):
            discard(stale.parent)

        facts = {"steps": steps, "identity": identity, "rewinds": rewinds, **facts}
        facts |= {"model_commit": commit_of(self.config.model), "layer_rules": found.layer_rules}
        facts |= {"reading": found.reading, "first_fingerprint": first_fingerprint(found.record)}
        facts |= {"own_flags": sorted(found.own_flags), "ignored_defaults": sorted(found.ignored_defaults)}
        self.record = write_record(path, self.config, self.recipe, before, facts)
        return False, newest

    def _is_finished(self, before: dict[str, Any], steps: int) -> bool:
        return steps == before["steps"] and (self.path / "completed").exists() and (self.path / "final").exists()

    def _require_same_run(self, before: dict[str, Any], identity: dict[str, Any], facts: dict[str, Any]) -> Any:
        """Stops unless the stored run is this one. Returns its identity, with the model's fingerprint of today."""
        config, stored = self.config, dict(before["identity"])
        if stored[MODEL] != identity[MODEL] and is_same_model(config.model, stored[MODEL], config.cache):
            stored[MODEL] = identity[MODEL]
        refuse_differences(self.path, stored, identity, config)
        was, now = ((record.get("layers") or {}).get("fingerprint") for record in (before, facts))
        if was and was != now:
            raise UserError(
                f"{self.path} holds a run with other adapters, trained weights or quantisation than {self.recipe.name} "
                f"now has. Restore the recipe from {self.path / 'src'}, or choose another --output_dir."
            )
        warn_if_edited(self.path, self.recipe)
        return stored

    def _require_steps(self, steps: int, reached: int) -> None:
        if steps < reached:
            raise UserError(
                f"The run in {self.path} has reached step {reached}, so it cannot be shortened to {steps}. "
                "Give at least that many steps, or go back with --rewind_to."
            )

    def _change_length(self, before: int, steps: int, newest: Path | None) -> None:
        if newest and steps > before and Checkpoint(newest).notes.get("ended_early"):
            raise UserError(
                f"{self.path} ended early at {newest.name}, so a longer schedule would add no step. "
                "Start a new run in another --output_dir, with a later limit or from this one's result."
            )
        if newest:
            verb = "Extending" if steps > before else "Shortening"
            say(f"{verb} the run from {before} to {steps} steps; the learning rate follows the new length.")
        (self.path / "completed").unlink(missing_ok=True)
        if (self.path / "final").exists():
            say(f"The earlier result is now {set_aside(self.path / 'final', f'final-{before}')}")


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


def warn_of_other_rows(folder: Path, plan: dict[str, Any]) -> None:
    """Warns if the same files no longer give the rows that the run's plan.json counted."""
    before = read_json(folder / "plan.json") if (folder / "plan.json").exists() else plan
    counts = ("rows", "held_out_rows", "tokens", "trained_tokens")
    if changes := [f"{key} {before[key]:,}, now {plan[key]:,}" for key in counts if before[key] != plan[key]]:
        warn(f"the token cache of this run is gone, and it goes on with other rows ({'; '.join(changes)}).")


def warn_if_edited(folder: Path, recipe: Path) -> None:
    """Warns if the recipe's source differs from the copy that the run began with."""
    copy = folder / "src" / recipe.name
    if not copy.exists() or copy.read_bytes() != recipe.read_bytes():
        warn(
            f"{recipe.name} is not the recipe that this run began with, which is in {copy.parent}. "
            "If the change affects training, give it another --output_dir."
        )
