"""Chooses between a fused GPU kernel and its twin in plain torch. A kernel runs only after it has won a trial."""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from common.errors import is_out_of_memory
from fast_lm.ops import fallbacks

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # as a share of the largest value
SLOWER, NOISE_SECONDS = 1.1, 5e-5  # a kernel loses only by more than both
TIMED_CALLS = 3
UNTRIED = "untried"
TRIAL_ELEMENTS = 2**24
TRIAL_BYTES = 20 * TRIAL_ELEMENTS  # the random inputs, both results, and the twin's temporaries
Sample = Callable[..., tuple[Any, ...]]  # a number of elements and a call's arguments -> those of a smaller call


def generation_of(x: Tensor) -> int:
    """Returns the major compute capability of a tensor's GPU; 0 on the CPU."""
    return _generation(x.device) if x.is_cuda else 0


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def first_rows(elements: int, *args: Any) -> tuple[Any, ...]:
    """Cuts each tensor that has as many rows as the first."""
    rows = len(args[0])
    count = max(1, elements * rows // sum(x.numel() for x in args if isinstance(x, Tensor)))
    return tuple(x[:count] if isinstance(x, Tensor) and len(x) == rows else x for x in args)


class Kernel:
    """Decorates a twin. The fused function of the same name is in `triton_kernels`. Neither is differentiable, and
    either may overwrite an argument that its docstring names."""

    enabled: ClassVar[bool] = True  # --kernels
    device_type: ClassVar[str] = "cuda"
    all: ClassVar[list["Kernel"]] = []

    def __init__(self, twin: Callable[..., Any]) -> None:
        self.twin, self.name = twin, twin.__name__
        self.faults: dict[tuple[Any, ...], str | None] = {}  # of each kind of call that was tried
        self.sample: Sample = first_rows
        self.is_timed_in_full = False  # for one that overwrites nothing, and whose speed a slice cannot show
        self.all.append(self)

    def fused(self, *args: Any) -> Any:
        """Imports Triton's version at the first call. That then takes this method's place."""
        vars(self)["fused"] = getattr(importlib.import_module("fast_lm.ops.triton_kernels"), self.name)
        return self.fused(*args)

    def __call__(self, *args: Any) -> Any:
        first = args[0]
        if not (first.is_cuda or self.device_type == "cpu") or not self.enabled or not first.numel():
            return self.twin(*args)
        # Tried again at each fourfold of the rows, since the faster one for few rows need not be that for many.
        kind = (
            first.shape[0].bit_length() // 2,
            *[(x.dtype, x.shape[-1]) if isinstance(x, Tensor) else x for x in args],
        )
        fault = self.faults.get(kind, UNTRIED)
        if fault is UNTRIED:
            self.faults[kind] = fault = self.trial(*args)
            if fault:
                fallbacks.note(f"{self.name} runs in plain torch on some shapes: the kernel {fault}.")
        return self.twin(*args) if fault else self.fused(*args)

    def trial(self, *args: Any, elements: int = TRIAL_ELEMENTS) -> str | None:
        """Returns why the fused function should not take calls like this one, if it should not. It tries a slice of
        about `elements`, so that it needs little memory, however large the call."""
        try:
            sample = self.sample(elements, *args)
            if self.error(*sample) > 1:
                return "differs by more than the tolerance"
            is_in_full = self.is_timed_in_full and elements == TRIAL_ELEMENTS
            ours, theirs = self.seconds(*(args if is_in_full else _randomised(sample)))
            return "takes longer" if ours > SLOWER * theirs + NOISE_SECONDS else None
        except Exception as failure:  # no Triton, no compiler, an old GPU: torch still can
            if not is_out_of_memory(failure):
                return f"fails ({type(failure).__name__}: {str(failure).strip()[-200:]})"
            if elements < TRIAL_ELEMENTS:  # it says nothing against the kernel, which is the leaner of the two
                raise
        return self.trial(*args, elements=elements // 64)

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
        device = args[0].device

        def once(function: Callable[..., Any]) -> float:
            torch.get_device_module(device).synchronize()
            started = time.perf_counter()
            function(*args)
            torch.get_device_module(device).synchronize()
            return time.perf_counter() - started

        return [min(once(function) for _ in range(TIMED_CALLS)) for function in (self.fused, self.twin)]


def _randomised(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments with the same random floats each time. A new adapter's zeros would hide any error."""
    generator = torch.Generator(args[0].device).manual_seed(0)
    return tuple(
        torch.empty_like(arg).normal_(0, 3, generator=generator)
        if isinstance(arg, Tensor) and arg.is_floating_point()
        else arg
        for arg in args
    )
