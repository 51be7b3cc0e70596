"""One micro-batch of a recipe's own model and loss at a real model's size, with no weights read from disk."""

import functools
import importlib
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.measure import quietly
from benchmarks.models import DEEPSEEK, GPT_OSS, LLAMA, QWEN_MOE, config_of
from common.data.batches import Batch, BatchSampler
from common.data.prepare import Data
from common.data.rows import IGNORE, Row, Rows, Sizes
from common.data.stats import DataStats
from common.files import read_json
from common.run.engine import Sharding
from fast_lm.model.blocks import make_blocks_lean
from fast_lm.model.build import codec_of
from fast_lm.model.experts import Experts
from fast_lm.model.packed_lm import PackedLM
from fast_lm.ops.host import Streamer
from fast_lm.ops.published import E2M1, PublishedCodec
from fast_lm.plan.gpus import GPUS, Gpu
from fast_lm.plan.memory import OPTIONAL, Plan, free_device_bytes, make_plan

RANK = 16  # the largest of any adapter


@dataclass(frozen=True)
class Case:
    recipe: str
    model: str
    rows: int
    length: int
    flags: dict[str, Any] = field(default_factory=dict)
    shape: dict[str, Any] = field(default_factory=dict)  # changes to the model's config
    gpu: str = "H100"
    ranks: int = 1  # fake ones
    shared_tokens: int = 0  # that all rows begin with

    @property
    def card(self) -> Gpu:
        return next(gpu for gpu in GPUS if gpu.name == self.gpu)

    @property
    def capability(self) -> tuple[int, int]:
        return self.card.capability

    @property
    def ep_size(self) -> int:
        return self.flags.get("ep_size", 1)

    @property
    def layers(self) -> int:
        return config_of(self.model, **self.shape).num_hidden_layers


DENSE_LORA = {"use_lora": True, "modules_to_save": "none", "lora_rank": RANK, "lora_dropout": 0.0}
# Each is a step of one rank. `as_planned` gives it the flags that its recipe chooses.
CASES = {
    "qwen_4k": Case("qlora_moe", QWEN_MOE, 4, 1024),
    "qwen_16k": Case("qlora_moe", QWEN_MOE, 16, 1024),
    "qwen_4k_sm80": Case("qlora_moe", QWEN_MOE, 4, 1024, gpu="A100 80GB"),
    "qwen_4k_sm89": Case("qlora_moe", QWEN_MOE, 4, 1024, gpu="RTX 4090"),
    "qwen_4k_sm89_r16": Case("qlora_moe", QWEN_MOE, 4, 1024, {"lora_expert_r": 16}, gpu="RTX 4090"),
    "qwen_4k_ep2": Case("qlora_moe", QWEN_MOE, 4, 1024, {"ep_size": 2}, ranks=2),
    "deepseek_v3": Case("qlora_moe", DEEPSEEK, 16, 1024, shape={"first_k_dense_replace": 3}, ranks=8),
    "dense": Case("coder_sft", LLAMA, 2, 4096, DENSE_LORA),
}
LONG_CASES = {
    "llama_24gb": Case("qlora_moe", LLAMA, 1, 131_072, gpu="RTX 4090"),
    "llama_80gb": Case("qlora_moe", LLAMA, 1, 600_000),
    "qwen_24gb": Case("qlora_moe", QWEN_MOE, 1, 65_536, gpu="RTX 4090"),
    "qwen_80gb": Case("qlora_moe", QWEN_MOE, 1, 500_000),
    "gpt_oss_24gb": Case("qlora_moe", GPT_OSS, 1, 131_072, gpu="RTX 4090"),
    "gpt_oss_80gb": Case("qlora_moe", GPT_OSS, 1, 540_000),
}


def _save_config(case: Case, layers: int, folder: str) -> None:
    config = config_of(case.model, **case.shape | {"num_hidden_layers": layers})
    if case.model == GPT_OSS:
        config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)


def _flags_of(case: Case) -> dict[str, Any]:
    hardware = {"dry_run": True, "gpu": case.gpu, "plan_gpus": case.ranks}
    return {"dtype": "bf16", "max_length": case.length} | hardware | case.flags


def as_planned(case: Case) -> tuple[Case, int, dict[str, Any]]:
    """Plans the step by a dry run of its recipe. Returns one of its micro-batches, their number, and plan.json."""
    recipe = importlib.import_module(f"recipes.{case.recipe}")
    with tempfile.TemporaryDirectory() as folder, quietly():
        _save_config(case, case.layers, folder)
        flags = _flags_of(case) | {"global_batch_size": case.rows * case.ranks, "output_dir": f"{folder}/run"}
        recipe.main(recipe.Config(model=folder, **flags))
        plan = read_json(Path(folder) / "run" / "plan.json")
    if not plan["fits"] or "sp_size" in plan["chosen"]:
        raise SystemExit(f"{case} does not fit, or needs --sp_size, which cannot be traced.")
    count = math.ceil(case.rows / (plan["fullest_micro_batch"] // case.length))
    return replace(case, rows=math.ceil(case.rows / count), flags=case.flags | plan["chosen"]), count, plan


@dataclass
class Built:
    case: Case
    model: PackedLM
    draft: nn.Module | None
    loss: Callable[[Batch], Tensor]
    plan: Plan

    def batch(self, device: torch.device) -> Batch:
        ids = np.random.default_rng(0).integers(2, self.model.config.vocab_size, (self.case.rows, self.case.length))
        ids[:, : self.case.shared_tokens] = 7
        return Batch([Row.of(row, np.r_[IGNORE, row[1:]], "random") for row in ids], 1 / ids.size, device)


def build(case: Case, layers: int) -> Built:
    """Builds the model on the meta device, as its recipe does, and plans its memory for a GPU."""
    recipe, draft = importlib.import_module(f"recipes.{case.recipe}"), None
    with tempfile.TemporaryDirectory() as folder, quietly():
        _save_config(case, layers, folder)
        config = recipe.Config(model=folder, **_flags_of(case)).choose_automatic_values()
        if case.recipe == "eagle_draft":
            target = recipe.open_target(config)
            model, settings = target.model, recipe.derive_draft_config(config, target.model.config, None)
            with torch.device("meta"):
                draft = recipe.Draft(settings, list(range(settings["draft_vocab_size"])))
            make_blocks_lean(draft, False)
            for weight in draft.parameters():  # as DeepSpeed would
                weight.data = weight.data.to(config.compute_dtype)
        else:
            model = recipe.build_model(config)
        data = Data(Rows([]), [], DataStats(), "", Sizes())
        sampler = BatchSampler(data.train, 0, case.rows * case.ranks, case.rows, 1, 1)
        if draft:
            plan = make_plan(config, model.lm, data, sampler, draft=draft)
        else:
            plan = model.plan(config, data, sampler, Sharding(), free_device_bytes(config))
    model.checked = True
    for module in model.modules():
        if isinstance(module, Experts) and case.model == GPT_OSS:  # as it is published
            for name, shape in module.shapes.items():
                module.set_codec(name, PublishedCodec(shape, E2M1, 32, torch.float8_e8m0fnu))
        if case.ep_size > 1 and isinstance(module, Experts):
            module.dispatch = functools.partial(recipe.exchange_tokens, mock.Mock(size=lambda: case.ep_size))

    def loss(batch: Batch) -> Tensor:
        if case.recipe == "eagle_draft":
            return recipe.compute_loss(config, draft, target, batch)[0]
        if case.recipe == "qlora_moe":
            return recipe.compute_loss(config, model, model, batch)[1]
        return (
            model(batch).sum() * batch.loss_weight if case.recipe == "coder_sft" else recipe.compute_loss(model, batch)
        )

    return Built(case, model, draft, loss, plan)


def fill(built: Built, device: torch.device, with_values: bool) -> None:
    """Gives each tensor memory on the device, and each trained one a gradient, as after a step's first micro-batch."""
    streamer = Streamer(built.case.flags.get("offload_blocks")) if built.case.flags.get("offload_weights") else None
    for path, module in [*built.model.named_modules(), *(built.draft.named_modules() if built.draft else [])]:
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            new = torch.empty(old.shape, dtype=old.dtype, device=device)
            if with_values and (codec := codec_of(module, name)):
                new.copy_(codec.pack(0.02 * torch.randn(codec.shape, device=device)))  # type: ignore[union-attr]
            elif with_values and not old.is_meta:
                new.copy_(old)
            elif with_values:  # a strong embedding keeps the tokens apart, and so the routing even
                new.normal_(float(new.dim() == 1), 1 if isinstance(module, nn.Embedding) else 0.02)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
                new.grad = torch.zeros_like(new) if old.requires_grad else None
            if streamer and new.dtype == torch.uint8:
                streamer.take(new, f"{path}.{name}")
            setattr(module, name, new)


def planned_working_bytes(plan: Plan) -> int:
    """Returns what the plan expects a micro-batch to need, beside weights, gradients and optimiser."""
    return plan.per_rank["activations"] + plan.per_rank["working memory"] + plan.per_rank.get(OPTIONAL, 0)
