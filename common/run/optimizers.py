"""What --optim, --lr_scheduler_type and --warmup_steps name."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import get_scheduler

from common import ranks
from common.console import say
from common.errors import UserError


def is_plain_adamw(optim: str) -> bool:
    return "8bit" not in optim and "paged" not in optim


def require_plain_adamw(optim: str, engine: str, fix: str) -> None:
    """Refuses bitsandbytes' optimisers under an engine that splits the optimiser's state."""
    if not is_plain_adamw(optim):
        raise UserError(f"{engine} splits the optimiser's state, which that of --optim {optim} does not allow. {fix}")


def adamw(optim: str) -> Callable[..., torch.optim.Optimizer]:
    """Returns the AdamW that --optim names: torch's fused one, or one of bitsandbytes."""
    if optim.startswith("adamw_torch"):
        return functools.partial(torch.optim.AdamW, fused=True)
    import bitsandbytes

    if "paged" in optim and not ranks.on_gpu():
        say(f"--optim {optim} pages nothing on the CPU; the result is the same.")
    is_paged = "paged" in optim and ranks.on_gpu()
    return functools.partial(bitsandbytes.optim.AdamW, optim_bits=8 if "8bit" in optim else 32, is_paged=is_paged)


def by_rate(weights: Iterable[tuple[str, torch.Tensor]], config: Any, **options: Any) -> list[dict[str, Any]]:
    """Returns the named weights that train as an optimiser's groups, with these `options`: the adapters, and then the
    weights that get --full_learning_rate, if the run has one."""
    adapters, in_full = [], []
    for name, weight in weights:
        is_adapter = "lora_" in name or name.endswith("token_rows")
        if weight.requires_grad and (is_adapter or config.full_learning_rate is None):
            adapters.append(weight)
        elif weight.requires_grad:
            in_full.append(weight)
    groups = [{"params": adapters, **options}, {"params": in_full, "lr": config.full_learning_rate, **options}]
    return [group for group in groups if group["params"]]


def warmup_of(warmup_steps: float, steps: int) -> int:
    """Returns a warm-up in steps. Below 1 it is a share of the run."""
    return math.ceil(warmup_steps * (steps if warmup_steps < 1 else 1))


def with_warmup(schedule: str, warmup: float) -> str:
    """Returns transformers' name for the schedule. Its `constant` would ignore a warm-up."""
    return "constant_with_warmup" if schedule == "constant" and warmup else schedule


def learning_rates(schedule: str, peak: float, warmup_steps: float, steps: int) -> Callable[[int], float]:
    """Returns the rate of each step, from 1, as transformers' schedule of that name has it."""
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    try:
        scheduler = get_scheduler(with_warmup(schedule, warmup_steps), optimizer, warmup_of(warmup_steps, steps), steps)
    except ValueError as error:
        raise UserError(f"--lr_scheduler_type {schedule}: {error}. Choose another, or raise --learning_rate.") from None
    return lambda step: peak * scheduler.lr_lambdas[0](step - 1)
