"""A run's bookkeeping: its folder and identity, its steps, its metrics and its end."""

from common.run.choices import is_automatic
from common.run.engine import Engine, Sharding
from common.run.evaluate import evaluation_batches, held_out_metrics
from common.run.folder import RunFolder
from common.run.metrics import read_metrics
from common.run.optimizers import adamw, by_rate, learning_rates, require_plain_adamw, warmup_of, with_warmup
from common.run.plain import PlainLM
from common.run.resolve import starts_from
from common.run.result import locate
from common.run.settings import settings_of
from common.run.stock import StockLM
from common.run.training import TrainingRun

__all__ = ["Engine", "PlainLM", "RunFolder", "Sharding", "StockLM", "TrainingRun", "is_automatic", "starts_from"]
__all__ += ["evaluation_batches", "held_out_metrics", "locate", "read_metrics", "settings_of"]
__all__ += ["adamw", "by_rate", "learning_rates", "require_plain_adamw", "warmup_of", "with_warmup"]
