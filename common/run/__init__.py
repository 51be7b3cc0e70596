"""A run's bookkeeping: its folder and identity, its memory plan, its steps, its metrics and its end."""

from common.run.finish import finish_run
from common.run.folder import RunFolder
from common.run.identity import settings_of
from common.run.metrics import read_metrics
from common.run.plan import Plan, Sharding, make_plan, planned_ranks
from common.run.start import start_run
from common.run.training import TrainingRun

__all__ = [
    "Plan",
    "RunFolder",
    "Sharding",
    "TrainingRun",
    "finish_run",
    "make_plan",
    "planned_ranks",
    "read_metrics",
    "settings_of",
    "start_run",
]
