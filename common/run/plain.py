"""Any torch module in a run, with no memory plan."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedTokenizerFast, set_seed

from common import ranks
from common.checkpoint.resume import Checkpoint
from common.checkpoint.state import trained_parameters
from common.checks import Finding
from common.console import say
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.data.tokenizer import save_tokenizer
from common.errors import UserError
from common.files import write_json
from common.flags import Flags
from common.run.engine import Engine
from common.run.folder import RunFolder
from common.run.training import TrainingRun

NEED_FAST_LM = """add_tokens eval_samples eval_score kernels plan_gpus gpu gpu_memory_gb host_memory_gb lora_expert_r
    recompute_blocks keep_attention offload_activations offload_weights offload_blocks mlp_tiles sp_size""".split()


def refuse_flags(config: Flags, names: list[str], needed: str) -> None:
    """Stops if one of these flags is given, since it needs what the recipe lacks."""
    for name in names:
        if name in config.given and getattr(config, name) and not config.is_default(name):
            raise UserError(f"--{name} needs {needed}, which this recipe does without. Remove the flag.")


class PlainLM(nn.Module):
    """The module `make(**settings)` as a run's model. `load_weights` makes it, as `lm`, and calls go to that."""

    batching: ClassVar[str] = "packed"
    lm: Any

    def __init__(self, make: Callable[..., nn.Module], config: Flags, **settings: Any) -> None:
        super().__init__()
        refuse_flags(config, NEED_FAST_LM, "fast_lm")
        if config.base.only_tokenizer:
            refuse_flags(config, ["rope_scaling", "init_adapter"], "a transformers model")
        self.make, self.flags, self.settings = make, config, settings

    def load_weights(self) -> None:
        """Makes the model, with fp32 masters of what it trains. Call it on every rank."""
        set_seed(self.flags.seed % 2**32)  # so all ranks and all starts draw the same new weights
        self.lm = self._made().train()
        trained = trained_parameters(self.lm).values()
        for weight in trained:
            weight.data = weight.data.float()
        say(f"{sum(weight.numel() for weight in trained):,} trained parameters.")
        ranks.barrier()

    def _made(self) -> nn.Module:
        return self.make(**self.settings).to(ranks.device())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.lm(*args, **kwargs)

    # ---- what a run calls

    def fit(self, folder: RunFolder, data: Data, engine: Engine, build: object) -> tuple[Self, BatchSampler, "_NoPlan"]:
        """Takes micro-batches as the flags say, and else of one row."""
        sampler = folder.batch_sampler(data, self.flags.micro_batch_size or 1, SimpleNamespace(batching=self.batching))
        folder.limit_micro_batches(sampler, data, engine)
        return self, sampler, _NoPlan(self)

    def layers(self) -> dict[str, Any]:
        """Returns what run.json says of the model."""
        return {"stock": True, "own_module": self.settings}

    def adapters(self) -> tuple[float, int, bool] | None:
        return None

    def unlearnable_stops(self, data: Data) -> list[int]:
        return []

    def before_training(self, run: TrainingRun) -> None:
        """Does nothing: there is nothing to check before the model is made."""

    def before_saving(self) -> None:
        """Does nothing: it has no memory to give back."""

    def fallbacks(self) -> list[str]:
        return []

    def untrained_state(self) -> list[str]:
        """Names what a checkpoint needs beside the trained weights: here, all else in the state dict."""
        return sorted(set(self._saved_names().values()))

    def _saved_names(self) -> dict[str, str]:
        """Maps each key of the state dict to its name in checkpoints, where tied weights have one."""
        first: dict[int, str] = {}
        return {name: first.setdefault(id(x), name) for name, x in self.lm.state_dict(keep_vars=True).items()}

    def write_result(self, folder: Path, checkpoint: Checkpoint, run: TrainingRun, as_adapter: bool) -> None:
        """Writes the checkpoint's state dict, the module's settings and the tokenizer."""
        tensors = {name: checkpoint.read(saved).clone() for name, saved in self._saved_names().items()}
        save_file(tensors, folder / "model.safetensors")
        write_json(folder / "settings.json", self.settings)
        save_tokenizer(folder, run.tokenizer, self.flags)


class _NoPlan:
    """The `ModelPlan` of a `PlainLM`."""

    def __init__(self, model: PlainLM) -> None:
        self.model = model

    def review(self, *arguments: object) -> list[Finding]:
        return []

    check_room = review

    def layers(self, config: Flags, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
        return self.model.layers() | {"tokens": [], "chat_template": tokenizer.chat_template}

    def as_json(self) -> dict[str, Any]:
        return {"batching": self.model.batching}

    def summary(self) -> str:
        return f"A model without fast_lm, on {self.model.batching} rows"

    def show(self) -> None:
        say("A model without fast_lm has no memory plan.")
