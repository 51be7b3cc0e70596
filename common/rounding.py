"""Stochastic rounding, which keeps an update that is smaller than the gap between two values of a format.

Rounding to the nearest value would return most tuned weights to where they began. Here a value goes up or down with the
probability that makes its mean exact. The draws are seeded by the tensor's name, so a result is repeatable.
"""

import torch
import xxhash
from torch import Tensor

CHUNK = 2**22  # elements at a time


def generator_of(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))


def round_to(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Rounds to a narrower float type. A value that the type holds stays exactly as it is."""
    if dtype == values.dtype or dtype.itemsize >= 4:
        return values.to(dtype)
    integer = torch.int16 if dtype.itemsize == 2 else torch.int8
    largest = torch.finfo(dtype).max
    rounded = torch.empty(values.shape, dtype=dtype)
    for part, out in zip(values.flatten().split(CHUNK), rounded.view(-1).split(CHUNK), strict=True):
        exact = part.float().clamp(-largest, largest)
        bits = exact.to(dtype).view(integer)
        nearest = bits.view(dtype).float()
        other_bits = torch.where(exact.abs() > nearest.abs(), bits + 1, bits - 1)  # the neighbour on the other side
        chance = (exact - nearest) / (other_bits.view(dtype).float() - nearest)
        takes_other = torch.rand(exact.shape, generator=generator) < chance
        out.view(integer).copy_(torch.where(takes_other, other_bits, bits))
    return rounded


def round_to_levels(values: Tensor, levels: Tensor, generator: torch.Generator) -> Tensor:
    """Returns for each value the index of one of the two `levels` around it. Beyond the outermost, it takes that."""
    ascending, order = levels.sort(stable=True)
    upper = torch.searchsorted(ascending, values.contiguous()).clamp(1, len(levels) - 1)
    below, above = ascending[upper - 1], ascending[upper]
    goes_up = torch.rand(values.shape, generator=generator) < (values - below) / (above - below)
    return order[torch.where(goes_up, upper, upper - 1)]
