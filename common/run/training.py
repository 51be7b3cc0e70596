"""During training: which step a run is at, and when it evaluates, saves and stops. The loop is the recipe's."""

import math
import re
import resource
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import set_seed

from common import fallbacks, heap, ranks, released, stall, stop
from common.checkpoint.resume import Checkpoint, State, prune, rewind_advice, save_checkpoint
from common.checkpoint.run_state import RunState
from common.console import Progress
from common.data.batches import Batch, BatchSampler, sum_metrics
from common.data.prepare import Data
from common.data.rows import Row, Rows, trained_tokens
from common.data.tokenizer import stop_tokens
from common.errors import UserError
from common.run.evaluate import held_out_metrics
from common.run.finish import finish_run
from common.run.freezing import Freezing
from common.run.metrics import Metrics

if TYPE_CHECKING:
    from common.run.folder import RunFolder

SECONDS_BETWEEN_SAVES = 30 * 60
MAX_SKIPPED_IN_A_ROW = 30
PROMPTS_AT_A_TIME = 8  # on each rank


def _peak_bytes() -> int:
    """Returns the most memory that this rank has held: on its GPU, or else on the host."""
    if ranks.on_gpu():
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Model(Protocol):
    """What a run asks of its model. fast_lm's `FastLM` is one, and so is `StockLM`."""

    def fit(
        self, folder: "RunFolder", data: Data, engine: Any, build: Callable[[Any], tuple[Any, Any]]
    ) -> tuple["Model", BatchSampler, Any]:
        """Returns the model to train, the run's steps and its `ModelPlan`. `build` returns the model and the engine
        that other flags would give."""

    def before_training(self, run: "TrainingRun") -> None: ...

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: "TrainingRun", as_adapter: bool) -> None: ...


class TrainingRun:
    """A run that is open for training, as `RunFolder.start` returns it. Every rank has one, and all agree."""

    data: Data

    def __init__(
        self, folder: "RunFolder", sampler: BatchSampler, checkpoint: Checkpoint | None, evaluates: bool
    ) -> None:
        self.config = folder.config
        self.folder = folder.path
        self.record = folder.record or {}
        self.sampler = sampler
        self.evaluates = evaluates
        self.model: Any = None  # what `build_model` has returned
        self.checkpoint = checkpoint  # the one that this start goes on from
        self.step = checkpoint.step if checkpoint else 0
        self.notes: dict[str, Any] = checkpoint.notes if checkpoint else {}  # a recipe's own state; it is saved too
        self.ended_early: bool = self.notes.get("ended_early", False)  # a recipe sets it to make this step the last
        self.stopping = False  # save now, and leave the run unfinished
        self.state: State | None = None
        self.tokenizer: Any = None
        self.kept: dict[str, dict[str, torch.Tensor]] = {}
        self.scorer: Callable[[list[dict[str, Any]]], float] | None = None  # of --eval_score
        self.planned_bytes = 0  # on each rank
        self.peak_tokens_per_second: float | None = None  # of known GPUs
        self.save_now: Callable[[], None] = lambda: self.save(self.step)  # an engine may have more to attach
        self._saved_step = self.step
        self._fallbacks = 0  # that are recorded
        self._freezing: Freezing | None = None
        self.metrics = Metrics(self.folder, self.step if checkpoint else None)
        self.progress = Progress("training", sampler.steps, "steps", done=self.step)
        self.print_every: int | None = None  # steps between progress lines in a log
        self.after_first_step: Callable[[], None] | None = None  # on rank 0
        self.step_seconds = self.seconds_since_save = 0.0  # by rank 0's clock
        self._stall_seconds = 60 * (self.config.stall_minutes or stall.MINUTES)
        self._step_started: float | None = None
        self._last_save = time.monotonic()

    def restore(self, state: State, scheduler: LRScheduler | None = None) -> None:
        """Names what checkpoints hold, and fills it from the newest one, if there is one. Call it on every rank,
        before the first step. From then on, a signal asks for a save."""
        if hasattr(state, "model"):  # else it is a recipe's own
            if isinstance(self.model, torch.nn.Module):
                self._freezing = Freezing(self.model, state, self.notes)
            state = RunState(state, self.kept, getattr(self.model, "untrained_state", list))
        self.state = state
        if self.checkpoint:
            state.restore(self.checkpoint)
        for title, tensors in self.kept.items():
            self.keep(title, tensors)
        if scheduler:  # replayed, not loaded, so that an extended run follows its new length
            for _ in range(self.step - self.notes.get("skipped_steps", 0)):
                scheduler.step()
        stop.listen()
        stall.allow(self._stall_seconds if self.config.stall_minutes else stall.SETUP_SECONDS)
        self.progress.started = self._last_save = time.monotonic()

    def keep(self, title: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Has checkpoints and the result hold this dict, as it is at the time, and fills it in a resumed run. Returns
        it. A tensor under a weight's name is split over the ranks as in `weights`; any other is the same on all."""
        if not re.fullmatch(r"\w+", title) or any("/" in name for name in tensors):
            raise UserError(f"run.keep cannot store {title!r}. Give it a plain word, and names without a slash.")
        self.kept[title] = tensors
        if self.checkpoint and isinstance(self.state, RunState):
            self.state.restore_kept(self.checkpoint, title)
        return tensors

    def _run_state(self) -> RunState:
        if not isinstance(self.state, RunState):
            raise UserError("The run has no weights yet. Call this after run.restore or zero.attach.")
        return self.state

    def weights(self) -> dict[str, torch.Tensor]:
        """Returns a copy of each trained weight by name, whole and in fp32 under any engine; of experts that are split
        over ranks, this rank's. Call it on every rank."""
        state = self._run_state()
        return {name: state.weight(name).to(ranks.device(), copy=True) for name in state.engine.parameters}

    def set_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """Puts values like those of `weights` into the model and its engine. Call it on every rank."""
        for name, value in weights.items():
            self._run_state().set_weight(name, value)

    def reset_optimizer(self, names: Iterable[str]) -> None:
        """Has the optimiser begin anew with these trained weights, under any engine. Call it on every rank."""
        engine = self._run_state().engine
        for name in names:
            if name not in engine.parameters:
                raise UserError(f"run.reset_optimizer does not know {name}. Give it names that run.weights() has.")
            engine.reset_optimizer(name)

    def steps(self) -> Iterator[int]:
        """Yields the numbers of the steps that are left, from 1. The loop must call `end_step` in each."""
        while self.step < self.sampler.steps and not (self.stopping or self.ended_early):
            self.start_step(self.step + 1)
            yield self.step

    def start_step(self, step: int) -> None:
        """Starts the step's clock and seeds its dropout, so that a checkpoint needs no generator state."""
        if self.state is None or self._step_started is not None:
            missing = "run.restore before the first step" if self.state is None else "run.end_step in every step"
            raise UserError(f"The recipe must call {missing}, or the run could not be saved and resumed.")
        self.metrics.flush()
        stall.beat()
        if self._freezing:
            self._freezing.is_due = True
        if isinstance(self.state, RunState):
            self.state.engine.is_updated = False
        self.step, self._step_started = step, time.monotonic()
        set_seed(zlib.crc32(f"{self.config.seed} {step} {ranks.rank()}".encode()))

    def set_learning_rate(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        """Gives the optimiser this step's rate. A group that was made with another rate than --learning_rate keeps its
        ratio to that."""
        peak = self.config.learning_rate
        for group in optimizer.param_groups:
            group["lr"] = rate * group.setdefault("lr_ratio", group["lr"] / peak if peak else 1)

    def require_finite(self, step: int, **values: torch.Tensor | float) -> None:
        """Stops the run if a value is not finite. Call it before the update, with values that all ranks share."""
        for name, value in values.items():
            if not math.isfinite(value):
                rows = [row.origin for row in self.sampler.rows(step)]
                listed = "\n  ".join(rows[:64]) + (f"\n  and {len(rows) - 64} more" if len(rows) > 64 else "")
                raise UserError(
                    f"The {name.replace('_', ' ')} of step {step} is {float(value)}, so the run stops; no checkpoint "
                    f"holds that step. Lower --learning_rate, use --dtype bf16 or fp32, or check its rows:\n"
                    f"  {listed}\n{rewind_advice(self.folder)}".strip()
                )

    def end_step(
        self,
        batches: list[Batch],
        loss: torch.Tensor | float,
        grad_norm: torch.Tensor | float,
        learning_rate: float,
        skipped: bool = False,
    ) -> None:
        """Ends the step: the ranks agree on the time and on whether to stop, and the step is logged. Call it on every
        rank. `loss` is that of the whole step; `skipped` says that fp16's loss scaling skipped the update."""
        step, notes = self.step, self.notes
        if self._freezing:
            self._freezing.end_step()
        self.require_finite(step, loss=loss)
        notes["skipped_in_a_row"] = notes.get("skipped_in_a_row", 0) + 1 if skipped else 0
        if not skipped or notes["skipped_in_a_row"] > MAX_SKIPPED_IN_A_ROW:
            self.require_finite(step, gradient_norm=math.inf if skipped else grad_norm)

        now = time.monotonic()
        own_tokens = sum(len(batch.input_ids) for batch in batches if batch.loss_weight)
        own_clocks = now - (self._step_started or self._last_save), now - self._last_save
        self._step_started = None
        own = own_tokens, stop.requested(), own_clocks, _peak_bytes(), fallbacks.taken
        counts, requests, clocks, peaks, taken = zip(*ranks.all_gather(own), strict=True)
        tokens = sum(counts)
        if ranks.is_main() and sum(map(len, taken)) > self._fallbacks:
            self._fallbacks = sum(map(len, taken))
            fallbacks.record(list(taken), self.folder)
        self.step_seconds, self.seconds_since_save = clocks[0]
        self._stall_seconds = max(self._stall_seconds, stall.STEPS * self.step_seconds)
        stall.allow(self._stall_seconds)
        self.stopping = (any(requests) or step == self.config.stop_after_steps) and step < self.sampler.steps

        if self.after_first_step and ranks.is_main():
            self.after_first_step()
        self.after_first_step = None

        line = {"loss": float(loss), "grad_norm": None if skipped else float(grad_norm), "lr": learning_rate}
        line |= {"tokens": tokens, "seconds": self.step_seconds, "tokens_per_second": tokens / self.step_seconds}
        line["peak_memory_gb"] = max(peaks) / 2**30
        if self.peak_tokens_per_second:
            line["mfu"] = tokens / self.step_seconds / self.peak_tokens_per_second
        line |= sum_metrics([batch.metrics for batch in batches if batch.loss_weight])
        if self.config.compute_dtype == torch.float16:
            line["skipped_steps"] = notes["skipped_steps"] = notes.get("skipped_steps", 0) + skipped
        self.metrics.log(step, {f"train/{name}": value for name, value in line.items()})
        note = f"loss {float(loss):.4f}, {tokens / self.step_seconds:,.0f} tokens/s"
        self.progress.advance(note=note, always=step == 1 or bool(self.print_every and step % self.print_every == 0))

    def evaluate(
        self, engine: torch.nn.Module, rows: Rows | list[Row], loss_of: Callable[[Batch], torch.Tensor] | None = None
    ) -> dict[str, float]:
        """Logs and returns `held_out_metrics` and `answer_samples` for this step. Call it on every rank."""
        metrics = held_out_metrics(engine, rows, self.sampler.limits, loss_of) | self.answer_samples(engine, rows)
        self.metrics.log(self.step, metrics)
        return metrics

    def evaluate_corpora(
        self,
        engine: torch.nn.Module,
        corpora: dict[str, list[Row]],
        loss_of: Callable[[Batch], torch.Tensor] | None = None,
    ) -> None:
        """As `evaluate`, with each corpus's loss too."""
        found = {name: held_out_metrics(engine, rows, self.sampler.limits, loss_of) for name, rows in corpora.items()}
        tokens = {name: trained_tokens(rows) for name, rows in corpora.items()}
        metrics = {}
        for key in next(iter(found.values())):
            metrics[key] = sum(found[name][key] * tokens[name] for name in corpora) / sum(tokens.values())
        metrics |= {f"eval/loss/{name}": own["eval/loss"] for name, own in found.items()}
        all_rows = [row for rows in corpora.values() for row in rows]
        self.metrics.log(self.step, metrics | self.answer_samples(engine, all_rows))

    def answer_samples(self, engine: torch.nn.Module, rows: Rows | list[Row]) -> dict[str, float]:
        """Answers --eval_samples of the rows into samples.jsonl, and returns their score. Call it on every rank."""
        count = min(self.config.eval_samples, len(rows))
        if not count:
            return {}
        wanted = {index * len(rows) // count for index in range(count)}
        chosen = [row for index, row in enumerate(rows) if index in wanted]
        stops = stop_tokens(self.config.model, self.tokenizer)
        model = self.model or released.load("functions")  # an earlier release's copy gives the run no model
        limits = replace(self.sampler.limits, rows=PROMPTS_AT_A_TIME)
        samples = model.answer_rows(engine, chosen, self.tokenizer, stops, limits)
        metrics = {"eval/exact_match": sum(sample["exact_match"] for sample in samples) / len(samples)}
        if self.scorer:
            metrics["eval/score"] = self.scorer(samples)
        self.metrics.write_samples([{"step": self.step} | sample for sample in samples])
        return metrics

    def is_last(self, step: int) -> bool:
        """Whether the run ends with this step."""
        return step == self.sampler.steps or self.ended_early

    def every(self, step: int, interval: float) -> bool:
        """Whether this step ends an interval of that many steps. An interval below 1 is a share of the run."""
        return step % math.ceil(interval * self.sampler.steps if interval < 1 else interval) == 0

    def evaluation_due(self, step: int) -> bool:
        """Whether to evaluate now: before training (step 0), at --eval_steps or each epoch, and at the end."""
        if step == 0:
            return self.evaluates and self.checkpoint is None
        interval = self.config.eval_steps or self.sampler.steps_per_epoch
        return self.evaluates and (self.is_last(step) or self.every(step, interval))

    def save_due(self, step: int) -> bool:
        """Whether to save now: at --save_steps or every 30 minutes, on a stop request, and at the end."""
        if step == 0:
            return False
        interval = self.config.save_steps
        on_time = self.every(step, interval) if interval else self.seconds_since_save >= SECONDS_BETWEEN_SAVES
        return on_time or self.stopping or self.is_last(step)

    def save(self, step: int, attachments: dict[str, str] | None = None) -> None:
        """Writes checkpoint-N, with any text files in `attachments`. Call it on every rank. Old checkpoints are
        pruned, except that of `notes["best_step"]`."""
        assert self.state, "run.restore names what is saved"
        self.metrics.sync()
        self.notes["ended_early"] = self.ended_early
        if self.config.found.inputs:
            self.notes["inputs"] = self.config.found.inputs
        if self._freezing:
            self._freezing.note()
        heap.trim()  # else the copies that saving makes come on top of the step's holes
        save_checkpoint(self.folder / f"checkpoint-{step}", step, self.state, self.notes, attachments or {})
        ranks.on_main(lambda: prune(self.folder, self.config.keep_checkpoints, self.notes.get("best_step")))
        self._last_save, self._saved_step = time.monotonic(), step

    def save_last_whole_step(self) -> bool:
        """After a failure in a step, saves the one before it. Returns whether that is safe: the update has not begun,
        and no other rank waits in the middle of the step."""
        is_intact = isinstance(self.state, RunState) and self._step_started and not self.state.engine.is_updated
        if not is_intact or ranks.world_size() > 1 or self.step - 1 <= self._saved_step:
            return False
        if self._freezing:
            self._freezing.end_step()
        self.step -= 1
        self.metrics.line = {}
        self.save_now()
        return True

    def finish(self, as_adapter: bool = False, then: str = "") -> None:
        """Writes `final/` as an adapter or as a whole model, unless the run was stopped. Call it on every rank. `then`
        is the command to suggest next."""

        def write_result(folder: Path, checkpoint: Checkpoint) -> None:
            self.model.write_result(folder, checkpoint, self, as_adapter)

        finish_run(self, write_result, self.notes.get("best_step"), then)
