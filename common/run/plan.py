"""The memory plan: what a run will need on each rank, on the host and on disk, from the model on the meta device."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from common import ranks
from common.console import gib, say, warn
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.flags import Flags
from common.model.blocks import GatedMLP
from common.model.build import blocks_of, parameter_counts
from common.model.experts import CHUNK_ELEMENTS, Experts
from common.model.family import Family
from common.model.linear import Linear
from common.model.lora import is_adapter
from common.ops.cross_entropy import CHUNK_LOGITS
from common.weights.hub import load_config
from common.weights.quantized_formats import expected_codec, quantization_of

GIB = 2**30
RUNTIME_BYTES = {"cuda": 3 * GIB, "cpu": int(0.65 * GIB)}  # CUDA, NCCL and kernels; Python and its libraries
ALLOCATOR_SLACK = {"cuda": 1.05, "cpu": 1.35}  # the holes that short-lived tensors leave between kept ones
USABLE_SHARE = {"cuda": 0.9, "cpu": 0.6}  # for a micro-batch that we choose; other programs need host memory too
SHORT_RUN_ROWS = 5000  # longer runs are planned for their longest rows meeting in one micro-batch
UNEVEN_ROUTING = 2  # the busiest expert rank's rows, against the mean


@dataclass(frozen=True)
class Sharding:
    """What an engine splits over the ranks. ZeRO's stage 1 is the optimiser, 2 adds the gradients, 3 the weights."""

    stage: int = 0
    offload_optimizer: bool = False
    offload_weights: bool = False
    state_bytes: int = 8  # for each trained weight at stage 0, beside the weight and its gradient


@dataclass
class Plan:
    """The bytes that a run is expected to need, and those that it has."""

    micro_batch_size: int
    ranks: int
    parameters: int
    trainable_parameters: int
    base_weight_bytes: int
    per_rank: dict[str, int]
    host_bytes: int
    disk: dict[str, int]
    device_bytes: int
    advice: str
    family: Family | None = None
    tokens: int = 0  # of the fullest micro-batch
    usable_share: float = 1.0
    model: PreTrainedModel | None = None  # if it is what trains

    @property
    def peak_bytes(self) -> int:
        return sum(self.per_rank.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.device_bytes

    @property
    def tokens_that_fit(self) -> int:
        """The most tokens in a micro-batch that leave the device a margin; at least 1."""
        room = self.usable_share * self.device_bytes - self.peak_bytes + self.per_rank["activations"]
        return max(1, int(room * self.tokens / max(self.per_rank["activations"], 1)))

    def as_json(self) -> dict[str, Any]:
        return {
            "parameters": self.parameters,
            "trainable_parameters": self.trainable_parameters,
            "base_weight_bytes_per_rank": self.base_weight_bytes,
            "peak_bytes_per_rank": self.peak_bytes,
            "host_bytes": self.host_bytes,
            "disk_bytes": sum(self.disk.values()),
            "fits": self.fits,
            "bytes_per_rank": self.per_rank,
            "bytes_on_disk": self.disk,
            "ranks": self.ranks,
            "batching": self.family and self.family.batching,
        }

    def show(self) -> None:
        say(f"Memory on each of {self.ranks} ranks, with micro-batches of up to {self.tokens:,} tokens:")
        for name, size in {**self.per_rank, "peak": self.peak_bytes, "available": self.device_bytes}.items():
            say(f"  {name:<16} {gib(size):>14}")
        say(f"Host memory: {gib(self.host_bytes)}")
        say("Disk: " + ", ".join(f"{name} {gib(size)}" for name, size in self.disk.items()))
        say("The run fits." if self.fits else f"The run does not fit. {self.advice}")

    def warn_if_short(self, run_folder: Path, cache: Path) -> None:
        if not self.fits:
            warn(
                f"the run needs about {gib(self.peak_bytes)} on each rank and has {gib(self.device_bytes)}. "
                f"{self.advice}"
            )
        if self.host_bytes > (host := psutil.virtual_memory().total):
            warn(f"the run needs about {gib(self.host_bytes)} of host memory and has {gib(host)}. Use more nodes.")
        for folder, need, fix in (
            (
                run_folder,
                self.disk["checkpoints"] + self.disk["result"],
                "Lower --keep_checkpoints or move --output_dir.",
            ),
            (cache, 0 if (cache / "quantized").exists() else self.disk["cache"], "Move --cache_dir."),
        ):
            if folder.exists() and need > (free := shutil.disk_usage(folder).free):
                warn(f"{folder} needs about {gib(need)} and has {gib(free)} free. {fix}")


def planned_ranks(flags: Flags) -> int:
    """Returns the ranks to plan for: --plan_gpus, or else this run's."""
    return flags.plan_gpus or ranks.world_size()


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


def make_plan(
    flags: Flags,
    lm: PreTrainedModel,
    data: Data,
    schedule: BatchSampler,
    sharding: Sharding | None = None,
    draft: torch.nn.Module | None = None,
    draft_bytes_a_token: int = 0,
) -> Plan:
    """Estimates the run's memory and disk. A `draft` is any model that trains beside a frozen `lm`."""
    micro_batch_size = schedule.micro_batch_size
    is_short = len(data.train) and schedule.steps * schedule.global_batch_size <= SHORT_RUN_ROWS
    if is_short:
        tokens = schedule.max_tokens(planned_ranks(flags))
    else:
        longest = data.max_tokens(1, flags.max_length)
        most = (
            longest * micro_batch_size if schedule.is_padded() else data.max_tokens(micro_batch_size, flags.max_length)
        )
        tokens = min(most, max(schedule.micro_batch_tokens or most, longest))
    sharding, count, dtype = sharding or Sharding(), planned_ranks(flags), flags.compute_dtype
    kind = "cuda" if flags.plans_for_gpu else "cpu"
    local_ranks = min(count, 8) if flags.plan_gpus else int(os.environ.get("LOCAL_WORLD_SIZE", count))
    sizes, trained_sizes = parameter_counts(lm), parameter_counts(draft or lm)
    weights = dict((draft or lm).named_parameters())
    trainable = {name: weight.numel() for name, weight in weights.items() if weight.requires_grad}
    own, in_all = sum(trainable.values()), sum(trained_sizes[name] for name in trainable)
    added = sum(size for name, size in trainable.items() if draft or is_adapter(name))

    def split(size: float, from_stage: int) -> int:
        return int(size / count if sharding.stage >= from_stage else size)

    item = dtype.itemsize if sharding.stage else 4  # an engine keeps its masters with the optimiser
    base = [weight for name, weight in lm.named_parameters() if not is_adapter(name)]
    base_sizes = [weight.numel() * (item if weight.requires_grad else weight.element_size()) for weight in base]
    base_sizes.append(_published_extra(flags, lm))
    base_bytes = (sum(base_sizes) if draft else split(sum(base_sizes), 3)) + sum(
        buffer.nbytes for buffer in lm.buffers()
    )
    state_bytes = 2 if "8bit" in str(getattr(flags, "optim", "")) else sharding.state_bytes
    per_rank = {
        "base weights": base_bytes,
        "draft" if draft else "adapters": split(added * item, 3),
        "gradients": split(own * item, 2),
        "optimiser": split(own * (16 if sharding.stage else state_bytes), 1),
    }
    offloaded = ["optimiser", "gradients"] * sharding.offload_optimizer + ["base weights"] * sharding.offload_weights
    host = sum(per_rank[name] for name in offloaded)
    if kind == "cuda":
        per_rank |= dict.fromkeys(offloaded, 0)

    try:
        (kept, passing), layers = layer_activations(lm, dtype), len(blocks_of(lm))
    except Exception as error:  # an estimate must never end a run
        warn(f"the plan leaves out this model's activations, which it cannot estimate ({error!r}).")
        kept = passing = layers = 0
    activations, casts = tokens * draft_bytes_a_token, 0
    if not draft:
        inputs = lm.get_output_embeddings().in_features * dtype.itemsize
        if item != dtype.itemsize and any(weight.requires_grad for weight in base):
            # Autocast over fp32 masters: the states are fp32, and backward keeps each product's cast inputs.
            kept, inputs = kept + 4 * inputs, 2 * inputs
            in_blocks = sum(weight.numel() for weight in blocks_of(lm).parameters() if weight.requires_grad)
            casts = in_blocks * dtype.itemsize // (max(layers, 1) if flags.gradient_checkpointing else 1)
        activations = tokens * (layers * inputs + kept if flags.gradient_checkpointing else layers * kept)
    head = lm.get_output_embeddings().weight
    logits = 2 * CHUNK_LOGITS[kind] if draft else min(CHUNK_LOGITS[kind], tokens * len(head))
    logits *= 4 + 2 * (dtype != torch.float32)
    logits += head.numel() * (4 * head.requires_grad + dtype.itemsize * (head.dtype != dtype))
    packed = [sizes[name] for name, weight in lm.named_parameters() if weight.dtype == torch.uint8]
    dequantised = min(max(packed, default=0), max(CHUNK_ELEMENTS[kind], 2**24)) * dtype.itemsize
    gathered = 2 * max(base_sizes) if sharding.stage == 3 else 0
    per_rank["activations"] = int(ALLOCATOR_SLACK[kind] * (activations + tokens * passing))
    per_rank["working memory"] = max(logits, dequantised) + gathered + casts
    per_rank["runtime"] = RUNTIME_BYTES[kind]

    if flags.gpu_memory_gb or flags.plan_gpus:
        available = int((flags.gpu_memory_gb or 80) * GIB * 0.99)
    elif kind == "cuda":
        available = torch.cuda.get_device_properties(ranks.device()).total_memory
    else:
        available = psutil.virtual_memory().total // local_ranks
    parameters = sum(size for name, size in sizes.items() if not is_adapter(name)) + sum(
        b.numel() for b in _router_weights(lm)
    )
    only_added = added == own
    disk = {
        "cache": int(sum(packed) * 0.516),
        "checkpoints": 12 * in_all * (flags.keep_checkpoints + 1),
        "result": 4 * in_all if only_added else parameters * dtype.itemsize,
        "merge": 2 * parameters * (only_added and not draft),
    }
    if kind == "cuda":  # rank 0 also holds a whole adapter while it writes `final/`
        host = local_ranks * (host + 3 * GIB) + 4 * in_all * only_added
    else:
        host = local_ranks * sum(per_rank.values())
    advice = _advice(flags, per_rank, available, micro_batch_size)
    return Plan(
        micro_batch_size,
        count,
        parameters,
        in_all,
        base_bytes,
        per_rank,
        host,
        disk,
        available,
        advice,
        lm.family,
        tokens,
        USABLE_SHARE[kind],
        None if draft else lm,
    )


def _published_extra(flags: Flags, lm: PreTrainedModel) -> int:
    """Returns the bytes that published 4-bit codes take beyond ours: those of the experts, or of a dense model."""
    config = load_config(flags)
    stated = quantization_of(config, flags.model) | {"expert_dtype": getattr(config, "expert_dtype", None)}
    stacks = [(len(m.owned), codec) for m in lm.modules() if isinstance(m, Experts) for codec in m.codecs.values()]
    stacks = stacks or [(1, module.codec) for module in lm.modules() if isinstance(module, Linear) and module.codec]
    return sum(count * ((expected_codec(stated, codec.shape) or codec).size - codec.size) for count, codec in stacks)


def _router_weights(lm: PreTrainedModel) -> list[torch.Tensor]:
    return [buffer for name, buffer in lm.named_buffers() if name.endswith(".weight")]


def _advice(flags: Flags, per_rank: dict[str, int], available: int, micro_batch_size: int) -> str:
    if sum(per_rank.values()) - per_rank["activations"] <= available:
        fixes = ["lower --micro_batch_size or --micro_batch_tokens"] * (micro_batch_size > 1)
        fixes += ["turn on --gradient_checkpointing"] * (not flags.gradient_checkpointing) + ["lower --max_length"]
        return f"The activations are too large: {', or '.join(fixes)}."
    return f"Weights and optimiser alone are too large: {flags.memory_advice}."
