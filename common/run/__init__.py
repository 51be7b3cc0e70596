"""A run's bookkeeping: its folder and identity, its memory plan, its steps, its metrics and its end."""

from common.run.finish import finish_run
from common.run.folder import RunFolder
from common.run.identity import settings_of
from common.run.metrics import read_metrics
from common.run.optimizers import adamw, learning_rates, require_plain_adamw, warmup_of, with_warmup
from common.run.plan import Plan, Sharding, make_plan, planned_ranks
from common.run.result import locate, open_model
from common.run.start import start_run
from common.run.training import TrainingRun

__all__ = [
    "Plan",
    "RunFolder",
    "Sharding",
    "TrainingRun",
    "adamw",
    "finish_run",
    "learning_rates",
    "locate",
    "make_plan",
    "open_model",
    "planned_ranks",
    "read_metrics",
    "require_plain_adamw",
    "settings_of",
    "start_run",
    "warmup_of",
    "with_warmup",
]
