"""Full or LoRA tuning in a plain DeepSpeed loop, at any ZeRO stage, on a corpus larger than memory.

    make zero-lora                                      # a small real model on the bundled sample
    make zero-lora DATA=book.txt ARGS='--lora_dim 8 --lora_alpha 16 --only_optimize_lora'
    make zero-lora GPUS=8 MODEL=openlm-research/open_llama_13b DATA=chats.jsonl ARGS='--zero_stage 3 --offload'

Raw data becomes a partitioned parquet cache, of which one partition is in memory at a time; a cache that jllm wrote
is read as it is. The result is a whole model, with any LoRA merged in.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from transformers import get_scheduler

from common import ranks
from common.checkpoint.export import result_writer
from common.checkpoint.load import empty_model, load_weights, set_precision
from common.checkpoint.untrained import warn_of_untrained_stop
from common.checkpoint.zero import engine_state, partitioner
from common.console import say
from common.data.batches import Batch, Schedule
from common.data.prepare import Data, prepare_data
from common.data.tokenizer import load_tokenizer
from common.ds_config import (
    adopt,
    adopt_settings,
    fill_ds_config,
    gradient_norm_reader,
    offloads,
    read_ds_config,
    result_shaping,
    sharding_of,
    stated_rows_per_rank,
    step_was_skipped,
)
from common.entry import start
from common.errors import UserError
from common.flags import Flags, flag
from common.linear import Lora
from common.lora import add_lora, is_adapter, match_modules
from common.masking.loss import PackedLM, held_out_loss
from common.plan import make_plan
from common.run import Run

# ---- config

BETAS = (0.9, 0.95)


@dataclass
class Config(Flags):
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
    lora_dim: int = flag(0, "rank of each adapter; 0 is full tuning")
    lora_alpha: float = flag(1.0, "adapters are scaled by alpha / rank")
    lora_dropout: float = flag(0.0, "dropout on the adapters' input")
    lora_module_name: str = flag("self_attn,mlp", "parts of the names of the modules to adapt")
    only_optimize_lora: bool = flag(False, "freeze the embeddings, norms and head too")
    weight_decay: float = flag(0.01, "AdamW's decay; not on norms and biases")
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping")
    lr_scheduler_type: Literal[
        "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"
    ] = flag("cosine", "or linear, polynomial, constant, constant_with_warmup")
    num_warmup_steps: float = flag(0.0, "warm-up steps; below 1, a share of the run")
    partition_tokens: int = flag(2**23, "tokens in a partition of a new cache: 8 bytes of memory each")
    steps_per_print: int = flag(10, "steps between progress lines, when there is no terminal")

    sample_settings: ClassVar = {
        "global_batch_size": 4, "micro_batch_size": 4, "learning_rate": 5e-5, "eval_fraction": 0.125,
    }  # fmt: skip
    free_on_resume: ClassVar = {
        "per_device_train_batch_size", "gradient_accumulation_steps", "zero_stage", "offload", "deepspeed_config",
        "steps_per_print",
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(
            "per_device_train_batch_size", "gradient_accumulation_steps", "lora_alpha", "partition_tokens",
            "steps_per_print",
        )  # fmt: skip
        if self.zero_stage not in (None, 0, 1, 2, 3):
            raise UserError(f"--zero_stage is {self.zero_stage}; it must be 0, 1, 2 or 3.")
        if self.only_optimize_lora and not self.lora_dim:
            raise UserError("--only_optimize_lora leaves nothing to train without --lora_dim. Add --lora_dim 8.")
        if self.gradient_checkpointing is None:
            self.gradient_checkpointing = not self.only_optimize_lora
        self.micro_batch_size = self.micro_batch_size or self.per_device_train_batch_size


def choose_ds_config(config: Config) -> dict[str, Any]:
    if config.deepspeed_config:
        ds_config = read_ds_config(config.deepspeed_config, config.compute_dtype)
        if config.zero_stage is not None or config.offload:
            say("The DeepSpeed file overrides --zero_stage and --offload.")
        if blocks := sorted({"optimizer", "scheduler"} & set(ds_config)):
            say(f'The DeepSpeed file\'s {" and ".join(blocks)} override the flags, except where they say "auto".')
        adopt_settings(config, ds_config)
        adopt(config, "grad_clip", ds_config.get("gradient_clipping"))
        return ds_config
    stage = (2 if config.offload else 0) if config.zero_stage is None else config.zero_stage
    if config.offload and stage == 0:
        say("ZeRO stage 0 has nothing to offload, so this runs as stage 1; the result is the same.")
        stage = 1
    ds_config = read_ds_config(f"zero{stage}.json", config.compute_dtype)
    if config.offload:
        for part in ("optimizer", "param") if stage == 3 else ("optimizer",):
            ds_config["zero_optimization"][f"offload_{part}"] = {"device": "cpu", "pin_memory": True}
    return ds_config


# ---- model


def build_model(config: Config) -> PackedLM:
    """Still without memory."""
    lm = empty_model(config)
    # EDIT: what is trained
    if config.lora_dim:
        targets = match_modules(lm, config.lora_module_name, "--lora_module_name", lambda name, part: part in name)
        add_lora(lm, targets, Lora(config.lora_dim, config.lora_alpha, config.lora_dropout))
        if not config.only_optimize_lora:
            lm.requires_grad_(True)
            for target in targets:
                for name, weight in lm.get_submodule(target).named_parameters():
                    weight.requires_grad_(is_adapter(name) or name == "bias")
    set_precision(lm, config.compute_dtype)
    return PackedLM(lm, config.compute_dtype, config.gradient_checkpointing)


# ---- loss


def compute_loss(engine: Any, batch: Batch) -> torch.Tensor:
    """This micro-batch's part of the step's loss."""
    token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    return token_losses.sum() * batch.weight


# ---- loop


def make_engine(config: Config, model: PackedLM, schedule: Schedule, ds_config: dict[str, Any]) -> Any:
    import deepspeed

    warmup = math.ceil(config.num_warmup_steps * (schedule.steps if config.num_warmup_steps < 1 else 1))
    values = {"lr": config.learning_rate, "betas": list(BETAS), "eps": 1e-8, "weight_decay": config.weight_decay}
    values |= {"gradient_clipping": config.grad_clip, "warmup_num_steps": max(warmup, 1)}
    ds_config = fill_ds_config(
        ds_config, schedule, config.compute_dtype, model.config.get_text_config().hidden_size, values
    )
    vectors = {name for name, weight in model.named_parameters() if weight.dim() == 1}  # ZeRO-3 will flatten all
    load_weights(model.lm, config, partitioner(ds_config, config.compute_dtype))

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
    elif offloads(ds_config, "optimizer"):
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, **settings)
    else:
        optimizer = torch.optim.AdamW(groups, **settings, fused=True)

    def make_scheduler(optimizer: Any) -> Any:
        return get_scheduler(config.lr_scheduler_type, optimizer, warmup, schedule.steps)

    scheduler = None if "scheduler" in ds_config else make_scheduler
    return deepspeed.initialize(
        model=model, optimizer=optimizer, model_parameters=groups, lr_scheduler=scheduler, config=ds_config
    )[0]


def train(config: Config, run: Run, model: PackedLM, data: Data, schedule: Schedule, ds_config: dict[str, Any]) -> None:
    engine = make_engine(config, model, schedule, ds_config)
    gradient_norm = gradient_norm_reader(engine)
    run.print_every = config.steps_per_print
    run.attach(engine_state(model.lm, engine), engine.lr_scheduler)

    def evaluate(step: int) -> None:
        loss = held_out_loss(engine, data.held_out, schedule.micro_batch_size)
        run.log(step, {"eval/loss": loss, "eval/perplexity": math.exp(min(loss, 700))})

    if run.evaluation_due(0):
        evaluate(0)
    for step in run.steps():
        batches, learning_rate = schedule.batches(step), engine.get_lr()[0]
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(engine, batch)
            step_loss += loss.detach()
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # clips and updates after the last micro-batch

        run.log_step(
            step, batches, ranks.total(step_loss).item(), gradient_norm(), learning_rate, step_was_skipped(engine)
        )
        if run.evaluation_due(step):
            evaluate(step)
        if run.save_due(step):
            run.save(step)


# ---- main


def main(config: Config) -> None:
    ranks.connect(even_alone=True)
    ds_config = choose_ds_config(config)
    rows_per_rank = config.per_device_train_batch_size * config.gradient_accumulation_steps
    run = Run(config, __file__, stated_rows_per_rank(config, ds_config, rows_per_rank))
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, partition_tokens=config.partition_tokens)
    model = build_model(config)
    schedule = run.schedule(data, config.micro_batch_size or 1)
    plan = make_plan(config, model.lm, data, schedule, sharding_of(ds_config))
    if not run.begin(data, plan, tokenizer, result_shaping(ds_config)):
        return
    warn_of_untrained_stop(model.lm, config, tokenizer, data.tally.stop_tokens, "Remove --only_optimize_lora.")
    train(config, run, model, data, schedule, ds_config)
    run.finish(result_writer(model.lm, config, tokenizer, as_adapter=False))


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
