"""The model that a draft recipe gives its run: a frozen target, and the draft that trains beside it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from torch import nn

from common import ranks
from common.checkpoint.resume import Checkpoint
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.data.rows import trained_tokens
from common.data.tokenizer import save_tokenizer
from common.files import digest
from common.hub import model_fingerprint
from common.run.engine import Sharding
from common.run.folder import RunFolder
from common.run.training import TrainingRun
from fast_lm.drafts.target import Target
from fast_lm.export.draft import save_draft
from fast_lm.inference.row_store import RowStore
from fast_lm.model.blocks import make_blocks_lean
from fast_lm.model.family import Family
from fast_lm.ops import fallbacks, heap
from fast_lm.plan.fitting import Fitter
from fast_lm.plan.memory import Plan, make_plan

DraftT = TypeVar("DraftT", bound=nn.Module)


@dataclass
class DraftPair:
    target: Target
    outline: Any  # the draft on the meta device, with its `taps`
    settings: dict[str, Any]  # its config.json
    bytes_a_token: int  # that it keeps for backward

    @property
    def family(self) -> Family:
        return self.target.model.family

    def make_lean(self, draft: DraftT) -> DraftT:
        """Gives the draft our leaner norms and MLPs."""
        make_blocks_lean(draft, bool(self.target.config.gradient_checkpointing))
        return draft

    def fit(self, folder: RunFolder, data: Data, engine: Any, build: Any) -> tuple[Self, BatchSampler, Plan]:
        return Fitter(folder, data, build, (self, engine)).fit()

    def plan(self, config: Any, data: Data, sampler: BatchSampler, sharding: Sharding, device_bytes: int) -> Plan:
        lm = self.target.model.lm
        plan = make_plan(config, lm, data, sampler, sharding, device_bytes, self.outline, self.bytes_a_token)
        if config.cache_features:
            plan.disk["features"] = self._feature_bytes(data)
        return plan

    def adapters(self) -> None:
        """Returns nothing: a draft trains in full."""

    def unlearnable_stops(self, data: Data) -> list[int]:
        return []

    def before_training(self, run: TrainingRun) -> None:
        """Opens the store of --cache_features, and loads and checks the target."""
        config, target = self.target.config, self.target
        if config.cache_features:
            model = ranks.on_main(lambda: model_fingerprint(config.base, config.cache))
            key = digest([model, self.outline.taps, str(config.compute_dtype), *target.result.fingerprint])
            store = target.store = RowStore(config.cache / "features" / key)
            fix = "Move --cache_dir, lower --max_samples, or drop --cache_features."
            ranks.on_main(lambda: store.require_space(self._feature_bytes(run.data), fix))
        target.loaded().check()  # also a barrier: ranks load at their own pace, and DeepSpeed would not wait for that

    def before_saving(self) -> None:
        heap.trim()

    def fallbacks(self) -> list[str]:
        return fallbacks.taken

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: TrainingRun, as_adapter: bool) -> None:
        save_draft(folder, checkpoint, self.settings, run.config.compute_dtype)
        save_tokenizer(folder, run.tokenizer, run.config)

    def _feature_bytes(self, data: Data) -> int:
        tokens = data.sizes.tokens + sum(map(len, data.held_out))
        states = len(self.outline.taps) * tokens + data.sizes.trained_tokens + trained_tokens(data.held_out)
        return states * self.settings["hidden_size"] * self.target.config.compute_dtype.itemsize
