"""Our padding-free attention, behind transformers' AttentionInterface."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from common.ops.attention import RowBounds, attend
from common.ops.prefixes import SharedPrefixes


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    row_bounds: RowBounds,
    shared_prefixes: SharedPrefixes | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """`attend` in the form that transformers' AttentionInterface calls."""
    window = kwargs.get("sliding_window")
    if "sliding_window" not in kwargs:  # some families put their window only in the mask
        kinds = getattr(module.config, "layer_types", None)
        if not kinds or kinds[module.layer_idx] == "sliding_attention":
            window = getattr(module.config, "sliding_window", None)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if shared_prefixes is None:
        return attend(query, key, value, row_bounds, scaling, window, softcap, dropout)[None], None
    padding = len(query) - len(shared_prefixes.distinct)
    query, key, value = map(shared_prefixes.spread, (query, key, value))  # only attention needs whole rows
    output = attend(query, key, value, row_bounds, scaling, window, softcap, dropout)
    output = output.index_select(0, shared_prefixes.distinct)
    return (F.pad(output, (0, 0, 0, 0, 0, padding)) if padding else output)[None], None


def why_not_packed(model: PreTrainedModel) -> str | None:
    """What keeps this model's rows from lying end to end exactly, if anything does."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    if kinds or any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        return f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers"
    if getattr(config, "alibi", False) or "position_ids" not in inspect.signature(model.base_model.forward).parameters:
        return "it takes no position ids"
    has_sinks = any(name.endswith("sinks") for name, _ in model.named_parameters())
    if has_sinks or not (model._supports_attention_backend and model._supports_flash_attn):
        return "its attention is not plain causal attention behind transformers' interface"
    return None
