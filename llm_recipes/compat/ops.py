"""Operations that earlier releases had."""

from typing import Any

import torch
from torch import Tensor


class LowRankUpdate(torch.autograd.Function):
    """x -> (x, scale * x @ down.T @ up)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Any:
        ctx.scale = scale
        ctx.save_for_backward(x, down, up)
        return x, scale * (x @ down.T) @ up

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad: Tensor) -> Any:
        x, down, up = ctx.saved_tensors
        grad_low = ctx.scale * grad @ up.T
        return grad_x + grad_low @ down, grad_low.T @ x, ctx.scale * (down @ x.T) @ grad, None
