"""Activation checkpointing that keeps a few small results, so that backward need not compute those again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

# Beyond this, a GPU is busy for longer than the host, and memory is what runs short.
MOST_REMEMBERED_TOKENS = 2**14
_recall: list[Callable[..., Any] | None] = [None]  # for each checkpoint that is running, the innermost last


def remembered(function: Callable[..., Any], *args: Any) -> Any:
    """Returns function(*args). When a checkpoint recomputes it, that is the first result. It has no gradient."""
    recall = _recall[-1]
    return recall(function, args) if recall else function(*args)


def is_remembering() -> bool:
    """Whether this runs in a checkpoint that is not short of memory."""
    return _recall[-1] is not None


@contextmanager
def _recalling(recall: Callable[..., Any] | None, around: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    _recall.append(recall)
    try:
        with around():
            yield
    finally:
        _recall.pop()


def recompute(
    function: Callable[..., Any],
    *args: Any,
    remembers: bool = False,
    again: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Any:
    """Runs the function now, and a second time in backward, inside `again`."""
    if not torch.is_grad_enabled():
        return function(*args)
    results: list[Any] = []
    calls = 0

    def keep(function: Callable[..., Any], args: Any) -> Any:
        results.append(function(*args))
        return results[-1]

    def run(*args: Any) -> Any:
        nonlocal calls
        calls += 1
        earlier = iter(results)
        recall = keep if calls == 1 else lambda *_: next(earlier)
        with _recalling(recall if remembers else None, again if calls > 1 else nullcontext):
            return function(*args)

    # ZeRO-3 empties a weight after its use, which the comparison of shapes would take for a changed graph.
    return checkpoint(run, *args, use_reentrant=False, determinism_check="none")


def in_tiles(function: Callable[..., torch.Tensor], count: int, *inputs: torch.Tensor) -> torch.Tensor:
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
