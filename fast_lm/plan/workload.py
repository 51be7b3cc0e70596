"""What a memory plan is made for."""

import copy
import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from common.flags import Flags
from common.run.engine import Sharding
from fast_lm.model.build import blocks_of, owner_of, parameter_counts
from fast_lm.model.experts import Experts
from fast_lm.model.linear import Linear, is_adapter
from fast_lm.weights.quantized_formats import expected_codec, quantization_of, weight_schemes
from fast_lm.weights.skeleton import load_config

IN_MLP = re.compile(r"mlp|feed_forward|moe|ffn|expert")


class Matrix(NamedTuple):
    """A kind of weight that tokens are multiplied by."""

    out_features: int
    in_features: int
    experts: int  # 0 for a dense one
    is_quantized: bool
    is_packable: bool  # see `Experts.decodes_in_product`
    is_trained: bool
    is_in_mlp: bool
    is_last: bool  # of its block
    is_head: bool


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
    widths: Any = None  # of its activations, once they are known

    @property
    def own_tokens(self) -> int:
        return math.ceil(self.tokens / self.flags.sp_size)

    def varied(self, tokens: int, **changes: Any) -> "Workload":
        """Returns it for other micro-batches and memory flags. What depends only on the model is not computed again."""
        for name, member in vars(Workload).items():
            if isinstance(member, cached_property):
                getattr(self, name)
        other = copy.copy(self)
        other.tokens, other.flags = tokens, copy.copy(self.flags)
        vars(other.flags).update(changes)
        return other

    @cached_property
    def layers(self) -> int:
        return len(blocks_of(self.lm))

    @cached_property
    def width(self) -> int:
        return self.head.in_features

    @cached_property
    def head(self) -> Any:
        return self.lm.get_output_embeddings()

    @property
    def recomputed(self) -> int:
        """The blocks that backward computes again."""
        if not (self.flags.gradient_checkpointing and self.lm.supports_gradient_checkpointing):
            return 0
        return min(self.flags.recompute_blocks or self.layers, self.layers)

    @cached_property
    def recomputes_single_blocks(self) -> bool:
        return isinstance(blocks_of(self.lm)[0], GradientCheckpointingLayer)

    @cached_property
    def has_flash(self) -> bool:
        """Whether attention runs in the flash kernel."""
        is_capped = getattr(self.lm.config.get_text_config(), "attn_logit_softcapping", None)
        is_packed = self.lm.family.batching == "packed"
        return self.device_type == "cuda" and self.dtype == torch.bfloat16 and is_packed and not is_capped

    @cached_property
    def quantized_by_block(self) -> list[int]:
        """The bytes of each block's quantised weights."""
        sizes = [sum(x.numel() for x in own.parameters() if x.dtype == torch.uint8) for own in blocks_of(self.lm)]
        return [int(size * (1 + self.base_sizes[-1] / max(sum(sizes), 1))) for size in sizes]

    @property
    def streamed_blocks(self) -> list[int]:
        """The bytes of each block whose quantised weights wait on the host."""
        is_streamed = self.device_type == "cuda" and self.flags.offload_weights
        return self.quantized_by_block[: self.flags.offload_blocks] if is_streamed else []

    @property
    def streamed_bytes(self) -> int:
        return sum(self.streamed_blocks)

    @cached_property
    def matrices(self) -> Counter[Matrix]:
        found: Counter[Matrix] = Counter()
        for path, module in self.lm.named_modules():
            is_in_mlp = bool(IN_MLP.search(path))
            if isinstance(module, Linear):
                traits = bool(module.codec), False, module.weight.requires_grad, is_in_mlp
                is_last = path.endswith("mlp.down_proj")
                found[Matrix(module.out_features, module.in_features, 0, *traits, is_last, module is self.head)] += 1
            elif isinstance(module, Experts):
                for name, shape in module.shapes.items():
                    traits = name in module.codecs, name in module.packable, getattr(module, name).requires_grad, True
                    found[Matrix(*shape, module.num_experts, *traits, name == "down_proj", False)] += 1
        return found

    @cached_property
    def attention_width(self) -> float:
        """The values that attention gives for a token, in an average block."""
        linears = {name: module for name, module in self.lm.named_modules() if isinstance(module, Linear)}
        sizes = [module.in_features for name, module in linears.items() if name.endswith(".o_proj")]
        return sum(sizes) / len(sizes) if sizes else self.width

    @cached_property
    def windows(self) -> list[float]:
        """How far each block with attention sees."""
        config = self.lm.config.get_text_config()
        reach = {"full_attention": math.inf, "sliding_attention": getattr(config, "sliding_window", 0) or math.inf}
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * self.layers
        return [reach[kind] for kind in kinds if kind in reach]

    def attention_flops(self, keys: float) -> float:
        """Of a token's forward pass, if it attends to so many keys where there is no window."""
        return 4 * self.attention_width * sum(min(keys, window) for window in self.windows)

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

    @cached_property
    def own_trained(self) -> int:
        return sum(self.trained.values())

    @cached_property
    def trained_in_all(self) -> int:
        """The trained elements of all ranks' experts, and of all else."""
        counts = parameter_counts(self.draft) if self.draft else self.counts
        return sum(counts[name] for name in self.trained)

    @cached_property
    def trained_in_experts(self) -> int:
        names = [] if self.draft else self.trained
        return sum(self.counts[name] for name in names if isinstance(owner_of(self.lm, name)[0], Experts))

    @cached_property
    def base_bytes(self) -> int:
        return sum(self.base_sizes)

    @cached_property
    def buffer_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.lm.buffers())

    @cached_property
    def has_sinks(self) -> bool:
        return any(name.endswith("sinks") for name in self.counts)

    @cached_property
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
        mtp_share = (getattr(self.lm.config, "num_nextn_predict_layers", 0) or 0) / self.layers
        return int((experts * expert_bytes + dense * dense_bytes) * (1 + mtp_share) + rest * floats)

    @property
    def autocasts(self) -> bool:
        """Whether the model's own weights are fp32 masters, which each matmul casts."""
        return self.trained_itemsize != self.dtype.itemsize and self.added < self.own_trained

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
