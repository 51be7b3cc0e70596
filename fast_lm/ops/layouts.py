"""How tensors lie in memory, as far as the Triton kernels and their plain versions must agree on it."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64  # weights that share a scale
SCALE_BLOCK = 256  # scales that share a scale, with double quantisation


def aligned_size(section_bytes: list[int]) -> int:
    """Returns the bytes of a row. Each section starts at a multiple of 16, so that it can be viewed as floats."""
    return sum(size + -size % 16 for size in section_bytes)


def join_sections(sections: list[torch.Tensor]) -> torch.Tensor:
    """Lays tensors of any dtype into one row of bytes."""
    as_bytes = [section.flatten().view(torch.uint8) for section in sections]
    return torch.cat([F.pad(section, (0, -len(section) % 16)) for section in as_bytes])


def split_sections(packed: torch.Tensor, section_bytes: list[int]) -> list[torch.Tensor]:
    """Returns a view of each section of [count, size] bytes."""
    return [packed.narrow(1, aligned_size(section_bytes[:index]), size) for index, size in enumerate(section_bytes)]


@functools.cache
def scale_levels(device: torch.device) -> torch.Tensor:
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map().to(device)


def empty_gradients(gate: Tensor, joined: bool) -> tuple[Tensor, ...]:
    """Returns one tensor for both gradients, side by side if `joined` and else stacked, and a view of each."""
    both = gate.new_empty(len(gate), 2 * gate.shape[1]) if joined else gate.new_empty(2, *gate.shape)
    return both, *(both.chunk(2, dim=1) if joined else both.unbind())


def tile_rows(mean_rows: float, itemsize: int) -> int:
    """Returns the rows in a tile of a grouped matmul. An expert's last tile is half empty on average, so it should
    have several; but each tile reads the expert's weights anew."""
    return 128 if mean_rows > 128 and itemsize == 2 else 64 if mean_rows > 24 else 32


def tiled_rows(mean_rows: float, tile: int) -> float:
    """Returns the rows that an expert's whole tiles are expected to hold, if tokens are routed at random."""
    spread = math.sqrt(2 * mean_rows)
    if spread > tile:  # any filling of the last tile is as likely as another
        return mean_rows + tile / 2
    starts = range(0, int(mean_rows + 4 * spread) + 1, tile)
    return tile * sum(math.erfc((start + 0.5 - mean_rows) / spread) / 2 for start in starts)
