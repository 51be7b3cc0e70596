"""What a memory plan is made for."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from common.flags import Flags
from common.run.engine import Sharding
from fast_lm.model.build import blocks_of, owner_of, parameter_counts
from fast_lm.model.experts import Experts
from fast_lm.model.linear import Linear, is_adapter
from fast_lm.weights.quantized_formats import expected_codec, quantization_of, weight_schemes
from fast_lm.weights.skeleton import load_config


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
    longest: int = 0  # of a row

    @property
    def own_tokens(self) -> int:
        return math.ceil(self.tokens / self.flags.sp_size)

    @property
    def streamed_bytes(self) -> int:
        """The quantised weights that wait on the host."""
        if self.device_type != "cuda" or not self.flags.offload_weights:
            return 0
        return (
            sum(weight.numel() for weight in self.lm.parameters() if weight.dtype == torch.uint8) + self.base_sizes[-1]
        )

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

    @cached_property
    def published_bytes(self) -> int:
        """About the size of the base's files, and so of a merge in their format."""
        stated = _stated_quantization(self.flags)
        in_blocks = {
            name: size for name, size in self.counts.items() if re.search(r"\.\d+\.", name) and not is_adapter(name)
        }
        experts = sum(size for name, size in in_blocks.items() if isinstance(owner_of(self.lm, name)[0], Experts))
        dense = sum(in_blocks.values()) - experts
        rest = sum(size for name, size in self.counts.items() if name not in in_blocks and not is_adapter(name))
        floats = (self.lm.config.dtype or torch.bfloat16).itemsize
        is_fp8 = "fp8" in str(stated.get("quant_method")) or any(x.get("num_bits") == 8 for x in weight_schemes(stated))
        dense_bytes = expert_bytes = 1.0 if is_fp8 else floats
        if codec := expected_codec(stated, (1024, 1024)):
            expert_bytes = codec.size / 1024**2
            dense_bytes = dense_bytes if experts else expert_bytes
        mtp_share = (getattr(self.lm.config, "num_nextn_predict_layers", 0) or 0) / len(blocks_of(self.lm))
        return int((experts * expert_bytes + dense * dense_bytes) * (1 + mtp_share) + rest * floats)

    @property
    def autocasts(self) -> bool:
        """Whether the model's own weights are fp32 masters, which each matmul casts."""
        return self.trained_itemsize != self.dtype.itemsize and self.added < sum(self.trained.values())

    def share(self, size: float, from_stage: int) -> int:
        """Returns a rank's part of what ZeRO splits from that stage on."""
        return int(size / self.flags.planned_ranks if self.sharding.stage >= from_stage else size)


def _stated_quantization(flags: Flags) -> dict[str, Any]:
    config = load_config(flags)
    return quantization_of(config, flags.model) | {"expert_dtype": getattr(config, "expert_dtype", None)}


def _published_extra(flags: Flags, lm: PreTrainedModel) -> int:
    """Returns the bytes that published 4-bit codes take beyond ours: those of the experts, or of a dense model."""
    stated = _stated_quantization(flags)
    stacks = [(len(m.owned), codec) for m in lm.modules() if isinstance(m, Experts) for codec in m.codecs.values()]
    stacks = stacks or [(1, module.codec) for module in lm.modules() if isinstance(module, Linear) and module.codec]
    return sum(count * ((expected_codec(stated, codec.shape) or codec).size - codec.size) for count, codec in stacks)
