"""Instruction tuning on transformers' Trainer: full, LoRA, or LoRA on a 4- or 8-bit base.

    make coder-sft                                      # a small real model on the bundled sample
    make coder-sft DATA=tasks.jsonl ARGS='--use_lora --bits 4 --modules_to_save none'
    make coder-sft GPUS=8 MODEL=deepseek-ai/deepseek-coder-6.7b-instruct DATA=tasks.jsonl \\
        ARGS='--deepspeed ds_configs/zero3_offload.json --learning_rate 2e-5'

Besides the flags below it takes those of TrainingArguments, such as --optim, --weight_decay, --warmup_steps,
--lr_scheduler_type and --max_grad_norm (or --grad_clip). The result is a whole model, or a peft adapter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from common import TuningFlags, UserError, flag, ranks, start
from common.data import Batch, BatchSampler, Data, load_tokenizer, prepare_data, show_rows
from common.engines import DeepSpeedSetup
from common.engines.trainer import CheckpointingTrainer
from common.engines.trainer_flags import settle_trainer_flags, trainer_sharding, training_arguments
from common.export import result_writer
from common.inference import held_out_metrics
from common.model import (
    Lora,
    PackedLM,
    Quantization,
    adapt,
    block_linears,
    empty_model,
    ends_with,
    load_weights,
    match_modules,
    routed_experts,
    set_precision,
    warn_of_untrained_stop,
    warn_of_whole_modules,
)
from common.run import Plan, RunFolder, TrainingRun, finish_run, make_plan, start_run

# ---- config

ALL_PROJECTIONS = "q_proj,v_proj,k_proj,o_proj,gate_proj,down_proj,up_proj"
EMBEDDINGS = "embed_tokens,lm_head"


@dataclass
class Config(TuningFlags):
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
    trainable: str = flag(
        ALL_PROJECTIONS, "modules to adapt; the default follows the family's own names", "--lora_targets"
    )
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
    engine_aliases: ClassVar = {"--grad_clip": "--max_grad_norm"}
    memory_savers: ClassVar = [
        {"deepspeed": "ds_configs/zero3.json"}, {"use_lora": True, "modules_to_save": "none"},
        {"use_lora": True, "modules_to_save": "none", "bits": 4}, {"deepspeed": "ds_configs/zero3_offload.json"},
    ]  # fmt: skip
    trackers: ClassVar = {"none", "wandb", "tensorboard"}
    free_on_resume: ClassVar = {
        "per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size", "deepspeed",
        "attn_implementation", "eval_strategy", "save_strategy", "logging_steps", "logging_strategy", "bf16", "fp16",
        "resume_from_checkpoint", "run_name", "ddp_timeout", "torch_compile", "dataloader_num_workers",
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lora_rank", "lora_alpha", "per_device_train_batch_size", "gradient_accumulation_steps")
        self.use_lora |= bool(self.init_adapter)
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
    """Builds the model on the meta device; `load_weights` fills it."""
    quantization = Quantization(config.bits, config.quant_type, config.double_quant) if config.bits < 16 else None
    lm = empty_model(config, quantization)
    # EDIT: what is trained
    if config.use_lora:
        if set(config.trainable.split(",")) == set(ALL_PROJECTIONS.split(",")):
            targets = block_linears(lm) + routed_experts(lm)
        else:
            targets = match_modules(lm, config.trainable, "--trainable")
        adapt(lm, config, targets, Lora(config.lora_rank, config.lora_alpha, config.lora_dropout))
        if not config.init_adapter or "modules_to_save" in config.given:
            for module in modules_to_save(config, lm):
                module.requires_grad_(True)
            warn_of_whole_modules(lm, "To train only those, give --modules_to_save none.")
    else:
        config.warn_of_unused_lora_flags("Add --use_lora.")
    set_precision(lm, config.compute_dtype)
    return PackedLM(lm, config.compute_dtype, config.gradient_checkpointing, config.attn_implementation)


def modules_to_save(config: Config, lm: PreTrainedModel) -> list[torch.nn.Module]:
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
    """Trainer's data loader: what is left of the current epoch, as this rank's micro-batches."""

    def __init__(self, run: TrainingRun) -> None:
        self.run, self.sampler = run, run.sampler
        self.current: list[Batch] = []

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch * self.sampler.micro_batches

    def __iter__(self) -> Iterator[dict[str, Batch]]:
        while True:  # Trainer takes exactly one step's micro-batches at a time
            self.current = self.sampler.batches(self.run.step + 1)
            yield from ({"batch": batch} for batch in self.current)


class SftTrainer(CheckpointingTrainer):
    """Trainer on the run's micro-batches, with the loss of packed rows."""

    def __init__(self, run: TrainingRun, data: Data, **kwargs: Any) -> None:
        super().__init__(run, eval_dataset=data.held_out, **kwargs)
        self.batches = MicroBatches(run)
        self.step_loss = torch.zeros((), device=ranks.device())
        self.loss_is_scaled_for_ga = True  # by `batch.loss_weight`
        self.remove_callback(PrinterCallback)
        self.add_callback(RunCallback(self))

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Batch], *args: Any, **kwargs: Any) -> torch.Tensor:
        batch = inputs["batch"]
        token_losses = model(batch)
        # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
        loss = token_losses.sum() * batch.loss_weight
        self.step_loss += loss.detach()
        return loss * ranks.world_size()  # DDP and DeepSpeed average over ranks

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        size = self.run.config.passed_on.get("per_device_eval_batch_size", self.args.per_device_train_batch_size)
        engine = self.model_wrapped if self.is_deepspeed_enabled else self.model
        metrics = held_out_metrics(engine, self.eval_dataset, replace(self.run.sampler.limits, rows=size))
        return self.report_evaluation(metrics | self.run.answer_samples(engine, self.eval_dataset))

    def get_train_dataloader(self) -> MicroBatches:
        return self.batches

    def get_resumed_dataloader(self, dataloader: MicroBatches, num_batches: int) -> MicroBatches:
        return dataloader


class RunCallback(TrainerCallback):
    """Keeps the run's books, and tells Trainer when to evaluate, save and stop."""

    def __init__(self, trainer: SftTrainer) -> None:
        self.trainer, self.run = trainer, trainer.run

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.run.start_step(state.global_step + 1)
        self.learning_rate = self.trainer.optimizer.param_groups[0]["lr"]
        self.trainer.step_loss.zero_()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.loss = ranks.all_reduce_sum(self.trainer.step_loss).item()
        self.run.require_finite(self.run.step, loss=self.loss, gradient_norm=0 if args.fp16 else self.trainer.grad_norm)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        trainer, run = self.trainer, self.run
        skipped = trainer.step_was_skipped
        run.end_step(trainer.batches.current, self.loss, trainer.grad_norm, self.learning_rate, skipped)
        ending = control.should_training_stop  # at the last step, or by another callback
        control.should_evaluate |= run.evaluation_due(run.step) or (ending and run.evaluates)
        control.should_save |= (
            ending or run.save_due(run.step) or (control.should_evaluate and args.load_best_model_at_end)
        )
        control.should_training_stop |= run.stopping

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_save |= control.should_training_stop  # early stopping

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        control.should_evaluate = control.should_save = False  # done with the epoch's last step


def train(
    config: Config,
    run: TrainingRun,
    model: PackedLM,
    data: Data,
    zero: DeepSpeedSetup,
    tokenizer: PreTrainedTokenizerFast,
) -> None:
    arguments = training_arguments(run, run.sampler, zero.config or None, model.config.get_text_config().hidden_size)
    load_weights(model.lm, config, zero.partitioner())
    # EDIT: add callbacks here
    trainer = SftTrainer(run, data, model=model, args=arguments, processing_class=tokenizer, callbacks=[])
    trainer.train(resume_from_checkpoint=str(run.checkpoint.folder) if run.checkpoint else None)


# ---- main


def main(config: Config) -> None:
    # With several GPUs and no group, Trainer would fall back on DataParallel.
    ranks.connect(even_alone=bool(config.deepspeed) or torch.cuda.device_count() > 1)
    if config.warmup_ratio:
        if config.passed_on.setdefault("warmup_steps", config.warmup_ratio) != config.warmup_ratio:
            raise UserError("--warmup_ratio and --warmup_steps are the same setting, with different values. Keep one.")
    zero = settle_trainer_flags(config, config.deepspeed)
    rows_per_rank = config.per_device_train_batch_size * config.gradient_accumulation_steps
    folder = RunFolder(config, __file__, zero.rows_per_rank(rows_per_rank))
    tokenizer = load_tokenizer(config, config.prompt_format, fallback="instruction")
    data = prepare_data(config, tokenizer)
    model = build_model(config)
    sampler = folder.batch_sampler(data, config.micro_batch_size or 1, model.family, fixed_count=True)
    plan = make_plan(config, model.lm, data, sampler, trainer_sharding(config, zero))

    def replan(config: Config, sampler: BatchSampler) -> Plan:
        sharding = trainer_sharding(config, DeepSpeedSetup(config, config.deepspeed))
        return make_plan(config, build_model(config).lm, data, sampler, sharding)

    run = start_run(folder, data, sampler, plan, tokenizer, zero.resume_identity, replan)
    if run is None:
        return
    show_rows(data.train, tokenizer)
    warn_of_untrained_stop(model.lm, config, tokenizer, data.tally.stop_tokens, f"Use --modules_to_save {EMBEDDINGS}.")
    if not run.is_last(run.step):  # else only `final/` is left to write
        train(config, run, model, data, zero, tokenizer)
    finish_run(run, result_writer(model.lm, config, tokenizer, as_adapter=config.use_lora), run.notes.get("best_step"))


def cli() -> None:
    start(main, Config, TrainingArguments)


if __name__ == "__main__":
    cli()
