"""A run's bookkeeping: where it stands, when to evaluate, save and stop, and what to write down.

The loop itself is the recipe's:

    run = Run(config, __file__, rows_per_rank)
    schedule = run.schedule(data, micro_batch_size)
    if not run.begin(data, plan, tokenizer): return     # a dry run, or a finished one
    run.attach(state)                                    # restores the newest checkpoint
    for step in run.steps():
        ...
        run.log_step(step, batches, loss, grad_norm, learning_rate)
        if run.evaluation_due(step): run.log(step, {...})
        if run.save_due(step): run.save(step)
    run.finish(write_result)
"""

import math
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from common import heap, ranks, run_folder, stop
from common.checkpoint.hub import model_fingerprint
from common.checkpoint.resume import Checkpoint, State, checkpoint_folders, newest_whole, prune, save_checkpoint
from common.console import Progress, gib, say
from common.data.batches import Batch, Schedule
from common.data.prepare import Data
from common.data.preview import show_lengths, show_rows, write_preview
from common.errors import UserError
from common.files import publish, set_aside, stage, write_file, write_json
from common.flags import Flags
from common.metrics import Metrics, plot_curves, read_metrics
from common.plan import Plan, planned_ranks

SECONDS_BETWEEN_SAVES = 30 * 60
MAX_SKIPPED_IN_A_ROW = 30


class Run:
    def __init__(self, config: Flags, recipe: str, rows_per_rank: int) -> None:
        self.config, self.recipe, self.rows_per_rank = config, Path(recipe), rows_per_rank
        default = run_folder.default_folder(config, self.recipe, None if config.global_batch_size else rows_per_rank)
        self.folder = Path(config.output_dir).expanduser() if config.output_dir else default
        self.record = run_folder.read_record(self.folder)
        self.checkpoint: Checkpoint | None = None
        self.metrics: Metrics | None = None
        self.step = 0
        self.notes: dict[str, Any] = {}  # saved with each checkpoint: the place for a recipe's own state
        self.stopping = False  # save now and leave the run unfinished
        self.ended_early = False  # set by the recipe: this step is the last
        self.seconds_since_save = 0.0
        self.print_every: int | None = None
        self.progress: Progress | None = None
        self._line: dict[str, Any] = {}

    # ---- before training

    def schedule(self, data: Data, micro_batch_size: int) -> Schedule:
        config = self.config
        size = config.global_batch_size or self.rows_per_rank * planned_ranks(config)
        if self.record and not config.global_batch_size and not config.dry_run:
            if size != (before := self.record["identity"]["global_batch_size"]):
                say(f"Keeping this run's global batch of {before} rows; a new run would have {size}.")
                size = before
        if micro_batch_size > (rows := math.ceil(size / planned_ranks(config))):
            if "micro_batch_size" in config.given:
                say(f"A step has {rows} rows for each rank, which caps --micro_batch_size. See --global_batch_size.")
            micro_batch_size = rows
        self._schedule = Schedule(data.train, config.seed, size, micro_batch_size, config.num_epochs, config.max_steps)
        return self._schedule

    def begin(self, data: Data, plan: Plan, tokenizer: Any, identity: dict[str, Any] | None = None) -> bool:
        """Reports the plan and claims the run folder. False if there is nothing to train.
        `identity` adds to what must stay the same for a run to go on."""
        config, schedule = self.config, self._schedule
        self.evaluates = bool(len(data.held_out))
        facts = {
            "rows": len(data.train), "held_out_rows": len(data.held_out), "dropped": dict(data.tally.dropped),
            "notes": dict(data.tally.notes), "tokens": data.sizes.tokens, "trained_tokens": data.sizes.trained_tokens,
            "steps": schedule.steps if len(data.train) else 0, "global_batch_size": schedule.global_batch_size,
            "micro_batch_size": schedule.micro_batch_size, **plan.as_json(),
        }  # fmt: skip
        say(
            "{rows:,} rows to train on ({tokens:,} tokens, {trained_tokens:,} trained), {held_out_rows:,} held out: "
            "{steps:,} steps of {global_batch_size} rows.\n"
            "{trainable_parameters:,} trained parameters beside {parameters:,}; ".format(**facts)
            + f"base weights of {gib(plan.base_weight_bytes)} on each rank; "
            + f"{str(config.compute_dtype).removeprefix('torch.')} on {'cuda' if config.plans_for_gpu else 'cpu'}."
        )
        if config.dry_run:
            ranks.on_main(lambda: self._dry_run(data, plan, tokenizer, facts))
            return False
        resolved = {
            "model (fingerprint)": ranks.on_main(lambda: model_fingerprint(config.model)),
            "data, tokenizer and template (fingerprint)": data.fingerprint,
            "global_batch_size": schedule.global_batch_size,
            "dtype": str(config.compute_dtype),
            **(identity or {}),
        }
        finished, newest = ranks.on_main(
            lambda: self._claim(run_folder.identity_of(config, resolved), facts, bool(data.tally.stop_tokens))
        )
        if finished:
            say(
                f"This run is finished; its result is in {self.folder / 'final'}. To train further, raise "
                f"--num_epochs or --max_steps and give --output_dir {self.folder}."
            )
            return False
        ranks.require_shared(self.folder, "--output_dir")
        plan.warn_if_short(self.folder, config.cache)
        if newest:
            self.checkpoint = Checkpoint(newest)
            self.step, self.notes = self.checkpoint.step, self.checkpoint.notes
            self.ended_early = self.notes.get("ended_early", False)
        if config.stop_after_steps and config.stop_after_steps <= self.step < schedule.steps and not self.ended_early:
            say(f"This run is at step {self.step} already. Remove or raise --stop_after_steps to go on.")
            return False
        say(f"Going on from {newest}" if newest else f"Starting in {self.folder}")
        ranks.on_main(self._open_metrics)
        return True

    def _dry_run(self, data: Data, plan: Plan, tokenizer: Any, facts: dict[str, Any]) -> None:
        if len(data.train):
            show_rows(data.train, tokenizer)
            show_lengths(data.sizes)
        plan.show()
        folder = self.folder / "dry_run" if self.record else self.folder  # a real run keeps its own plan
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "plan.json", facts)
        write_preview(folder / "preview.jsonl", data.train)
        say(f"Wrote plan.json and preview.jsonl in {folder}. Remove --dry_run to train.")

    def _claim(self, identity: dict[str, Any], facts: dict[str, Any], chats: bool) -> tuple[bool, Path | None]:
        self._lock = run_folder.lock(self.folder)
        before, steps = run_folder.read_record(self.folder), self._schedule.steps
        completed = self.folder / "completed"
        # Until there is a checkpoint nothing can be lost, so a failed start may be repeated with other settings.
        if before and (checkpoint_folders(self.folder) or completed.exists()):
            run_folder.refuse_differences(self.folder, before["identity"], identity, self.config)
            run_folder.warn_if_edited(self.folder, self.recipe)
            if steps < before["steps"]:
                raise UserError(
                    f"{self.folder} holds a run of {before['steps']} steps, which cannot be shortened to "
                    f"{steps}. Use --stop_after_steps to stop it sooner."
                )
            if steps == before["steps"] and completed.exists() and (self.folder / "final").exists():
                return True, None
        newest = newest_whole(self.folder)
        if completed.exists() and not newest:
            raise UserError(
                f"{self.folder} is finished and has no checkpoint to go on from. Choose another --output_dir."
            )
        if before and newest and steps > before["steps"]:
            if Checkpoint(newest).notes.get("ended_early"):
                raise UserError(
                    f"{self.folder} ended early at {newest.name}, so a longer schedule would add no step. "
                    "Start a new run in another --output_dir, with a later limit or from this one's result."
                )
            say(f"Extending the run from {before['steps']} to {steps} steps; the learning rate follows the new length.")
        completed.unlink(missing_ok=True)
        if before and steps > before["steps"] and (self.folder / "final").exists():
            say(f"The earlier result is now {set_aside(self.folder / 'final', 'final-' + str(before['steps']))}")
        self.record = run_folder.write_record(
            self.folder,
            self.config,
            self.recipe,
            before,
            {"steps": steps, "identity": identity, "trained_on_chats": chats},
        )
        write_json(self.folder / "plan.json", facts)
        return False, newest

    def _open_metrics(self) -> None:
        assert self.record
        self.metrics = Metrics(self.folder, self.step if self.checkpoint else None)
        if "wandb" in self.config.report_to.split(","):
            self.metrics.report_to_wandb(self.record["id"], self.record["settings"])

    def attach(self, state: State, scheduler: Any = None) -> None:
        """Names what checkpoints hold, and restores it from the newest one."""
        self.state = state
        if self.checkpoint:
            state.restore(self.checkpoint)
        for _ in range(self.step - self.notes.get("skipped_steps", 0) if scheduler else 0):
            scheduler.step()  # replayed, not loaded, so that an extended run follows its new length
        stop.listen()
        self.progress = Progress("training", self._schedule.steps, "steps", done=self.step)
        self._last_save = time.monotonic()

    # ---- in the loop

    def steps(self) -> Iterator[int]:
        while self.step < self._schedule.steps and not (self.stopping or self.ended_early):
            self.start_step(self.step + 1)
            yield self.step

    def start_step(self, step: int) -> None:
        self._flush()
        self.step, self._step_started = step, time.monotonic()
        # Dropout depends on nothing but this, so a checkpoint needs no generator state.
        set_seed(zlib.crc32(f"{self.config.seed} {step} {ranks.rank()}".encode()))

    def require_finite(self, step: int, **values: torch.Tensor | float) -> None:
        """Call it with values that are the same on all ranks, before the optimiser's step."""
        for name, value in values.items():
            if not math.isfinite(value):
                rows = [row.origin for row in self._schedule.rows(step)]
                listed = "\n  ".join(rows[:64]) + (f"\n  and {len(rows) - 64} more" if len(rows) > 64 else "")
                raise UserError(
                    f"The {name.replace('_', ' ')} of step {step} is {float(value)}, so the run stops; no "
                    "checkpoint holds that step. "
                    f"Lower --learning_rate, use --dtype bf16 or fp32, or check the step's rows:\n  {listed}"
                )

    def log_step(
        self, step: int, batches: list[Batch], loss: torch.Tensor | float, grad_norm: torch.Tensor | float,
        learning_rate: float, skipped: bool = False,
    ) -> None:  # fmt: skip
        """`loss` is that of the whole step. `skipped` says that fp16's loss scaling left the weights as they were."""
        self.require_finite(step, loss=loss)
        self.notes["skipped_in_a_row"] = self.notes.get("skipped_in_a_row", 0) + 1 if skipped else 0
        if not skipped or self.notes["skipped_in_a_row"] > MAX_SKIPPED_IN_A_ROW:
            self.require_finite(step, gradient_norm=math.inf if skipped else grad_norm)
        own_tokens = sum(len(batch.input_ids) for batch in batches if batch.weight)
        now = time.monotonic()
        # Every decision that depends on a clock or a signal is taken from these shared values.
        reports = ranks.gather((own_tokens, stop.requested(), now - self._step_started, now - self._last_save))
        tokens, (_, _, self.step_seconds, self.seconds_since_save) = sum(report[0] for report in reports), reports[0]
        asked = any(report[1] for report in reports) or step == self.config.stop_after_steps
        self.stopping = asked and step < self._schedule.steps
        line = {
            "train/loss": float(loss),
            "train/grad_norm": None if skipped else float(grad_norm),
            "train/lr": learning_rate,
        }
        self.log(step, line | {"train/tokens": tokens, "train/seconds": self.step_seconds})
        if self.config.compute_dtype == torch.float16:
            self.notes["skipped_steps"] = self.notes.get("skipped_steps", 0) + skipped
            self.log(step, {"train/skipped_steps": self.notes["skipped_steps"]})
        note = f"loss {float(loss):.4f}, {tokens / self.step_seconds:,.0f} tokens/s"
        assert self.progress
        self.progress.advance(note=note, always=step == 1 or bool(self.print_every and step % self.print_every == 0))

    def log(self, step: int, values: dict[str, Any]) -> None:
        """Adds to the step's one line in `metrics.jsonl`."""
        self._line |= {"step": step, **values}
        if "eval/loss" in values:
            parts = [
                f", {key.removeprefix('eval/loss/')} {value:.4f}"
                for key, value in values.items()
                if key.startswith("eval/loss/")
            ]
            say(f"step {step}: held-out loss {values['eval/loss']:.4f}" + "".join(parts))

    @property
    def line(self) -> dict[str, Any]:
        return self._line

    def _flush(self) -> None:
        if self.metrics and self._line:
            self.metrics.write(self._line)
        self._line = {}

    def is_last(self, step: int) -> bool:
        return step == self._schedule.steps or self.ended_early

    def every(self, step: int, interval: float) -> bool:
        """An interval below 1 is a share of the run."""
        return step % math.ceil(interval * self._schedule.steps if interval < 1 else interval) == 0

    def evaluation_due(self, step: int) -> bool:
        """Before training, at intervals and at the end."""
        if step == 0:
            return self.evaluates and self.checkpoint is None
        return self.evaluates and (
            self.is_last(step) or self.every(step, self.config.eval_steps or self._schedule.steps_per_epoch)
        )

    def save_due(self, step: int) -> bool:
        interval = self.config.save_steps
        on_time = self.every(step, interval) if interval else self.seconds_since_save >= SECONDS_BETWEEN_SAVES
        return on_time or self.stopping or self.is_last(step)

    def save(self, step: int, attachments: dict[str, str] | None = None) -> None:
        """Pruning spares the checkpoint of `notes["best_step"]`."""
        self._flush()
        if self.metrics:
            self.metrics.sync()
        self.notes["ended_early"] = self.ended_early
        heap.trim()  # else the copies that saving makes come on top of the step's holes
        save_checkpoint(self.folder / f"checkpoint-{step}", step, self.state, self.notes, attachments or {})
        ranks.on_main(lambda: prune(self.folder, self.config.keep_checkpoints, self.notes.get("best_step")))
        self._last_save = time.monotonic()

    # ---- after it

    def finish(self, write_result: Callable[[Path, Checkpoint], None], step: int | None = None, then: str = "") -> None:
        """Rank 0 writes `final/` from the checkpoint of `step`, by default the last. `then` is the next command."""
        self._flush()
        if self.progress:
            self.progress.bar.close()
        if self.metrics:
            self.metrics.close()
        if self.stopping and not self.ended_early:
            say(
                f"Stopped and saved after step {self.step}. The same command goes on"
                + (", without --stop_after_steps." if self.config.stop_after_steps else ".")
            )
            return
        ranks.on_main(lambda: self._write_final(write_result, step or self.step))
        say(f"The result is in {self.folder / 'final'}\nNext: {then or f'make chat RUN={self.folder}'}")

    def _write_final(self, write_result: Callable[[Path, Checkpoint], None], step: int) -> None:
        assert self.record
        lines = read_metrics(self.folder)
        held_out = [line["eval/loss"] for line in lines if "eval/loss" in line and line["step"] <= step]
        result = f"{step:,} steps, with no held-out rows."
        if held_out:
            result = f"{step:,} steps took the held-out loss from {held_out[0]:.4f} to {held_out[-1]:.4f}."
        final = self.folder / "final"
        if not final.exists():  # else a kill came between publishing it and the mark below
            staging = stage(final)
            write_result(staging, Checkpoint(self.folder / f"checkpoint-{step}"))
            run_folder.write_model_card(staging, self.record, result)
            publish(final)
        plot_curves({"": lines}, self.folder / "curves.png")
        write_file(self.folder / "completed", f"{step}\n".encode())
        say(f"Done: {result}")
