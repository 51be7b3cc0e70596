"""Tensors that wait in host memory. Every copy is on the one stream, so none can race with the work on it."""

import functools
import re
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fast_lm.ops import fallbacks

PIECE_BYTES = 2**26  # pinned memory comes in powers of two, so one large piece could waste half of itself
_can_pin = [True]


def _host_like(piece: Tensor) -> Tensor:
    if _can_pin[0] and piece.is_cuda:
        try:
            return torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True)
        except RuntimeError:  # as under WSL
            _can_pin[0] = False
            fallbacks.note("Host memory cannot be pinned, so what is offloaded travels more slowly.")
    return torch.empty(piece.shape, dtype=piece.dtype)


class HostCopy:
    """A tensor's values on the host."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        pieces = tensor.detach().reshape(-1).split(PIECE_BYTES // tensor.element_size())
        self.pieces = [_host_like(piece).copy_(piece, non_blocking=True) for piece in pieces]

    def fetch(self) -> Tensor:
        """Returns them on the tensor's device."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for part, piece in zip(tensor.view(-1).split(len(self.pieces[0])), self.pieces, strict=True):
            part.copy_(piece, non_blocking=True)
        return tensor


def saving_on_host() -> AbstractContextManager[Any]:
    """Has all that autograd saves wait on the host. Around a checkpoint, that is its inputs."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: HostCopy(x) if x.is_cuda and x.numel() else x, lambda x: x.fetch() if isinstance(x, HostCopy) else x
    )


def block_number(name: str) -> int | None:
    """Returns the number of the block that holds the tensor of this name."""
    match = re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else None


class Streamer:
    """Keeps quantised weights on the host, and those of one block at a time on the device. It takes
    only the first `blocks`, if that is given."""

    def __init__(self, blocks: int | None = None) -> None:
        self.blocks = blocks
        self.block: object = None
        self.resident: dict[HostCopy, Tensor] = {}

    def take(self, weight: Tensor, name: str) -> None:
        """Empties a weight, and gives it a `fetch` that returns its values; unless its block stays on the device."""
        block = block_number(name)
        if self.blocks and (block is None or block >= self.blocks):
            return
        vars(weight)["fetch"] = functools.partial(self._fetch, HostCopy(weight), block)
        weight.data = weight.new_empty(0)

    def _fetch(self, copy: HostCopy, block: object) -> Tensor:
        if block != self.block:
            self.block = block
            self.resident.clear()
        if copy not in self.resident:
            self.resident[copy] = copy.fetch()
        return self.resident[copy]


def values_of(weight: Any) -> Tensor:
    """Returns a quantised weight's bytes on the device, wherever they wait."""
    return weight.fetch() if "fetch" in weight.__dict__ else weight
