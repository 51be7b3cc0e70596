"""The terms of the memory plan: each is the bytes that one kind of tensor takes on a rank."""

import math
from collections.abc import Callable

import torch

from common.data.prepare import Data
from fast_lm.model.build import blocks_of, owner_of
from fast_lm.model.experts import CHUNK_ELEMENTS, Experts
from fast_lm.model.linear import Linear
from fast_lm.ops.cross_entropy import CHUNK_LOGITS
from fast_lm.ops.kernels import TRIAL_BYTES
from fast_lm.ops.recompute import MOST_REMEMBERED_TOKENS
from fast_lm.plan.activations import activations
from fast_lm.plan.workload import Workload

GIB = 2**30
RUNTIME_BYTES = {"cuda": 3 * GIB, "cpu": int(0.65 * GIB)}  # CUDA, NCCL and kernels; Python and its libraries
HALF_KERNEL_BYTES = GIB  # in half precision a CPU builds and keeps a kernel for every shape


def base_weights(work: Workload) -> int:
    weights = sum(work.base_sizes) if work.draft else work.share(sum(work.base_sizes), 3)
    if work.streamed_bytes:  # the largest block is all that the device has to hold
        blocks = [sum(x.numel() for x in own.parameters() if x.dtype == torch.uint8) for own in blocks_of(work.lm)]
        weights -= int(work.streamed_bytes * (1 - max(blocks) / max(sum(blocks), 1)))
    return weights + sum(buffer.nbytes for buffer in work.lm.buffers())


def adapters(work: Workload) -> int:
    return work.share(work.added * work.trained_itemsize, 3)


def gradients(work: Workload) -> int:
    return work.share(sum(work.trained.values()) * work.trained_itemsize, 2)


def optimiser(work: Workload) -> int:
    state_bytes = 2 if "8bit" in str(getattr(work.flags, "optim", "")) else work.sharding.state_bytes
    return work.share(sum(work.trained.values()) * (16 if work.sharding.stage else state_bytes), 1)


def working_memory(work: Workload) -> int:
    """A chunk of logits or of decoded weights, with a kernel's trial, or else a save; the weights that ZeRO-3 has
    gathered; and autocast's copies."""
    decoded = min(max(work.quantized, default=0), max(CHUNK_ELEMENTS[work.device_type], 2**24)) * work.dtype.itemsize
    if work.flags.mlp_tiles == 1 and work.own_tokens <= MOST_REMEMBERED_TOKENS and work.device_type == "cuda":
        decoded += decoded // 2  # recomputation hands the first matrices on, and backward decodes the second
    gathered = 2 * max(work.base_sizes) if work.sharding.stage == 3 else 0
    saved = (
        8 * max(work.trained.values(), default=0) if work.sharding.stage else 0
    )  # an unsharded master, and its parts
    trial = TRIAL_BYTES if work.device_type == "cuda" and work.flags.kernels == "auto" else 0
    return max(max(_logits(work), decoded) + trial, saved) + gathered + _casts(work)


def runtime(work: Workload) -> int:
    is_half_on_cpu = work.device_type == "cpu" and work.dtype != torch.float32
    return RUNTIME_BYTES[work.device_type] + HALF_KERNEL_BYTES * is_half_on_cpu


TERMS: dict[str, Callable[[Workload], int]] = {
    "base weights": base_weights,
    "adapters": adapters,
    "gradients": gradients,
    "optimiser": optimiser,
    "activations": activations,
    "working memory": working_memory,
    "runtime": runtime,
}


def _logits(work: Workload) -> int:
    head = work.lm.get_output_embeddings().weight
    chunk = CHUNK_LOGITS[work.device_type]
    logits = 2 * chunk if work.draft else min(chunk, work.tokens * len(head))
    gradient = 4 * head.numel() if head.requires_grad else 0
    cast = head.numel() * work.dtype.itemsize if head.dtype != work.dtype else 0
    return logits * (4 if work.dtype == torch.float32 else 6) + gradient + cast


def _casts(work: Workload) -> int:
    if not work.autocasts:
        return 0
    blocks = blocks_of(work.lm)
    size = sum(weight.numel() for weight in blocks.parameters() if weight.requires_grad) * work.dtype.itemsize
    return size // len(blocks) if work.flags.gradient_checkpointing else size


def flops_a_token(work: Workload, data: Data) -> float:
    """Returns the FLOPs that the maths requires for a token, forward and backward. Recomputation does not count."""
    lm, config = work.lm, work.lm.config.get_text_config()
    flops = 0.0
    for name, weight in lm.named_parameters(remove_duplicate=False):
        module = owner_of(lm, name)[0]
        if isinstance(module, Linear | Experts):
            used = lm.family.experts_a_token / module.num_experts if isinstance(module, Experts) else 1
            flops += (
                work.counts.get(name, weight.numel()) * used * (2 if work.draft else 6 if weight.requires_grad else 4)
            )
    flops += 6 * work.added if work.draft else 0
    lengths = data.sizes.lengths if len(data.train) else {work.longest: 1}
    keys = sum(count * length**2 for length, count in lengths.items()) / sum(map(math.prod, lengths.items())) / 2
    linears = {name: module for name, module in lm.named_modules() if isinstance(module, Linear)}
    widths = [module.in_features for name, module in linears.items() if name.endswith(".o_proj")]
    queries = sum(widths) / len(widths) if widths else lm.get_output_embeddings().in_features
    for kind in getattr(config, "layer_types", None) or ["full_attention"] * len(blocks_of(lm)):
        seen = {"full_attention": keys, "sliding_attention": min(keys, getattr(config, "sliding_window", 0) or keys)}
        flops += (4 if work.draft else 12) * queries * seen.get(kind, 0)
    return flops
