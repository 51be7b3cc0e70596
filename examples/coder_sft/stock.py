"""Instruction tuning of a stock transformers model, with stock peft and bitsandbytes: any peft method works.

    make coder-sft                                      # a small real model on the bundled sample
    make coder-sft DATA=tasks.jsonl ARGS='--use_lora --bits 4'
    make coder-sft GPUS=8 MODEL=deepseek-ai/deepseek-coder-6.7b-instruct DATA=tasks.jsonl \\
        ARGS='--deepspeed ds_configs/zero3_offload.json --learning_rate 2e-5'

Besides the flags below it takes those of TrainingArguments, such as --optim, --weight_decay, --warmup_steps,
--lr_scheduler_type and --max_grad_norm (or --grad_clip). The result is a full model, or a peft adapter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PrinterCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from common import Auto, LanguageModelFlags, UserError, entry_point, flag, ranks, start
from common.data import Batch, load_tokenizer, prepare_data, show_rows
from common.engines import (
    CheckpointingTrainer,
    DeepSpeedSetup,
    settle_trainer_flags,
    trainer_engine,
    training_arguments,
)
from common.run import RunFolder, StockLM, TrainingRun, held_out_metrics

# ---- config

ALL_PROJECTIONS = "q_proj,v_proj,k_proj,o_proj,gate_proj,down_proj,up_proj"  # stands for any family's own names


@dataclass
class Config(LanguageModelFlags):
    model: str | None = flag(None, auto="HuggingFaceTB/SmolLM2-135M-Instruct", aliases="--model_name_or_path")
    data: str | None = flag(None, aliases="--data_path")
    max_length: int | None = flag(None, aliases="--model_max_length")
    learning_rate: float | None = flag(None, auto=5e-5)
    micro_batch_size: int | None = flag(None, auto=8)
    num_epochs: float | None = flag(None, auto=3.0, aliases="--num_train_epochs")
    keep_checkpoints: int = flag(3, aliases="--save_total_limit")
    gradient_checkpointing: bool | None = flag(None, aliases="--activation_checkpointing")

    prompt_format: Literal["chat", "instruction"] | None = flag(None, "chat if there is a template; or instruction")
    use_lora: bool = flag(False, "train adapters instead of all weights")
    trainable: str | Auto = flag(None, "modules to adapt", "--lora_targets", auto=ALL_PROJECTIONS)
    lora_rank: int | None = flag(None, "rank of each adapter", "--lora_r", auto=8, positive=True)
    lora_alpha: float | None = flag(None, "adapters are scaled by alpha / rank", auto=32.0, positive=True)
    lora_dropout: float | None = flag(None, "dropout on the adapters' input", auto=0.1, share=True)
    modules_to_save: str | Auto = flag(None, "trained in full too, such as embed_tokens,lm_head", auto="none")
    full_learning_rate: float | None = flag(None, "of weights that train in full beside adapters", not_negative=True)
    bits: Literal[4, 8, 16, 32] = flag(16, "4 or 8 quantise the base, 16 does not, 32 also computes in fp32")
    quant_type: Literal["nf4", "fp4"] = flag("nf4", "nf4 or fp4, for --bits 4")
    double_quant: bool = flag(True, "quantise the 4-bit scales too")
    attn_implementation: str | None = flag(None, "a stock attention on padded rows, instead of ours", free=True)
    per_device_train_batch_size: int | None = flag(None, "rows in a forward pass; else 8", positive=True, free=True)
    gradient_accumulation_steps: int | None = flag(None, "such passes in a step; else 1", positive=True, free=True)
    eval_strategy: Literal["no", "steps", "epoch"] | None = flag(
        None, "no (hold nothing out), steps or epoch", "--evaluation_strategy", free=True
    )
    warmup_ratio: float | None = flag(None, "warm-up as a share of the run", not_negative=True)
    deepspeed: str | None = flag(None, "DeepSpeed file, such as ds_configs/zero2.json", free=True)

    rows_per_rank: ClassVar = 8
    window_length: ClassVar = 512
    sample: ClassVar = "code.jsonl"
    sample_settings: ClassVar = {"num_epochs": 2.0, "eval_fraction": 0.125}
    engine_aliases: ClassVar = {"--grad_clip": "--max_grad_norm"}
    memory_savers: ClassVar = [
        {"deepspeed": "ds_configs/zero3.json"}, {"use_lora": True, "modules_to_save": "none"},
        {"use_lora": True, "modules_to_save": "none", "bits": 4}, {"lora_rank": 4},
        {"deepspeed": "ds_configs/zero3_offload.json"},
    ]  # fmt: skip
    free_on_resume: ClassVar = {
        "per_device_eval_batch_size", "save_strategy", "logging_steps", "logging_strategy", "bf16", "fp16",
        "resume_from_checkpoint", "ddp_timeout", "torch_compile", "dataloader_num_workers",
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        self.use_lora |= bool(self.init_adapter)
        if self.bits < 16 and not self.use_lora:
            raise UserError(f"Weights in {self.bits} bits cannot be trained. Add --use_lora, or remove --bits.")
        self.choose(micro_batch_size=self.per_device_train_batch_size)
        if self.bits == 32:
            self.choose(dtype="fp32")
        if self.eval_strategy == "no":
            self.eval_fraction = 0
            self.eval_data = self.eval_split = None
        elif self.eval_strategy and (self.eval_strategy == "steps") != bool(self.eval_steps):
            raise UserError("--eval_strategy steps needs --eval_steps, and epoch excludes it. Add or remove that flag.")

    def requested_rows_per_rank(self) -> int | None:
        """Returns a rank's rows in a step, if a flag decides them."""
        if self.per_device_train_batch_size is None and self.gradient_accumulation_steps is None:
            return None
        return (self.per_device_train_batch_size or self.rows_per_rank) * (self.gradient_accumulation_steps or 1)


# ---- model


def quantization_of(config: Config) -> BitsAndBytesConfig | None:
    if config.bits >= 16:
        return None
    return BitsAndBytesConfig(
        load_in_4bit=config.bits == 4,
        load_in_8bit=config.bits == 8,
        bnb_4bit_quant_type=config.quant_type,
        bnb_4bit_use_double_quant=config.double_quant,
        bnb_4bit_compute_dtype=config.compute_dtype,
    )


def adapters_of(config: Config, targets: list[str] | str) -> LoraConfig:
    in_full = [name.strip() for name in config.modules_to_save.split(",")]
    # EDIT: what is trained. Any option of LoraConfig works, such as use_dora=True, and any other peft config.
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        use_rslora=config.use_rslora,
        target_modules=targets,
        modules_to_save=[name for name in in_full if name.lower() not in ("", "none")],
    )


def load_model(config: Config) -> torch.nn.Module:
    lm = AutoModelForCausalLM.from_pretrained(
        config.model,
        dtype=config.compute_dtype if config.use_lora else torch.float32,
        quantization_config=quantization_of(config),
        attn_implementation=config.attn_implementation,
        **StockLM.pretrained_options(config),
    )
    if not config.use_lora:
        config.warn_of_unused_lora_flags("Add --use_lora.")
        return lm
    is_default = set(config.trainable.split(",")) == set(ALL_PROJECTIONS.split(","))
    targets = "all-linear" if is_default or config.trainable == "all-linear" else config.trainable.split(",")
    adapters = adapters_of(config, targets)
    adapters.ensure_weight_tying = lm.config.tie_word_embeddings and "embed_tokens" in config.modules_to_save
    return StockLM.with_first_adapter(lm, config) if config.init_adapter else get_peft_model(lm, adapters)


def build_model(config: Config) -> StockLM:
    return StockLM(load_model, config)


# ---- loss and loop


class MicroBatches:
    """Trainer's data loader: what is left of the current epoch, as this rank's micro-batches."""

    def __init__(self, run: TrainingRun) -> None:
        self.run = run
        self.sampler = run.sampler
        self.current: list[Batch] = []

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch * self.sampler.micro_batches

    def __iter__(self) -> Iterator[dict[str, Batch]]:
        while True:  # Trainer takes exactly one step's micro-batches at a time
            self.current = self.sampler.batches(self.run.step + 1)
            yield from ({"batch": batch} for batch in self.current)


class SftTrainer(CheckpointingTrainer):
    """Trainer on the run's micro-batches, with the loss of packed rows."""

    def __init__(self, run: TrainingRun, **kwargs: Any) -> None:
        super().__init__(run, eval_dataset=run.data.held_out, processing_class=run.tokenizer, **kwargs)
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
        self.trainer = trainer
        self.run = trainer.run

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
        may_be_best = control.should_evaluate and args.load_best_model_at_end
        control.should_save |= ending or may_be_best or run.save_due(run.step)
        control.should_training_stop |= run.stopping

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_save |= control.should_training_stop  # early stopping

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        control.should_evaluate = control.should_save = False  # done with the epoch's last step


def train(run: TrainingRun, model: StockLM, zero: DeepSpeedSetup) -> None:
    arguments = training_arguments(run, run.sampler, zero.config or None, model.width)
    model.load_weights(zero.partitioner())
    # EDIT: add callbacks here
    trainer = SftTrainer(run, model=model, args=arguments, callbacks=[])
    # Trainer reads only its own state from that folder. CheckpointingTrainer restores the weights and the optimiser.
    trainer.train(resume_from_checkpoint=str(run.checkpoint.folder) if run.checkpoint else None)


# ---- main


@entry_point
def main(config: Config) -> None:
    # With several GPUs and no group, Trainer would fall back on DataParallel.
    ranks.connect(even_alone=bool(config.deepspeed) or torch.cuda.device_count() > 1)
    zero = settle_trainer_flags(config, config.deepspeed)
    folder = RunFolder(config, __file__, zero.rows_per_rank(config.requested_rows_per_rank()))
    tokenizer = load_tokenizer(config, config.prompt_format, fallback="instruction")
    data = prepare_data(config, tokenizer)
    run = folder.start(build_model, data, tokenizer, trainer_engine)
    if run is None:  # a dry run, or nothing is left to train
        return
    show_rows(data.train, tokenizer)
    train(run, run.model, zero)
    run.finish(as_adapter=config.use_lora)


def cli() -> None:
    start(main, Config, TrainingArguments)


if __name__ == "__main__":
    cli()
