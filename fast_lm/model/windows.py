"""Finds each layer's sliding window in the mask that the model makes for it, which short rows would not show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

PROBE = "window_probe"
FAR = 2**20  # a position beyond any window


def _mask(**arguments: Any) -> Tensor:
    mask: Any = sdpa_mask(**arguments | {"allow_is_causal_skip": False}).clone()
    mask.rule = arguments["mask_function"]
    return mask


def _rule_of(mask: Any) -> Any:
    """Returns the function that a mask was made from. Gemma 4 passes on a slice that holds all of it."""
    base = getattr(mask, "_base", None)
    return getattr(base if base is not None and base.shape == mask.shape else mask, "rule", None)


def _keys_seen(rule: Callable[..., Tensor], query: int) -> int | None:
    """Returns how many keys a query sees, if they are its latest."""
    zero = torch.zeros((), dtype=torch.long)
    seen = rule(zero, zero, torch.tensor(query), torch.arange(query + 1))
    count = int(seen.sum())
    return count if seen[-count:].all() else None


def measure_windows(run: Callable[[str], Any]) -> str | None:
    """Gives each attention module its `measured_window`. `run` runs the model with the attention that it is given.
    Returns what is wrong, if a mask is neither causal nor a window."""
    rules: dict[nn.Module, Any] = {}

    def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **named: Any) -> Any:
        rules[module] = _rule_of(mask[0] if mask else named.get("attention_mask"))
        return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[-1]), None

    AttentionInterface.register(PROBE, attention)
    AttentionMaskInterface.register(PROBE, _mask)
    run(PROBE)
    seen = {rule: [_keys_seen(rule, query) for query in (FAR, FAR + 1)] for rule in set(rules.values()) if rule}
    for module, rule in rules.items():
        if rule is None:
            return "its attention changes its mask"
        first, second = seen[rule]
        if first is None or (first != second and first <= FAR):
            return "its mask is neither causal nor a sliding window"
        vars(module)["measured_window"] = first if first == second else None
    rules.clear()  # the registry keeps this function
    return None
