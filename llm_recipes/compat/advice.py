"""The advice for a released copy that gives `start_run` a `replan`."""

import contextlib
import copy
import dataclasses
from typing import Any

import psutil

from common.console import quiet
from common.data.batches import BatchSampler
from common.errors import UserError
from common.flags import Flags
from common.run.optimizers import is_plain_adamw
from common.run.start import Replan

Changes = dict[str, Any]
COMMON_SAVERS: list[Changes] = [{"micro_batch_size": 1}, {"gradient_checkpointing": True}]


def advice(config: Flags, sampler: BatchSampler, replan: Replan) -> str:
    """Names the first of the config's `memory_savers` that make the run fit, without any that it does not need."""

    def fits(savers: list[Changes]) -> bool:
        other = copy.copy(config)
        vars(other).update({name: value for changes in savers for name, value in changes.items()})
        rows = 1 if COMMON_SAVERS[0] in savers else sampler.micro_batch_size
        with quiet(), contextlib.suppress(UserError):
            new = replan(other, dataclasses.replace(sampler, micro_batch_size=rows))
            return new.fits and bool(
                config.plans_for_gpu and config.dry_run or new.host_bytes <= psutil.virtual_memory().total
            )
        return False

    savers = [x for x in COMMON_SAVERS + config.memory_savers if any(getattr(config, name) != x[name] for name in x)]
    if not is_plain_adamw(config.passed_on.get("optim") or getattr(config, "optim", "")):
        savers = [changes for changes in savers if not changes.keys() & {"deepspeed", "zero_stage", "offload"}]
    if not (chosen := next((savers[:count] for count in range(1, len(savers) + 1) if fits(savers[:count])), None)):
        return "No flag of this recipe mends that: use more GPUs or a smaller model, or lower --max_length."
    for changes in reversed(chosen[:-1]):
        chosen = without if fits(without := [other for other in chosen if other is not changes]) else chosen
    flags = {name: value for changes in chosen for name, value in changes.items()}
    return "It fits with: " + " ".join(f"--{name} {str(value).lower()}" for name, value in flags.items())
