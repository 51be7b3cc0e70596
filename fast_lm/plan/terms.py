"""The terms of the memory plan: each is the bytes that one kind of tensor takes on a rank."""

from collections.abc import Callable

import torch

from fast_lm.model.experts import CHUNK_ELEMENTS
from fast_lm.ops.cross_entropy import CHUNK_LOGITS
from fast_lm.ops.kernels import TRIAL_BYTES
from fast_lm.ops.recompute import MOST_REMEMBERED_TOKENS
from fast_lm.plan.activations import activations
from fast_lm.plan.workload import Workload

GIB = 2**30
RUNTIME_BYTES = {"cuda": GIB, "cpu": int(0.65 * GIB)}  # CUDA and its kernels; Python and its libraries
NCCL_BYTES = 2 * GIB
HALF_KERNEL_BYTES = GIB  # in half precision a CPU builds and keeps a kernel for every shape


def base_weights(work: Workload) -> int:
    weights = work.base_bytes if work.draft else work.share(work.base_bytes, 3)
    streamed = work.streamed_bytes - max(work.streamed_blocks, default=0)  # one block at a time visits the device
    return weights - streamed + work.buffer_bytes


def adapters(work: Workload) -> int:
    return work.share(work.added * work.trained_itemsize, 3)


def gradients(work: Workload) -> int:
    return work.share(work.own_trained * work.trained_itemsize, 2)


def optimiser(work: Workload) -> int:
    state_bytes = 2 if "8bit" in str(getattr(work.flags, "optim", "")) else work.sharding.state_bytes
    return work.share(work.own_trained * (16 if work.sharding.stage else state_bytes), 1)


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
    has_nccl = work.device_type == "cuda" and (work.flags.planned_ranks > 1 or work.sharding.stage > 0)
    return RUNTIME_BYTES[work.device_type] + HALF_KERNEL_BYTES * is_half_on_cpu + NCCL_BYTES * has_nccl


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
    head = work.head.weight
    chunk = CHUNK_LOGITS[work.device_type]
    logits = 2 * chunk if work.draft else min(chunk, work.tokens * len(head))
    gradient = 4 * head.numel() if head.requires_grad else 0
    cast = head.numel() * work.dtype.itemsize if head.dtype != work.dtype else 0
    return logits * (4 if work.dtype == torch.float32 else 6) + gradient + cast


def _casts(work: Workload) -> int:
    if not work.autocasts:
        return 0
    trained = {own: count for own, count in work.matrices.items() if own.is_trained and not own.is_head}
    size = sum(count * own.out_features * own.in_features * (own.experts or 1) for own, count in trained.items())
    size *= work.dtype.itemsize
    return size * max(work.layers - work.recomputed, 1) // work.layers
