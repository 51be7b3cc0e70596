"""QLoRA of a stock transformers model, with stock peft and bitsandbytes: any peft method works.

    make qlora-moe                                  # a small real model on the bundled sample
    make qlora-moe DATA=chats.jsonl ARGS=--dry_run  # check the masks first

The linear layers are NF4; bitsandbytes leaves routed experts in floats. Every rank holds the whole model. The result is
a peft adapter.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import InitProcessGroupKwargs
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from common import LanguageModelFlags, Optim, Schedule, UserError, entry_point, flag, ranks, start
from common.checkpoint import LossScale, TorchState
from common.data import Batch, load_tokenizer, prepare_data
from common.engines import DeepSpeedSetup
from common.run import RunFolder, StockLM, TrainingRun, adamw, by_rate, learning_rates

# ---- config

BETAS = (0.9, 0.999)


@dataclass
class Config(LanguageModelFlags):
    """This recipe's flags. It inherits the common ones, such as --data and --learning_rate: see --help.
    A default of None leaves the value to the run, which takes `auto` unless it has a reason not to."""

    model: str | None = flag(None, auto="ibm-granite/granite-3.1-1b-a400m-instruct")
    gradient_checkpointing: bool | None = flag(None, auto=True)
    global_batch_size: int | None = flag(None, "rows in an optimiser step; without it, up to 16 for each rank")
    micro_batch_size: int | None = flag(None, "rows in a forward pass; without it, one")

    prompt_format: Literal["chat", "plain"] | None = flag(None, "plain suits a base model; chat if there is a template")
    lora_r: int | None = flag(None, "rank of each adapter", auto=16, positive=True)
    lora_alpha: float | None = flag(None, "adapters are scaled by alpha / rank", auto=16.0, positive=True)
    lora_dropout: float = flag(0.0, "dropout on the adapters' input", share=True)
    lora_experts: bool | None = flag(None, "adapt the routed experts; without it, unless --lora_targets omits them")
    lora_targets: str | None = flag(None, "such as q_proj,experts; else every linear layer but routers and head")
    router_aux_loss_coef: float = flag(0.0, "weight of the load-balancing loss", not_negative=True)
    full_learning_rate: float | None = flag(None, "of weights that train in full beside adapters", not_negative=True)
    optim: Optim = flag("adamw_torch", "or adamw_8bit, paged_adamw_8bit, paged_adamw_32bit")
    lr_scheduler_type: Schedule = flag("constant", "or linear, cosine, ..., as in transformers")
    warmup_steps: float = flag(0.0, "warm-up steps; below 1, a share of the run", not_negative=True)
    weight_decay: float = flag(0.01, "AdamW's decay", not_negative=True)
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping", not_negative=True)
    ep_size: int | None = flag(None, "ranks that split the experts; else as few as fit", positive=True, free=True)
    offload_weights: bool | None = flag(None, "keep the 4-bit weights in host memory", auto=False, free=True)
    deepspeed: str | None = flag(None, "DeepSpeed file to use, such as ds_configs/zero3_offload.json", free=True)

    rows_per_rank: ClassVar = 16
    # Without --data, the run trains on a bundled sample, and flags that are None get these values.
    sample_settings: ClassVar = {"global_batch_size": 8, "eval_fraction": 0.125}
    # A run that does not fit in memory is advised to try these.
    memory_savers: ClassVar = [{"optim": "adamw_8bit"}, {"lora_r": 8}, {"lora_r": 4}, {"lora_experts": False}]


# ---- model


def load_model(config: Config) -> torch.nn.Module:
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=config.compute_dtype,
    )
    options = StockLM.pretrained_options(config) | {"dtype": config.compute_dtype}
    lm = AutoModelForCausalLM.from_pretrained(config.model, quantization_config=quantization, **options)

    # EDIT: what is trained. Any option of LoraConfig works, such as use_dora=True, and any other peft config.
    # peft's adapters of routed experts take neither dropout nor DoRA: for those, give --lora_experts false.
    experts = not config.lora_targets if config.lora_experts is None else config.lora_experts
    targets = (config.lora_targets or "all-linear").split(",")
    experts |= "experts" in targets or config.lora_targets == "all-linear"
    linears = [name for name, module in lm.named_modules() if type(module).__name__ == "Linear4bit"]
    stacks = [name for name, weight in lm.named_parameters() if ".experts." in name and weight.dim() == 3]
    adapters = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        use_rslora=config.use_rslora,
        target_modules=linears if "all-linear" in targets else [name for name in targets if name != "experts"],
        target_parameters=stacks if experts else [],
    )
    return StockLM.with_first_adapter(lm, config) if config.init_adapter else get_peft_model(lm, adapters)


def build_model(config: Config) -> StockLM:
    return StockLM(load_model, config, "ep_size", "router_aux_loss_coef")


# ---- loss


def compute_loss(engine: torch.nn.Module, batch: Batch) -> Tensor:
    """Returns this micro-batch's part of the step's loss. `engine` is the model, or DeepSpeed's wrapper of it."""
    token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    return token_losses.sum() * batch.loss_weight  # 1 / the trained tokens of the whole step, on all ranks


# ---- loop


def make_optimizer(config: Config, model: StockLM) -> torch.optim.Optimizer:
    weights = by_rate(model.named_parameters(), config)
    # EDIT: the optimiser. A group with a rate of its own keeps its ratio to --learning_rate.
    return adamw(config.optim)(weights, config.learning_rate, betas=BETAS, weight_decay=config.weight_decay)


def evaluate_and_save(run: TrainingRun, engine: torch.nn.Module, step: int) -> None:
    if run.evaluation_due(step):
        run.evaluate(engine, run.data.held_out)
    if run.save_due(step):
        run.save(step)


def train(config: Config, run: TrainingRun, model: StockLM) -> None:
    """The loop without DeepSpeed."""
    accelerator = Accelerator(cpu=ranks.device().type == "cpu", mixed_precision="no")  # the model has its own dtype
    model.load_weights()
    optimizer = make_optimizer(config, model)
    rate_of = learning_rates(config.lr_scheduler_type, config.learning_rate, config.warmup_steps, run.sampler.steps)
    scale = LossScale() if config.compute_dtype == torch.float16 else None
    run.restore(TorchState(model.lm, optimizer, scale))  # names what is saved, and loads the newest checkpoint

    evaluate_and_save(run, model, step=0)
    for step in run.steps():
        batches = run.sampler.batches(step)  # this rank's micro-batches
        factor = scale.value if scale else 1
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(model, batch)
            step_loss += loss.detach()
            accelerator.backward(loss * factor)
        step_loss = ranks.all_reduce_sum(step_loss).cpu()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        grad_norm = ranks.all_reduce_sum(ranks.sum_gradients(gradients)).sqrt().item() / factor

        skipped = scale is not None and not scale.accepts(grad_norm)  # fp16 has overflowed
        if not skipped:
            run.require_finite(step, loss=step_loss, gradient_norm=grad_norm)
            clip = min(1, (config.grad_clip or math.inf) / (grad_norm + 1e-6))
            torch._foreach_mul_(gradients, clip / factor)
            run.set_learning_rate(optimizer, rate_of(step))
            optimizer.step()
        model.zero_grad()
        run.end_step(batches, step_loss, grad_norm, rate_of(step), skipped)
        evaluate_and_save(run, model, step)


def train_with_zero(config: Config, run: TrainingRun, model: StockLM, zero: DeepSpeedSetup) -> None:
    """The same loop under DeepSpeed, which reduces, clips and updates by itself. It counts micro-batches, so here every
    step has equally many."""
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=zero.filled(run.sampler, model.width), zero3_init_flag=False),
        mixed_precision={torch.bfloat16: "bf16", torch.float16: "fp16"}.get(config.compute_dtype, "no"),
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo" if ranks.device().type == "cpu" else "nccl")],
    )
    model.load_weights(zero.partitioner())
    engine, _ = accelerator.prepare(model, make_optimizer(config, model))
    rate_of = learning_rates(config.lr_scheduler_type, config.learning_rate, config.warmup_steps, run.sampler.steps)
    last_update = zero.attach(run, model.lm, engine)  # this also loads the newest checkpoint

    evaluate_and_save(run, engine, step=0)
    for step in run.steps():
        run.set_learning_rate(engine.optimizer, rate_of(step))
        batches = run.sampler.batches(step)
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(engine, batch)
            step_loss += loss.detach()
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # updates after the last micro-batch
        grad_norm, skipped = last_update()
        run.end_step(batches, ranks.all_reduce_sum(step_loss).item(), grad_norm, rate_of(step), skipped)
        evaluate_and_save(run, engine, step)


# ---- main


def set_up_deepspeed(config: Config) -> DeepSpeedSetup:
    """Reads the file of --deepspeed. Without one, the result is false. The memory plan may call it again."""
    zero = DeepSpeedSetup(config, config.deepspeed)
    if {"optimizer", "scheduler"} & set(zero.config):
        raise UserError(f"This recipe makes its own optimiser and schedule. Remove them from {config.deepspeed}.")
    zero.require_plain_adamw(config.optim, "Remove it, or --deepspeed.")
    return zero


@entry_point
def main(config: Config) -> None:
    ranks.connect(even_alone=bool(config.deepspeed))
    zero = set_up_deepspeed(config)
    folder = RunFolder(config, __file__, zero.rows_per_rank())  # fills in the config's Nones
    tokenizer = load_tokenizer(config, config.prompt_format)
    data = prepare_data(config, tokenizer)
    run = folder.start(build_model, data, tokenizer, set_up_deepspeed)
    if run is None:  # a dry run, or nothing is left to train
        return
    if zero:
        train_with_zero(config, run, run.model, zero)
    else:
        train(config, run, run.model)
    run.finish(as_adapter=True)


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
