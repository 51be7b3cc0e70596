"""The run folder: finds it, plans the run, and opens it at its newest checkpoint."""

import math
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from transformers import PreTrainedTokenizerFast, set_seed

from common import cleanup, ranks
from common.checkpoint.resume import Checkpoint, checkpoint_folders, find_complete, set_aside_damaged
from common.checks import Finding, accepted_names, require_accepted
from common.console import quiet, say, warn
from common.data.batches import BatchSampler
from common.data.cache import tokens_digest
from common.data.prepare import Data
from common.data.tokenizer import tokenizer_findings
from common.errors import UserError
from common.files import write_json
from common.flags import RecipeFlags
from common.hub import commit_of, model_fingerprint, model_folder, weight_files
from common.run import choices, claim
from common.run.engine import Engine
from common.run.identity import default_folder, identity_of, is_same_value, request_of, source_digest
from common.run.migrate import with_token_caches
from common.run.out_of_memory import read_limit
from common.run.record import DATA, MODEL, read_record, write_record
from common.run.report import ModelPlan, refuse_flags_of_evaluation, report_plan, show_dry_run, warn_of_cut_answers
from common.run.resolve import SAMPLES, other_base, resolve
from common.run.settings import settings_of, training_settings
from common.run.training import Model, TrainingRun

SHOWN_CHOICES = "learning_rate full_learning_rate warmup_steps global_batch_size num_epochs max_length".split()


class PlannedModel(Model, Protocol):
    """What `build_model` returns. fast_lm's `FastLM` is one, and so is `StockLM`."""

    def fit(
        self, folder: "RunFolder", data: Data, engine: Engine, build: Callable[[Any], tuple[Any, Engine]]
    ) -> tuple["PlannedModel", BatchSampler, ModelPlan]:
        """Returns the model to train, the run's steps and its plan. `build` returns the model and the engine that
        other flags would give."""

    def adapters(self) -> tuple[float, int, bool] | None:
        """Returns LoRA's alpha, the model's width, and whether only adapters train; None without LoRA."""

    def unlearnable_stops(self, data: Data) -> list[int]:
        """Returns the data's stop tokens that the model cannot learn unless their rows in the head are trained."""


class Planned(NamedTuple):
    """A run that is ready to be checked."""

    model: PlannedModel
    engine: Engine
    sampler: BatchSampler
    plan: ModelPlan
    plan_json: dict[str, Any]
    findings: list[Finding]


class RunFolder:
    """Where this command's run lives. Making one writes no file. It fills in the config's `None`s, from any run that is
    stored there, and sets `config.found`. Call it on every rank.

    `rows_per_rank` gives a step's rows if --global_batch_size does not; None leaves them to the run."""

    def __init__(self, config: RecipeFlags, recipe: str, rows_per_rank: int | None = None) -> None:
        self.config = config
        self.recipe = Path(recipe)
        self.rows_per_rank = rows_per_rank
        self.request = request_of(config, rows_per_rank)
        if config.output_dir:
            self.path = Path(config.output_dir).expanduser()
        else:
            self.path = ranks.on_main(lambda: default_folder(config, self.recipe, self.request))
        self._lock: IO[bytes] | None = None

        # Until there is a checkpoint nothing can be lost, so a failed start may be repeated with other settings.
        record = read_record(self.path)
        if record and (checkpoint_folders(self.path) or (self.path / "completed").exists()):
            record = with_token_caches(record, config.cache)
        else:
            record = None
        if config.rewind_to and not checkpoint_folders(self.path):
            raise UserError(f"--rewind_to finds no checkpoint in {self.path}. Name the run's folder with --output_dir.")
        self._newest = ranks.on_main(lambda: find_complete(self.path)[0]) if record else None
        self._check_resume_from_checkpoint(record)
        resolve(config, self.path, record, is_resumed=self._newest is not None)
        self.memory_limit = read_limit(self.path, config)  # that an earlier start noted when memory ran out

    @property
    def stored_identity(self) -> dict[str, Any]:
        return self.config.found.record.get("identity", {})

    def _check_resume_from_checkpoint(self, record: dict[str, Any] | None) -> None:
        """Refuses Trainer's flag if it names another checkpoint than the run would take."""
        asked = self.config.passed_on.get("resume_from_checkpoint")
        if asked is None:
            return
        newest = [path.resolve() for path in checkpoint_folders(self.path).values()][-1:]
        is_repeated = record and asked in [word.split("=")[-1] for word in shlex.split(record["command"])]
        if not (is_repeated or asked.lower() in ("true", "false") or Path(asked).resolve() in newest):
            raise UserError(
                f"--resume_from_checkpoint {asked} is not the newest checkpoint of this run, in {self.path}. For an "
                "earlier one, use --rewind_to; for another run, give its folder as --output_dir; to start a new run "
                "from it, give it as --init_adapter, or its export as --model."
            )
        say("--resume_from_checkpoint is not needed: a run resumes from its newest checkpoint, if it has one.")

    def start(
        self,
        build_model: Callable[[Any], PlannedModel],
        data: Data,
        tokenizer: PreTrainedTokenizerFast,
        set_up_engine: Callable[[Any], Engine] = lambda config: Engine(),
        identity: dict[str, Any] | None = None,
    ) -> TrainingRun | None:
        """Builds the empty model, plans the run's steps and memory, and opens the run. Returns None after a dry run, or
        if there is nothing left to train. Call it on every rank.

        `build_model` and `set_up_engine` may be called several times, with other flags, to find those that fit in
        memory. `identity` adds to what must stay the same for the run to resume."""
        config = self.config

        def build(candidate: RecipeFlags) -> tuple[PlannedModel, Engine]:
            set_seed(candidate.seed % 2**32)  # a recipe's own modules start alike on every rank
            model = build_model(candidate)
            with quiet():  # the recipe's own call has said all
                return model, set_up_engine(candidate)

        self._choose_global_batch(len(data.train))
        planned = self._plan(build, data)
        self._check(planned, data, tokenizer)
        if config.dry_run:
            say("Remove --dry_run to train.")
            warn_of_cut_answers(data)
            return None

        warn_of_cut_answers(data)
        self._require_room(planned.plan)
        weight_files(config.base)  # each node downloads now, while the others can wait without a time limit
        ranks.barrier()
        if config.found.is_new:
            require_accepted(ranks.on_main(lambda: other_base(config)), config.accept)
            if self._add_unlearnable_stops(planned.model, data, tokenizer):
                with quiet():
                    planned = self._plan(build, data)
        return self._open(planned, data, tokenizer, planned.engine.resume_identity | (identity or {}))

    def _plan(self, build: Callable[[Any], tuple[PlannedModel, Engine]], data: Data) -> Planned:
        """Builds the model, and makes the choices that depend on it."""
        config = self.config
        model, engine = build(config)
        findings = list(data.findings)
        if adapters := model.adapters():
            choices.choose_rates(config, data, engine, *adapters)
        else:
            findings += choices.unused_lora_flags(config)
        model, sampler, plan = model.fit(self, data, engine, build)
        choices.shorten_warmup(config, sampler.steps)
        findings += plan.review(config, data, sampler)
        plan_json = report_plan(config, data, sampler, plan)
        self._say_choices()
        return Planned(model, engine, sampler, plan, plan_json, findings)

    def _check(self, planned: Planned, data: Data, tokenizer: PreTrainedTokenizerFast) -> None:
        """Stops a new run at its failed checks. A dry run shows its preview first."""
        config = self.config
        if tokenizer and not len(data.held_out):
            refuse_flags_of_evaluation(config)
        if config.dry_run:
            path = self.path / "dry_run" if (self.path / "run.json").exists() else self.path  # a run keeps its own plan
            claim.require_no_foreign_plan(path, config)
            ranks.on_main(lambda: show_dry_run(path, data, planned.plan, tokenizer, planned.plan_json))
        if config.found.is_new:
            require_accepted(planned.findings + tokenizer_findings(tokenizer, config), config.accept)

    def _require_room(self, plan: ModelPlan) -> None:
        findings = ranks.on_main(lambda: plan.check_room(self.path, self.config.cache))
        if self.config.found.is_new:
            require_accepted(findings, self.config.accept)
        for finding in findings:
            warn(finding.message)

    def _add_unlearnable_stops(self, model: PlannedModel, data: Data, tokenizer: PreTrainedTokenizerFast) -> bool:
        """Has the run train the row of any stop token that its model never learned. Returns whether there is one."""
        config = self.config
        tokens = ranks.on_main(lambda: model.unlearnable_stops(data))
        if tokens:
            names = " and ".join(tokenizer.convert_ids_to_tokens(tokens))
            say(f"The model never learned its stop token {names}, so this run also trains that token's row.")
            added = {**config.found.added_tokens, **{token: [token] for token in tokens}}
            config.found = replace(config.found, added_tokens=added)
        return bool(tokens)

    def _open(
        self, planned: Planned, data: Data, tokenizer: PreTrainedTokenizerFast, identity: dict[str, Any]
    ) -> TrainingRun | None:
        """Takes the folder, and returns the run at its newest checkpoint; None if there is nothing to train."""
        config, model, sampler = self.config, planned.model, planned.sampler
        facts = self._facts(data, sampler.steps, identity)
        facts["layers"] = planned.plan.layers(config, tokenizer)
        facts["control_tokens"] = _control_tokens(config, tokenizer)
        record, newest = ranks.on_main(lambda: self._claim(facts, planned.plan_json))
        if record is None:
            return None
        ranks.require_shared(self.path, "--output_dir")
        checkpoint = Checkpoint(newest) if newest else None
        say(f"Resuming from {newest}" if newest else f"Starting in {self.path}")
        run = TrainingRun(config, self.path, record, data, tokenizer, model, sampler, planned.plan, checkpoint)
        model.before_training(run)
        return run

    def _is_past_stop(self, steps: int) -> bool:
        """Whether the newest checkpoint has reached --stop_after_steps in a run that has steps left."""
        if not (self._newest and self.config.stop_after_steps) or self.config.rewind_to:
            return False
        checkpoint = Checkpoint(self._newest)
        return self.config.stop_after_steps <= checkpoint.step < steps and not checkpoint.notes.get("ended_early")

    # ---- steps and micro-batches

    def _choose_global_batch(self, rows: int) -> None:
        """A stored run keeps its global batch on any number of ranks."""
        config = self.config
        rows_per_rank = self.rows_per_rank or config.rows_per_rank
        if self.rows_per_rank:
            config.choose(global_batch_size=self.rows_per_rank * config.planned_ranks)
        config.choose(global_batch_size=choices.default_batch_size(config, rows))
        if record := config.found.record:
            before = record["settings"].get("rows_per_rank", rows_per_rank), record["world_size"]
            if "global_batch_size" in config.found.left_open and before != (rows_per_rank, config.planned_ranks):
                say(f"Keeping this run's global batch of {config.global_batch_size} rows.")

    def batch_sampler(
        self, data: Data, micro_batch_size: int | None, family: Any = None, config: RecipeFlags | None = None
    ) -> BatchSampler:
        """Returns the run's steps, or those under another `config`. Without a `micro_batch_size`, or with a token
        budget and a size that nobody gave, a rank takes all its rows at once.
        The model's `family` says whether its rows are padded."""
        config = config or self.config
        size = config.global_batch_size
        assert size, "`start` has chosen it"
        if config.planned_ranks % config.sp_size:
            raise UserError(
                f"--sp_size {config.sp_size} must divide the {config.planned_ranks} ranks. Lower it, or add ranks."
            )
        rows = math.ceil(size * config.sp_size / config.planned_ranks)
        is_chosen = "micro_batch_size" in config.found.left_open
        if micro_batch_size and micro_batch_size > rows and not is_chosen:
            say(f"A step has {rows} rows for each rank, which caps --micro_batch_size. See --global_batch_size.")
        if not micro_batch_size or micro_batch_size > rows or (config.micro_batch_tokens and is_chosen):
            micro_batch_size = rows

        sampler = BatchSampler(data.train, config.seed, size, micro_batch_size, config.num_epochs, config.max_steps)
        sampler.micro_batch_tokens = config.micro_batch_tokens
        sampler.sp_size = config.sp_size
        sampler.is_padded = lambda: bool(family and family.batching == "padded")
        return sampler

    def limit_micro_batches(self, sampler: BatchSampler, data: Data, engine: Engine) -> None:
        """Makes micro-batches smaller if memory ran out before, and equally many in each step if the engine counts
        them."""
        if self.memory_limit:
            sampler.micro_batch_tokens = min(self.memory_limit["tokens"], sampler.micro_batch_tokens or sys.maxsize)
            say(f"Memory ran out before, so a micro-batch holds at most {sampler.micro_batch_tokens:,} tokens.")
        if engine.counts_micro_batches:
            sampler.fix_count(data.sizes.lengths, self.config.planned_ranks)

    # ---- the record

    def _say_choices(self) -> None:
        settings = training_settings(self.config)
        shown = [name for name in SHOWN_CHOICES if name in self.config.found.left_open and settings[name] is not None]
        if self.config.max_steps and "num_epochs" in shown:
            shown.remove("num_epochs")
        if shown:
            say(f"Chosen for this run: {' '.join(f'--{name} {settings[name]}' for name in shown)}")

    def _facts(self, data: Data, steps: int, identity: dict[str, Any]) -> dict[str, Any]:
        """Returns what run.json states about this start."""
        config, found = self.config, self.config.found
        fingerprint = ranks.on_main(lambda: model_fingerprint(config.base, config.cache))
        by_content = {
            MODEL: fingerprint,
            DATA: data.fingerprint,
            "global_batch_size": config.global_batch_size,
            "dtype": str(config.compute_dtype),
        }
        settings = settings_of(config) | {"model": config.base.name}
        settings["rows_per_rank"] = self.rows_per_rank or config.rows_per_rank
        chosen = {name for name, value in self.request.items() if value is None}
        for name in found.record.get("chosen", ()):  # a later start may have spelled out what the first one chose
            if name in settings and is_same_value(found.record["settings"][name], settings[name]):
                chosen.add(name)
        if config.data == str(SAMPLES / config.sample):  # its path differs from one installation to the next
            chosen.add("data")
        commit = commit_of(config.base)
        return {
            "settings": settings,
            "request": self.request,
            "chosen": sorted(chosen),
            "steps": steps,
            "window_length": config.window_length,
            "source": source_digest(self.recipe),
            "accepted": sorted(accepted_names(config.accept) | set(found.record.get("accepted", ()))),
            "identity": identity_of(config, by_content | identity),
            "model_commit": commit,
            "model_folder": None if commit else str(model_folder(config.base).resolve()),
            "target": str(Path(config.model).expanduser().resolve()) if found.target else None,
            "kept_stock": list(found.kept_stock),
            "initial_checksums": found.initial_checksums,
            "data_commits": dict(found.data_commits),
            "data_files": data.files,
            "token_caches": data.token_caches,
            "tokens": {key: tokens_digest(config.cache / "tokens" / name) for key, name in data.token_caches.items()},
            "trained_on_chats": bool(data.stats.stop_tokens),
        }

    def _claim(self, facts: dict[str, Any], plan_json: dict[str, Any]) -> tuple[dict[str, Any] | None, Path | None]:
        """Locks the folder and writes the record and the plan. Call it on rank 0. Returns the record, or None if
        there is nothing to train, and its newest complete checkpoint."""
        path, config, steps = self.path, self.config, facts["steps"]
        claim.require_no_foreign_plan(path, config)
        self._lock = claim.lock(path)
        cleanup.at_end(self._lock.close)

        rewinds = []
        if config.found.record:
            changes = claim.require_same_run(path, config, self.recipe, facts)
            if not claim.is_finished(path, config, steps):
                require_accepted(claim.other_rows(path, plan_json, config.found.record, facts), config.accept)
            rewinds = claim.rewind_and_check_length(path, config, steps, changes)
            if claim.is_finished(path, config, steps):  # a rewind may have changed that
                say(
                    f"This run is finished; its result is in {path / 'final'}. To train further, raise "
                    f"--num_epochs or --max_steps and give --output_dir {shlex.quote(str(path))}."
                )
                return None, None
            if self._is_past_stop(steps):
                say(f"This run is at {self._newest} already. Remove or raise --stop_after_steps to continue.")
                return None, None
        newest = set_aside_damaged(path, self._newest)
        if bool(newest) != config.found.is_resumed:
            raise UserError(f"The checkpoints in {path} changed while this run started. Run the same command again.")
        if config.found.record:
            claim.reopen(path, config.found.record["steps"], steps, newest)

        record = write_record(path, config, self.recipe, facts | {"rewinds": rewinds})
        write_json(path / "plan.json", plan_json)
        return record, newest


def _control_tokens(config: RecipeFlags, tokenizer: PreTrainedTokenizerFast) -> list[str]:
    """Returns those of the run's new tokens that are control tokens."""
    added = [tokenizer.added_tokens_decoder[index] for index in config.found.added_tokens]
    return [token.content for token in added if token.special]
