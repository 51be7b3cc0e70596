"""Full or LoRA tuning in a plain DeepSpeed loop, at any ZeRO stage, on a corpus larger than memory.

    make zero-lora                                      # a small real model on the bundled sample
    make zero-lora DATA=book.txt ARGS='--lora_dim 8'
    make zero-lora GPUS=8 MODEL=openlm-research/open_llama_13b DATA=chats.jsonl ARGS='--zero_stage 3 --offload'

Raw data becomes a partitioned parquet cache, of which one partition is in memory at a time; a cache that jllm wrote
is read as it is. The result is a full model, with any LoRA merged in.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from peft import LoraConfig
from transformers import PreTrainedModel, get_scheduler

from common import Auto, LanguageModelFlags, Optim, Schedule, UserError, entry_point, flag, ranks, say, start
from common.data import Batch, load_tokenizer, prepare_data
from common.engines import DeepSpeedSetup
from common.run import RunFolder, TrainingRun, adamw, by_rate, require_plain_adamw, warmup_of, with_warmup
from fast_lm import FastLM, add_adapters, empty_model, find_targets

# ---- config

BETAS = (0.9, 0.95)


@dataclass
class Config(LanguageModelFlags):
    data: str | None = flag(None, "raw data in any form, or a cache folder; without it, a sample", "--train_data")
    max_length: int | None = flag(None, aliases="--seq_length")
    micro_batch_size: int | None = flag(None, auto=1)
    num_epochs: float | None = flag(None, aliases="--num_train_epochs")
    seed: int = flag(1234)
    gradient_checkpointing: bool | None = flag(None, "recompute activations; by default, unless only LoRA is trained")

    per_device_train_batch_size: int | None = flag(None, "rows in a forward pass; else 1", positive=True, free=True)
    gradient_accumulation_steps: int | None = flag(None, "such passes in a step; else 1", positive=True, free=True)
    zero_stage: int | None = flag(None, "0 to 3; without it, 0, or 2 with --offload", free=True)
    offload: bool = flag(False, "keep the optimiser, and at stage 3 the weights, in host memory", free=True)
    deepspeed_config: str | None = flag(None, "DeepSpeed file to use instead of those two flags", free=True)
    lora_dim: int | None = flag(None, "rank of each adapter; 0 is full tuning", "--lora_r", auto=0, not_negative=True)
    lora_alpha: float | None = flag(None, "adapters are scaled by alpha / rank; else twice the rank", positive=True)
    lora_dropout: float | None = flag(None, "dropout on the adapters' input", auto=0.0, share=True)
    lora_module_name: str | Auto = flag(None, "parts of the names of the modules to adapt", auto="self_attn,mlp")
    lora_targets: str | None = flag(None, "their last names instead, such as q_proj,v_proj; or all-linear")
    only_optimize_lora: bool | None = flag(None, "with false, the embeddings, norms and head train beside LoRA")
    full_learning_rate: float | None = flag(None, "of weights that train in full beside adapters", not_negative=True)
    weight_decay: float = flag(0.01, "AdamW's decay; not on norms and biases", not_negative=True)
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping", not_negative=True)
    optim: Optim = flag("adamw_torch", "at stage 0 in fp32 also adamw_8bit, paged_adamw_8bit, paged_adamw_32bit")
    lr_scheduler_type: Schedule = flag("cosine", "or linear, constant, ..., as in transformers")
    num_warmup_steps: float = flag(0.0, "warm-up; below 1, a share of the run", "--warmup_steps", not_negative=True)
    partition_tokens: int = flag(
        8_388_608, "tokens in a partition of a new cache: 8 bytes of memory each", positive=True
    )
    steps_per_print: int = flag(10, "steps between progress lines, without a terminal", positive=True, free=True)

    window_length: ClassVar = 2048
    sample_settings: ClassVar = {"global_batch_size": 4, "micro_batch_size": 4, "eval_fraction": 0.125}
    memory_savers: ClassVar = [
        {"zero_stage": 3}, {"offload": True},
        {"lora_dim": 8, "only_optimize_lora": True, "gradient_checkpointing": True},
    ]  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zero_stage not in (None, 0, 1, 2, 3):
            raise UserError(f"--zero_stage is {self.zero_stage}; it must be 0, 1, 2 or 3.")
        if self.only_optimize_lora and not (self.lora_dim or self.init_adapter):
            raise UserError("--only_optimize_lora leaves nothing to train without --lora_dim. Add --lora_dim 8.")
        if self.lora_targets and self.lora_module_name:
            raise UserError("--lora_targets and --lora_module_name both choose the modules. Keep one.")
        if self.only_optimize_lora is False or not (self.lora_dim or self.init_adapter):
            self.choose(gradient_checkpointing=True)
        self.choose(micro_batch_size=self.per_device_train_batch_size)

    def choose_automatic_values(self) -> Self:
        if self.lora_dim:
            self.choose(lora_alpha=2.0 * self.lora_dim, only_optimize_lora=True)
        self.choose(lora_alpha=16.0)  # beside --init_adapter, which has its own
        return super().choose_automatic_values()

    def requested_rows_per_rank(self) -> int | None:
        """Returns a rank's rows in a step, if a flag decides them."""
        if self.per_device_train_batch_size is None and self.gradient_accumulation_steps is None:
            return None
        return (self.per_device_train_batch_size or self.rows_per_rank) * (self.gradient_accumulation_steps or 1)


def set_up_deepspeed(config: Config) -> DeepSpeedSetup:
    """Takes the user's DeepSpeed file, or else the bundled one for --zero_stage and --offload."""
    if config.deepspeed_config:
        zero = DeepSpeedSetup(config, config.deepspeed_config)
        if config.zero_stage is not None or config.offload:
            say("The DeepSpeed file overrides --zero_stage and --offload.")
        if blocks := sorted({"optimizer", "scheduler"} & set(zero.config)):
            say(f'The DeepSpeed file\'s {" and ".join(blocks)} override the flags, except where they say "auto".')
        return zero
    stage = (2 if config.offload else 0) if config.zero_stage is None else config.zero_stage
    if config.offload and stage == 0:
        say("ZeRO stage 0 has nothing to offload, so this runs as stage 1; the result is the same.")
        stage = 1
    zero = DeepSpeedSetup(config, f"zero{stage}.json")
    if config.offload:
        parts = ("optimizer", "param") if stage == 3 else ("optimizer",)
        for part in parts:
            zero.config["zero_optimization"][f"offload_{part}"] = {"device": "cpu", "pin_memory": True}
    return zero


# ---- model


def lora_targets(config: Config, lm: PreTrainedModel) -> list[str]:
    if config.lora_targets or (config.init_adapter and "lora_module_name" not in config.given):
        return find_targets(lm, config.lora_targets or "all-linear")
    return find_targets(lm, config.lora_module_name, flag="--lora_module_name", by_part=True)


def build_model(config: Config) -> FastLM:
    """Builds the model on the meta device; `load_weights` fills it."""
    lm = empty_model(config)
    if not (config.lora_dim or config.init_adapter):
        config.warn_of_unused_lora_flags("Add --lora_r 8.")
        return FastLM(lm, config)

    # EDIT: what is trained
    adapters = LoraConfig(
        r=config.lora_dim,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        use_rslora=config.use_rslora,
        target_modules=lora_targets(config, lm),
    )
    add_adapters(lm, config, adapters)
    if not (config.only_optimize_lora or config.init_adapter):
        for module in lm.modules():  # all but the matrices that have an adapter
            for name, weight in module.named_parameters(recurse=False):
                weight.requires_grad |= name == "bias" or not getattr(module, "lora", None)
    return FastLM(lm, config)


# ---- loss


def compute_loss(engine: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """This micro-batch's part of the step's loss."""
    token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    return token_losses.sum() * batch.loss_weight


# ---- loop


def make_engine(config: Config, run: TrainingRun, model: FastLM, zero: DeepSpeedSetup) -> Any:
    import deepspeed

    sampler = run.sampler
    warmup = warmup_of(config.num_warmup_steps, sampler.steps)
    values = {"betas": list(BETAS), "eps": 1e-8, "weight_decay": config.weight_decay}
    ds_config = zero.filled(sampler, model.width, warmup_num_steps=warmup or 1, **values)
    vectors = {name for name, weight in model.named_parameters() if weight.dim() == 1}  # ZeRO-3 will flatten all
    model.load_weights(zero.partitioner())

    # EDIT: the optimiser and its schedule
    weights = dict(model.named_parameters())
    groups = by_rate([(name, weight) for name, weight in weights.items() if name not in vectors], config)
    groups += by_rate([(name, weight) for name, weight in weights.items() if name in vectors], config, weight_decay=0.0)
    settings: dict[str, Any] = {"lr": config.learning_rate, "betas": BETAS, "weight_decay": config.weight_decay}
    if "optimizer" in ds_config:
        optimizer = None
    elif zero.sharding.offload_optimizer:
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, **settings)
    else:
        optimizer = adamw(config.optim)(groups, **settings)

    def make_scheduler(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        return get_scheduler(with_warmup(config.lr_scheduler_type, warmup), optimizer, warmup, sampler.steps)

    scheduler = None if "scheduler" in ds_config else make_scheduler
    return deepspeed.initialize(
        model=model, optimizer=optimizer, model_parameters=groups, lr_scheduler=scheduler, config=ds_config
    )[0]


def train(config: Config, run: TrainingRun, model: FastLM, zero: DeepSpeedSetup) -> None:
    engine = make_engine(config, run, model, zero)
    last_update = zero.attach(run, model.lm, engine)  # this also loads the newest checkpoint
    run.print_every = config.steps_per_print

    def evaluate(step: int) -> None:
        loss = run.evaluate(engine, run.data.held_out)["eval/loss"]
        run.metrics.log(step, {"eval/perplexity": math.exp(min(loss, 700))})

    if run.evaluation_due(0):
        evaluate(0)
    for step in run.steps():
        batches = run.sampler.batches(step)
        learning_rate = engine.get_lr()[0]
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(engine, batch)
            step_loss += loss.detach()
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # clips and updates after the last micro-batch

        grad_norm, skipped = last_update()
        run.end_step(batches, ranks.all_reduce_sum(step_loss).item(), grad_norm, learning_rate, skipped)
        if run.evaluation_due(step):
            evaluate(step)
        if run.save_due(step):
            run.save(step)


# ---- main


@entry_point
def main(config: Config) -> None:
    ranks.connect(even_alone=True)
    zero = set_up_deepspeed(config)
    folder = RunFolder(config, __file__, zero.rows_per_rank(config.requested_rows_per_rank()))
    if zero.sharding.stage or config.compute_dtype != torch.float32 or "optimizer" in zero.config:
        require_plain_adamw(config.optim, "ZeRO", "Remove it, or use stage 0 with --dtype fp32, or coder_sft.")
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, partition_tokens=config.partition_tokens)
    run = folder.start(build_model, data, tokenizer, set_up_deepspeed)
    if run is None:  # a dry run, or nothing is left to train
        return
    train(config, run, run.model, zero)
    run.finish(as_adapter=False)


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
