"""Before training: reports the plan, does a dry run, or opens the run at its newest checkpoint."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from transformers import PreTrainedTokenizerFast

from common import ranks, stall
from common.checkpoint.resume import Checkpoint, prune
from common.console import say, warn
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.data.preview import show_lengths, show_rows, write_preview
from common.errors import UserError
from common.files import write_json
from common.flags import Flags
from common.hub import commit_of, model_fingerprint, model_folder, weight_files
from common.run.identity import identity_of
from common.run.optimizers import require_plain_adamw
from common.run.record import MODEL
from common.run.training import TrainingRun

if TYPE_CHECKING:
    from common.run.folder import RunFolder

Replan = Callable[[Any, BatchSampler], Any]  # makes the plan of a config with other flags


@dataclass(frozen=True)
class Sharding:
    """What an engine splits over the ranks. ZeRO's stage 1 is the optimiser, 2 adds the gradients, 3 the weights."""

    stage: int = 0
    offload_optimizer: bool = False
    offload_weights: bool = False
    state_bytes: int = 8  # for each trained weight at stage 0, beside the weight and its gradient


@dataclass(frozen=True)
class Engine:
    """What a run has to know of its engine."""

    sharding: Sharding = Sharding()
    counts_micro_batches: bool = False  # then every step has equally many
    resume_identity: dict[str, Any] = field(default_factory=dict)  # its settings that change what is learned

    @staticmethod
    def fsdp(optim: str) -> "Engine":
        """Describes FSDP, and refuses an --optim whose state it cannot split."""
        require_plain_adamw(optim, "FSDP", "Remove it, or use one device.")
        return Engine(Sharding(stage=3))


class ModelPlan(Protocol):
    """What is known of a model before its weights load."""

    def review(self, config: Flags, data: Data, sampler: BatchSampler, replan: Replan | None) -> None:
        """Refuses rows that the model cannot take, and finds advice for a run that does not fit."""

    def layers(self, config: Flags, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any] | None:
        """Returns what the run puts on its base model, for run.json."""

    def as_json(self) -> dict[str, Any]: ...

    def summary(self) -> str: ...

    def show(self) -> None: ...

    def warn_if_short(self, run_folder: Path, cache: Path) -> None: ...


def start_run(
    folder: "RunFolder",
    data: Data,
    sampler: BatchSampler,
    plan: ModelPlan,
    tokenizer: PreTrainedTokenizerFast,
    identity: dict[str, Any] | None = None,
    replan: Replan | None = None,
) -> TrainingRun | None:
    """Claims the folder and returns its run, or None if there is nothing to train. Call it on every rank.
    With `replan`, a run that does not fit is told the flags with which it would."""
    config = folder.config
    plan.review(config, data, sampler, replan)
    facts = _report(config, data, sampler, plan)
    if tokenizer and not len(data.held_out):
        _refuse_flags_of_evaluation(config)
    if config.dry_run:
        ranks.on_main(lambda: _dry_run(folder, data, plan, tokenizer, facts))
        return None

    for lesson in wrong_lessons(data):
        warn(lesson)
    weight_files(config.model)  # each node downloads now, while the others can wait without a time limit
    ranks.barrier()
    resolved = {
        MODEL: ranks.on_main(lambda: model_fingerprint(config.model, config.cache)),
        "data, tokenizer and template (fingerprint)": data.fingerprint,
        "global_batch_size": sampler.global_batch_size,
        "dtype": str(config.compute_dtype),
    }
    identity = identity_of(config, resolved | (identity or {}))
    for_tools = {
        "trained_on_chats": bool(data.tally.stop_tokens),
        "model_folder": None if commit_of(config.model) else str(model_folder(config.model).resolve()),
        "first_stage": config.found.origin,
        "target": config.found.model_result,
        "layers": plan.layers(config, tokenizer),
    }
    finished, newest = ranks.on_main(lambda: folder.claim(identity, facts, for_tools))
    if finished:
        say(
            f"This run is finished; its result is in {folder.path / 'final'}. To train further, raise "
            f"--num_epochs or --max_steps and give --output_dir {shlex.quote(str(folder.path))}."
        )
        return None

    ranks.on_main(lambda: write_json(folder.path / "plan.json", facts))
    ranks.require_shared(folder.path, "--output_dir")
    plan.warn_if_short(folder.path, config.cache)
    run = TrainingRun(folder, sampler, Checkpoint(newest) if newest else None, evaluates=bool(len(data.held_out)))
    run.data = data
    run.planned_bytes = facts.get("peak_bytes_per_rank", 0)
    run.peak_tokens_per_second = facts.get("peak_tokens_per_second")
    run.tokenizer = tokenizer
    # The check in the first forward pass may change the batching.
    run.after_first_step = lambda: write_json(folder.path / "plan.json", facts | plan.as_json())
    if config.stop_after_steps and config.stop_after_steps <= run.step < sampler.steps and not run.ended_early:
        say(f"This run is at step {run.step} already. Remove or raise --stop_after_steps to go on.")
        return None

    # Before any save, since the disk may be full.
    ranks.on_main(lambda: prune(folder.path, config.keep_checkpoints, run.notes.get("best_step")))
    stall.watch(folder.path)
    say(f"Going on from {newest}" if newest else f"Starting in {folder.path}")
    if "wandb" in config.report_to.split(","):
        ranks.on_main(lambda: run.metrics.report_to_wandb(run.record["id"], run.record["settings"]))
    if "tensorboard" in config.report_to.split(","):
        ranks.on_main(lambda: run.metrics.report_to_tensorboard(config.run_name or folder.path.resolve().name))
    return run


def _refuse_flags_of_evaluation(config: Flags) -> None:
    """Call it in a run without held-out rows. One that has begun with a flag that does nothing may go on."""
    fix = "needs held-out rows. Give --eval_data, or an --eval_fraction above 0 and no --eval_strategy no."
    if config.eval_samples:
        raise UserError(f"--eval_samples {fix}")
    if config.passed_on.get("load_best_model_at_end"):
        if not config.found.record:
            raise UserError(f"--load_best_model_at_end {fix}")
        warn(f"--load_best_model_at_end {fix}")
    if config.eval_steps and "eval_steps" in config.given:
        warn(f"--eval_steps {fix}")


def _report(config: Flags, data: Data, sampler: BatchSampler, plan: ModelPlan) -> dict[str, Any]:
    """Prints the run's size, and returns the content of plan.json."""
    facts = {
        "rows": len(data.train),
        "held_out_rows": len(data.held_out),
        "dropped": dict(data.tally.dropped),
        "notes": dict(data.tally.notes),
        "tokens": data.sizes.tokens,
        "trained_tokens": data.sizes.trained_tokens,
        "steps": sampler.steps if len(data.train) else 0,
        "global_batch_size": sampler.global_batch_size,
        "micro_batch_size": sampler.micro_batch_size,
        "micro_batch_tokens": sampler.micro_batch_tokens,
        **plan.as_json(),
    }
    sizes = "{rows:,} rows to train on ({tokens:,} tokens, {trained_tokens:,} trained), {held_out_rows:,} held out"
    say(f"{sizes.format(**facts)}: {facts['steps']:,} steps of {sampler.global_batch_size} rows.")
    dtype = str(config.compute_dtype).removeprefix("torch.")
    say(f"{plan.summary()}; {dtype} on {'cuda' if config.plans_for_gpu else 'cpu'}.")
    return facts


def _dry_run(
    folder: "RunFolder", data: Data, plan: ModelPlan, tokenizer: PreTrainedTokenizerFast, facts: dict[str, Any]
) -> None:
    if len(data.train):
        show_rows(data.train, tokenizer)
        show_lengths(data.sizes)
    plan.show()
    path = folder.path / "dry_run" if folder.record else folder.path  # a real run keeps its own plan
    path.mkdir(parents=True, exist_ok=True)
    write_json(path / "plan.json", facts)
    write_preview(path / "preview.jsonl", data.train)
    say(f"Wrote plan.json and preview.jsonl in {path}. Remove --dry_run to train.")
    if lessons := wrong_lessons(data):
        warn(" ".join(lessons))


def wrong_lessons(data: Data) -> list[str]:
    """Says what would have the run teach something else than its data shows, and names the fix."""
    tally, lessons = data.tally, []
    if 2 * tally.calls["dropped"] > tally.calls["rows"]:
        lessons.append(
            f"The template drops the tool calls of {tally.calls['dropped']:,} of the {tally.calls['rows']:,} rows that "
            "have some, so the model would not learn to call tools. Give --chat_template chatml_tools."
        )
    cut = sorted(tally.answer_ends.elements())
    if cut and 4 * len(cut) >= tally.rows_with_answers:
        length = cut[max(0, len(cut) - 1 - tally.rows_with_answers // 100)]
        lessons.append(
            f"--max_length cuts the answers of {len(cut):,} of {tally.rows_with_answers:,} rows, so the model would "
            f"not learn to finish them. --max_length {length} keeps 99%."
        )
    return lessons
