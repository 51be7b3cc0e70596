"""Gives Llama-style attention layers our one-pass RoPE, for packed rows. `PackedLM.check` compares the result with the
model's own forward."""

import functools
from typing import Any

from torch import Tensor, nn

from fast_lm.model.attention import attend_in_layer
from fast_lm.model.linear import through_each
from fast_lm.ops.rope import Rope

# These project, perhaps norm each head, rotate, attend and project again, and do nothing else.
PLAIN_ATTENTION = """LlamaAttention MistralAttention MixtralAttention Qwen2Attention Qwen2MoeAttention Qwen3Attention
    Qwen3MoeAttention GraniteAttention GraniteMoeAttention""".split()


def fuse_rope(model: nn.Module) -> None:
    """Gives each plain attention layer `_forward`. Any other keeps its own RoPE."""
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in PLAIN_ATTENTION and kind.__module__.startswith("transformers.models."):
            vars(module).setdefault("forward", functools.partial(_forward, module))


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return (_packed_forward if "row_bounds" in kwargs else type(layer).forward)(layer, *args, **kwargs)


def _packed_forward(
    layer: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any
) -> Any:
    rows, parts = hidden_states.flatten(0, 1), layer._modules
    shape = rows.shape[0], -1, layer.head_dim  # [tokens, heads, head size]
    query, key, value = (x.view(shape) for x in through_each(rows, parts["q_proj"], parts["k_proj"], parts["v_proj"]))
    if "q_norm" in parts:
        query, key = parts["q_norm"](query), parts["k_norm"](key)

    cos, sin = (angles[0] for angles in position_embeddings)
    query, key = (Rope.apply(x.to(cos.dtype), cos, sin) for x in (query, key))
    dropout = layer.attention_dropout if layer.training else 0.0
    output = attend_in_layer(layer, query, key, value, scaling=layer.scaling, dropout=dropout, **kwargs)
    return parts["o_proj"](output.flatten(1))[None], None


def forget_longer_rows(model: nn.Module) -> None:
    """Has dynamic RoPE give each row the frequencies of its own length. It would keep those of the longest so far."""

    def forget(rotary: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        def at_zero(value: Any) -> Any:
            return value[..., :1] * 0 if isinstance(value, Tensor) and not value.is_floating_point() else value

        # A short row makes it start afresh.
        rotary.forward(*map(at_zero, arguments), **{name: at_zero(value) for name, value in named.items()})

    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(forget, with_kwargs=True)
