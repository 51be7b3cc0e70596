"""The memory plan: what a run will need on each rank, on the host and on disk, from the model on the meta device."""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from common import ranks
from common.checks import Finding
from common.console import gib, say, warn
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.files import bytes_in, free_bytes
from common.flags import Flags
from common.run.engine import Sharding
from fast_lm.model.build import blocks_of, parameter_counts
from fast_lm.model.family import Family
from fast_lm.model.linear import is_adapter
from fast_lm.model.trained_modules import TrainedModules
from fast_lm.plan.activations import mlp_results, offloaded_activations
from fast_lm.plan.gpus import USUAL_SHARE, Gpu, gpu_of, wait_for_host
from fast_lm.plan.host import host_memory
from fast_lm.plan.terms import GIB, TERMS, flops_a_token
from fast_lm.plan.workload import Workload

USABLE_SHARE = {"cuda": 0.9, "cpu": 0.6}  # for a micro-batch that we choose; other programs need host memory too
SHORT_RUN_ROWS = 5000  # longer runs are planned for their longest rows meeting in one micro-batch
OPTIONAL = "MLP results"  # kept only where there is room, and else computed again
ESTIMATED = ("activations", "working memory", "runtime", OPTIONAL)
HOST_SECONDS = {False: 1.5e-3, True: 4e-3}  # to launch a block, without and with recomputation
QUANTIZED_BYTES = 0.516  # of a weight in the cache, with its scales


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
    host_limit: float = math.inf
    host_activations: int = 0  # a part of `host_bytes`
    work: Workload | None = None
    flops_a_token: float = 0.0  # from `review` on
    host_seconds: float = 0.0  # to launch a micro-batch
    chosen: dict[str, Any] = field(default_factory=dict)  # the flags that the run has turned on to fit
    gpu: Gpu | None = None
    hours: float | None = None  # of a dry run on a known GPU
    remark: str = ""  # on the run's speed
    fits_with_shorter_rows: bool = False  # of a run without --max_length that does not fit

    @property
    def peak_bytes(self) -> int:
        return sum(self.per_rank.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.device_bytes and self.host_bytes <= self.host_limit

    @property
    def tokens_that_fit(self) -> int:
        """The most tokens in a micro-batch that leave the device a margin; at least 1."""
        room = self.usable_share * self.device_bytes - self.peak_bytes + self.per_rank["activations"]
        room += self.per_rank.get(OPTIONAL, 0)
        most = room * self.tokens / max(self.per_rank["activations"], 1)
        if self.host_activations:
            most = min(most, self.tokens * (1 + (self.host_limit - self.host_bytes) / self.host_activations))
        return max(1, int(most))

    def review(self, config: Flags, data: Data, sampler: BatchSampler) -> list[Finding]:
        """Estimates the run's speed, and holds the longest row against the model's context and against memory."""
        self._estimate_speed(config, data, sampler)
        if not (self.family and len(data.train)):
            return []
        longest, context = data.longest, self.family.context
        beyond_context = context and 0 < context < longest
        usual = min(longest, data.sizes.length_that_keeps(0.99))
        keeps = f"--max_length {usual} keeps 99% of the rows in full."
        findings = []
        if beyond_context:
            message = f"A row has {longest:,} tokens, beyond the {context:,} that the model knows."
            if config.max_length:
                warn(f"{message} See --rope_scaling.")
            else:
                fix = f"Cut rows with --max_length {context} or less, or see --rope_scaling."
                findings.append(Finding("long_rows", f"{message} {keeps} {fix}"))
        if self.fits_with_shorter_rows:
            findings.append(Finding("long_rows", f"Rows of {longest:,} tokens do not fit. {keeps} {self.advice}"))
        self.family.admit_rows(longest)
        return findings

    def _estimate_speed(self, config: Flags, data: Data, sampler: BatchSampler) -> None:
        self.gpu = gpu_of(config)
        self.flops_a_token = flops_a_token(self.work, data) if self.work else 0.0
        if not (self.gpu and self.flops_a_token):
            return
        seconds_a_token = self.flops_a_token / (USUAL_SHARE * self.gpu.flops)
        if config.dry_run and len(data.train):
            tokens = data.sizes.tokens * sampler.steps / sampler.steps_per_epoch
            self.hours = tokens * seconds_a_token / self.ranks / 3600
        if self.tokens * seconds_a_token < self.host_seconds:
            self.remark = wait_for_host(config, sampler)

    @property
    def peak_tokens_per_second(self) -> float | None:
        """What all ranks would do at their GPUs' peak rate."""
        return self.ranks * self.gpu.flops / self.flops_a_token if self.gpu and self.flops_a_token else None

    def layers(self, config: Flags, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any] | None:
        """Returns what the run puts on its base model, for run.json."""
        return TrainedModules.of(self.model, tokenizer, config).as_json() if self.model else None

    def summary(self) -> str:
        return (
            f"{self.trainable_parameters:,} trained parameters beside {self.parameters:,}; "
            f"base weights of {gib(self.base_weight_bytes)} on each rank"
        )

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
            "chosen": self.chosen,
            "fullest_micro_batch": self.tokens,
            "flops_a_token": self.flops_a_token,
            "host_seconds": self.host_seconds,
            "peak_tokens_per_second": self.peak_tokens_per_second,
            "estimated_hours": self.hours,
            "batching": self.family and self.family.batching,
        }

    def show(self) -> None:
        if self.gpu and self.hours:
            say(
                f"An estimate from its FLOPs: {self.hours:.3g} hours on {self.ranks} x {self.gpu.name}, at "
                f"{USUAL_SHARE:.0%} of the peak rate."
            )
        if self.remark:
            say(self.remark)
        say(f"Memory on each of {self.ranks} ranks, with micro-batches of up to {self.tokens:,} tokens:")
        for name, size in {**self.per_rank, "peak": self.peak_bytes, "available": self.device_bytes}.items():
            say(f"  {name:<16} {gib(size):>14}")
        say(
            f"Host memory: {gib(self.host_bytes)}"
            + (f" of {gib(self.host_limit)}" if self.host_limit < math.inf else "")
        )
        say("Disk: " + ", ".join(f"{name} {gib(size)}" for name, size in self.disk.items()))
        say("The run fits." if self.fits else f"The run does not fit. {self.advice}")

    def check_room(self, run_folder: Path, cache: Path) -> list[Finding]:
        """Returns the checks that fail if this machine lacks room for what is counted exactly. If only the estimate of
        the activations does not fit, it warns."""
        if self.remark:
            say(self.remark)
        problems = []
        exact = sum(size for name, size in self.per_rank.items() if name not in ESTIMATED)
        if exact > self.device_bytes:
            needs = f"Weights and optimiser alone need {gib(exact)} on each rank, which has {gib(self.device_bytes)}."
            problems.append(f"{needs} {self.advice}")
        elif self.peak_bytes > self.device_bytes:
            warn(
                f"the run needs about {gib(self.peak_bytes)} on each rank and has {gib(self.device_bytes)}. "
                f"{self.advice}"
            )
        elif not self.fits:
            warn(f"the run needs {gib(self.host_bytes)} of host memory and has {gib(self.host_limit)}. {self.advice}")

        results = self.disk["checkpoints"] + self.disk["result"] - bytes_in(run_folder.glob("checkpoint-*"))
        for folder, need, fix in (
            (run_folder, results, "Lower --keep_checkpoints, or move --output_dir."),
            (cache, self.disk["cache"] - bytes_in([cache / "quantized"]), "Move --cache_dir."),
        ):
            if need > free_bytes(folder):
                problems.append(f"{folder} needs {gib(need)} more, and has {gib(free_bytes(folder))} free. {fix}")
        return [Finding("no_room", problem) for problem in problems]


def make_plan(
    flags: Flags,
    lm: PreTrainedModel,
    data: Data,
    schedule: BatchSampler,
    sharding: Sharding | None = None,
    device_bytes: int | None = None,
    draft: torch.nn.Module | None = None,
    draft_bytes_a_token: int = 0,
) -> Plan:
    """Estimates the run's memory and disk. A `draft` is any model that trains beside a frozen `lm`."""
    tokens = _fullest_micro_batch(flags, data, schedule)
    longest = min(data.max_tokens(1, flags), flags.max_length or sys.maxsize)
    work = Workload(flags, lm, sharding or Sharding(), tokens, draft, draft_bytes_a_token, longest)
    sizes = {"draft" if draft and name == "adapters" else name: term(work) for name, term in TERMS.items()}
    offloaded = _offloaded(work)
    per_rank = {name: 0 if name in offloaded else size for name, size in sizes.items()}

    counts = parameter_counts(draft) if draft else work.counts
    trained = sum(counts[name] for name in work.trained)
    parameters = sum(size for name, size in work.counts.items() if not is_adapter(name))
    parameters += sum(buffer.numel() for name, buffer in lm.named_buffers() if name.endswith(".weight"))  # routers
    only_added = work.added == sum(work.trained.values())
    disk = {
        "cache": int(sum(work.quantized) * QUANTIZED_BYTES),
        "checkpoints": 12 * trained * (flags.keep_checkpoints + 1),
        "result": 4 * trained if only_added else parameters * work.dtype.itemsize,
        "merge": work.published_bytes if only_added and not draft else 0,
    }
    if work.device_type == "cuda":
        waiting = sum(sizes[name] for name in offloaded) + work.streamed_bytes + offloaded_activations(work)
        host_bytes = _ranks_on_a_node(flags) * (waiting + 3 * GIB)
        host_bytes += disk["result"] if only_added else 0  # rank 0 holds a whole adapter while it writes `final/`
    else:
        host_bytes = _ranks_on_a_node(flags) * sum(sizes.values())

    device_bytes = device_bytes or free_device_bytes(flags)
    if work.device_type == "cuda" and (spared := mlp_results(work)):
        if sum(per_rank.values()) + spared <= USABLE_SHARE["cuda"] * device_bytes:
            per_rank[OPTIONAL] = spared

    return Plan(
        micro_batch_size=schedule.micro_batch_size,
        ranks=flags.planned_ranks,
        parameters=parameters,
        trainable_parameters=trained,
        base_weight_bytes=sizes["base weights"],
        per_rank=per_rank,
        host_bytes=host_bytes,
        disk=disk,
        device_bytes=device_bytes,
        advice="",
        family=lm.family,
        tokens=tokens,
        usable_share=USABLE_SHARE[work.device_type],
        model=None if draft else lm,
        host_limit=_host_limit(flags) if work.device_type == "cuda" else math.inf,
        host_activations=_ranks_on_a_node(flags) * offloaded_activations(work),
        work=work,
        host_seconds=len(blocks_of(lm)) * HOST_SECONDS[bool(flags.gradient_checkpointing)],
    )


def free_device_bytes(config: Flags) -> int:
    """Returns the memory that a rank may use: of the planned GPU, of this one as far as it is free, or of the host."""
    if config.gpu_memory_gb or config.plan_gpus:
        return int((config.gpu_memory_gb or 80) * 2**30 * 0.99)
    if ranks.on_gpu():
        return torch.cuda.mem_get_info(ranks.device())[0] + torch.cuda.memory_reserved(ranks.device())
    return int((config.host_memory_gb or 0) * 2**30 or host_memory()) // ranks.on_node()


def _fullest_micro_batch(flags: Flags, data: Data, sampler: BatchSampler) -> int:
    """Returns the most tokens that a micro-batch of this run can hold."""
    longest, limit = data.max_tokens(1, flags), flags.max_length or sys.maxsize
    if sampler.micro_batch_size == 1:  # advice asks for a shorter --max_length than the rows have
        return longest if data.is_grouped or longest == limit + 1 else min(longest, limit)
    if len(data.train) and sampler.steps * sampler.global_batch_size <= SHORT_RUN_ROWS:
        return sampler.max_tokens(flags.planned_ranks)
    rows = sampler.micro_batch_size
    most = longest * rows if sampler.is_padded() else data.max_tokens(rows, flags)
    return min(most, max(sampler.micro_batch_tokens or most, longest))


def _offloaded(work: Workload) -> set[str]:
    """Names the terms that wait in host memory."""
    names = set()
    if work.device_type == "cuda" and work.sharding.offload_optimizer:
        names |= {"optimiser", "gradients"}
    if work.device_type == "cuda" and work.sharding.offload_weights:
        names.add("base weights")
    return names


def _ranks_on_a_node(flags: Flags) -> int:
    return min(flags.plan_gpus, 8) if flags.plan_gpus else ranks.on_node()


def _host_limit(flags: Flags) -> float:
    """Returns a node's memory. That of other hardware is unknown, unless a flag states it."""
    if flags.host_memory_gb:
        return flags.host_memory_gb * GIB
    return math.inf if flags.plan_gpus or flags.gpu_memory_gb else host_memory()
