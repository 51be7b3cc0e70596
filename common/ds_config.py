"""DeepSpeed's JSON files: find one, fill in its "auto" values, and say where it overrides a flag."""

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from common import ranks
from common.console import say
from common.data.batches import Schedule
from common.errors import UserError
from common.files import read_json
from common.plan import Sharding

BUNDLED = Path(__file__).parent.parent / "ds_configs"


def read_ds_config(name: str, dtype: torch.dtype) -> dict[str, Any]:
    """A path, or `ds_configs/NAME.json` for a bundled file wherever the recipe runs."""
    path = Path(name)
    if not path.exists() and path.parent.name in ("", "ds_configs"):
        path = BUNDLED / path.name
    if not path.is_file():
        bundled = ", ".join(f"ds_configs/{path.name}" for path in sorted(BUNDLED.glob("*.json")))
        raise UserError(f"No DeepSpeed config at {name}. The bundled ones are {bundled}.")
    _clear_stale_build_locks()
    config = read_json(path)
    zero = config.setdefault("zero_optimization", {})
    zero.setdefault("stage", 0)
    if zero["stage"] == 0 and (stated_dtype(config) or dtype) != torch.float32:
        say("ZeRO stage 0 runs as stage 1 in half precision: the result is the same, and it can be resumed exactly.")
        zero["stage"] = 1
    return config


def _clear_stale_build_locks() -> None:
    """DeepSpeed compiles its ops on first use, under a lock file. A kill leaves that file, and the next start would
    wait for it forever. A live build keeps it open."""
    from torch.utils.cpp_extension import get_default_build_root

    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    for lock in [*root.glob("*/lock"), *root.glob("*/*/lock")]:
        with contextlib.suppress(FileNotFoundError):
            made = lock.stat().st_mtime_ns
            if _is_open(lock):
                continue
            time.sleep(2)  # its owner may be just releasing it, and another process may then make a new one
            if not _is_open(lock) and lock.stat().st_mtime_ns == made:
                lock.unlink()


def _is_open(path: Path) -> bool:
    files = (file for process in psutil.process_iter(["open_files"]) for file in process.info["open_files"] or [])
    return str(path.resolve()) in (file.path for file in files)


def stated_dtype(config: dict[str, Any]) -> torch.dtype | None:
    enabled = {name: config.get(name, {}).get("enabled") for name in ("bf16", "fp16")}
    if enabled["bf16"] is True or enabled["fp16"] is True:
        return torch.bfloat16 if enabled["bf16"] is True else torch.float16
    return torch.float32 if enabled["bf16"] is False and not enabled["fp16"] else None


def adopt(flags: Any, name: str, stated: Any) -> None:
    """A value that the DeepSpeed file states wins over the flag `name`."""
    if stated not in (None, "auto") and stated != getattr(flags, name):
        say(
            f'The DeepSpeed file overrides --{name}: {stated}, not {getattr(flags, name)}. Write "auto" there '
            "to use the flag."
        )
        setattr(flags, name, stated)


def adopt_settings(flags: Any, config: dict[str, Any]) -> None:
    """The dtype, learning rate and batch sizes that the file states."""
    if (dtype := stated_dtype(config)) and dtype != flags.compute_dtype:
        adopt(flags, "dtype", {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[dtype])
    peak = config.get("scheduler", {}).get("params", {}).get("warmup_max_lr")
    rates = peak, config.get("optimizer", {}).get("params", {}).get("lr")
    adopt(flags, "learning_rate", next((rate for rate in rates if rate not in (None, "auto", 0)), None))
    adopt(flags, "micro_batch_size", config.get("train_micro_batch_size_per_gpu"))
    adopt(flags, "global_batch_size", config.get("train_batch_size"))
    if flags.compute_dtype == torch.float16 and not flags.plans_for_gpu:
        raise UserError("DeepSpeed has no fp16 on this CPU. Use bf16 or fp32, in --dtype and in the DeepSpeed file.")


def stated_rows_per_rank(flags: Any, config: dict[str, Any], default: int) -> int:
    accumulation = config.get("gradient_accumulation_steps", "auto")
    return default if accumulation == "auto" else accumulation * (flags.micro_batch_size or 1)


def fill_ds_config(
    config: dict[str, Any], schedule: Schedule, dtype: torch.dtype, width: int, values: dict[str, Any]
) -> dict[str, Any]:
    """`values` are for the remaining "auto" entries, by their last name: `lr`, `gradient_clipping` and so on."""
    config = copy.deepcopy(config)
    values = {
        "reduce_bucket_size": width * width, "stage3_prefetch_bucket_size": int(0.9 * width * width),
        "stage3_param_persistence_threshold": 10 * width, "total_num_steps": schedule.steps, "warmup_min_lr": 0,
        "warmup_max_lr": values.get("lr"), **values,
    }  # fmt: skip
    config["train_micro_batch_size_per_gpu"] = schedule.micro_batch_size
    config["gradient_accumulation_steps"] = schedule.micro_batches
    config["train_batch_size"] = schedule.micro_batch_size * schedule.micro_batches * ranks.world_size()
    config.setdefault("gradient_clipping", "auto")
    config.setdefault("bf16", {})["enabled"] = dtype == torch.bfloat16
    config.setdefault("fp16", {})["enabled"] = dtype == torch.float16
    config |= {"zero_allow_untested_optimizer": True, "steps_per_print": 2**31}

    def fill(section: dict[str, Any], path: str) -> None:
        for key, value in section.items():
            if isinstance(value, dict):
                fill(value, f"{path}{key}.")
            elif value == "auto":
                if values.get(key) is None:
                    raise UserError(f'No flag stands for "{path}{key}": "auto" in the DeepSpeed file. State a value.')
                section[key] = values[key]

    fill(config, "")
    if "optimizer" in config and ranks.device().type == "cpu" and not offloads(config, "optimizer"):
        config["optimizer"].setdefault("params", {}).setdefault("torch_adam", True)  # spares compiling a fused one
    return config


def gradient_norm_reader(engine: Any) -> Callable[[], float]:
    """Gives the last step's norm before clipping. DeepSpeed updates the weights before anyone can ask, so this also
    keeps a gradient that is not finite from reaching them. At stage 0 it keeps no norm, so there we clip."""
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
        for weight in () if math.isfinite(norm()) else weights:
            weight.grad = None

    (engine.optimizer.optimizer if engine.zero_optimization() else engine.optimizer).register_step_pre_hook(
        before_update
    )
    return norm


def step_was_skipped(engine: Any) -> bool:
    """By fp16's loss scaling. In any other dtype an overflow is an error."""
    return bool(engine.fp16_enabled() and not engine.was_step_applied())


def offloads(config: dict[str, Any], what: str) -> bool:
    return bool((config["zero_optimization"].get(f"offload_{what}") or {}).get("device", "none") != "none")


def sharding_of(config: dict[str, Any] | None) -> Sharding:
    if config is None:
        return Sharding()
    stage = config["zero_optimization"]["stage"]
    return Sharding(stage, offloads(config, "optimizer"), stage == 3 and offloads(config, "param"))


def result_shaping(config: dict[str, Any] | None) -> dict[str, Any]:
    """The parts of a file that change what is learned. The ZeRO stage is not among them."""
    return {
        key: config[key]
        for key in ("optimizer", "scheduler", "gradient_clipping")
        if config and config.get(key, "auto") != "auto"
    }
