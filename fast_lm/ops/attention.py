"""Causal attention over rows that lie end to end. It costs the sum of the rows' squares, and no row sees another."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.batches import RowBounds
from fast_lm.ops import fallbacks
from fast_lm.ops.function import Function
from fast_lm.ops.kernels import generation_of
from fast_lm.ops.recompute import kept_attention, recompute

QUERIES_IN_A_BLOCK = 512


def _has_varlen_kernel(query: Tensor) -> bool:
    return (
        query.dtype != torch.float32
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= 256
        and generation_of(query) >= 8
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: RowBounds,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns causal attention within each row. Query, key and value are [tokens, heads, head size].
    `sinks` has one more score for each head's softmax, which stands for no value."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    value_size = value.shape[-1]
    if value_size < query.shape[-1]:  # DeepSeek's MLA; the fused kernels need one head size
        value = F.pad(value, (0, query.shape[-1] - value_size))
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    if _has_varlen_kernel(query) and value.shape[-1] == query.shape[-1] and not softcap and not dropout:
        output = FlashAttention.apply(query, key, value, sinks, VarlenKernel(bounds, scale, window))
    else:
        if query.is_cuda:
            fallbacks.note("Flash attention cannot serve this model on this GPU, so attention runs row by row.")
        rows = zip(*(tensor.split(bounds.lengths) for tensor in (query, key, value)), strict=True)
        outputs = [_attend_row(q, k, v, scale, window, softcap, dropout, sinks) for q, k, v in rows]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return output if output.shape[-1] == value_size else output[..., :value_size]


class VarlenKernel:
    """torch's variable-length flash attention, whose two halves `FlashAttention` calls."""

    def __init__(self, bounds: RowBounds, scale: float, window: int | None) -> None:
        longest = max(bounds.lengths)
        self.rows = bounds.cu_seqlens, bounds.cu_seqlens, longest, longest, 0.0, True
        self.options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, and the scores' log-sum-exp as [heads, tokens]."""
        results = torch.ops.aten._flash_attention_forward(query, key, value, *self.rows, False, **self.options)
        self.generator_state = results[2:4]
        return results[0], results[1]

    def backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Returns the inputs' gradients, from the output's, the three inputs, the output and the log-sum-exp."""
        return torch.ops.aten._flash_attention_backward(*tensors, *self.rows, *self.generator_state, **self.options)


class FlashAttention(Function):
    """Runs a flash kernel, with sinks if there are any. torch's `varlen_attn` gives the log-sum-exp no gradient, so
    rescaling its output afterwards would be wrong. Here the kernel's backward gets the sinks' part in both."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kernel: VarlenKernel
    ) -> Tensor:
        output, lse = kept_attention(lambda: kernel.forward(query, key, value))
        if sinks is not None:
            output = (output * (lse - sinks[:, None]).sigmoid().T[..., None]).to(output.dtype)
            lse = torch.logaddexp(lse, sinks[:, None])
        ctx.kernel = kernel
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((grad.float() * output).sum(-1).T * (sinks[:, None] - lse).exp()).sum(1)
        return *ctx.kernel.backward(grad.contiguous(), query, key, value, output, lse), grad_sinks, None


def _attend_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
    sinks: Tensor | None,
) -> Tensor:
    """Where no fused kernel serves, it takes a block of queries at a time, and recomputes its scores in backward. So
    memory grows with the row's length, and not with its square."""
    length, options = len(query), (scale, window, softcap, dropout, sinks)
    is_fused = not (softcap or sinks is not None or (window and window < length) or (dropout and not query.is_cuda))
    if is_fused or length <= QUERIES_IN_A_BLOCK:
        return _attend_to_keys(query, key, value, *options)
    outputs = []
    for number, block in enumerate(query.split(QUERIES_IN_A_BLOCK)):
        first = number * QUERIES_IN_A_BLOCK
        seen = slice(max(0, first + 1 - (window or length)), first + len(block))
        outputs.append(recompute(_attend_to_keys, block, key[seen], value[seen], *options))
    return torch.cat(outputs)


def _attend_to_keys(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
    sinks: Tensor | None,
) -> Tensor:
    """The last query belongs to the last key."""
    length, keys, needs_scores = len(query), len(key), bool(softcap) or sinks is not None
    # [key heads, queries that share one, tokens, head size], all views. CUDA's memory-efficient kernel has no grouped
    # queries, and with them a CPU's backward keeps only one thread busy for each key head.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (tensor.transpose(0, 1)[:, None].expand(*query.shape[:2], -1, -1) for tensor in (key, value))
    visible = None
    if needs_scores or length < keys or (window and window < keys):
        visible = torch.ones(length, keys, dtype=torch.bool, device=query.device)
        visible = visible.tril(keys - length).triu(keys - length + 1 - (window or keys))
    if needs_scores and visible is not None:
        scores = query @ key.transpose(2, 3) * scale
        scores = ((scores / softcap).tanh() * softcap if softcap else scores).masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(len(query), -1, 1, 1).expand(-1, -1, length, 1)], dim=-1)
        shares = scores.softmax(-1, dtype=torch.float32)[..., :keys].to(value.dtype)
        output = F.dropout(shares, dropout) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, visible, dropout, visible is None, scale=scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)
