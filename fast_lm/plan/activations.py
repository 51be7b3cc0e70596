"""The activations of a micro-batch, at the moment when they are most. All widths are in values a token."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from common.console import warn
from fast_lm.model.blocks import GatedMLP
from fast_lm.model.build import blocks_of
from fast_lm.model.experts import Experts
from fast_lm.model.family import is_delta_net
from fast_lm.model.linear import Linear
from fast_lm.ops.attention import QUERIES_IN_A_BLOCK
from fast_lm.ops.recompute import MOST_REMEMBERED_TOKENS
from fast_lm.plan.workload import IN_MLP, Workload

ALLOCATOR_SLACK = {"cuda": 1.08, "cpu": 1.35}  # the holes that short-lived tensors leave between kept ones
UNEVEN_ROUTING = 2  # the busiest expert rank's rows, against the mean


class Widths(NamedTuple):
    """Of an average block."""

    attention: float  # what backward needs of it
    attention_backward: float  # what only lives while that runs
    mlp: float  # likewise
    mlp_backward: float
    mlp_results: float  # of `mlp`, what a block without checkpointing computes again
    remembered: float  # what a checkpoint keeps for its recomputation


def _dropped(module: Any) -> int:
    """Returns the further copies of its input that an adapter's dropout keeps: the mask, and the dropped input."""
    return 2 if getattr(module, "lora", None) and module.lora.dropout else 0


def _attention(block: Any, width: int) -> tuple[float, float]:
    linears = [x for name, x in block.named_modules() if isinstance(x, Linear) and not IN_MLP.search(name)]
    if not linears:
        return 0, 0
    output = next((x for x in reversed(linears) if x.out_features == width), linears[-1])
    projected = sum(x.out_features for x in linears if x is not output)
    copies = 1 + any(name.endswith("q_norm") for name, _ in block.named_modules())
    copies += 4 * any(map(is_delta_net, block.modules()))  # around its convolution, and in its scan
    kept = 2 * width + copies * projected + output.in_features + sum(_dropped(x) * x.in_features for x in linears)
    # Flash attention's backward also sums the queries' gradients in fp32, and those of keys and values for each head.
    return kept, width + projected + 5 * output.in_features


def widths_of(lm: PreTrainedModel) -> Widths:
    blocks, width = blocks_of(lm), lm.get_output_embeddings().in_features
    attention = [_attention(block, width) for block in blocks]
    kept = backward = results = remembered = 0.0
    for name, module in blocks.named_modules():
        rank = module.lora.rank if getattr(module, "lora", None) else 0
        if isinstance(module, Linear):
            remembered += rank
            if IN_MLP.search(name):
                kept += module.in_features * _dropped(module) + max(module.in_features, module.out_features)
                backward = max(backward, 2 * width + 2 * max(module.in_features, module.out_features))
        elif isinstance(module, GatedMLP):
            results += module.down_proj.in_features * (1 + _dropped(module.down_proj))
        elif isinstance(module, Experts):
            outer, inner = module.shapes["down_proj"]
            is_split = len(module.owned) < module.num_experts
            rows = lm.family.experts_a_token * (UNEVEN_ROUTING if is_split else 1)
            kept += rows * (outer + (3 if module.is_swiglu else 7) * inner + _dropped(module) * (outer + inner))
            in_activation = outer + (2 if module.is_swiglu else 4) * inner
            backward = max(backward, rows * (3 * outer if is_split else in_activation))
            remembered += rows * (2 * rank + 18) + 2 * module.num_experts
    count = len(blocks)
    mean_attention = sum(own for own, _ in attention) / count
    return Widths(
        mean_attention,
        max(own for _, own in attention),
        2 * width + kept / count,
        backward,
        results / count,
        remembered / count,
    )


def _scores(work: Workload) -> float:
    """Returns the bytes a token of attention scores and masks, where no fused kernel spares them."""
    config, family = work.lm.config.get_text_config(), work.lm.family
    heads = getattr(config, "num_attention_heads", 0)
    if family.batching != "packed":  # the model's own attention, which is quadratic
        is_eager = config._attn_implementation == "eager"
        return work.longest * (10 * heads if is_eager else 1 + work.dtype.itemsize)
    has_flash = work.device_type == "cuda" and work.dtype == torch.bfloat16
    if getattr(config, "attn_logit_softcapping", None) or (work.has_sinks and not has_flash):
        return 16 * heads * min(QUERIES_IN_A_BLOCK, work.longest) * work.longest / max(work.tokens, 1)
    return 0


def widths(work: Workload) -> Widths:
    if work.widths is None:
        try:
            work.widths = widths_of(work.lm)
        except Exception as error:  # an estimate must never end a run
            warn(f"the plan leaves out this model's activations, which it cannot estimate ({error!r}).")
            work.widths = Widths(0, 0, 0, 0, 0, 0)
    return work.widths


def activations(work: Workload) -> int:
    block, width, tiles = widths(work), work.width, work.flags.mlp_tiles
    attention, block_input = block.attention, width
    if work.autocasts:  # the states are fp32, and backward keeps each matmul's cast input
        attention += 4 * width
        block_input *= 2
    mlp, in_mlp = block.mlp, block.mlp_backward
    if tiles > 1:  # the inputs and their gradients stay whole, and the rest lives for one tile
        mlp = 2 * width
        in_mlp = 2 * width + (block.mlp + block.mlp_backward - 4 * width) / tiles
    in_attention = block.attention_backward * (1 if work.device_type == "cuda" else 0.5)
    if work.flags.sp_size > 1:
        in_attention += 2 * width  # what is on its way between ranks
    in_head = 7 * width
    scores = _scores(work)

    if work.draft:
        a_token = work.draft_bytes_a_token / work.dtype.itemsize + max(in_mlp, in_attention)
    else:
        inputs: float = 0 if _are_offloaded(work) else work.recomputed * (block_input + _kept_attention(work))
        if inputs and tiles == 1 and work.own_tokens <= MOST_REMEMBERED_TOKENS:
            inputs += work.recomputed * block.remembered
        plain = work.layers - work.recomputed
        at_the_head = plain * (attention + mlp - block.mlp_results * (tiles == 1)) + in_head
        if plain:
            at_the_head += max(in_mlp, in_attention, in_head) - in_head
        in_recomputation = attention + max(mlp + in_mlp, in_attention) if work.recomputed else 0
        a_token = inputs + max(at_the_head, in_recomputation)
        if work.lm.family.batching != "packed" or work.longest <= QUERIES_IN_A_BLOCK:
            scores *= max(plain, 1)
    return int(ALLOCATOR_SLACK[work.device_type] * work.own_tokens * (a_token * work.dtype.itemsize + scores))


def _are_offloaded(work: Workload) -> bool:
    return bool(work.flags.offload_activations) and work.device_type == "cuda"


def _kept_attention(work: Workload) -> float:
    """Returns the values that an average recomputed block keeps of its attention, with the log-sum-exp."""
    return 1.04 * work.attention_width * len(work.windows) / work.layers if work.flags.keep_attention else 0


def offloaded_activations(work: Workload) -> int:
    """Returns the bytes that recomputed blocks keep on the host."""
    if not _are_offloaded(work):
        return 0
    a_token = work.width * (4 if work.autocasts else work.dtype.itemsize) + _kept_attention(work) * work.dtype.itemsize
    return int(work.own_tokens * work.recomputed * a_token)


def mlp_results(work: Workload) -> int:
    """Returns the further bytes with which dense MLPs would not have to compute their activation twice."""
    if work.draft or work.flags.gradient_checkpointing or work.flags.mlp_tiles > 1:
        return 0
    return int(work.own_tokens * work.layers * widths(work).mlp_results * work.dtype.itemsize)
