"""What DeepSpeed and Trainer need, and every use of their private parts."""

import importlib
from typing import TYPE_CHECKING, Any

from common.engines.ds_config import DeepSpeedSetup, read_ds_file
from common.engines.step import guard_optimizer_step, step_was_skipped
from common.engines.zero import engine_state

if TYPE_CHECKING:
    from common.engines.trainer import CheckpointingTrainer
    from common.engines.trainer_flags import settle_trainer_flags, trainer_engine, training_arguments

__all__ = ["DeepSpeedSetup", "engine_state", "guard_optimizer_step", "read_ds_file", "step_was_skipped"]
__all__ += ["CheckpointingTrainer", "settle_trainer_flags", "trainer_engine", "training_arguments"]


def __getattr__(name: str) -> Any:
    """Imports Trainer's helpers on first use, since Trainer is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "trainer" if name == "CheckpointingTrainer" else "trainer_flags"
    return getattr(importlib.import_module(f"common.engines.{module}"), name)
