"""The GPUs whose rates we know, and what keeps one busy."""

import re
from typing import NamedTuple

import torch

from common import ranks
from common.data.batches import BatchSampler
from common.errors import UserError
from common.flags import Flags

SIZE_FLAGS = {"micro_batch_size", "micro_batch_tokens"}
OUR_SHARE = {"bytes": 0.7, "flops": 0.5}  # of a card's rates, for our own kernels, which no GPU has tuned
LAUNCH_SECONDS = 1e-5  # the driver's time for one kernel


class Gpu(NamedTuple):
    """A card. Apart from the peak, its rates are estimates of what good library kernels reach in a second."""

    name: str
    gib: float
    capability: tuple[int, int]
    peak_flops: float  # its maker's, for dense half-precision matmuls with fp32 sums
    flops: float
    attention_flops: float
    fp32_flops: float
    bytes: float
    host_bytes: float  # to and from the host
    exchange_bytes: float  # between ranks


GPUS = (
    Gpu("H100", 80, (9, 0), 989e12, 600e12, 250e12, 45e12, 2.6e12, 45e9, 200e9),
    Gpu("H100 PCIe", 80, (9, 0), 756e12, 430e12, 190e12, 35e12, 1.6e12, 45e9, 25e9),
    Gpu("H100 NVL", 94, (9, 0), 835e12, 480e12, 210e12, 40e12, 3.1e12, 45e9, 25e9),
    Gpu("H200", 141, (9, 0), 989e12, 600e12, 250e12, 45e12, 3.8e12, 45e9, 200e9),
    Gpu("B200", 180, (10, 0), 2250e12, 1300e12, 350e12, 55e12, 6.2e12, 45e9, 400e9),
    Gpu("A100 80GB", 80, (8, 0), 312e12, 250e12, 170e12, 17e12, 1.6e12, 22e9, 130e9),
    Gpu("A100 40GB", 40, (8, 0), 312e12, 250e12, 170e12, 17e12, 1.25e12, 22e9, 130e9),
    Gpu("L40S", 45, (8, 9), 362e12, 200e12, 140e12, 45e12, 0.7e12, 22e9, 12e9),
    Gpu("L4", 22.5, (8, 9), 121e12, 60e12, 45e12, 12e12, 0.24e12, 22e9, 12e9),
    Gpu("T4", 15, (7, 5), 65e12, 25e12, 8e12, 4e12, 0.25e12, 11e9, 6e9),
    Gpu("RTX 3090", 24, (8, 6), 71e12, 65e12, 50e12, 22e12, 0.82e12, 22e9, 12e9),
    Gpu("RTX 4090", 24, (8, 9), 165e12, 150e12, 120e12, 50e12, 0.9e12, 22e9, 12e9),
    Gpu("RTX 5090", 32, (12, 0), 210e12, 190e12, 150e12, 65e12, 1.55e12, 45e9, 25e9),
)
# It only ranks the plans of a run on the CPU.
CPU = Gpu("CPU", 0, (0, 0), 2e11, 1.5e11, 1e11, 1.5e11, 1e10, 1e10, 2e9)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper())) - {"RTX"}


def gpu_named(name: str) -> Gpu | None:
    """Returns the card whose name has the most words that are all in this one, which may be a driver's."""
    matches = [gpu for gpu in GPUS if _words(gpu.name) <= _words(name) and "LAPTOP" not in _words(name)]
    return max(matches, key=lambda gpu: len(_words(gpu.name)), default=None)


def gpu_of(flags: Flags) -> Gpu | None:
    """Returns the card of --gpu, the fastest one of --gpu_memory_gb, or this rank's; if we know it."""
    if flags.gpu:
        if not (gpu := gpu_named(flags.gpu)):
            known = ", ".join(own.name for own in GPUS)
            raise UserError(f"--gpu {flags.gpu} is unknown. Choose from {known}; or give --gpu_memory_gb.")
        return gpu
    if flags.plans_for_other_hardware:
        alike = [gpu for gpu in GPUS if gpu.gib == (flags.gpu_memory_gb or 80)]
        return max(alike, key=lambda gpu: gpu.flops, default=None)
    return gpu_named(torch.cuda.get_device_name(ranks.device())) if ranks.on_gpu() else None


def rates_of(flags: Flags) -> Gpu:
    """Returns the rates by which plans are ranked. An unknown card takes those of a common one."""
    stand_in = gpu_named("RTX 4090") if flags.plans_for_gpu else None
    return gpu_of(flags) or stand_in or CPU


def wait_for_host(config: Flags, sampler: BatchSampler) -> str:
    """Names the flag that would make micro-batches large enough to hide the host; none, if memory is the limit."""
    is_whole_step = sampler.micro_batches == 1 and not sampler.micro_batch_tokens
    flag = "global_batch_size" if is_whole_step else max(SIZE_FLAGS - config.found.left_open, default=None)
    if flag is None:
        return ""
    return f"A micro-batch is so small that the GPU will wait for the host. A larger --{flag} would help."
