"""Keeps `model.lm` an ordinary transformers model, which a recipe can call at any point of a run."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

from common import ranks
from common.errors import UserError
from fast_lm.model.packed_lm import PackedLM


def allow_direct_calls(model: PackedLM) -> None:
    """Gives the forward and the `generate` of `model.lm` what the engine's own call would: autocast, and under FSDP
    the weights."""
    lm, stock_forward = model.lm, model.lm.forward
    depth = [0]  # of calls of the model
    model.register_forward_pre_hook(lambda *_: depth.append(0))
    model.register_forward_hook(lambda *_: depth.__delitem__(-1), always_call=True)

    def from_outside(work: Callable[[], Any]) -> Any:
        if not hasattr(model, "reshard"):
            with torch.autocast(ranks.device().type, model.dtype, enabled=model.autocasts):
                return work()
        result = model(lambda _: work())
        if not torch.is_grad_enabled():
            cast(Any, model).reshard()
        return result

    @functools.wraps(stock_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if model.is_running or len(depth) > 1:
            return stock_forward(*args, **kwargs)
        goes_around = model.has_engine and torch.is_grad_enabled()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not goes_around):
            output = from_outside(lambda: stock_forward(*args, **kwargs))
        if not goes_around:
            return output
        values = output.values() if isinstance(output, dict) else output
        for value in values:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                value.requires_grad_().register_hook(_refuse_backward)
        return output

    @torch.no_grad()
    def generate(*args: Any, **kwargs: Any) -> Any:
        if model.is_split:  # each token needs every rank
            kwargs.setdefault("synced_gpus", True)
        work = functools.partial(model.generate, *args, **kwargs)
        return work() if len(depth) > 1 else from_outside(work)

    vars(lm).update(forward=forward, generate=generate)


def _refuse_backward(gradient: torch.Tensor) -> None:
    raise UserError(
        "The recipe runs model.lm around its engine, so the ranks would not average these gradients. Call "
        "engine(lambda model: model.lm(...).logits)."
    )
