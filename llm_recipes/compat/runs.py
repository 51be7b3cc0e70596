"""The first release's runs: how their folders were named, their micro-batches, and its class `Run`."""

import sys
from pathlib import Path
from typing import Any

from common.flags import Flags
from common.run.finish import finish_run
from common.run.folder import RunFolder
from common.run.identity import HIDDEN, at_default, named_folder, training_settings
from common.run.start import start_run
from common.run.training import TrainingRun


def find_folder(config: Flags, older: dict[Path, Any], label: str, rows_per_rank: int | None, today: Path) -> Path:
    """Returns the folder of the run that this command began, or else `today`'s. The first release hashed a copy's own
    flags at their defaults too, and a --stop_token as hidden."""
    settings = training_settings(config)
    used = settings.keys() - at_default(config)
    found = {today: 0}  # folder -> how many of these flags its run knew
    for folder, record in older.items():
        first = record.get("first_settings") or record.get("settings", {})
        values = {name: HIDDEN if first[name] == HIDDEN else settings[name] for name in settings if name in first}
        if used <= first.keys() and folder in (today, named_folder(label, values, rows_per_rank)):
            found[folder] = len(values)
    return max(found, key=found.__getitem__)


def micro_batch_size(config: Flags) -> int:
    """Returns qlora_moe's rows in a micro-batch. Dropout's draws follow them, so a run with dropout keeps its 4."""
    return 4 if getattr(config, "lora_dropout", 0) else sys.maxsize


class Run(TrainingRun):
    """The folder, the start, the steps, the metrics and the end in one."""

    def __init__(self, config: Any, recipe: str, rows_per_rank: int) -> None:
        self._folder = folder = RunFolder(config, recipe, rows_per_rank)
        self.config, self.recipe, self.rows_per_rank = config, folder.recipe, rows_per_rank
        self.folder, self.record, self.notes = folder.path, folder.record or {}, dict[str, Any]()
        self.step, self.seconds_since_save, self.stopping, self.ended_early = 0, 0.0, False, False
        self.checkpoint = self.print_every = self.model = None
        self.progress: Any = None
        self.metrics: Any = None
        self._before_begin: dict[str, Any] = {}

    def schedule(self, data: Any, micro_batch_size: int) -> Any:
        self._schedule = self.sampler = self._folder.batch_sampler(data, micro_batch_size)
        return self.sampler

    def begin(self, data: Any, plan: Any, tokenizer: Any, identity: dict[str, Any] | None = None) -> bool:
        self.evaluates = bool(len(data.held_out))
        if started := start_run(self._folder, data, self.sampler, plan, tokenizer, identity):
            kept = {"print_every": self.print_every} | ({} if started.checkpoint else {"notes": self.notes})
            self.__dict__.update(vars(started) | kept)
            self.metrics.line = self._before_begin
        return started is not None

    def attach(self, state: Any, scheduler: Any = None) -> None:
        self.restore(state, scheduler)

    def start_step(self, step: int) -> None:
        self._step_started = None  # a loop could leave `log_step` out
        super().start_step(step)

    def log_step(
        self, step: int, batches: list[Any], loss: Any, grad_norm: Any, learning_rate: float, skipped: bool = False
    ) -> None:
        self.step = step
        self.end_step(batches, loss, grad_norm, learning_rate, skipped)

    def log(self, step: int, values: dict[str, Any]) -> None:
        if self.metrics:
            self.metrics.log(step, values)
        else:
            self._before_begin |= {"step": step, **values}

    @property
    def line(self) -> dict[str, Any]:
        return self.metrics.line

    def finish(self, write_result: Any, step: int | None = None, then: str = "") -> None:  # type: ignore[override]
        finish_run(self, write_result, step, then)
