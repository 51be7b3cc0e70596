"""The terms of the memory plan: each is the bytes that one kind of tensor takes on a rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn
from transformers import PreTrainedModel

from common.console import warn
from common.flags import Flags
from common.run.start import Sharding
from fast_lm.model.blocks import GatedMLP
from fast_lm.model.build import blocks_of, parameter_counts
from fast_lm.model.experts import CHUNK_ELEMENTS, Experts
from fast_lm.model.linear import Linear, is_adapter
from fast_lm.ops.cross_entropy import CHUNK_LOGITS
from fast_lm.weights.quantized_formats import expected_codec, quantization_of
from fast_lm.weights.skeleton import load_config

GIB = 2**30
RUNTIME_BYTES = {"cuda": 3 * GIB, "cpu": int(0.65 * GIB)}  # CUDA, NCCL and kernels; Python and its libraries
ALLOCATOR_SLACK = {"cuda": 1.05, "cpu": 1.35}  # the holes that short-lived tensors leave between kept ones
UNEVEN_ROUTING = 2  # the busiest expert rank's rows, against the mean


@dataclass
class Workload:
    """What is planned: a model on the meta device, under an engine, on micro-batches of `tokens`. A `draft` is any
    model that trains beside a frozen `lm`."""

    flags: Flags
    lm: PreTrainedModel
    sharding: Sharding
    tokens: int
    draft: nn.Module | None = None
    draft_bytes_a_token: int = 0

    @property
    def device_type(self) -> str:
        return "cuda" if self.flags.plans_for_gpu else "cpu"

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.flags.compute_dtype

    @property
    def trained_itemsize(self) -> int:
        return self.dtype.itemsize if self.sharding.stage else 4  # an engine keeps its masters with the optimiser

    @cached_property
    def counts(self) -> dict[str, int]:
        return parameter_counts(self.lm)

    @cached_property
    def trained(self) -> dict[str, int]:
        """The elements of each trained weight on this rank."""
        weights = (self.draft or self.lm).named_parameters()
        return {name: weight.numel() for name, weight in weights if weight.requires_grad}

    @property
    def added(self) -> int:
        """The trained elements that the base model does not have."""
        return sum(size for name, size in self.trained.items() if self.draft or is_adapter(name))

    @cached_property
    def base_sizes(self) -> list[int]:
        base = [weight for name, weight in self.lm.named_parameters() if not is_adapter(name)]
        sizes = [x.numel() * (self.trained_itemsize if x.requires_grad else x.element_size()) for x in base]
        return [*sizes, _published_extra(self.flags, self.lm)]

    @cached_property
    def quantized(self) -> list[int]:
        """The elements of each quantised weight, in the whole model."""
        return [self.counts[name] for name, weight in self.lm.named_parameters() if weight.dtype == torch.uint8]

    @property
    def autocasts(self) -> bool:
        """Whether the model's own weights are fp32 masters, which each product casts."""
        return self.trained_itemsize != self.dtype.itemsize and self.added < sum(self.trained.values())

    def share(self, size: float, from_stage: int) -> int:
        """Returns a rank's part of what ZeRO splits from that stage on."""
        return int(size / self.flags.planned_ranks if self.sharding.stage >= from_stage else size)


def base_weights(work: Workload) -> int:
    weights = sum(work.base_sizes) if work.draft else work.share(sum(work.base_sizes), 3)
    return weights + sum(buffer.nbytes for buffer in work.lm.buffers())


def adapters(work: Workload) -> int:
    return work.share(work.added * work.trained_itemsize, 3)


def gradients(work: Workload) -> int:
    return work.share(sum(work.trained.values()) * work.trained_itemsize, 2)


def optimiser(work: Workload) -> int:
    state_bytes = 2 if "8bit" in str(getattr(work.flags, "optim", "")) else work.sharding.state_bytes
    return work.share(sum(work.trained.values()) * (16 if work.sharding.stage else state_bytes), 1)


def activations(work: Workload) -> int:
    try:
        kept, passing = layer_activations(work.lm, work.dtype)
        layers = len(blocks_of(work.lm))
    except Exception as error:  # an estimate must never end a run
        warn(f"the plan leaves out this model's activations, which it cannot estimate ({error!r}).")
        return 0
    block_input = work.lm.get_output_embeddings().in_features * work.dtype.itemsize
    if work.autocasts:  # the states are fp32, and backward keeps each product's cast input
        kept += 4 * block_input
        block_input *= 2
    if work.draft:
        a_token = work.draft_bytes_a_token
    elif work.flags.gradient_checkpointing:
        a_token = layers * block_input + kept
    else:
        a_token = layers * kept
    return int(ALLOCATOR_SLACK[work.device_type] * work.tokens * (a_token + passing))


def working_memory(work: Workload) -> int:
    """A chunk of logits or of decoded weights, the weights that ZeRO-3 has gathered, and autocast's copies."""
    decoded = min(max(work.quantized, default=0), max(CHUNK_ELEMENTS[work.device_type], 2**24)) * work.dtype.itemsize
    gathered = 2 * max(work.base_sizes) if work.sharding.stage == 3 else 0
    return max(_logits(work), decoded) + gathered + _casts(work)


def runtime(work: Workload) -> int:
    return RUNTIME_BYTES[work.device_type]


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


def layer_activations(lm: PreTrainedModel, dtype: torch.dtype) -> tuple[int, int]:
    """Returns the bytes a token that backward needs from an average block, and those that only live while it runs."""
    head, layers = lm.get_output_embeddings(), len(blocks_of(lm))
    kept = passing = 0
    for module in lm.modules():
        dropout = 2 if getattr(module, "lora", None) and module.lora.dropout else 0  # the mask and the dropped input
        if isinstance(module, Linear) and module is not head:
            kept += module.in_features * (1 + dropout) + module.out_features
        elif isinstance(module, GatedMLP) and module.recomputes:
            dropped = getattr(module.down_proj, "lora", None) and module.down_proj.lora.dropout
            kept -= module.down_proj.in_features * (4 if dropped else 2)
        elif isinstance(module, Experts):
            width, inner = module.shapes["down_proj"]
            is_split = len(module.owned) < module.num_experts
            rows = lm.family.experts_a_token * (UNEVEN_ROUTING if is_split else 1)
            kept += rows * (width + (3 if module.is_swiglu else 5) * inner + dropout * (width + inner))
            passing = rows * (3 * width if is_split else width + 2 * inner)
    return kept * dtype.itemsize // layers, max(passing, kept // layers // 2) * dtype.itemsize


def _published_extra(flags: Flags, lm: PreTrainedModel) -> int:
    """Returns the bytes that published 4-bit codes take beyond ours: those of the experts, or of a dense model."""
    config = load_config(flags)
    stated = quantization_of(config, flags.model) | {"expert_dtype": getattr(config, "expert_dtype", None)}
    stacks = [(len(m.owned), codec) for m in lm.modules() if isinstance(m, Experts) for codec in m.codecs.values()]
    stacks = stacks or [(1, module.codec) for module in lm.modules() if isinstance(module, Linear) and module.codec]
    return sum(count * ((expected_codec(stated, codec.shape) or codec).size - codec.size) for count, codec in stacks)
