"""DeepSpeed's JSON files: finds one, lets it override flags, and fills in its "auto" values."""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common import ranks, workarounds
from common.console import say
from common.data.batches import BatchSampler
from common.declare import declared
from common.engines.step import guard_optimizer_step, step_was_skipped
from common.engines.zero import engine_state, partitioner
from common.errors import UserError
from common.files import read_json
from common.flags import DTYPE_NAMES, Flags
from common.hints import bundled
from common.run.engine import Engine, Sharding
from common.run.optimizers import require_plain_adamw
from common.run.training import TrainingRun

BUNDLED = bundled("ds_configs")


class DeepSpeedSetup(Engine):
    """A recipe's DeepSpeed config, from the file to the dict that the engine takes. It is false without a file."""

    def __init__(
        self, flags: Flags, source: str | dict[str, Any] | None, defaults: dict[str, Any] | str | None = None
    ) -> None:
        """Reads `source`, a file or its content, and sets the flags to the numbers that it states.
        `defaults` are blocks for a file that lacks them, or the bundled file whose optimiser and schedule those are."""
        self.flags = flags
        self.config: dict[str, Any] = {}
        if source:
            workarounds.clear_stale_build_locks()
            stated = read_ds_file(source, flags.compute_dtype) if isinstance(source, str) else source
            if isinstance(defaults, str):
                defaults = {block: read_json(BUNDLED / defaults)[block] for block in ("optimizer", "scheduler")}
            self.config = (defaults or {}) | stated
            override_flags(flags, self.config)
            if hasattr(flags, "grad_clip"):
                override_flag(flags, "grad_clip", self.config.get("gradient_clipping"))

    def __bool__(self) -> bool:
        return bool(self.config)

    @property
    def sharding(self) -> Sharding:
        """What is split over the ranks and what is offloaded, for the memory plan."""
        if not self:
            return Sharding()
        stage = self.config["zero_optimization"]["stage"]
        return Sharding(stage, offloads(self.config, "optimizer"), stage == 3 and offloads(self.config, "param"))

    @property
    def counts_micro_batches(self) -> bool:
        return bool(self)

    @property
    def resume_identity(self) -> dict[str, Any]:
        """The parts of the file that change what is learned. The ZeRO stage is not among them."""
        blocks = ("optimizer", "scheduler", "gradient_clipping")
        return {block: self.config[block] for block in blocks if self.config.get(block, "auto") != "auto"}

    def rows_per_rank(self, default: int | None = None) -> int | None:
        """Returns a rank's rows in a step: by the file's gradient accumulation, if it states one."""
        accumulation = self.config.get("gradient_accumulation_steps", "auto")
        if accumulation == "auto":
            return default
        micro_batch_size = self.flags.micro_batch_size or declared(type(self.flags), "micro_batch_size", "auto")
        return int(accumulation * (micro_batch_size or 1))

    def partitioner(self) -> Callable[[nn.Parameter], None] | None:
        """Returns the `partition` for `load_weights`, which is None below ZeRO-3."""
        return partitioner(self.config, self.flags.compute_dtype)

    def require_plain_adamw(self, optim: str, fix: str) -> None:
        """Refuses an --optim whose state this engine cannot split or save."""
        if self.sharding.stage or "optimizer" in self.config:
            require_plain_adamw(optim, "ZeRO", fix)

    def attach(self, run: TrainingRun, model: nn.Module, engine: Any) -> Callable[[], tuple[float, bool]]:
        """Has the run save and restore the model through this engine, whose update it guards. Returns a function that
        gives the last step's gradient norm, and whether fp16's loss scaling skipped that step."""
        gradient_norm = guard_optimizer_step(engine)
        run.restore(engine_state(model, engine), engine.lr_scheduler)
        return lambda: (gradient_norm(), step_was_skipped(engine))

    def filled(self, sampler: BatchSampler, width: int, **values: Any) -> dict[str, Any]:
        """Returns the engine's config. `values` fill the "auto" entries of those names that no common flag does."""
        flags = self.flags
        values = {"lr": flags.learning_rate, "gradient_clipping": getattr(flags, "grad_clip", None), **values}
        return fill_ds_config(self.config, sampler, flags.compute_dtype, width, values)


def read_ds_file(name: str, dtype: torch.dtype) -> dict[str, Any]:
    """Reads a DeepSpeed file. `ds_configs/NAME.json` finds a bundled one wherever the recipe runs."""
    path = Path(name)
    if not path.exists() and path.parent.name in ("", "ds_configs"):
        path = BUNDLED / path.name
    if not path.is_file():
        names = ", ".join(f"ds_configs/{path.name}" for path in sorted(BUNDLED.glob("*.json")))
        raise UserError(f"No DeepSpeed config at {name}. The bundled ones are {names}.")
    config = read_json(path)
    zero = config.setdefault("zero_optimization", {})
    zero.setdefault("stage", 0)
    if zero["stage"] == 0 and (stated_dtype(config) or dtype) != torch.float32:
        say("ZeRO stage 0 runs as stage 1 in half precision: the result is the same, and it can be resumed exactly.")
        zero["stage"] = 1
    return config


def stated_dtype(config: dict[str, Any]) -> torch.dtype | None:
    """Returns the dtype that the file fixes, if it does."""
    enabled = {name: config.get(name, {}).get("enabled") for name in ("bf16", "fp16")}
    if enabled["bf16"] is True or enabled["fp16"] is True:
        return torch.bfloat16 if enabled["bf16"] is True else torch.float16
    return torch.float32 if enabled["bf16"] is False and not enabled["fp16"] else None


def override_flag(flags: Flags | argparse.Namespace, name: str, stated: Any) -> None:
    """Sets the flag `name` to a value that the DeepSpeed file states, and says so."""
    if stated in (None, "auto"):
        return
    if getattr(flags, name) not in (None, "auto", stated):
        say(
            f'The DeepSpeed file overrides --{name}: {stated}, not {getattr(flags, name)}. Write "auto" there '
            "to use the flag."
        )
    setattr(flags, name, stated)


def override_flags(flags: Flags, config: dict[str, Any]) -> None:
    """Sets the dtype, learning rate and batch sizes to those that the file states."""
    if dtype := stated_dtype(config):
        override_flag(flags, "dtype", DTYPE_NAMES[dtype])
    peak = config.get("scheduler", {}).get("params", {}).get("warmup_max_lr")
    rates = peak, config.get("optimizer", {}).get("params", {}).get("lr")
    override_flag(flags, "learning_rate", next((rate for rate in rates if rate not in (None, "auto", 0)), None))
    override_flag(flags, "micro_batch_size", config.get("train_micro_batch_size_per_gpu"))
    override_flag(flags, "global_batch_size", config.get("train_batch_size"))
    if flags.compute_dtype == torch.float16 and not flags.plans_for_gpu:
        raise UserError("DeepSpeed has no fp16 on this CPU. Use bf16 or fp32, in --dtype and in the DeepSpeed file.")


def fill_ds_config(
    config: dict[str, Any], schedule: BatchSampler, dtype: torch.dtype, width: int, values: dict[str, Any]
) -> dict[str, Any]:
    """Returns a copy of the config with no "auto" left. `values` go by an entry's last name, such as `lr`."""
    config = copy.deepcopy(config)
    values = {
        "reduce_bucket_size": width * width, "stage3_prefetch_bucket_size": int(0.9 * width * width),
        "stage3_param_persistence_threshold": 10 * width, "total_num_steps": schedule.steps, "warmup_min_lr": 0,
        "warmup_max_lr": values.get("lr"), **values,
    }  # fmt: skip
    config["train_micro_batch_size_per_gpu"] = schedule.micro_batch_size
    config["gradient_accumulation_steps"] = schedule.micro_batches
    config["train_batch_size"] = schedule.micro_batch_size * schedule.micro_batches * ranks.world_size()
    if dtype != torch.float32:  # `read_ds_file` comes before a stored run or an old GPU has decided the dtype
        config["zero_optimization"]["stage"] = config["zero_optimization"]["stage"] or 1
    config.setdefault("gradient_clipping", "auto")
    config.setdefault("bf16", {})["enabled"] = dtype == torch.bfloat16
    config.setdefault("fp16", {})["enabled"] = dtype == torch.float16
    config |= {"zero_allow_untested_optimizer": True, "steps_per_print": 2**31}
    config.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the device in every micro-batch

    def fill(section: dict[str, Any], path: str) -> None:
        for key, value in section.items():
            if isinstance(value, dict):
                fill(value, f"{path}{key}.")
            elif value == "auto":
                if values.get(key) is None:
                    raise UserError(f'No flag stands for "{path}{key}": "auto" in the DeepSpeed file. State a value.')
                section[key] = values[key]

    fill(config, "")
    is_adam = config.get("optimizer", {}).get("type", "").lower() in ("adam", "adamw")
    if is_adam and not offloads(config, "optimizer"):  # DeepSpeed's own fused Adam needs nvcc of torch's CUDA version
        params = config["optimizer"].setdefault("params", {})
        if params.setdefault("torch_adam", True) and ranks.on_gpu():
            params.setdefault("fused", True)
    return config


def offloads(config: dict[str, Any], what: str) -> bool:
    """Whether the config keeps "optimizer" or "param" in host memory."""
    return bool((config["zero_optimization"].get(f"offload_{what}") or {}).get("device", "none") != "none")
