"""The model that a language-model recipe gives its run."""

from collections.abc import Callable
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from common.checkpoint.resume import Checkpoint
from common.checkpoint.state import expert_ranges
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.flags import Flags
from common.run.start import Sharding
from common.run.training import TrainingRun
from fast_lm.export.result import result_writer
from fast_lm.inference.samples import answer_rows
from fast_lm.model.build import blocks_of
from fast_lm.model.experts import Experts
from fast_lm.model.family import routers
from fast_lm.model.load import load_weights
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.model.untrained import warn_of_untrained_stop
from fast_lm.plan.memory import Plan, make_plan


class FastLM(PackedLM):
    """A `PackedLM` that can be planned, loaded and written out. `lm` is an `empty_model`, which takes no memory until
    `load_weights`. What it trains gets fp32 masters, and the rest the dtype of the flags."""

    def __init__(self, lm: PreTrainedModel, flags: Flags, attention: str | None = None) -> None:
        set_precision(lm, flags.compute_dtype)
        super().__init__(lm, flags.compute_dtype, flags.gradient_checkpointing, attention)
        self.flags = flags
        self.width: int = lm.config.get_text_config().hidden_size
        self.teacher: PackedLM | None = None

    def set_teacher(self, teacher: PackedLM) -> None:
        """Keeps a frozen model as `teacher`, where no engine will take it for a part of this one."""
        vars(self)["teacher"] = teacher

    def load_weights(self, partition: Callable[[nn.Parameter], None] | None = None) -> None:
        """Fills the model. Under ZeRO-3, `partition` takes each parameter as soon as it is whole. Call it on every
        rank."""
        load_weights(self.lm, self.flags, partition)

    def blocks(self) -> nn.ModuleList:
        """Returns the decoder layers."""
        return blocks_of(self.lm)

    def routers(self) -> list[nn.Module]:
        """Returns the modules that score the experts."""
        return list(routers(self.lm).values())

    def experts(self) -> list[Experts]:
        """Returns each layer's routed experts."""
        return [module for module in self.lm.modules() if isinstance(module, Experts)]

    def split_weights(self) -> set[str]:
        """Names the weights of which this rank holds only its own experts."""
        return {name for name, (owned, total) in expert_ranges(self.lm).items() if len(owned) < total}

    # ---- what a run calls

    answer_rows = staticmethod(answer_rows)

    def plan(self, config: Flags, data: Data, sampler: BatchSampler, sharding: Sharding) -> Plan:
        return make_plan(config, self.lm, data, sampler, sharding)

    def before_training(self, run: TrainingRun) -> None:
        flags = self.flags
        warn_of_untrained_stop(self.lm, flags, run.tokenizer, run.data.tally.stop_tokens, flags.stop_token_advice)

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: TrainingRun, as_adapter: bool) -> None:
        result_writer(self.lm, self.flags, run.tokenizer, as_adapter)(folder, checkpoint)
