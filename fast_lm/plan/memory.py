"""The memory plan: what a run will need on each rank, on the host and on disk, from the model on the meta device."""

import copy
import math
import sys
from dataclasses import dataclass, field
from functools import cached_property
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
from common.hub import has_local_weights
from common.run.engine import Sharding
from fast_lm.model.family import Family
from fast_lm.model.linear import is_adapter
from fast_lm.model.load import quantized_cache
from fast_lm.model.trained_modules import TrainedModules
from fast_lm.plan.activations import mlp_results, offloaded_activations
from fast_lm.plan.gpus import Gpu, gpu_of, rates_of, wait_for_host
from fast_lm.plan.host import host_memory
from fast_lm.plan.terms import GIB, TERMS
from fast_lm.plan.timing import Rows, StepTime, flops_a_token, step_time
from fast_lm.plan.workload import Workload

USABLE_SHARE = {"cuda": 0.9, "cpu": 0.6}  # for a plan that we choose; other programs need host memory too
SHORT_RUN_ROWS = 5000  # longer runs are planned for their longest rows meeting in one micro-batch
OPTIONAL = "MLP results"  # kept only where there is room, and else computed again
ESTIMATED = ("activations", "working memory", "runtime", OPTIONAL)
MEANINGS = {
    "base weights": "the model as it is held",
    "adapters": "in fp32, or the engine's copies",
    "draft": "its weights",
    "gradients": "of all that trains",
    "optimiser": "its state and its temporaries, with any master weights and DDP's buckets",
    "activations": "estimated, for the fullest micro-batch",
    "working memory": "a chunk of logits or of decoded weights, and the engine's copies",
    "runtime": "CUDA and NCCL, or Python on a CPU",
    OPTIONAL: "kept because there is room",
    "reference": "a frozen copy of the trained weights",
}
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
    work: Workload
    rows: Rows
    model: PreTrainedModel | None = None  # if it is what trains
    host_limit: float = math.inf
    chosen: dict[str, Any] = field(default_factory=dict)  # the flags that the run has turned on to fit
    hours: float | None = None  # on a known GPU
    remark: str = ""  # on the run's speed
    fits_with_shorter_rows: bool = False  # of a run without --max_length that does not fit

    @property
    def family(self) -> Family:
        return self.work.lm.family

    @property
    def tokens(self) -> int:
        """Of the fullest micro-batch."""
        return self.work.tokens

    @cached_property
    def gpu(self) -> Gpu | None:
        return gpu_of(self.work.flags)

    @cached_property
    def rates(self) -> Gpu:
        return rates_of(self.work.flags)

    @property
    def time(self) -> StepTime:
        return step_time(self.work, self.rates, self.rows, self.micro_batch_size)

    def varied(self, tokens: int, **changes: Any) -> "Plan":
        """Returns the plan for other micro-batches and memory flags, on the same weights. That is quick."""
        other = copy.copy(self)
        other.work = self.work.varied(tokens, **changes)
        per_rank, other.host_bytes = _memory_of(other.work)
        other.per_rank = {name: size for name, size in self.per_rank.items() if name != OPTIONAL} | per_rank
        return other

    @property
    def peak_bytes(self) -> int:
        return sum(self.per_rank.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.device_bytes and self.host_bytes <= self.host_limit

    def fits_into(self, share: float) -> bool:
        """Whether it needs at most this share of the device, and of a GPU's host."""
        needed = self.peak_bytes - self.per_rank.get(OPTIONAL, 0)
        return needed <= share * self.device_bytes and self.host_bytes <= share * self.host_limit

    def review(self, config: Flags, data: Data, sampler: BatchSampler) -> list[Finding]:
        """Estimates the run's speed, and holds the longest row against the model's context and against memory."""
        self._estimate_speed(config, data, sampler)
        if not len(data.train):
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
        if not self.gpu:
            return
        if data.new_tokens:
            self.remark = "This run samples its own answers, whose time and memory the plan does not estimate."
            return
        if len(data.train):
            self.hours = sampler.steps * self.time.seconds / 3600
        if self.time.waits_for_host:
            self.remark = wait_for_host(config, sampler)

    @property
    def peak_tokens_per_second(self) -> float | None:
        """What all ranks would do at their GPUs' peak rate."""
        return self.ranks * self.gpu.peak_flops / flops_a_token(self.work, self.rows) if self.gpu else None

    def layers(self, config: Flags, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any] | None:
        """Returns what the run puts on its base model, for run.json."""
        return TrainedModules.of(self.model, tokenizer, config).as_json() if self.model else None

    def summary(self) -> str:
        trained = f"{self.trainable_parameters:,} trained parameters beside {self.parameters:,}"
        if not self.work.added:
            trained = f"{self.trainable_parameters:,} of {self.parameters:,} parameters are trained"
        return f"{trained}; base weights of {gib(self.base_weight_bytes)} on each rank"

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
            "gpu": self.gpu and self.gpu.name,
            "flops_a_token": flops_a_token(self.work, self.rows),
            "peak_tokens_per_second": self.peak_tokens_per_second,
            "step_seconds": self.time.seconds if self.gpu else None,
            "hours": self.hours,
            "batching": self.family.batching,
        }

    def show(self) -> None:
        if self.gpu:
            time = self.time
            total = f"{_figure(self.hours)} hours, at " if self.hours else ""
            say(f"An estimate for {self.ranks} x {self.gpu.name}: {total}{_figure(time.seconds)} s a step.")
            parts = ", ".join(f"{kind} {_figure(x)}" for kind, x in (time.device | {"the update": time.update}).items())
            say(f"  Seconds of {parts}. Meanwhile the host takes {_figure(time.host)} to launch that.")
        if self.remark:
            say(self.remark)
        say(f"Memory on each of {self.ranks} ranks, with micro-batches of up to {self.tokens:,} tokens:")
        for name, size in {**self.per_rank, "peak": self.peak_bytes, "available": self.device_bytes}.items():
            if size:
                say(f"  {name:<16} {gib(size):>14}  {MEANINGS.get(name, '')}".rstrip())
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
        to_cache = self.disk["cache"]
        if to_cache > free_bytes(cache) and has_local_weights(self.work.flags.base):  # so it may be written already
            to_cache -= bytes_in([quantized_cache(self.work.flags)])
        for folder, need, fix in (
            (run_folder, results, "Lower --keep_checkpoints, or move --output_dir."),
            (cache, to_cache, "Move --cache_dir."),
        ):
            if need > free_bytes(folder):
                problems.append(f"{folder} needs {gib(need)} more, and has {gib(free_bytes(folder))} free. {fix}")
        return [Finding("no_room", problem) for problem in problems]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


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
    tokens = fullest_micro_batch(flags, data, schedule)
    longest = min(data.max_tokens(1, flags), flags.max_length or sys.maxsize)
    work = Workload(flags, lm, sharding or Sharding(), tokens, draft, draft_bytes_a_token, longest)
    per_rank, host_bytes = _memory_of(work)
    parameters = sum(size for name, size in work.counts.items() if not is_adapter(name))
    parameters += sum(buffer.numel() for name, buffer in lm.named_buffers() if name.endswith(".weight"))  # routers
    only_added = work.added == work.own_trained
    disk = {
        "cache": int(sum(work.quantized) * QUANTIZED_BYTES),
        "checkpoints": 12 * work.trained_in_all * (flags.keep_checkpoints + 1),
        "result": 4 * work.trained_in_all if only_added else parameters * work.dtype.itemsize,
        "merge": work.published_bytes if only_added and not draft else 0,
    }

    device_bytes = device_bytes or free_device_bytes(flags)
    if work.device_type == "cuda" and (spared := mlp_results(work)):
        if sum(per_rank.values()) + spared <= USABLE_SHARE["cuda"] * device_bytes:
            per_rank[OPTIONAL] = spared

    return Plan(
        micro_batch_size=schedule.micro_batch_size,
        ranks=flags.planned_ranks,
        parameters=parameters,
        trainable_parameters=work.trained_in_all,
        base_weight_bytes=TERMS["base weights"](work),
        per_rank=per_rank,
        host_bytes=host_bytes,
        disk=disk,
        device_bytes=device_bytes,
        advice="",
        work=work,
        rows=Rows.of(data, schedule.global_batch_size, longest),
        model=None if draft else lm,
        host_limit=_host_limit(flags) if work.device_type == "cuda" else math.inf,
    )


def _memory_of(work: Workload) -> tuple[dict[str, int], int]:
    """Returns the bytes on each rank by kind, and those on a node's host."""
    sizes = {"draft" if work.draft and name == "adapters" else name: term(work) for name, term in TERMS.items()}
    if work.device_type != "cuda":
        return sizes, _ranks_on_a_node(work.flags) * sum(sizes.values())
    offloaded = _offloaded(work)
    waiting = sum(sizes[name] for name in offloaded) + work.streamed_bytes + offloaded_activations(work)
    host_bytes = _ranks_on_a_node(work.flags) * (waiting + 3 * GIB)
    if work.added == work.own_trained:  # rank 0 holds a whole adapter while it writes `final/`
        host_bytes += 4 * work.trained_in_all
    return {name: 0 if name in offloaded else size for name, size in sizes.items()}, host_bytes


def free_device_bytes(config: Flags) -> int:
    """Returns the memory that a rank may use: of the planned GPU, of this one as far as it is free, or of the host."""
    if config.plans_for_other_hardware:
        return int((config.gpu_memory_gb or rates_of(config).gib) * 2**30 * 0.99)
    if ranks.on_gpu():
        return torch.cuda.mem_get_info(ranks.device())[0] + torch.cuda.memory_reserved(ranks.device())
    return int((config.host_memory_gb or 0) * 2**30 or host_memory()) // ranks.on_node()


def fullest_micro_batch(flags: Flags, data: Data, sampler: BatchSampler) -> int:
    """Returns the most tokens that a micro-batch of this run can hold."""
    longest, limit = data.max_tokens(1, flags), flags.max_length or sys.maxsize
    if sampler.micro_batch_size == 1:  # advice asks for a shorter --max_length than the rows have
        return longest if data.is_grouped or longest == limit + 1 else min(longest, limit)
    is_short = len(data.train) and sampler.steps * sampler.global_batch_size <= SHORT_RUN_ROWS
    if is_short and not data.new_tokens:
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
    return math.inf if flags.plans_for_other_hardware else host_memory()
