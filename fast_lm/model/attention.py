"""Our padding-free attention, behind transformers' AttentionInterface."""

from typing import Any

import torch
from torch import Tensor, nn

from fast_lm.model.family import window_of
from fast_lm.ops.attention import RowBounds, attend
from fast_lm.ops.prefixes import SharedPrefixes
from fast_lm.ops.sequence import own_slice, split_heads, split_tokens


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    row_bounds: RowBounds,
    shared_prefixes: SharedPrefixes | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Calls `attend` on transformers' [1, heads, tokens, head size] tensors."""
    if attention_mask is not None:
        raise NotImplementedError("its attention makes a mask of its own")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    output = attend_in_layer(
        module, query, key, value, row_bounds, shared_prefixes, scaling, dropout, softcap, **kwargs
    )
    return output[None], None


def attend_in_layer(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    row_bounds: RowBounds,
    shared_prefixes: SharedPrefixes | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **kwargs: Any,
) -> Tensor:
    """Calls `attend` on [tokens, heads, head size], with this layer's window and sinks."""
    if "measured_window" in vars(module):
        window = vars(module)["measured_window"]
    else:  # a model that is only traced
        window = kwargs["sliding_window"] if "sliding_window" in kwargs else window_of(module)
    sinks = kwargs.get("s_aux")
    options = scaling, window, softcap, dropout, None if sinks is None else sinks.to(torch.float32, copy=True)
    if group := kwargs.get("sequence_group"):
        options = *options[:-1], None if options[-1] is None else own_slice(options[-1], group)
        query, key, value = (split_heads(x, group) for x in (query, key, value))
        return split_tokens(attend(query, key, value, row_bounds, *options), group)
    if shared_prefixes is None:
        return attend(query, key, value, row_bounds, *options)
    whole_query, whole_key, whole_value = map(shared_prefixes.spread, (query, key, value))
    output = attend(whole_query, whole_key, whole_value, row_bounds, *options)
    return shared_prefixes.collect(output, len(query))
