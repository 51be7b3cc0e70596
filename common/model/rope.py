"""Gives the attention layers of a model our one-pass RoPE, for packed rows."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common.ops.rope import Rope

STOCK_NAME = "apply_rotary_pos_emb"


def fuse_rope(model: nn.Module) -> None:
    """Changes these modules alone, and only for packed rows. So `PackedLM.check` compares it with the stock code."""
    for module in model.modules():
        if "forward" not in vars(module) and (fused := _with_our_rope(type(module).forward)):
            module.forward = functools.partial(_forward, module, fused)


def _forward(module: nn.Module, fused: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (fused if "row_bounds" in kwargs else type(module).forward)(module, *args, **kwargs)


@functools.cache
def _with_our_rope(forward: Any) -> Callable[..., Any] | None:
    """Returns a copy of a `forward` that calls our RoPE, if it calls one that computes the same."""
    forward = inspect.unwrap(forward)
    if STOCK_NAME not in forward.__code__.co_names or not (stock := forward.__globals__.get(STOCK_NAME)):
        return None
    values = torch.arange(96.0, device="cpu").sin()
    probe = (*values[:48].view(2, 1, 2, 3, 4), *values[48:72].view(2, 1, 3, 4))
    try:
        torch.testing.assert_close(tuple(stock(*probe)), _apply_rope(stock, *probe))
    except (AssertionError, TypeError, ValueError, IndexError, RuntimeError):  # another layout, or other arguments
        return None
    names = forward.__globals__ | {STOCK_NAME: functools.partial(_apply_rope, stock)}
    fused = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    fused.__kwdefaults__ = forward.__kwdefaults__
    return fused


def _apply_rope(stock: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
    """Takes transformers' query and key of [1, heads, tokens, size], and cos and sin of [1, tokens, size]."""
    if options or len(args) != 4:
        return stock(*args, **options)
    *both, cos, sin = args
    if cos.requires_grad or any((x.dtype, x.shape[:1] + x.shape[2:]) != (cos.dtype, (1, *cos.shape[1:])) for x in both):
        return stock(*args)
    return tuple(Rope.apply(x.squeeze(0).transpose(0, 1), cos[0], sin[0]).transpose(0, 1)[None] for x in both)
