"""SwiGLU, the activation of a gated MLP, which keeps only its inputs for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fast_lm.ops.function import Function
from fast_lm.ops.kernels import Kernel
from fast_lm.ops.layouts import empty_gradients


def is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


@Kernel
def swiglu(gate: Tensor, up: Tensor, weights: Tensor | None) -> Tensor:
    """Returns silu(gate) * up, with each row times its weight."""
    result = F.silu(gate).mul_(up)
    return result if weights is None else result.mul_(weights)


@Kernel
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, weights: Tensor | None, joined: bool) -> Any:
    """Returns the gradients of gate and up in one tensor, and that of the weights."""
    both, grad_gate, grad_up = empty_gradients(gate, joined)
    activated, grad_weights = F.silu(gate), None
    if weights is not None:
        grad_weights = (activated * up).mul_(grad).sum(1, keepdim=True, dtype=weights.dtype)
        grad = grad * weights.to(grad.dtype)
    torch.mul(grad, activated, out=grad_up)
    torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=activated), gate, grad_input=grad_gate)
    return both, grad_weights


class SwiGLU(Function):
    """Takes [rows, width] tensors and [rows, 1] weights. Without `up`, `gate` holds both side by side."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, weights: Tensor | None) -> Tensor:
        weights = None if weights is None else weights.contiguous()
        ctx.save_for_backward(gate, up, weights)
        return swiglu(*(gate.chunk(2, dim=1) if up is None else (gate, up)), weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up, weights = ctx.saved_tensors
        halves = gate.chunk(2, dim=1) if up is None else (gate, up)
        both, grad_weights = swiglu_backward(grad, *halves, weights, up is None)
        return *((both, None) if up is None else both.unbind()), grad_weights
