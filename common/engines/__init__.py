"""What DeepSpeed and Trainer need, and every use of their private parts.

Trainer is slow to import, so its recipe imports `trainer` and `trainer_flags` by name.
"""

from common.engines.ds_config import DeepSpeedSetup, read_ds_file
from common.engines.step import guard_optimizer_step, step_was_skipped
from common.engines.zero import engine_state

__all__ = ["DeepSpeedSetup", "engine_state", "guard_optimizer_step", "read_ds_file", "step_was_skipped"]
