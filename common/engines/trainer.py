"""transformers' Trainer with our checkpoints. Every override of its private methods is here."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from common import ranks
from common.checkpoint.state import TorchState
from common.engines.step import guard_optimizer_step, step_was_skipped
from common.engines.zero import engine_state
from common.errors import UserError
from common.run.optimizers import by_rate
from common.run.training import TrainingRun


class CheckpointingTrainer(Trainer):
    """Saves and restores through a run. Trainer's own checkpoints are pickles, bound to one engine and one number of
    ranks."""

    control: Any

    def __init__(self, run: TrainingRun, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.run = run
        self.grad_norm: torch.Tensor | float = math.nan  # of the last step, before clipping
        self.engine_norm: Callable[[], float] | None = None

    @property
    def step_was_skipped(self) -> bool:
        """Whether fp16's loss scaling skipped the last step."""
        if self.is_deepspeed_enabled:
            return step_was_skipped(self.model_wrapped)
        return self.accelerator.optimizer_step_was_skipped

    def report_evaluation(self, found: dict[str, float]) -> dict[str, float]:
        """Shows a run's `eval/` metrics to the callbacks, logs them with what those add, and returns all."""
        metrics = {name.replace("/", "_", 1): value for name, value in found.items()}
        self.log(metrics)
        metrics.pop("epoch", None)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        numbers = {name.removeprefix("eval_"): x for name, x in metrics.items() if not isinstance(x, str | dict | list)}
        self.run.metrics.log(self.run.step, {f"eval/{name}": float(value) for name, value in numbers.items()})
        if self.run.stopping:  # the loss may have diverged
            self.control.should_save = self.control.should_training_stop = True
        if (best := self.args.metric_for_best_model) and best.removeprefix("eval_") not in numbers:
            raise UserError(f"--metric_for_best_model {best} is not measured. Choose from {sorted(numbers)}.")
        return {f"eval_{name}": float(value) for name, value in numbers.items()}

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Gives the weights that train in full beside adapters their own rate."""
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(model)
        if is_new and getattr(self.run.config, "full_learning_rate", None) is not None:
            names = {weight: name for name, weight in self.model.named_parameters()}
            groups, optimizer.param_groups = optimizer.param_groups, []
            for group in groups:
                weights = [(names[weight], weight) for weight in group["params"]]
                optimizer.param_groups += [group | part for part in by_rate(weights, self.run.config)]
        return optimizer

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        self.grad_norm = self.engine_norm() if self.engine_norm else super()._get_grad_norm(model, grad_norm)
        return self.grad_norm

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if self.is_deepspeed_enabled:
            engine = self.model_wrapped
            self.engine_norm = guard_optimizer_step(engine)
            scheduler = engine.lr_scheduler or self.lr_scheduler
            self.run.restore(engine_state(self.model.lm, engine), scheduler, self._state_files)
        else:
            if hasattr(self.model, "require_engine"):
                self.model.require_engine(self.model_wrapped)
            state = TorchState(self.model.lm, self.optimizer.optimizer, self.accelerator.scaler)
            state.is_wrapped = ranks.world_size() > 1
            self.run.restore(state, self.lr_scheduler, self._state_files)
        return prepared

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Takes no step in a run that has had its last, so that only `on_train_end` is left."""
        if self.run.is_last(self.run.step):
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.load_best_model_at_end:
            self.run.notes["best_step"] = self.state.best_global_step
        self.run.ended_early = self.control.should_training_stop and not (
            self.run.stopping or self.run.step == self.args.max_steps
        )
        self.run.save(self.run.step)

    def _state_files(self) -> dict[str, str]:
        exportable = [callback for callback in self.callback_handler.callbacks if isinstance(callback, ExportableState)]
        self.state.stateful_callbacks = {type(callback).__name__: callback.state() for callback in exportable}
        return {"trainer_state.json": json.dumps(dataclasses.asdict(self.state))}

    def _load_from_checkpoint(self, *args: Any) -> None:
        """Does nothing: `run.restore` has filled the weights."""

    def _load_rng_state(self, *args: Any) -> None:
        """Does nothing: `run.start_step` seeds each step."""
