"""Adds an update to a published matrix's own codes. Its scales stay: new ones would move every weight off its grid."""

from dataclasses import replace

import torch
from torch import Tensor

from common.rounding import round_to, round_to_levels
from fast_lm.weights.quantized_formats import FourBit, read_eight_bit, read_four_bit


def add_to_codes(
    parts: dict[str, Tensor], update: Tensor, block: list[int] | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns the matrix's new codes as they are stored, and the change that they make. `update` is [out, in]."""
    stored = parts[""]
    if matrix := read_four_bit(parts):
        codes, change = _add_to_four_bits(matrix, update, generator)
        if ".absmax" in parts:  # bitsandbytes has the high nibble first
            codes = codes >> 4 | codes << 4
        return codes.flatten().view(stored.dtype).view(stored.shape), change

    scales = read_eight_bit(parts | {"": torch.ones(stored.shape)}, block)
    wanted = stored.float() + _in_units_of(scales, update)
    if stored.is_floating_point():
        codes = round_to(wanted, stored.dtype, generator)
    else:
        codes = (round_to_levels(wanted, torch.arange(-128.0, 128.0), generator) - 128).to(stored.dtype)
    return codes, (codes.float() - stored.float()) * scales


def _in_units_of(scales: Tensor, update: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, update / scales)


def _add_to_four_bits(matrix: FourBit, update: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    levels = torch.tensor(matrix.codec.table)
    scales = replace(matrix, codec=replace(matrix.codec, table=(1.0,) * 16), zero_points=None).floats()
    nibbles = torch.stack([matrix.codes & 15, matrix.codes >> 4], dim=-1).flatten(-2)
    # Without the padding, which stays as it is.
    own = nibbles[:, : update.shape[1]] if nibbles.dim() == 2 else nibbles[: update.numel()].view(update.shape)
    before = levels[own.long()]
    chosen = round_to_levels(before + _in_units_of(scales, update), levels, generator)
    after = levels[chosen]
    own.copy_(torch.where(after == before, own, chosen))  # zero may have two codes
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, (after - before) * scales
