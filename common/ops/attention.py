"""Causal attention over rows that lie end to end. It costs the sum of the rows' squares, and no row sees another."""

import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F


class RowBounds:
    """Where rows begin and end: `lengths` on the host and `cu_seqlens` on the device, so that neither waits."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        self.cu_seqlens = cu_seqlens.to(device, non_blocking=True)


def _has_varlen_kernel(query: torch.Tensor) -> bool:
    fits = query.dtype != torch.float32 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return query.is_cuda and fits and torch.cuda.get_device_capability(query.device)[0] >= 8


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: RowBounds,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Returns causal attention within each row. All tensors are [tokens, heads, head size]."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    value_size = value.shape[-1]
    if value_size < query.shape[-1]:  # DeepSeek's MLA; the fused kernels need one head size
        value = F.pad(value, (0, query.shape[-1] - value_size))
    query, key = query.to(value.dtype), key.to(value.dtype)
    if _has_varlen_kernel(query) and not softcap and not dropout:
        from torch.nn.attention.varlen import varlen_attn

        longest = max(bounds.lengths)
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 takes grouped heads unasked
            options["enable_gqa"] = query.shape[1] != key.shape[1]
        output: Any = varlen_attn(query, key, value, bounds.cu_seqlens, bounds.cu_seqlens, longest, longest, **options)
    elif len(bounds.lengths) == 1:
        output = _attend_row(query, key, value, scale, window, softcap, dropout)
    else:
        rows = zip(*(tensor.split(bounds.lengths) for tensor in (query, key, value)), strict=True)
        output = torch.cat([_attend_row(q, k, v, scale, window, softcap, dropout) for q, k, v in rows])
    return output if output.shape[-1] == value_size else output[..., :value_size]


def _attend_row(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> torch.Tensor:
    length = len(query)
    # [key heads, queries that share one, tokens, head size], all views. CUDA's memory-efficient kernel has no grouped
    # queries, and with them a CPU's backward keeps only one thread busy for each key head.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (tensor.transpose(0, 1)[:, None].expand_as(query) for tensor in (key, value))
    visible = None
    if softcap or (window and window < length):
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    if softcap and visible is not None:
        scores = (query @ key.transpose(2, 3) * (scale / softcap)).tanh() * softcap
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        output = F.dropout(shares, dropout) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, visible, dropout, visible is None, scale=scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)
