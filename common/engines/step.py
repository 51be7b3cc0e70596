"""What happens inside a DeepSpeed engine's step: the gradient norm, and steps that are skipped."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def guard_optimizer_step(engine: "DeepSpeedEngine") -> Callable[[], float]:
    """Refuses gradients that go around the engine, and returns `gradient_norm_reader`'s function."""
    if hasattr(engine.module, "require_engine"):
        engine.module.require_engine(engine)
    return gradient_norm_reader(engine)


def gradient_norm_reader(engine: "DeepSpeedEngine") -> Callable[[], float]:
    """Hooks the engine's update, and returns a function that gives the last step's gradient norm before clipping. The
    hook drops gradients that are not finite before they reach the weights. At stage 0 it also clips, since DeepSpeed
    keeps no norm there."""
    clip, latest = engine.gradient_clipping(), [0.0]
    if not engine.zero_optimization():
        engine._config.gradient_clipping = 0.0

    def norm() -> float:
        value = float(engine.optimizer._global_grad_norm) if engine.zero_optimization() else latest[0]
        return math.nan if value < 0 else value  # ZeRO reports a norm that is not finite as -1

    def before_update(optimizer: Any, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if not engine.zero_optimization():
            latest[0] = torch.nn.utils.clip_grad_norm_(weights, clip or math.inf).item()
        if not math.isfinite(norm()):
            for weight in weights:
                weight.grad = None

    inner = engine.optimizer.optimizer if engine.zero_optimization() else engine.optimizer
    inner.register_step_pre_hook(before_update)
    return norm


def step_was_skipped(engine: "DeepSpeedEngine") -> bool:
    """Whether fp16's loss scaling skipped the last step. In any other dtype an overflow is an error."""
    return bool(engine.fp16_enabled() and not engine.was_step_applied())
