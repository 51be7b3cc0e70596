"""During training: which step a run is at, and when it evaluates, saves and stops. The loop is the recipe's."""

import contextlib
import functools
import gc
import math
import re
import resource
import shutil
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerFast, set_seed

from common import cleanup, ranks, stall, stop
from common.checkpoint.resume import Checkpoint, prune, rewind_advice, save_checkpoint
from common.checkpoint.run_state import RunState
from common.checks import Finding, accepted_names, require_accepted
from common.console import Progress, say, warn
from common.data.batches import Batch, BatchSampler, sum_metrics
from common.data.prepare import Data
from common.data.rows import Row, Rows, trained_tokens
from common.errors import ScoreError, UserError, is_out_of_memory
from common.files import read_json, write_json
from common.flags import RecipeFlags
from common.hints import hint
from common.run.evaluate import held_out_metrics
from common.run.finish import save_later_changes, write_final
from common.run.freezing import Freezing
from common.run.known_rows import HELD_OUT, record_rows
from common.run.metrics import Metrics, record_fallbacks
from common.run.out_of_memory import write_limit
from common.run.report import ModelPlan

SECONDS_BETWEEN_SAVES = 30 * 60
MAX_SKIPPED_IN_A_ROW = 30
EVALUATING = ("evaluate", "evaluate_corpora", "held_out_metrics", "answer_samples")  # ours, and the recipes'


def _peak_bytes() -> int:
    """Returns the most memory that this rank has held: on its GPU, or else on the host."""
    if ranks.on_gpu():
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Model(Protocol):
    """What a run asks of its model."""

    def before_training(self, run: "TrainingRun") -> None:
        """Is called once, when the run is open and no weights are loaded yet."""

    def before_saving(self) -> None:
        """Frees what memory it can."""

    def fallbacks(self) -> list[str]:
        """Describes each slower path that this rank has had to take."""

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: "TrainingRun", as_adapter: bool) -> None:
        """Writes the checkpoint's weights as a result."""


class TrainingRun:
    """A run that is open for training, as `RunFolder.start` returns it. Every rank has one, and all agree."""

    def __init__(
        self,
        config: RecipeFlags,
        folder: Path,
        record: dict[str, Any],
        data: Data,
        tokenizer: PreTrainedTokenizerFast,
        model: Model,
        sampler: BatchSampler,
        plan: ModelPlan,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.config: Any = config  # with the recipe's own flags
        self.folder = folder
        self.record = record
        self.data = data
        self.tokenizer = tokenizer
        self.model: Any = model  # what `build_model` has returned
        self.sampler = sampler
        self.checkpoint = checkpoint  # the one that this start resumes from
        self.evaluates = bool(len(data.held_out))
        self.step = checkpoint.step if checkpoint else 0
        self.stopping = False  # save now, and leave the run unfinished
        self.kept: dict[str, dict[str, torch.Tensor]] = {}
        self.step_seconds = self.seconds_since_save = 0.0  # by rank 0's clock

        # A recipe may set these.
        self.notes: dict[str, Any] = checkpoint.notes if checkpoint else {}  # its own state, which is saved too
        self.ended_early: bool = self.notes.get("ended_early", False)  # makes this step the last
        self.print_every: int | None = None  # steps between progress lines in a log

        self._plan = plan
        self._plan_json = plan.as_json()
        self._state: RunState | None = None
        self._engine_files: Callable[[], dict[str, str]] = dict
        self._spare: Path | None = None  # a hidden checkpoint of this step, in case its evaluation fails
        self._freezing: Freezing | None = None
        self._first_step = self.step + 1
        self._saved_step = self.step
        self._recorded_fallbacks = 0
        self._score_failure: str | None = None
        self._has_failed = False
        self._weight_versions: int | None = None  # when the last step ended
        self._stall_seconds = 60 * (config.stall_minutes or stall.MINUTES)
        self._step_started: float | None = None
        self._last_save = time.monotonic()

        self._refuse_divergence()
        ranks.on_main(self._prune)  # before any save, since the disk may be full
        ranks.on_main(lambda: record_rows(folder, data, config))
        self._watchdog = stall.Watchdog(folder)
        self.progress = Progress("training", sampler.steps, "steps", done=self.step)
        self.metrics = Metrics(folder, self.step if checkpoint else None, self._watch_loss)
        if "wandb" in config.report_to.split(","):
            ranks.on_main(lambda: self.metrics.report_to_wandb(record["id"], record["settings"]))
        if "tensorboard" in config.report_to.split(","):
            ranks.on_main(lambda: self.metrics.report_to_tensorboard(config.run_name or folder.resolve().name))
        cleanup.at_error(self._handle_error)

    def restore(
        self, state: Any, scheduler: LRScheduler | None = None, engine_files: Callable[[], dict[str, str]] = dict
    ) -> None:
        """Takes the `TorchState` or `ZeroState` that checkpoints hold, and fills it from the newest one, if there is
        one. Call it on every rank, before the first step. From then on, a signal asks for a save.

        `engine_files` returns text files that the engine needs in each checkpoint."""
        if isinstance(self.model, torch.nn.Module):
            self._freezing = Freezing(self.model, state, self.notes)
            self.model.register_forward_pre_hook(self._watchdog.beat)  # one step on long rows can take hours
        self._state = RunState(state, self.kept, getattr(self.model, "untrained_state", list))
        self._engine_files = engine_files
        if self.checkpoint:
            self._state.restore(self.checkpoint)
        for title, tensors in self.kept.items():
            self.keep(title, tensors)
        if scheduler:  # replayed, not loaded, so that an extended run follows its new length
            for _ in range(self.step - self.notes.get("skipped_steps", 0)):
                scheduler.step()
        stop.listen()
        self._watchdog.allow(self._stall_seconds if self.config.stall_minutes else stall.SETUP_SECONDS)
        self.progress.started = self._last_save = time.monotonic()

    @property
    def state(self) -> RunState:
        if self._state is None:
            raise UserError("The run has no weights yet. The recipe must call run.restore or zero.attach before this.")
        return self._state

    def keep(self, title: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Has checkpoints and the result hold this dict, as it is at the time, and fills it in a resumed run. Returns
        it. A tensor under a weight's name is split over the ranks as in `weights`; any other is the same on all."""
        if not re.fullmatch(r"\w+", title) or any("/" in name for name in tensors):
            raise UserError(f"run.keep cannot store {title!r}. Give it a plain word, and names without a slash.")
        self.kept[title] = tensors
        if self.checkpoint and self._state:
            self._state.restore_kept(self.checkpoint, title)
        return tensors

    def weights(self) -> dict[str, torch.Tensor]:
        """Returns a copy of each trained weight by name, unsharded and in fp32 under any engine; of experts that are
        split over ranks, this rank's. Call it on every rank."""
        state = self.state
        return {name: state.weight(name).to(ranks.device(), copy=True) for name in state.engine.parameters}

    def set_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """Puts values like those of `weights` into the model and its engine. Call it on every rank."""
        for name, value in weights.items():
            self.state.set_weight(name, value)
        self._weight_versions = None

    def reset_optimizer(self, names: Iterable[str]) -> None:
        """Has the optimiser begin anew with these trained weights, under any engine. Call it on every rank."""
        engine = self.state.engine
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
        if self._state is None or self._step_started is not None:
            missing = "run.restore before the first step" if self._state is None else "run.end_step in every step"
            raise UserError(f"The recipe must call {missing}, or the run could not be saved and resumed.")
        self.metrics.flush()
        self._drop_spare()
        self._watchdog.beat()
        if self._freezing:
            self._freezing.is_due = True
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
        local_tokens = sum(len(batch.input_ids) for batch in batches if batch.loss_weight)
        local_clocks = now - (self._step_started or self._last_save), now - self._last_save
        self._step_started = None
        self._weight_versions = self._count_weight_writes()
        local = local_tokens, stop.requested(), local_clocks, _peak_bytes(), self.model.fallbacks()
        counts, requests, clocks, peaks, fallbacks = zip(*ranks.all_gather(local), strict=True)
        tokens = sum(counts)
        self.step_seconds, self.seconds_since_save = clocks[0]
        self._stall_seconds = max(self._stall_seconds, stall.STEPS * self.step_seconds)
        self._watchdog.allow(self._stall_seconds)
        self.stopping = (
            any(requests) or step >= (self.config.stop_after_steps or math.inf)
        ) and step < self.sampler.steps

        if ranks.is_main() and sum(map(len, fallbacks)) > self._recorded_fallbacks:
            self._recorded_fallbacks = sum(map(len, fallbacks))
            record_fallbacks(list(fallbacks), self.folder)
        if ranks.is_main() and step == self._first_step:  # the check in the first pass may have changed the batching
            write_json(self.folder / "plan.json", read_json(self.folder / "plan.json") | self._plan.as_json())

        line = {"loss": float(loss), "grad_norm": None if skipped else float(grad_norm), "lr": learning_rate}
        line |= {"tokens": tokens, "seconds": self.step_seconds, "tokens_per_second": tokens / self.step_seconds}
        line["peak_memory_gb"] = max(peaks) / 2**30
        if peak_rate := self._plan_json.get("peak_tokens_per_second"):
            line["mfu"] = tokens / self.step_seconds / peak_rate
        line |= sum_metrics([batch.metrics for batch in batches if batch.loss_weight])
        if self.config.compute_dtype == torch.float16:
            line["skipped_steps"] = notes["skipped_steps"] = notes.get("skipped_steps", 0) + skipped
        self.metrics.log(step, {f"train/{name}": value for name, value in line.items()})
        note = f"loss {float(loss):.4f}, {tokens / self.step_seconds:,.0f} tokens/s"
        if "train/reward" in self.metrics.line:
            note = f"reward {self.metrics.line['train/reward']:.3f}, {note}"
        self.progress.advance(note=note, always=step == 1 or bool(self.print_every and step % self.print_every == 0))

    def evaluate(
        self, engine: torch.nn.Module, rows: Rows | list[Row], loss_of: Callable[[Batch], torch.Tensor] | None = None
    ) -> dict[str, float]:
        """Logs and returns `held_out_metrics` and `answer_samples` for this step. Call it on every rank."""
        self._before_evaluating(loss_of)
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
        self._before_evaluating(loss_of)
        found = {name: held_out_metrics(engine, rows, self.sampler.limits, loss_of) for name, rows in corpora.items()}
        tokens = {name: trained_tokens(rows) for name, rows in corpora.items()}
        metrics = {}
        for key in next(iter(found.values())):
            metrics[key] = sum(found[name][key] * tokens[name] for name in corpora) / sum(tokens.values())
        metrics |= {f"eval/loss/{name}": corpus["eval/loss"] for name, corpus in found.items()}
        all_rows = [row for rows in corpora.values() for row in rows]
        self.metrics.log(self.step, metrics | self.answer_samples(engine, all_rows))

    def _before_evaluating(self, loss_of: object) -> None:
        self._save_spare()
        if loss_of and ranks.is_main():  # then an export cannot be judged by cross-entropy
            (self.folder / HELD_OUT).unlink(missing_ok=True)

    def answer_samples(self, engine: torch.nn.Module, rows: Rows | list[Row]) -> dict[str, float]:
        """Answers --eval_samples of the rows into samples.jsonl, and returns their score. Call it on every rank."""
        count = min(self.config.eval_samples, len(rows))
        if not count:
            return {}
        wanted = {index * len(rows) // count for index in range(count)}
        chosen = [row for index, row in enumerate(rows) if index in wanted]
        failure = None
        try:
            samples, metrics = self.model.answer_samples(engine, chosen, self)
        except ScoreError as error:  # it comes after the last collective, so the ranks are still in step
            failure = str(error)
        if failure := next(filter(None, ranks.all_gather(failure)), None):
            if self.step == self._saved_step:
                raise UserError(failure)
            self._score_failure, self.stopping = failure, True
            return {}
        self.metrics.write_samples([{"step": self.step} | sample for sample in samples])
        return metrics

    def _watch_loss(self, loss: float) -> None:
        """Has the run save and stop if its held-out loss has clearly diverged, unless it keeps its best step."""
        if self.step == 0:
            self.notes["first_eval_loss"] = loss
        first = self.notes.get("first_eval_loss")
        self.notes.pop("diverged", None)
        if first is None or self.notes.get("best_step") or "diverged" in accepted_names(self.config.accept):
            return
        if not loss <= first + max(1, abs(first) / 2):  # or is NaN
            self.notes["diverged"] = f"The held-out loss has risen from {first:.4f} to {loss:.4f} at step {self.step}"
            self.stopping = True

    def _refuse_divergence(self) -> None:
        if cause := self.notes.get("diverged"):
            message = (
                f"{cause}, so the run has stopped; that step is saved. Lower --learning_rate or --num_epochs. "
                f"{rewind_advice(self.folder, before=self.step)}"
            )
            require_accepted([Finding("diverged", message.strip())], self.config.accept)

    def is_last(self, step: int) -> bool:
        """Whether the run ends with this step."""
        return step == self.sampler.steps or self.ended_early

    def every(self, step: int, interval: float) -> bool:
        """Whether this step ends an interval of that many steps. An interval below 1 is a share of the run."""
        return step % math.ceil(interval * self.sampler.steps if interval < 1 else interval) == 0

    def evaluation_due(self, step: int) -> bool:
        """Whether to evaluate now: before training (step 0), at --eval_steps or each epoch, and at the end. Call it on
        every rank."""
        if step == 0:
            return self.evaluates and self.checkpoint is None
        interval = self.config.eval_steps or self.sampler.steps_per_epoch
        is_due = self.evaluates and (self.is_last(step) or self.every(step, interval))
        if is_due:
            self._save_spare()
        return is_due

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
        self.metrics.sync()
        self._drop_spare()
        self._write_checkpoint(self.folder / f"checkpoint-{step}", step, self._model_files() | (attachments or {}))
        ranks.on_main(self._prune)
        self._last_save, self._saved_step = time.monotonic(), step

    def _model_files(self) -> dict[str, str]:
        """Returns what the model records about itself. That runs the model, and must never cost the save."""
        if self._has_failed or not hasattr(self.model, "checkpoint_files"):
            return {}
        try:
            return self.model.checkpoint_files()
        except Exception as error:  # the recipe's hooks run too
            warn(f"`eval` will not be able to verify step {self.step}: the model fails on fixed tokens ({error!r}).")
            return {}

    def _write_checkpoint(self, folder: Path, step: int, attachments: dict[str, str]) -> None:
        self.notes["ended_early"] = self.ended_early
        if self._freezing:
            self._freezing.note()
        self.model.before_saving()
        save_checkpoint(folder, step, self.state, self.notes, self._engine_files() | attachments)

    def _save_spare(self) -> None:
        """Saves this step before it is evaluated. Several ranks cannot do that after a failure, since the others may
        wait inside the evaluation."""
        if ranks.world_size() == 1 or self._spare or self.step <= self._saved_step:
            return
        if all(ranks.all_gather(self._has_trained_weights())):
            if self.metrics.line:
                self.metrics.store(self.metrics.line)
            spare = self.folder / f".partial-checkpoint-{self.step}-spare"
            self._write_checkpoint(spare, self.step, {})
            self._spare = spare

    def _drop_spare(self) -> None:
        if self._spare:
            ranks.barrier()  # another rank may still fail
            ranks.on_main(functools.partial(shutil.rmtree, self._spare))
            self._spare = None

    def _prune(self) -> None:
        prune(self.folder, self.config.keep_checkpoints, self.notes.get("best_step"))

    def _count_weight_writes(self) -> int:
        return sum(weight._version for weight in self.state.engine.parameters.values())

    def _has_trained_weights(self) -> bool:
        """Whether the weights are as the last step left them. A recipe may put others in place to evaluate them."""
        return self._step_started is None and self._weight_versions == self._count_weight_writes()

    def _handle_error(self, error: Exception) -> None:
        """Keeps a finished step whose evaluation has failed. Only the rank that has failed calls it."""
        self._has_failed = True
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if self.step > self._saved_step and not functions.isdisjoint(EVALUATING):
            if self._spare:
                with contextlib.suppress(FileNotFoundError):  # another rank has failed first
                    self._spare.rename(self.folder / f"checkpoint-{self.step}")
                self._saved_step = self.step
            elif ranks.world_size() == 1 and self._has_trained_weights():
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                self.save(self.step)
            if self._saved_step == self.step:
                message = f"The evaluation failed. Step {self.step} is saved, and the same command resumes from it."
                print(message, file=sys.stderr, flush=True)
        if isinstance(error, ScoreError) and self._save_last_complete_step(on_all_ranks=True):
            raise UserError(f"{error}\nStep {self.step} is saved, and the same command resumes from it.") from None
        self._handle_out_of_memory(error)

    def _handle_out_of_memory(self, error: Exception) -> None:
        """Saves what it safely can, and has the next start ask for less. Only the rank that has failed calls it."""
        if isinstance(error, UserError) or not is_out_of_memory(error):
            return
        cause = (str(error).splitlines() or [type(error).__name__])[0][:160]
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        gc.collect()
        planned_bytes = self._plan_json.get("peak_bytes_per_rank", 0)
        step = max(self.step, 1)
        tokens, remedy = write_limit(self.folder, self.config, self.sampler, step, planned_bytes, self.data.new_tokens)
        place = f"on rank {ranks.rank()} at step {self.step}, with micro-batches of up to {tokens:,} tokens"
        saved = "its last checkpoint"
        with contextlib.suppress(Exception):  # it may be just as short of memory now
            if self._save_last_complete_step():
                saved = f"step {self.step}, which is saved"
        raise UserError(
            f"Out of memory {place} ({cause}). The same command resumes from {saved}, with {remedy}."
        ) from None

    def _save_last_complete_step(self, on_all_ranks: bool = False) -> bool:
        """After a failure in a step, saves the one before it. Returns whether that is safe: the update has not begun,
        and no other rank waits in the middle of the step, as none does if it has failed `on_all_ranks`."""
        is_intact = self._step_started and not self.state.engine.is_updated
        others_wait = ranks.world_size() > 1 and not on_all_ranks
        if not is_intact or others_wait or self.step - 1 <= self._saved_step:
            return False
        if self._freezing:
            self._freezing.end_step()
        self.step -= 1
        self.metrics.line = {}
        self.save(self.step)
        return True

    def finish(self, as_adapter: bool = False, then: str = "") -> None:
        """Writes `final/` as an adapter or as a full model, unless the run was stopped. It holds the weights as they
        stand, or those of `notes["best_step"]`. Call it on every rank. `then` is the command to suggest next."""
        if self.stopping and self._saved_step < self.step:  # an edited loop may not have asked `save_due`
            self.save(self.step)
        self._drop_spare()
        self._watchdog.allow(None)
        evaluated_since_save = "eval/loss" in self.metrics.line  # a save empties that line
        self.metrics.close()
        self.progress.bar.close()
        self._refuse_divergence()
        if self._score_failure:
            raise UserError(f"{self._score_failure}\nStep {self.step} is saved, and the same command resumes from it.")
        if self.stopping and not self.ended_early:
            way = (
                "Remove --stop_after_steps, and the"
                if self.step >= (self.config.stop_after_steps or math.inf)
                else "The"
            )
            say(f"Stopped and saved after step {self.step}. {way} same command resumes it.")
            return

        is_changed = save_later_changes(self.folder, self.step, self.state, self.notes, self._model_files)
        remark = " The recipe changed the weights after that." if is_changed and not evaluated_since_save else ""

        def write(folder: Path, checkpoint: Checkpoint) -> None:
            self.model.write_result(folder, checkpoint, self, as_adapter)

        ranks.on_main(lambda: write_final(self.folder, self.config, self.record, write, self._result_step(), remark))
        say(f"The result is in {self.folder / 'final'}\nNext: {then or hint('chat', self.folder)}")

    def _result_step(self) -> int:
        best = self.notes.get("best_step") or self.step
        if (
            best != self.step
            and not (self.folder / f"checkpoint-{best}").exists()
            and not (self.folder / "final").exists()
        ):
            message = f"The checkpoint of the best step, {best}, is gone. Restore it, or take the last step's weights."
            require_accepted([Finding("lost_best", message)], self.config.accept)
            return self.step
        return best
