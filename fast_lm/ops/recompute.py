"""Activation checkpointing that keeps some results, so that backward need not compute those again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fast_lm.ops.host import HostCopy, saving_on_host

# Beyond this, a GPU is busy for longer than the host, and memory is what runs short.
MOST_REMEMBERED_TOKENS = 2**14


@dataclass
class _Kept:
    """What a checkpoint's first run keeps for its second."""

    remembers: bool = False  # small results
    keeps_attention: bool = False
    on_host: bool = False  # attention's output waits there
    results: list[Any] = field(default_factory=list)
    earlier: Iterator[Any] | None = None  # of `results`, in the second run

    def recall(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.earlier:
            return next(self.earlier)
        self.results.append(function(*args))
        return self.results[-1]


_running: list[_Kept] = []  # for each checkpoint that is running, the innermost last


def once(function: Callable[..., Any], *args: Any) -> Any:
    """Returns function(*args). When a checkpoint recomputes it, that is the first result. It has no gradient."""
    return _running[-1].recall(function, *args) if _running else function(*args)


def is_remembering() -> bool:
    """Whether this runs in a checkpoint that is not short of memory."""
    return bool(_running) and _running[-1].remembers


def remembered(function: Callable[..., Any], *args: Any) -> Any:
    """As `once`, unless the checkpoint is short of memory."""
    return _running[-1].recall(function, *args) if is_remembering() else function(*args)


def kept_attention(attend: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
    """As `once`, for attention's output and log-sum-exp, if the checkpoint keeps them."""
    if not (_running and _running[-1].keeps_attention):
        return attend()
    kept = _running[-1]
    if kept.earlier:
        return tuple(x.fetch() if isinstance(x, HostCopy) else x.detach() for x in next(kept.earlier))
    results = attend()
    kept.results.append([HostCopy(x) if kept.on_host else x.detach() for x in results])
    return results


def recompute(
    function: Callable[..., Any],
    *args: Any,
    remembers: bool = False,
    keeps_attention: bool = False,
    on_host: bool = False,
    again: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Any:
    """Runs the function now, and a second time in backward, inside `again`. With `on_host`, its inputs wait there."""
    if not torch.is_grad_enabled():
        return function(*args)
    kept, calls = _Kept(remembers, keeps_attention, on_host), 0

    def run(*args: Any) -> Any:
        nonlocal calls
        calls += 1
        kept.earlier = iter(kept.results) if calls > 1 else None
        _running.append(kept)
        try:
            with again() if calls > 1 else nullcontext():
                return function(*args)
        finally:
            _running.pop()

    with saving_on_host() if on_host else nullcontext():
        # ZeRO-3 empties a weight after its use, which the comparison of shapes would take for a changed graph.
        return checkpoint(run, *args, use_reentrant=False, determinism_check="none")


def in_tiles(function: Callable[..., Tensor], count: int, *inputs: Tensor) -> Tensor:
    """Runs a function of single tokens on `count` slices of them, and keeps only the inputs for backward. The count is
    the same however few the tokens are, so that all ranks make equally many collective calls."""
    tokens = inputs[0].shape[-2]
    sizes = [(tokens + index) // count for index in range(count)]
    tiles = zip(*(x.split(sizes, dim=-2) for x in inputs), strict=True)
    return torch.cat([recompute(function, *tile) for tile in tiles], dim=-2)


def save(ctx: Any, large: Sequence[Any], small: Sequence[Any]) -> None:
    """Saves tensors for a function's backward. The `small` ones are `remembered` anyway where anything is, and then
    skip the checkpoint's bookkeeping, which costs the host more than a launch."""
    ctx.small = tuple(small) if is_remembering() else ()
    ctx.save_for_backward(*large, *(() if ctx.small else small))


def saved(ctx: Any) -> tuple[Any, ...]:
    """Returns what `save` was given, the large tensors first."""
    return *ctx.saved_tensors, *ctx.small
