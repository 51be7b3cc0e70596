"""Linear layers with LoRA adapters that read the same input, as one operation with a backward of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fast_lm.ops.function import Function
from fast_lm.ops.recompute import is_remembering, remembered, save, saved

MOST_KEPT_ELEMENTS = 2**24  # of a decoded matrix that recomputation hands on to backward


def _low_rank(x: Tensor, scale: float, factors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns all the A's, one below the other; all the B's transposed, side by side; and scale x x @ A.T. Both
    matrices are [rank, ...], which a CPU multiplies far faster."""
    if len(factors) == 2:
        down, up = factors[0].to(x.dtype), factors[1].T.to(x.dtype, copy=True, memory_format=torch.contiguous_format)
    else:
        down = torch.cat(list(factors[::2])).to(x.dtype)
        up = torch.cat([factor.T for factor in factors[1::2]], 1).to(x.dtype)
    return down, up, x.new_empty(x.shape[0], down.shape[0]).addmm_(x, down.T, beta=0, alpha=scale)


def _parts(x: Tensor, sizes: Any, dim: int, count: int) -> Sequence[Tensor]:
    return x.split(sizes, dim) if count > 1 else (x,)


class _Projections(Function):
    """Gives empty results, which `project` then fills from what this puts into `made`. Recomputation stops once the
    last tensor is saved, so it is spared the matmuls of a block's last layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, layers: Any, made: list[Any], *weights: Tensor) -> Any:
        lora, count = layers[0].lora, len(layers)
        adapted = x if dropped is None else dropped
        low_rank = remembered(_low_rank, adapted, lora.scale, weights[count:]) if lora else (None, None, None)
        keeps = is_remembering() and all(layer.codec and layer.size <= MOST_KEPT_ELEMENTS for layer in layers)
        decoded = [layer.matrix(x.dtype) for layer in layers] if keeps else []
        made += low_rank, decoded

        ctx.layers, ctx.is_dropped, ctx.master_dtype = layers, dropped is not None, weights[-1].dtype
        trains_base = any(ctx.needs_input_grad[4 : 4 + count])
        save(ctx, (x if trains_base else None, adapted if lora else None, *decoded), low_rank)
        return tuple([x.new_empty(x.shape[0], layer.out_features) for layer in layers])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, adapted, *decoded, down, up, low = saved(ctx)
        layers, needed, count = ctx.layers, ctx.needs_input_grad, len(grads)
        grad_x = grad_dropped = None
        grad_factors: list[Tensor] = []
        if low is not None:
            sizes, rank = [layer.out_features for layer in layers], up.shape[0]
            grad_low, grad_up = torch.empty_like(low), torch.empty_like(up)
            ups = (_parts(each, sizes, 1, count) for each in (up, grad_up))
            lows = (_parts(each, rank, 1, count) for each in (low, grad_low))
            for grad, own_up, own_grad_up, own_low, own_grad_low in zip(grads, *ups, *lows, strict=True):
                own_grad_low.addmm_(grad, own_up.T, beta=0, alpha=layers[0].lora.scale)
                own_grad_up.addmm_(own_low.T, grad, beta=0)
            grad_down = (grad_low.T @ adapted).to(ctx.master_dtype)
            grad_up = grad_up.T.to(ctx.master_dtype, copy=True, memory_format=torch.contiguous_format)
            for pair in zip(_parts(grad_down, rank, 0, count), _parts(grad_up, sizes, 0, count), strict=True):
                grad_factors += pair
            if ctx.is_dropped and needed[1]:
                grad_dropped = grad_low @ down
            elif needed[0]:
                grad_x = grad_low @ down
        for index, grad in enumerate(grads if needed[0] else ()):
            matrix = decoded[index] if decoded else layers[index].matrix(grad.dtype)
            grad_x = grad @ matrix if grad_x is None else grad_x.addmm_(grad, matrix)
        grad_weights = [grad.T @ x if need else None for grad, need in zip(grads, needed[4:], strict=False)]
        return grad_x, grad_dropped, None, None, *grad_weights, *grad_factors


def project(x: Tensor, layers: Sequence[Any], dropped: Tensor | None = None) -> tuple[Tensor, ...]:
    """Returns each layer's matmul with [tokens, in] `x`, without its bias. All have one `lora`, or none; the adapters
    read `dropped` if it is given. Backward reads the weights again, so no decoded or gathered copy has to wait."""
    lora, count = layers[0].lora, len(layers)
    factors = [factor for layer in layers for factor in (layer.lora_A, layer.lora_B)] if lora else []
    made: list[Any] = []
    results = _Projections.apply(x, dropped, layers, made, *[layer.weight for layer in layers], *factors)
    (_, up, low), decoded = made
    with torch.no_grad():
        if lora:
            ups = _parts(up, [layer.out_features for layer in layers], 1, count)
            for result, own_low, own_up in zip(results, _parts(low, lora.rank, 1, count), ups, strict=True):
                result.addmm_(own_low, own_up, beta=0)
        for index, result in enumerate(results):
            matrix = decoded[index] if decoded else layers[index].matrix(x.dtype)
            result.addmm_(x, matrix.T, beta=1 if lora else 0)
    return results
