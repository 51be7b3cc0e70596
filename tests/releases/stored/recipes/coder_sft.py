"""Instruction tuning on transformers' Trainer: full, LoRA, or LoRA on a 4- or 8-bit base.

    make coder-sft                                      # a small real model on the bundled sample
    make coder-sft DATA=tasks.jsonl ARGS='--use_lora --bits 4 --modules_to_save none'
    make coder-sft GPUS=8 MODEL=deepseek-ai/deepseek-coder-6.7b-instruct DATA=tasks.jsonl \\
        ARGS='--deepspeed ds_configs/zero3_offload.json --learning_rate 2e-5'

Besides the flags below it takes those of TrainingArguments, such as --optim, --weight_decay, --warmup_steps,
--lr_scheduler_type and --max_grad_norm. The result is a whole model, or a peft adapter.
"""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

from common import ranks
from common.checkpoint.export import result_writer
from common.checkpoint.load import empty_model, load_weights, set_precision
from common.checkpoint.quantized import Quantization
from common.checkpoint.state import TorchState
from common.checkpoint.untrained import warn_of_untrained_stop
from common.checkpoint.zero import engine_state, partitioner
from common.data.batches import Batch, Schedule
from common.data.prepare import Data, prepare_data
from common.data.preview import show_rows
from common.data.tokenizer import load_tokenizer
from common.ds_config import (
    gradient_norm_reader,
    result_shaping,
    sharding_of,
    stated_rows_per_rank,
    step_was_skipped,
)
from common.entry import start
from common.errors import UserError
from common.flags import Flags, flag
from common.linear import Lora
from common.lora import add_lora, block_linears, ends_with, match_modules, routed_experts
from common.masking.loss import PackedLM, held_out_loss
from common.plan import make_plan
from common.run import Run
from common.trainer_flags import settle_flags, training_arguments

# ---- config

ALL_PROJECTIONS = "q_proj,v_proj,k_proj,o_proj,gate_proj,down_proj,up_proj"
EMBEDDINGS = "embed_tokens,lm_head"


@dataclass
class Config(Flags):
    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", aliases="--model_name_or_path")
    data: str | None = flag(None, aliases="--data_path")
    max_length: int = flag(512, aliases="--model_max_length")
    learning_rate: float = flag(5e-5)
    num_epochs: float = flag(3.0, aliases="--num_train_epochs")
    keep_checkpoints: int = flag(3, aliases="--save_total_limit")
    gradient_checkpointing: bool | None = flag(False, aliases="--activation_checkpointing")
    report_to: str = flag("none", "wandb, tensorboard, or both with a comma")

    prompt_format: Literal["chat", "instruction"] | None = flag(
        None, "chat, or instruction; chat if there is a template"
    )
    use_lora: bool = flag(False, "train adapters instead of all weights")
    trainable: str = flag(ALL_PROJECTIONS, "modules to adapt; the default follows the family's own names")
    lora_rank: int = flag(8, "rank of each adapter", "--lora_r")
    lora_alpha: float = flag(32.0, "adapters are scaled by alpha / rank")
    lora_dropout: float = flag(0.1, "dropout on the adapters' input")
    modules_to_save: str = flag(EMBEDDINGS, "trained in full beside the adapters; or none")
    bits: Literal[4, 8, 16, 32] = flag(16, "4 or 8 quantise the base, 16 does not, 32 also computes in fp32")
    quant_type: Literal["nf4", "fp4"] = flag("nf4", "nf4 or fp4, for --bits 4")
    double_quant: bool = flag(True, "quantise the 4-bit scales too")
    attn_implementation: str | None = flag(None, "a stock attention on padded rows, instead of the padding-free one")
    per_device_train_batch_size: int = flag(8, "rows in a forward pass on one rank")
    gradient_accumulation_steps: int = flag(1, "such passes in an optimiser step, unless --global_batch_size is given")
    eval_strategy: Literal["no", "steps", "epoch"] | None = flag(
        None, "no (hold nothing out), steps or epoch", "--evaluation_strategy"
    )
    warmup_ratio: float | None = flag(None, "warm-up as a share of the run")
    deepspeed: str | None = flag(None, "DeepSpeed file, such as ds_configs/zero2.json")

    sample: ClassVar = "code.jsonl"
    sample_settings: ClassVar = {"num_epochs": 2.0, "eval_fraction": 0.125}
    trackers: ClassVar = {"none", "wandb", "tensorboard"}
    free_on_resume: ClassVar = {
        "per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size", "deepspeed",
        "attn_implementation", "eval_strategy", "save_strategy", "logging_steps", "logging_strategy", "bf16", "fp16",
        "resume_from_checkpoint", "run_name", "ddp_timeout", "torch_compile", "dataloader_num_workers",
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lora_rank", "lora_alpha", "per_device_train_batch_size", "gradient_accumulation_steps")
        if self.bits < 16 and not self.use_lora:
            raise UserError(f"Weights in {self.bits} bits cannot be trained. Add --use_lora, or remove --bits.")
        self.micro_batch_size = self.micro_batch_size or self.per_device_train_batch_size
        if self.bits == 32 and self.dtype == "auto":
            self.dtype = "fp32"
        if self.eval_strategy == "no":
            self.eval_fraction, self.eval_data = 0, None
        elif self.eval_strategy and (self.eval_strategy == "steps") != bool(self.eval_steps):
            raise UserError("--eval_strategy steps needs --eval_steps, and epoch excludes it. Add or remove that flag.")


# ---- model


def build_model(config: Config) -> PackedLM:
    """Still without memory."""
    quantization = Quantization(config.bits, config.quant_type, config.double_quant) if config.bits < 16 else None
    lm = empty_model(config, quantization)
    # EDIT: what is trained
    if config.use_lora:
        if set(config.trainable.split(",")) == set(ALL_PROJECTIONS.split(",")):
            targets = block_linears(lm) + routed_experts(lm)
        else:
            targets = match_modules(lm, config.trainable, "--trainable")
        add_lora(lm, targets, Lora(config.lora_rank, config.lora_alpha, config.lora_dropout))
        for module in modules_to_save(config, lm):
            module.requires_grad_(True)
    set_precision(lm, config.compute_dtype)
    return PackedLM(lm, config.compute_dtype, config.gradient_checkpointing, config.attn_implementation)


def modules_to_save(config: Config, lm: Any) -> list[torch.nn.Module]:
    by_role = {"embed_tokens": [lm.get_input_embeddings()], "lm_head": [lm.get_output_embeddings()]}
    found = []
    for entry in map(str.strip, config.modules_to_save.split(",")):
        if entry.lower() in ("", "none"):
            continue
        modules = by_role.get(entry) or [module for name, module in lm.named_modules() if ends_with(name, entry)]
        inside = [part for module in modules for part in module.modules()]
        if not modules or any(getattr(part, name, None) for part in inside for name in ("lora", "codec", "codecs")):
            raise UserError(
                f"--modules_to_save: '{entry}' is missing, quantised or has an adapter. Remove it from the list."
            )
        found += modules
    return found


# ---- loss and loop


class MicroBatches:
    """Trainer's data loader: what is left of the current epoch, already dealt to this rank."""

    def __init__(self, run: Run, schedule: Schedule) -> None:
        self.run, self.schedule = run, schedule
        self.current: list[Batch] = []

    def __len__(self) -> int:
        return self.schedule.steps_per_epoch * self.schedule.micro_batches

    def __iter__(self) -> Iterator[dict[str, Batch]]:
        while True:  # Trainer takes exactly one step's micro-batches at a time
            self.current = self.schedule.batches(self.run.step + 1)
            yield from ({"batch": batch} for batch in self.current)


class SftTrainer(Trainer):
    control: Any

    def __init__(self, run: Run, schedule: Schedule, data: Data, **kwargs: Any) -> None:
        super().__init__(eval_dataset=data.held_out, **kwargs)
        self.run, self.batches = run, MicroBatches(run, schedule)
        self.step_loss = torch.zeros((), device=ranks.device())
        self.loss_is_scaled_for_ga = True  # by `batch.weight`
        self.remove_callback(PrinterCallback)
        self.add_callback(RunCallback(self))

    def compute_loss(self, model: Any, inputs: dict[str, Batch], *args: Any, **kwargs: Any) -> torch.Tensor:
        batch = inputs["batch"]
        token_losses = model(batch)
        # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
        loss = token_losses.sum() * batch.weight
        self.step_loss += loss.detach()
        return loss * ranks.world_size()  # DDP and DeepSpeed average over ranks

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        size = self.run.config.passed_on.get("per_device_eval_batch_size", self.args.per_device_train_batch_size)
        loss = held_out_loss(self.model_wrapped if self.is_deepspeed_enabled else self.model, self.eval_dataset, size)
        self.run.log(self.run.step, {"eval/loss": loss})
        self.log({"eval_loss": loss})
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, {"eval_loss": loss})
        return {"eval_loss": loss}

    def get_train_dataloader(self) -> MicroBatches:
        return self.batches

    def get_resumed_dataloader(self, dataloader: MicroBatches, num_batches: int) -> MicroBatches:
        return dataloader

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        self.grad_norm = self.engine_norm() if self.is_deepspeed_enabled else super()._get_grad_norm(model, grad_norm)
        return self.grad_norm

    # Trainer's own checkpoints are pickles, bound to one engine and one number of ranks. The rest swaps in ours.

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if self.is_deepspeed_enabled:
            engine = self.model_wrapped
            self.engine_norm = gradient_norm_reader(engine)
            self.run.attach(engine_state(self.model.lm, engine), engine.lr_scheduler or self.lr_scheduler)
        else:
            self.run.attach(
                TorchState(self.model.lm, self.optimizer.optimizer, self.accelerator.scaler), self.lr_scheduler
            )
        return prepared

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.load_best_model_at_end:
            self.run.notes["best_step"] = self.state.best_global_step
        exportable = [callback for callback in self.callback_handler.callbacks if isinstance(callback, ExportableState)]
        self.state.stateful_callbacks = {type(callback).__name__: callback.state() for callback in exportable}
        self.run.ended_early = self.control.should_training_stop and not (
            self.run.stopping or self.run.step == self.args.max_steps
        )
        self.run.save(self.run.step, {"trainer_state.json": json.dumps(dataclasses.asdict(self.state))})

    def _load_from_checkpoint(self, *args: Any) -> None:
        """`Run.attach` has the weights."""

    def _load_rng_state(self, *args: Any) -> None:
        """`Run.start_step` seeds each step."""


class RunCallback(TrainerCallback):
    """Keeps the run's books, and tells Trainer when to evaluate, save and stop."""

    def __init__(self, trainer: SftTrainer) -> None:
        self.trainer, self.run = trainer, trainer.run

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.run.start_step(state.global_step + 1)
        self.learning_rate = self.trainer.optimizer.param_groups[0]["lr"]
        self.trainer.step_loss.zero_()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.loss = ranks.total(self.trainer.step_loss).item()
        self.run.require_finite(self.run.step, loss=self.loss, gradient_norm=0 if args.fp16 else self.trainer.grad_norm)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, run = self.trainer, self.run
        skipped = (
            step_was_skipped(trainer.model_wrapped)
            if trainer.is_deepspeed_enabled
            else trainer.accelerator.optimizer_step_was_skipped
        )
        run.log_step(run.step, trainer.batches.current, self.loss, trainer.grad_norm, self.learning_rate, skipped)
        ending = control.should_training_stop  # at the last step, or by another callback
        control.should_evaluate |= run.evaluation_due(run.step) or (ending and run.evaluates)
        control.should_save |= (
            ending or run.save_due(run.step) or (control.should_evaluate and args.load_best_model_at_end)
        )
        control.should_training_stop |= run.stopping

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= control.should_training_stop  # early stopping

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_evaluate = control.should_save = False  # done with the epoch's last step


def train(
    config: Config,
    run: Run,
    model: PackedLM,
    data: Data,
    schedule: Schedule,
    ds_config: dict[str, Any] | None,
    tokenizer: Any,
) -> None:
    arguments = training_arguments(run, schedule, ds_config, model.config.get_text_config().hidden_size)
    load_weights(model.lm, config, partitioner(ds_config, config.compute_dtype))
    # EDIT: add callbacks here
    trainer = SftTrainer(run, schedule, data, model=model, args=arguments, processing_class=tokenizer, callbacks=[])
    trainer.train(resume_from_checkpoint=str(run.checkpoint.folder) if run.checkpoint else None)


# ---- main


def main(config: Config) -> None:
    # With several GPUs and no group, Trainer would fall back on DataParallel.
    ranks.connect(even_alone=bool(config.deepspeed) or torch.cuda.device_count() > 1)
    if config.warmup_ratio:
        config.passed_on["warmup_steps"] = config.warmup_ratio  # its name since transformers 5
    ds_config = settle_flags(config, config.deepspeed)
    rows_per_rank = config.per_device_train_batch_size * config.gradient_accumulation_steps
    run = Run(config, __file__, stated_rows_per_rank(config, ds_config or {}, rows_per_rank))
    tokenizer = load_tokenizer(config, config.prompt_format, fallback="instruction")
    data = prepare_data(config, tokenizer)
    model = build_model(config)
    schedule = run.schedule(data, config.micro_batch_size or 1)
    plan = make_plan(config, model.lm, data, schedule, sharding_of(ds_config))
    if not run.begin(data, plan, tokenizer, result_shaping(ds_config)):
        return
    show_rows(data.train, tokenizer)
    warn_of_untrained_stop(model.lm, config, tokenizer, data.tally.stop_tokens, f"Use --modules_to_save {EMBEDDINGS}.")
    if not run.is_last(run.step):  # else only `final/` is left to write
        train(config, run, model, data, schedule, ds_config, tokenizer)
    run.finish(result_writer(model.lm, config, tokenizer, as_adapter=config.use_lora), run.notes.get("best_step"))


def cli() -> None:
    start(main, Config, TrainingArguments)


if __name__ == "__main__":
    cli()
