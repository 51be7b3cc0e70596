"""Chooses between a fused GPU kernel and its twin in plain torch. A kernel runs only after it has won a trial."""

import dataclasses
import importlib
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from common import ranks
from common.console import say

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # as a share of the largest value
SLOWER, NOISE_SECONDS = 1.1, 5e-5  # a kernel loses only by more than both
TIMED_CALLS = 3


class Kernel:
    """Decorates a twin. The fused function of the same name is in `triton_kernels`. Neither is differentiable, and
    either may overwrite an argument that its docstring names."""

    enabled: ClassVar[bool] = True  # --kernels
    device_type: ClassVar[str] = "cuda"
    all: ClassVar[list["Kernel"]] = []

    def __init__(self, twin: Callable[..., Any]) -> None:
        self.twin, self.name = twin, twin.__name__
        self.faults: dict[tuple[Any, ...], str | None] = {}  # of each kind of call that was tried
        self.all.append(self)

    def fused(self, *args: Any) -> Any:
        return getattr(importlib.import_module("fast_lm.ops.triton_kernels"), self.name)(*args)

    def __call__(self, *args: Any) -> Any:
        if not self.enabled or args[0].device.type != self.device_type or not args[0].numel():
            return self.twin(*args)
        # Tried again at each fourfold of the rows, since the faster one for few rows need not be that for many.
        kind = (len(args[0]).bit_length() // 2, *map(_kind_of, args))
        if kind not in self.faults:
            fault = self.trial(*args)
            if fault and not any(self.faults.values()):
                say(f"Rank {ranks.rank()} uses torch for {self.name} on {list(args[0].shape)}: the kernel {fault}.")
            self.faults[kind] = fault
        return self.twin(*args) if self.faults[kind] else self.fused(*args)

    def trial(self, *args: Any) -> str | None:
        """Returns why the fused function should not take calls like this one, if it should not."""
        try:
            if (error := self.error(*args)) > 1:
                return f"differs by {error:.3g} times the tolerance"
            ours, theirs = self.seconds(*args)
        except Exception as failure:  # no Triton, no compiler, an old card, no memory: torch still can
            return f"fails ({type(failure).__name__}: {str(failure).strip()[-200:]})"
        return f"takes {ours / theirs:.1f} times as long" if ours > SLOWER * theirs + NOISE_SECONDS else None

    def error(self, *args: Any) -> float:
        """Returns the largest difference between the two results, in tolerances."""
        results = [function(*_randomised(args)) for function in (self.fused, self.twin)]
        dtypes = [arg.dtype for arg in args if isinstance(arg, Tensor)]
        errors = []
        for ours, theirs in zip(*(each if isinstance(each, tuple) else [each] for each in results), strict=True):
            if theirs is not None:
                tolerance = max(TOLERANCE.get(dtype, 0) for dtype in [*dtypes, theirs.dtype])
                largest, difference = (torch.linalg.vector_norm(x, torch.inf) for x in (theirs, ours.sub_(theirs)))
                errors.append(difference.float() / largest.float().clamp(min=1e-30) / tolerance)
        return torch.stack(errors).nan_to_num(torch.inf).max().item()

    def seconds(self, *args: Any) -> list[float]:
        """Returns the best time of the fused function, and that of the twin."""
        args, device = _randomised(args), args[0].device

        def once(function: Callable[..., Any]) -> float:
            torch.get_device_module(device).synchronize()
            started = time.perf_counter()
            function(*args)
            torch.get_device_module(device).synchronize()
            return time.perf_counter() - started

        return [min(once(function) for _ in range(TIMED_CALLS)) for function in (self.fused, self.twin)]


def _kind_of(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return arg.dtype, arg.shape[1:], arg.stride(-1) == 1
    return arg if isinstance(arg, bool | torch.dtype) or dataclasses.is_dataclass(arg) else type(arg)


def _randomised(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments with the same random floats each time. A new adapter's zeros would hide any error."""
    generator = torch.Generator(args[0].device).manual_seed(0)
    return tuple(
        torch.empty_like(arg).normal_(0, 3, generator=generator)
        if isinstance(arg, Tensor) and arg.is_floating_point()
        else arg
        for arg in args
    )
