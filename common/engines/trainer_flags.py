"""One TrainingArguments from three sources that may disagree: our flags, its own flags, and a DeepSpeed file."""

import argparse
import dataclasses
import os
from typing import Any

import torch
from accelerate import PartialState
from transformers import TrainingArguments

from common import ranks
from common.console import say
from common.data.batches import BatchSampler
from common.engines.ds_config import DeepSpeedSetup, fill_ds_config, override_flag
from common.errors import UserError
from common.flags import Flags, LanguageModelFlags, RecipeFlags
from common.run.engine import Engine, Sharding
from common.run.optimizers import require_plain_adamw, warmup_of, with_warmup
from common.run.training import TrainingRun

# These would change which rows make a step, the loss, or what a checkpoint holds.
NOT_SUPPORTED = """auto_find_batch_size average_tokens_across_devices data_seed dataloader_drop_last
    enable_jit_checkpoint fsdp ignore_data_skip label_smoothing_factor neftune_noise_alpha parallelism_config
    push_to_hub save_on_each_node save_only_model train_sampling_strategy use_liger_kernel""".split()
READ_BY_RECIPE = ("per_device_train_batch_size", "gradient_accumulation_steps", "eval_strategy", "deepspeed")
OUR_DEFAULTS = {
    "optim": "adamw_torch", "logging_steps": 1, "disable_tqdm": True, "logging_nan_inf_filter": False,
    "ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False, "load_best_model_at_end": False,
    "restore_callback_states_from_checkpoint": True,
}  # fmt: skip
# TrainingArguments' names, and DeepSpeed's for the same.
IN_DEEPSPEED = {
    "adam_beta1": "beta1", "adam_beta2": "beta2", "adam_epsilon": "eps", "weight_decay": "weight_decay",
    "max_grad_norm": "gradient_clipping", "warmup_steps": "warmup_num_steps",
}  # fmt: skip
# Bytes of optimiser state for each weight, by the first part of --optim's name that matches. AdamW has 8.
STATE_BYTES = {"sgd": 0, "adafactor": 0, "4bit": 1, "8bit": 2, "lion": 4, "rmsprop": 4, "adagrad": 4}


def trainer_engine(flags: Any) -> Engine:
    """Describes Trainer to a run, with any file of --deepspeed."""
    setup = DeepSpeedSetup(flags, flags.deepspeed)
    return Engine(trainer_sharding(flags, setup), counts_micro_batches=True, resume_identity=setup.resume_identity)


def trainer_sharding(flags: Flags, setup: DeepSpeedSetup) -> Sharding:
    """Returns what the plan has to know of Trainer's engine and optimiser."""
    if setup.sharding.stage:
        return setup.sharding
    optim = flags.passed_on.get("optim", OUR_DEFAULTS["optim"])
    state = next((size for part, size in STATE_BYTES.items() if part in optim), 8)
    # On a GPU, torch's AdamW updates all weights at once through a temporary. DDP's buckets copy the gradients.
    if optim == "adamw_torch" and flags.plans_for_gpu:
        state += 4
    if flags.planned_ranks > 1:
        state += 4
    return Sharding(state_bytes=state)


def _default(name: str) -> Any:
    return next(field.default for field in dataclasses.fields(TrainingArguments) if field.name == name)


def _pass_on_declared_flags(flags: RecipeFlags) -> None:
    """Hands Trainer those of its flags that a recipe declares too, as a copy does to change their default."""
    known = {field.name for field in dataclasses.fields(TrainingArguments)}
    if unknown := sorted(flags.passed_on.keys() - known):
        raise UserError(f"Unknown flag --{unknown[0]}. See --help.")
    for name, value in flags.values().items():
        trainers_name = flags.engine_aliases.get(f"--{name}", name).removeprefix("--")
        is_ours = name in LanguageModelFlags.__dataclass_fields__ or name in READ_BY_RECIPE
        if trainers_name in known and not is_ours and value is not None:
            flags.passed_on.setdefault(trainers_name, value)


def settle_trainer_flags(flags: RecipeFlags, deepspeed: str | None) -> DeepSpeedSetup:
    """Refuses the Trainer flags that cannot be honoured, decides the dtype, and reads any DeepSpeed file."""
    _pass_on_declared_flags(flags)
    given = flags.passed_on
    if warmup_ratio := getattr(flags, "warmup_ratio", None):
        if given.setdefault("warmup_steps", warmup_ratio) != warmup_ratio:
            raise UserError("--warmup_ratio and --warmup_steps are the same setting, with different values. Keep one.")
    for name in NOT_SUPPORTED:
        if given.get(name, _default(name)) != _default(name):
            raise UserError(f"--{name} is not supported: the recipe makes its own steps and checkpoints. Remove it.")
    if given.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy") or given.get("save_strategy") == "best":
        raise UserError("Schedules and saves cannot follow the held-out loss here. Use --load_best_model_at_end.")
    if given.get("use_cpu") and ranks.on_gpu():
        raise UserError("To train on the CPU, set DEVICE=cpu instead of --use_cpu.")

    asked: set[Any] = {name for name in ("bf16", "fp16") if given.get(name)} | ({flags.dtype} - {"auto"})
    if len(asked) > 1:
        raise UserError(
            f"The flags ask for both {' and '.join(sorted(asked))}. Keep one of --dtype, --bf16 and --fp16."
        )
    flags.dtype = asked.pop() if asked else "fp32" if given.get("bf16") is False else "auto"
    if flags.compute_dtype == torch.float16 and not flags.plans_for_gpu:
        raise UserError("Trainer has no fp16 loss scaling on the CPU. Use --dtype bf16 or fp32.")
    if flags.compute_dtype == torch.float16 and "fused" in given.get("optim", ""):
        raise UserError("A fused --optim hides the steps that fp16's loss scaling skips. Use --optim adamw_torch.")

    setup = DeepSpeedSetup(flags, deepspeed)
    ds_config = setup.config
    if setup.sharding.stage and "optimizer" not in ds_config:
        require_plain_adamw(given.get("optim", ""), "ZeRO", "Remove it, or --deepspeed.")
    if block := ds_config.get("scheduler"):
        say(
            f"The DeepSpeed file overrides --lr_scheduler_type with {block['type']}. Remove that block to use the flag."
        )
        override_flag(flags, "max_steps", block.get("params", {}).get("total_num_steps"))
    if block := ds_config.get("optimizer"):
        say(f"The DeepSpeed file overrides --optim with {block['type']}, which decays norms and biases too.")
    return setup


def _agree_with_deepspeed(
    arguments: argparse.Namespace, flags: Flags, schedule: BatchSampler, ds_config: dict[str, Any], width: int
) -> dict[str, Any]:
    """Returns the filled config, and sets `arguments` to what it states, since Trainer refuses any difference."""
    optimizer, scheduler = (ds_config.get(block, {}).get("params", {}) for block in ("optimizer", "scheduler"))
    stated = ds_config | optimizer | scheduler
    if isinstance(stated.get("betas"), list):
        stated["beta1"], stated["beta2"] = stated["betas"]
    for name, key in IN_DEEPSPEED.items():
        override_flag(arguments, name, stated.get(key))
    arguments.warmup_steps = max(
        arguments.warmup_steps, int("scheduler" in ds_config)
    )  # DeepSpeed's schedules refuse 0
    values = {key: getattr(arguments, name) for name, key in IN_DEEPSPEED.items()}
    values |= {"lr": flags.learning_rate, "betas": [arguments.adam_beta1, arguments.adam_beta2]}
    filled = fill_ds_config(ds_config, schedule, flags.compute_dtype, width, values)
    if "lr" in optimizer:
        filled["optimizer"]["params"]["lr"] = flags.learning_rate  # files with a scheduler often say 0 here
    if not ranks.on_gpu():  # there TrainingArguments allows bf16 only with use_cpu, which by itself turns DeepSpeed off
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
        arguments.accelerator_config = {"use_configured_state": True}
    return filled


def training_arguments(
    run: TrainingRun, schedule: BatchSampler, ds_config: dict[str, Any] | None, width: int
) -> TrainingArguments:
    """Returns the TrainingArguments for this run's steps, dtype and engine."""
    flags = run.config
    arguments = argparse.Namespace(**{name: _default(name) for name in IN_DEEPSPEED} | OUR_DEFAULTS | flags.passed_on)
    arguments.warmup_steps = warmup_of(arguments.warmup_steps, schedule.steps)
    arguments.lr_scheduler_type = with_warmup(getattr(arguments, "lr_scheduler_type", "linear"), arguments.warmup_steps)
    if ds_config:
        ds_config = _agree_with_deepspeed(arguments, flags, schedule, ds_config, width)
    # The run decides when to save; Trainer's own strategies only have to agree with each other.
    intervals = {"epoch": schedule.steps_per_epoch, "no": schedule.steps}
    flags.save_steps = intervals.get(flags.passed_on.get("save_strategy", ""), flags.save_steps)
    strategy = "no" if not run.evaluates else "steps" if flags.eval_steps else "epoch"
    settings = vars(arguments) | {
        "output_dir": str(run.folder),
        "resume_from_checkpoint": None,
        "use_cpu": not ranks.on_gpu(),
        "deepspeed": ds_config,
        "bf16": flags.compute_dtype == torch.bfloat16,
        "fp16": flags.compute_dtype == torch.float16,
        "seed": flags.seed % 2**32,  # its limit; the run seeds each step itself
        "learning_rate": flags.learning_rate,
        "max_steps": schedule.steps,
        "per_device_train_batch_size": schedule.micro_batch_size,
        "gradient_accumulation_steps": schedule.micro_batches,
        "eval_strategy": strategy,
        "eval_steps": flags.eval_steps,
        "eval_on_start": run.evaluation_due(0),
        "save_strategy": strategy if arguments.load_best_model_at_end else "no",
        "save_steps": flags.eval_steps or 1,
        "report_to": "none",  # the run does that
    }
    try:
        return TrainingArguments(**settings)
    except (ValueError, ImportError) as error:
        raise UserError(f"TrainingArguments refuses these flags: {error}") from None
