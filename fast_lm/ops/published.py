"""Matrices in the 4-bit formats that models are published in. Their codes are kept as they are.

All of them give weight = (table[code] - zero point) x the scale of its group x a scale for the whole matrix.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fast_lm.ops.kernels import Kernel
from fast_lm.ops.layouts import aligned_size, split_sections
from fast_lm.ops.quantized import first_matrices

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
INT4 = tuple(map(float, range(-8, 8)))


@dataclass(frozen=True)
class PublishedCodec:
    """Holds a matrix as one row of bytes, as `Codec` does: codes with the low nibble first, then scales."""

    shape: tuple[int, int]
    table: tuple[float, ...]
    group: int  # consecutive weights that share a scale
    scale_dtype: torch.dtype
    row_scales: Literal["multiply", "divide"] | None = None  # one for each row, since gate and up have their own
    zero_points: bool = False

    @property
    def section_bytes(self) -> list[int]:
        """The bytes of the codes, the scales, the row scales and the zero points."""
        groups = math.prod(self.shape) // self.group
        row_scales = 4 * self.shape[0] if self.row_scales else 0
        return [math.prod(self.shape) // 2, groups * self.scale_dtype.itemsize, row_scales, groups * self.zero_points]

    def first_rows(self, count: int) -> "PublishedCodec":
        return replace(self, shape=(min(count, self.shape[0]), self.shape[1]))

    @property
    def size(self) -> int:
        return aligned_size(self.section_bytes)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Decodes [count, size] bytes into [count, out, in] weights."""
        return decode_published(packed, self, dtype)


@Kernel
def decode_published(packed: Tensor, codec: PublishedCodec, dtype: torch.dtype) -> Tensor:
    codes, scales, row_scales, zero_points = split_sections(packed, codec.section_bytes)
    values = look_up(codes, codec.table).view(len(packed), -1, codec.group)
    if codec.zero_points:
        values -= zero_points.view(torch.int8)[..., None]
    scales = scales.view(codec.scale_dtype).float()
    if codec.row_scales:
        scales, by_row = scales.unflatten(1, (codec.shape[0], -1)), row_scales.view(torch.float32)[..., None]
        scales = (scales * by_row if codec.row_scales == "multiply" else scales / by_row).flatten(1)
    return values.mul_(scales[..., None]).view(len(packed), *codec.shape).to(dtype)


decode_published.sample = first_matrices


def look_up(codes: Tensor, table: tuple[float, ...]) -> Tensor:
    """Returns the table's values for [..., n] bytes, as [..., 2n] floats."""
    return F.embedding(codes.int(), _pairs(table, codes.device)).flatten(-2)


@functools.cache
def _pairs(table: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor([[table[byte & 15], table[byte >> 4]] for byte in range(256)], device=device)
