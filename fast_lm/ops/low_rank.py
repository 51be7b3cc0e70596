"""LoRA's two thin products, with a backward of their own."""

from typing import Any

import torch


def _scaled_product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


class LowRankUpdate(torch.autograd.Function):
    """x -> (x, scale * x @ down.T @ up). The base product reads x from here, so backward adds into that product's
    gradient instead of writing a second one. Both matrices are [rank, ...], which a CPU multiplies far faster."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, scale: float) -> Any:
        low = _scaled_product(x, down.T, scale)
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, low, down, up)
        return x, low @ up

    @staticmethod
    def backward(ctx: Any, grad_x: torch.Tensor | None, grad: torch.Tensor) -> Any:
        x, low, down, up = ctx.saved_tensors
        grad_low = _scaled_product(grad, up.T, ctx.scale)
        if ctx.needs_input_grad[0]:
            grad_x = grad_low @ down if grad_x is None else grad_x.addmm_(grad_low, down)
        return grad_x, grad_low.T @ x, low.T @ grad, None
