"""Sequence parallelism as in Ulysses (arXiv 2309.14509). The ranks of a group share one micro-batch. Each holds a slice
of its tokens; and inside attention, all tokens of a slice of the heads."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from common import cleanup
from fast_lm.ops.function import Function


@functools.cache
def sequence_group(size: int) -> dist.ProcessGroup:
    """Returns this rank's group of neighbours. Every rank makes the first call together."""
    cleanup.at_end(sequence_group.cache_clear)
    return dist.new_subgroups(size)[0]


class _AllToAll(Function):
    """Sends slice i of the first dimension to rank i. It is its own gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = torch.empty_like(x, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllToAll.apply(grad, ctx.group), None


def own_slice(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x.chunk(group.size())[group.rank()]


def split_heads(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Turns [own tokens, heads, ...] into [all tokens, own heads, ...]. Too few heads, as keys have, are repeated."""
    size = group.size()
    if x.shape[1] % size:
        x = x.repeat_interleave(math.lcm(x.shape[1], size) // x.shape[1], dim=1)
    return _AllToAll.apply(x.unflatten(1, (size, -1)).transpose(0, 1), group).flatten(0, 1)


def split_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Undoes `split_heads`."""
    return _AllToAll.apply(x.unflatten(0, (group.size(), -1)), group).transpose(0, 1).flatten(1, 2)


def join_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Turns [own tokens, ...] into [all tokens, ...]."""
    return _AllToAll.apply(x.expand(group.size(), *x.shape), group).flatten(0, 1)


def sum_over(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return join_tokens(x[None], group).sum(0)
