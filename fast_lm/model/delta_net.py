"""Gated delta nets on rows that lie end to end. With only their positions restarted, rows would leak."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from fast_lm.ops.attention import RowBounds
from fast_lm.ops.prefixes import SharedPrefixes
from fast_lm.ops.sequence import own_slice, split_heads, split_tokens


def has_fast_scan() -> bool:
    """Whether flash-linear-attention is installed, which transformers' scan then calls on a GPU."""
    return importlib.util.find_spec("fla") is not None


def pack_delta_net(mixer: nn.Module) -> None:
    """Gives a stock delta net a forward for packed rows. Called without `row_bounds`, it still runs its own."""
    mixer.__class__ = _packed_class(cast(Any, type(mixer)))


@functools.cache
def _packed_class(stock: Any) -> type[nn.Module]:
    def forward(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "row_bounds" not in kwargs:
            return stock.forward(self, hidden_states, *args, **kwargs)
        scan = sys.modules[stock.__module__].torch_chunk_gated_delta_rule
        return _packed_forward(
            self, scan, hidden_states, kwargs["row_bounds"], kwargs["shared_prefixes"], kwargs.get("sequence_group")
        )

    return type(stock.__name__, (stock,), {"forward": forward})


def _convolve_own_heads(conv: Any, x: Tensor, widths: list[int], group: Any) -> Tensor:
    """Runs this rank's channels of the convolution, inside the module's own call, for which ZeRO-3 gathers it."""

    def forward(x: Tensor) -> Tensor:
        weight = torch.cat([own_slice(part, group) for part in conv.weight.split(widths)])
        return F.conv1d(x, weight, padding=conv.padding, groups=len(weight))

    vars(conv)["forward"] = forward
    try:
        return conv(x)
    finally:
        del vars(conv)["forward"]


def _packed_forward(
    mixer: Any, scan: Callable[..., Any], x: Tensor, bounds: RowBounds, shared: SharedPrefixes | None, group: Any
) -> Tensor:
    """Projects all tokens together; only the convolution and the scan need to know the rows."""
    if hasattr(mixer, "in_proj_qkvz"):
        *heads, z, b, a = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x), mixer.in_proj_ba(x))
        qkv = torch.cat([part.flatten(2) for part in heads], dim=-1)
    else:
        qkv, z, b, a = mixer.in_proj_qkv(x), mixer.in_proj_z(x), mixer.in_proj_b(x), mixer.in_proj_a(x)
    beta, decay = b.sigmoid(), -mixer.A_log.float().exp() * F.softplus(a.float() + mixer.dt_bias)
    qkv, beta, decay = (shared.spread(part[0]) if shared else part[0] for part in (qkv, beta, decay))
    widths = [mixer.key_dim, mixer.key_dim, mixer.value_dim]
    if group:  # each rank takes all tokens of its heads
        qkv = torch.cat([split_heads(part, group) for part in qkv.split(widths, 1)], 1)
        beta, decay = split_heads(beta, group), split_heads(decay, group)

    # One convolution serves all rows, with enough zeros between them that none reaches the next.
    gap, tokens = mixer.conv1d.kernel_size[0] - 1, torch.arange(len(qkv), device=x.device)
    places = tokens + gap * torch.searchsorted(bounds.cu_seqlens[1:].long(), tokens, right=True)
    apart = qkv.new_zeros(len(qkv) + gap * len(bounds.lengths), qkv.shape[1]).index_copy(0, places, qkv)
    convolved = (
        _convolve_own_heads(mixer.conv1d, apart.T[None], widths, group) if group else mixer.conv1d(apart.T[None])
    )
    qkv = ACT2FN[mixer.activation](convolved[0].T.index_select(0, places))

    query, key, value = qkv.split([width // (group.size() if group else 1) for width in widths], dim=-1)
    query, key = (part.unflatten(1, (-1, mixer.head_k_dim)) for part in (query, key))
    inputs = [part[None] for part in (query, key, value.unflatten(1, (-1, mixer.head_v_dim)), decay, beta)]

    def run(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, **rows: Tensor) -> Tensor:
        return scan(query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True, **rows)[0][0]

    if x.is_cuda and has_fast_scan():
        output = run(*inputs, cu_seqlens=bounds.cu_seqlens)
    else:
        output = torch.cat([run(*row) for row in zip(*(part.split(bounds.lengths, 1) for part in inputs), strict=True)])
    output = split_tokens(output, group) if group else output
    output = shared.collect(output, x.shape[1]) if shared else output
    output = mixer.norm(output.reshape(-1, mixer.head_v_dim), z.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(output.reshape(*x.shape[:2], -1))
