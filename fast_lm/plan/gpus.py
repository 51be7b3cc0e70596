"""The GPUs whose rates we know, and what keeps one busy."""

from typing import NamedTuple

import torch

from common import ranks
from common.data.batches import BatchSampler
from common.flags import Flags

USUAL_SHARE = 0.35  # of a GPU's peak rate, for estimates
SIZE_FLAGS = {"micro_batch_size", "micro_batch_tokens"}


class Gpu(NamedTuple):
    name: str  # a part of the name that it reports
    gib: int
    flops: float  # its maker's peak for dense half-precision matmuls with fp32 sums


GPUS = (
    Gpu("H100 PCIe", 80, 756e12),
    Gpu("H100 NVL", 94, 835e12),
    Gpu("H100", 80, 989e12),
    Gpu("H200", 141, 989e12),
    Gpu("B200", 180, 2250e12),
    Gpu("A100", 40, 312e12),
    Gpu("L40S", 48, 362e12),
    Gpu("RTX 3090", 24, 71e12),
    Gpu("RTX 4090", 24, 165e12),
)


def gpu_of(flags: Flags) -> Gpu | None:
    """Returns this rank's GPU, if we know it. A plan for other hardware takes the fastest of that size."""
    if flags.plan_gpus or flags.gpu_memory_gb:
        alike = [gpu for gpu in GPUS if gpu.gib == (flags.gpu_memory_gb or 80)]
        return max(alike, key=lambda gpu: gpu.flops, default=None)
    name = torch.cuda.get_device_name(ranks.device()) if ranks.on_gpu() else ""
    return next((gpu for gpu in GPUS if gpu.name in name), None)


def wait_for_host(config: Flags, sampler: BatchSampler) -> str:
    """Names the flag that would make micro-batches large enough to hide the host; none, if memory is the limit."""
    is_whole_step = sampler.micro_batches == 1 and not sampler.micro_batch_tokens
    flag = "global_batch_size" if is_whole_step else max(SIZE_FLAGS - config.found.left_open, default=None)
    if flag is None:
        return ""
    return f"A micro-batch is so small that the GPU will wait for the host. A larger --{flag} would help."
