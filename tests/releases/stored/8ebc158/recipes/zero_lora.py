"""Full or LoRA tuning in a plain DeepSpeed loop, at any ZeRO stage, on a corpus larger than memory.

    make zero-lora                                      # a small real model on the bundled sample
    make zero-lora DATA=book.txt ARGS='--lora_dim 8 --lora_alpha 16 --only_optimize_lora'
    make zero-lora GPUS=8 MODEL=openlm-research/open_llama_13b DATA=chats.jsonl ARGS='--zero_stage 3 --offload'

Raw data becomes a partitioned parquet cache, of which one partition is in memory at a time; a cache that jllm wrote
is read as it is. The result is a whole model, with any LoRA merged in.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from transformers import get_scheduler

from common import Optim, Schedule, TuningFlags, UserError, flag, ranks, say, start
from common.data import Batch, BatchSampler, Data, load_tokenizer, prepare_data
from common.engines import DeepSpeedSetup, engine_state, guard_optimizer_step, step_was_skipped
from common.export import result_writer
from common.model import (
    Lora,
    PackedLM,
    adapt,
    empty_model,
    is_adapter,
    load_weights,
    match_modules,
    set_precision,
    warn_of_untrained_stop,
    warn_of_whole_modules,
)
from common.run import (
    Plan,
    RunFolder,
    TrainingRun,
    adamw,
    finish_run,
    make_plan,
    require_plain_adamw,
    start_run,
    warmup_of,
    with_warmup,
)

# ---- config

BETAS = (0.9, 0.95)


@dataclass
class Config(TuningFlags):
    data: str | None = flag(
        None, "raw data in any form, or a cache folder; without it, a bundled sample", "--train_data"
    )
    max_length: int = flag(2048, aliases="--seq_length")
    num_epochs: float = flag(1.0, aliases="--num_train_epochs")
    seed: int = flag(1234)
    gradient_checkpointing: bool | None = flag(
        None, "recompute activations; without it, on unless only LoRA is trained"
    )

    per_device_train_batch_size: int = flag(1, "rows in a forward pass on one rank")
    gradient_accumulation_steps: int = flag(1, "such passes in an optimiser step, unless --global_batch_size is given")
    zero_stage: int | None = flag(None, "0 to 3; without it, 0, or 2 with --offload")
    offload: bool = flag(False, "keep the optimiser, and at stage 3 the weights, in host memory")
    deepspeed_config: str | None = flag(None, "DeepSpeed file to use instead of those two flags")
    lora_dim: int = flag(0, "rank of each adapter; 0 is full tuning", "--lora_r")
    lora_alpha: float = flag(1.0, "adapters are scaled by alpha / rank")
    lora_dropout: float = flag(0.0, "dropout on the adapters' input")
    lora_module_name: str = flag("self_attn,mlp", "parts of the names of the modules to adapt")
    lora_targets: str | None = flag(None, "their last names instead, such as q_proj,v_proj; or all-linear")
    only_optimize_lora: bool = flag(False, "freeze the embeddings, norms and head too")
    weight_decay: float = flag(0.01, "AdamW's decay; not on norms and biases")
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping")
    optim: Optim = flag("adamw_torch", "at stage 0 in fp32 also adamw_8bit, paged_adamw_8bit, paged_adamw_32bit")
    lr_scheduler_type: Schedule = flag("cosine", "or linear, constant, ..., as in transformers")
    num_warmup_steps: float = flag(0.0, "warm-up steps; below 1, a share of the run", "--warmup_steps")
    partition_tokens: int = flag(2**23, "tokens in a partition of a new cache: 8 bytes of memory each")
    steps_per_print: int = flag(10, "steps between progress lines, when there is no terminal")

    sample_settings: ClassVar = {
        "global_batch_size": 4, "micro_batch_size": 4, "learning_rate": 5e-5, "eval_fraction": 0.125,
    }  # fmt: skip
    memory_savers: ClassVar = [
        {"zero_stage": 3}, {"offload": True},
        {"lora_dim": 8, "only_optimize_lora": True, "gradient_checkpointing": True},
    ]  # fmt: skip
    free_on_resume: ClassVar = {
        "per_device_train_batch_size", "gradient_accumulation_steps", "zero_stage", "offload", "deepspeed_config",
        "steps_per_print",
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("per_device_train_batch_size", "gradient_accumulation_steps")
        self.require_positive("lora_alpha", "partition_tokens", "steps_per_print")
        if self.zero_stage not in (None, 0, 1, 2, 3):
            raise UserError(f"--zero_stage is {self.zero_stage}; it must be 0, 1, 2 or 3.")
        if self.only_optimize_lora and not (self.lora_dim or self.init_adapter):
            raise UserError("--only_optimize_lora leaves nothing to train without --lora_dim. Add --lora_dim 8.")
        if self.gradient_checkpointing is None:
            self.gradient_checkpointing = not self.only_optimize_lora
        self.micro_batch_size = self.micro_batch_size or self.per_device_train_batch_size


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
        for part in ("optimizer", "param") if stage == 3 else ("optimizer",):
            zero.config["zero_optimization"][f"offload_{part}"] = {"device": "cpu", "pin_memory": True}
    return zero


# ---- model


def build_model(config: Config) -> PackedLM:
    """Builds the model on the meta device; `load_weights` fills it."""
    lm = empty_model(config)
    # EDIT: what is trained
    if config.lora_dim or config.init_adapter:
        if config.lora_targets and "lora_module_name" in config.given:
            raise UserError("--lora_targets and --lora_module_name both choose the modules. Keep one.")
        if config.lora_targets or config.init_adapter and "lora_module_name" not in config.given:
            targets = match_modules(lm, config.lora_targets or "all-linear", "--lora_targets")
        else:
            targets = match_modules(lm, config.lora_module_name, "--lora_module_name", lambda name, part: part in name)
        adapt(lm, config, targets, Lora(config.lora_dim, config.lora_alpha, config.lora_dropout))
        if not config.only_optimize_lora and not config.init_adapter:
            lm.requires_grad_(True)
            for target in targets:
                for name, weight in lm.get_submodule(target).named_parameters():
                    weight.requires_grad_(is_adapter(name) or name == "bias")
            warn_of_whole_modules(lm, "To train only those, add --only_optimize_lora.")
    else:
        config.warn_of_unused_lora_flags("Add --lora_r 8.")
    set_precision(lm, config.compute_dtype)
    return PackedLM(lm, config.compute_dtype, config.gradient_checkpointing)


# ---- loss


def compute_loss(engine: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """This micro-batch's part of the step's loss."""
    token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    return token_losses.sum() * batch.loss_weight


# ---- loop


def make_engine(config: Config, model: PackedLM, sampler: BatchSampler, zero: DeepSpeedSetup) -> Any:
    import deepspeed

    warmup = warmup_of(config.num_warmup_steps, sampler.steps)
    values = {"betas": list(BETAS), "eps": 1e-8, "weight_decay": config.weight_decay}
    ds_config = zero.filled(sampler, model.config.get_text_config().hidden_size, warmup_num_steps=warmup or 1, **values)
    vectors = {name for name, weight in model.named_parameters() if weight.dim() == 1}  # ZeRO-3 will flatten all
    load_weights(model.lm, config, zero.partitioner())

    # EDIT: the optimiser and its schedule
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for name, weight in trained if name not in vectors]},
        {"params": [weight for name, weight in trained if name in vectors], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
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


def train(config: Config, run: TrainingRun, model: PackedLM, data: Data, zero: DeepSpeedSetup) -> None:
    sampler = run.sampler
    engine = make_engine(config, model, sampler, zero)
    gradient_norm = guard_optimizer_step(engine)
    run.print_every = config.steps_per_print
    run.restore(engine_state(model.lm, engine), engine.lr_scheduler)

    def evaluate(step: int) -> None:
        run.evaluate(engine, data.held_out)
        run.metrics.log(step, {"eval/perplexity": math.exp(min(run.metrics.line["eval/loss"], 700))})

    if run.evaluation_due(0):
        evaluate(0)
    for step in run.steps():
        batches, learning_rate = sampler.batches(step), engine.get_lr()[0]
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(engine, batch)
            step_loss += loss.detach()
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # clips and updates after the last micro-batch

        run.end_step(
            batches, ranks.all_reduce_sum(step_loss).item(), gradient_norm(), learning_rate, step_was_skipped(engine)
        )
        if run.evaluation_due(step):
            evaluate(step)
        if run.save_due(step):
            run.save(step)


# ---- main


def main(config: Config) -> None:
    ranks.connect(even_alone=True)
    zero = set_up_deepspeed(config)
    rows_per_rank = config.per_device_train_batch_size * config.gradient_accumulation_steps
    folder = RunFolder(config, __file__, zero.rows_per_rank(rows_per_rank))
    if zero.sharding.stage or config.compute_dtype != torch.float32 or "optimizer" in zero.config:
        require_plain_adamw(config.optim, "ZeRO", "Remove it, or use stage 0 with --dtype fp32, or coder_sft.")
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, partition_tokens=config.partition_tokens)
    model = build_model(config)
    sampler = folder.batch_sampler(data, config.micro_batch_size or 1, model.family, fixed_count=True)
    plan = make_plan(config, model.lm, data, sampler, zero.sharding)

    def replan(config: Config, sampler: BatchSampler) -> Plan:
        return make_plan(config, build_model(config).lm, data, sampler, set_up_deepspeed(config).sharding)

    run = start_run(folder, data, sampler, plan, tokenizer, zero.resume_identity, replan)
    if run is None:
        return
    warn_of_untrained_stop(model.lm, config, tokenizer, data.tally.stop_tokens, "Remove --only_optimize_lora.")
    train(config, run, model, data, zero)
    finish_run(run, result_writer(model.lm, config, tokenizer, as_adapter=False))


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
