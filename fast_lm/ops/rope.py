"""Rotary position embeddings as Llama has them: each half of a head is turned against the other."""

from typing import Any

from torch import Tensor

from fast_lm.ops.function import Function
from fast_lm.ops.kernels import Kernel


@Kernel
def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Turns [tokens, heads, size] by [tokens, size] angles; `backward` applies the transpose of that map."""
    out = x * cos[:, None]
    (x1, x2), (out1, out2), (sin1, sin2) = (tensor.chunk(2, dim=-1) for tensor in (x, out, sin[:, None]))
    out1.addcmul_(x2, sin2 if backward else sin1, value=1 if backward else -1)
    out2.addcmul_(x1, sin1 if backward else sin2, value=-1 if backward else 1)
    return out


class Rope(Function):
    """`rotate` with a gradient for `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return rotate(grad, *ctx.saved_tensors, True), None, None
