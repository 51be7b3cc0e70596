"""The GPUs whose rates we know, and what keeps one busy."""

from typing import NamedTuple

import torch

from common import ranks
from common.data.batches import BatchSampler
from common.flags import Flags

USUAL_SHARE = 0.35  # of a card's peak rate, for estimates
SIZE_FLAGS = {"micro_batch_size", "micro_batch_tokens"}


class Card(NamedTuple):
    name: str  # a part of the name that it reports
    gib: int
    flops: float  # its maker's peak for dense half-precision products with fp32 sums


CARDS = (
    Card("H100 PCIe", 80, 756e12),
    Card("H100 NVL", 94, 835e12),
    Card("H100", 80, 989e12),
    Card("H200", 141, 989e12),
    Card("B200", 180, 2250e12),
    Card("A100", 40, 312e12),
    Card("L40S", 48, 362e12),
    Card("RTX 3090", 24, 71e12),
    Card("RTX 4090", 24, 165e12),
)


def card_of(flags: Flags) -> Card | None:
    """Returns this rank's GPU, if we know it. A plan for other hardware takes the fastest of that size."""
    if flags.plan_gpus or flags.gpu_memory_gb:
        alike = [card for card in CARDS if card.gib == (flags.gpu_memory_gb or 80)]
        return max(alike, key=lambda card: card.flops, default=None)
    name = torch.cuda.get_device_name(ranks.device()) if ranks.on_gpu() else ""
    return next((card for card in CARDS if card.name in name), None)


def wait_for_host(config: Flags, sampler: BatchSampler) -> str:
    """Names the flag that would make micro-batches large enough to hide the host; none, if memory is the limit."""
    is_whole_step = sampler.micro_batches == 1 and not sampler.micro_batch_tokens
    flag = "global_batch_size" if is_whole_step else max(SIZE_FLAGS - config.found.chosen, default=None)
    if flag is None:
        return ""
    return f"A micro-batch is so small that the GPU will wait for the host. A larger --{flag} would help."
