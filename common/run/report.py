"""Reports a run's plan before it trains, and writes the files of a dry run."""

from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedTokenizerFast

from common.checks import Finding
from common.console import say, warn
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.data.preview import show_lengths, show_rows, write_preview
from common.errors import UserError
from common.files import write_json
from common.flags import Flags


class ModelPlan(Protocol):
    """What is known of a model before its weights load."""

    def review(self, config: Flags, data: Data, sampler: BatchSampler) -> list[Finding]:
        """Estimates the run's speed, and returns the checks that its rows fail."""

    def layers(self, config: Flags, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any] | None:
        """Returns what the run puts on its base model, for run.json."""

    def as_json(self) -> dict[str, Any]: ...

    def summary(self) -> str: ...

    def show(self) -> None: ...

    def check_room(self, run_folder: Path, cache: Path) -> list[Finding]:
        """Returns the checks that fail for lack of memory or disk."""


def refuse_flags_of_evaluation(config: Flags) -> None:
    """Call it in a run without held-out rows. One that has begun with a flag that does nothing may resume."""
    fix = "needs held-out rows. Give --eval_data, or an --eval_fraction above 0 and no --eval_strategy no."
    if config.eval_samples:
        raise UserError(f"--eval_samples {fix}")
    if config.passed_on.get("load_best_model_at_end"):
        if not config.found.record:
            raise UserError(f"--load_best_model_at_end {fix}")
        warn(f"--load_best_model_at_end {fix}")
    if "eval_steps" in config.given:
        warn(f"--eval_steps {fix}")


def report_plan(config: Flags, data: Data, sampler: BatchSampler, plan: ModelPlan) -> dict[str, Any]:
    """Prints the run's size, and returns the content of plan.json."""
    facts = {
        "rows": len(data.train),
        "held_out_rows": len(data.held_out),
        "dropped": dict(data.stats.dropped),
        "notes": dict(data.stats.notes),
        "tokens": data.sizes.tokens,
        "trained_tokens": data.sizes.trained_tokens,
        "steps": sampler.steps if len(data.train) else 0,
        "global_batch_size": sampler.global_batch_size,
        "micro_batch_size": sampler.micro_batch_size,
        "micro_batch_tokens": sampler.micro_batch_tokens,
        **plan.as_json(),
    }
    sizes = "{rows:,} rows to train on ({tokens:,} tokens, {trained_tokens:,} trained), {held_out_rows:,} held out"
    if len(data.train):
        say(f"{sizes.format(**facts)}: {facts['steps']:,} steps of {sampler.global_batch_size} rows.")
    else:
        say(f"The plan is for steps of {sampler.global_batch_size} rows of {data.max_tokens(1, config):,} tokens.")
    dtype = str(config.compute_dtype).removeprefix("torch.")
    say(f"{plan.summary()}; {dtype} on {'cuda' if config.plans_for_gpu else 'cpu'}.")
    return facts


def show_dry_run(
    path: Path, data: Data, plan: ModelPlan, tokenizer: PreTrainedTokenizerFast, facts: dict[str, Any]
) -> None:
    """Prints the first rows and the memory plan, and writes both into the folder `path`."""
    if len(data.train):
        show_rows(data.train, tokenizer)
        show_lengths(data.sizes)
    plan.show()
    path.mkdir(parents=True, exist_ok=True)
    write_json(path / "plan.json", facts)
    write_preview(path / "preview.jsonl", data.train)
    say(f"Wrote plan.json and preview.jsonl in {path}.")


def warn_of_cut_answers(data: Data) -> None:
    """Warns if a given --max_length cuts many answers."""
    stats = data.stats
    cut = sorted(stats.answer_ends.elements())
    if cut and 4 * len(cut) >= stats.rows_with_answers:
        length = cut[max(0, len(cut) - 1 - stats.rows_with_answers // 100)]
        warn(
            f"--max_length cuts the answers of {len(cut):,} of {stats.rows_with_answers:,} rows, so the model would "
            f"not learn to finish them. --max_length {length} keeps 99%."
        )
