"""QLoRA on mixture-of-experts models, from a 1B model on a laptop to DeepSeek-V3 on one node.

    make qlora-moe                                  # a small real model on the bundled sample
    make qlora-moe DATA=chats.jsonl ARGS=--dry_run  # check the masks and the memory plan first
    make qlora-moe GPUS=8 MODEL=deepseek-ai/DeepSeek-V3-Base DATA=chats.jsonl ARGS='--prompt_format plain'

The base weights are NF4, routed experts included. If they do not fit one GPU, each rank holds a share of the experts
and tokens travel to them; all else is replicated. The result is a peft adapter. After an interruption, the same command
resumes from the newest checkpoint.
"""

import functools
import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import InitProcessGroupKwargs
from peft import LoraConfig
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd as all_to_all
from torch.distributed._functional_collectives import wait_tensor
from torch.distributed.device_mesh import init_device_mesh
from transformers import BitsAndBytesConfig

from common import LanguageModelFlags, Optim, Schedule, UserError, entry_point, flag, ranks, start
from common.checkpoint import LossScale, TorchState
from common.data import Batch, load_tokenizer, prepare_data
from common.engines import DeepSpeedSetup
from common.run import RunFolder, TrainingRun, adamw, by_rate, learning_rates
from fast_lm import FastLM, add_adapters, count_experts, empty_model, find_targets, once

# ---- config

BETAS = (0.9, 0.999)


@dataclass
class Config(LanguageModelFlags):
    """This recipe's flags. It inherits the common ones, such as --data and --learning_rate: see --help.
    A default of None leaves the value to the run, which takes `auto` unless it has a reason not to."""

    model: str | None = flag(None, auto="ibm-granite/granite-3.1-1b-a400m-instruct")
    global_batch_size: int | None = flag(None, "rows in an optimiser step; without it, up to 16 for each rank")
    micro_batch_size: int | None = flag(None, "rows in a forward pass; without it, as many tokens as fit")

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
    ep_size: int | None = flag(
        None, "ranks that split the experts; else the fastest that fit", positive=True, free=True
    )
    offload_weights: bool | None = flag(None, "keep the 4-bit weights in host memory", auto=False, free=True)
    offload_blocks: int | None = flag(None, "do that only for the first N blocks", positive=True, free=True)
    deepspeed: str | None = flag(None, "DeepSpeed file to use, such as ds_configs/zero3_offload.json", free=True)

    rows_per_rank: ClassVar = 16
    # Without --data, the run trains on a bundled sample, and flags that are None get these values.
    sample_settings: ClassVar = {"global_batch_size": 8, "eval_fraction": 0.125}
    # A run that does not fit in memory is advised to try these.
    memory_savers: ClassVar = [{"optim": "adamw_8bit"}, {"lora_r": 8}, {"lora_r": 4}, {"lora_experts": False}]

    def memory_options(self) -> dict[str, Iterable[Any]]:
        """Adds this recipe's own ways to fit."""
        most = 1 if self.deepspeed or self.planned_ranks == 1 else math.gcd(self.planned_ranks, count_experts(self))
        ep_sizes = [size for size in range(1, most + 1) if most % size == 0]
        return super().memory_options() | {"ep_size": ep_sizes, "offload_weights": [False, True]}


# ---- model


def build_model(config: Config) -> FastLM:
    """Builds this rank's model on the meta device; `load_weights` fills it. The memory plan may call it again."""
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=config.compute_dtype,
    )
    ep_size = config.ep_size or 1
    if ep_size > 1 and ep_size not in (sizes := list(config.memory_options()["ep_size"])):
        raise UserError(
            f"--ep_size {ep_size} must divide both the {config.planned_ranks} ranks and the {count_experts(config)} "
            f"experts, and must be 1 with --deepspeed. Use --ep_size {sizes[-1]}."
        )
    lm = empty_model(config, quantization, expert_share=(ranks.rank() % ep_size, ep_size))  # share i of n

    # EDIT: what is trained
    experts = not config.lora_targets if config.lora_experts is None else config.lora_experts
    adapters = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        use_rslora=config.use_rslora,
        target_modules=find_targets(lm, config.lora_targets, experts),
    )
    add_adapters(lm, config, adapters)

    model = FastLM(lm, config)
    if config.router_aux_loss_coef and not model.routers():
        raise UserError(f"{config.model} has no router to balance. Remove --router_aux_loss_coef.")
    return model


# ---- expert parallelism


def exchange_counts(group: dist.ProcessGroup, counts: Tensor) -> tuple[Tensor, list[list[int]], list[list[int]]]:
    """Tells each rank how many tokens will come for each of its experts. Returns this rank's, [from rank, my expert];
    and as lists, those that it sends and those that it receives."""
    sent = counts.view(group.size(), -1)  # [to rank, its expert]
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    sent_table, received_table = torch.stack([sent, received]).tolist()  # the layer's one wait for the device
    return received, sent_table, received_table


def exchange_tokens(group: dist.ProcessGroup, experts: Any, tokens: Tensor, gates: Tensor, counts: Tensor) -> Tensor:
    """Takes tokens to the ranks that own their experts, and brings the results back. `tokens` is [routed, width],
    sorted by expert; `gates` holds the router's weight of each, and `counts` the tokens of each expert."""
    received_counts, sent_table, received_table = once(exchange_counts, group, counts)  # not again in recomputation
    sent, received = list(map(sum, sent_table)), list(map(sum, received_table))
    by_expert = list(map(sum, zip(*received_table, strict=True)))

    # Tokens arrive sorted by sender and then by expert; the grouped matmuls need them by expert alone.
    expert_of_part = torch.arange(counts.numel(), device=counts.device) % len(experts.owned)
    order = expert_of_part.repeat_interleave(received_counts.flatten(), output_size=sum(received)).argsort(stable=True)
    # A rank that receives nothing still runs all of this on empty tensors, and so stays in step in backward.
    tokens, gates = (wait_tensor(all_to_all(x, received, sent, group)) for x in (tokens, gates))
    inverse = order.argsort()
    tokens, gates = (experts.reorder(x, order, inverse) for x in (tokens, gates))
    results = experts.compute(tokens, gates, received_counts.sum(0), by_expert)
    return wait_tensor(all_to_all(experts.reorder(results, inverse, order), sent, received, group))


def connect_experts(model: FastLM, ep_size: int) -> dist.ProcessGroup | None:
    """Has neighbouring ranks share the experts. Returns the group of ranks that hold the same experts as this one, or
    None if that is all of them."""
    if ep_size == 1:
        return None
    mesh = init_device_mesh(ranks.device().type, (ranks.world_size() // ep_size, ep_size), mesh_dim_names=("dp", "ep"))
    for experts in model.experts():
        experts.dispatch = functools.partial(exchange_tokens, mesh.get_group("ep"))
    return mesh.get_group("dp")


def reduce_gradients(model: FastLM, dp_group: dist.ProcessGroup | None) -> float:
    """Sums the gradients over the ranks that hold the same weights, and returns their global norm. An expert's
    gradient already covers every token of the ranks that share the experts."""
    split = model.split_weight_names()
    gradients = {name: weight.grad for name, weight in model.lm.named_parameters() if weight.grad is not None}
    # Each call sums in place, and returns this rank's part of the squared norm, so that no replica counts twice.
    squares = ranks.sum_gradients([x for name, x in gradients.items() if name not in split])
    squares += ranks.sum_gradients([x for name, x in gradients.items() if name in split], dp_group)
    return ranks.all_reduce_sum(squares).sqrt().item()


# ---- loss


def balance_loss(model: FastLM, batch: Batch, routed: dict[Any, Any]) -> Tensor:
    """Returns the load-balancing loss, which is 1 at an even load: experts x the sum of (share of the slots x mean
    probability). It is computed for each row and weighted by its trained tokens, so no split of a step changes it.
    The routers are frozen, so its gradient goes to the adapters below them."""
    lengths = batch.bounds.cu_seqlens.diff()
    row_numbers = torch.arange(len(lengths), device=lengths.device)
    row_of_token = row_numbers.repeat_interleave(lengths, output_size=len(batch.input_ids))
    in_row = (row_numbers[:, None] == row_of_token).float()  # [rows, tokens]
    row_means = in_row / lengths[:, None]
    trained_in_row = in_row[:, batch.label_positions].sum(1)

    total = torch.zeros((), device=lengths.device)
    for router, outputs in routed.items():
        logits, chosen = model.routing(outputs, batch)  # [tokens, experts], [tokens, top k]
        scores_like_deepseek_v3 = hasattr(router, "e_score_correction_bias")
        scores = logits.sigmoid() if scores_like_deepseek_v3 else logits.softmax(-1)
        probability = row_means @ (scores / scores.sum(-1, keepdim=True))
        share = row_means @ torch.zeros_like(logits).scatter_(1, chosen, 1 / chosen.shape[1])
        total = total + logits.shape[1] * (share * probability).sum(1) @ trained_in_row
    return total / len(routed)


def compute_loss(config: Config, engine: torch.nn.Module, model: FastLM, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns this micro-batch's part of the loss to log, and of the objective, which adds the load-balancing loss.
    `engine` is the model, or DeepSpeed's wrapper of it."""
    routed: dict[Any, Any] = {}  # each router's outputs
    with ExitStack() as hooks:
        if config.router_aux_loss_coef:
            for router in model.routers():
                hooks.enter_context(router.register_forward_hook(lambda module, _, out: routed.update({module: out})))
        token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` is the cross-entropy of `batch.targets[i]`, a token of an answer.
    # For a loss on logits, call `engine(batch, function)`. To evaluate with your loss, give it to `run.evaluate`.
    loss = token_losses.sum() * batch.loss_weight  # 1 / the trained tokens of the whole step, on all ranks
    if not routed:
        return loss, loss
    balance = balance_loss(model, batch, routed) * batch.loss_weight
    batch.log(router_aux_loss=balance)
    return loss, loss + config.router_aux_loss_coef * balance


# ---- loop


def make_optimizer(config: Config, model: FastLM) -> torch.optim.Optimizer:
    weights = by_rate(model.named_parameters(), config)
    # EDIT: the optimiser. A group with a rate of its own keeps its ratio to --learning_rate.
    return adamw(config.optim)(weights, config.learning_rate, betas=BETAS, weight_decay=config.weight_decay)


def evaluate_and_save(run: TrainingRun, engine: torch.nn.Module, step: int) -> None:
    if run.evaluation_due(step):
        run.evaluate(engine, run.data.held_out)
    if run.save_due(step):
        run.save(step)


def train(config: Config, run: TrainingRun, model: FastLM) -> None:
    """The loop without DeepSpeed. It has no DDP wrapper, which would average the experts of different ranks."""
    accelerator = Accelerator(cpu=ranks.device().type == "cpu", mixed_precision="no")  # the model has its own dtype
    model.load_weights()
    dp_group = connect_experts(model, config.ep_size or 1)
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
            loss, objective = compute_loss(config, model, model, batch)
            step_loss += loss.detach()
            accelerator.backward(objective * factor)
        step_loss = ranks.all_reduce_sum(step_loss).cpu()
        grad_norm = reduce_gradients(model, dp_group) / factor

        skipped = scale is not None and not scale.accepts(grad_norm)  # fp16 has overflowed
        if not skipped:
            run.require_finite(step, loss=step_loss, gradient_norm=grad_norm)
            clip = min(1, (config.grad_clip or math.inf) / (grad_norm + 1e-6))
            torch._foreach_mul_([x.grad for x in model.parameters() if x.grad is not None], clip / factor)
            run.set_learning_rate(optimizer, rate_of(step))
            optimizer.step()
        model.zero_grad()
        run.end_step(batches, step_loss, grad_norm, rate_of(step), skipped)
        evaluate_and_save(run, model, step)


def train_with_zero(config: Config, run: TrainingRun, model: FastLM, zero: DeepSpeedSetup) -> None:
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
            loss, objective = compute_loss(config, engine, model, batch)
            step_loss += loss.detach()
            engine.backward(objective * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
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
    # This builds the model, plans its memory, and writes what it chooses to fit, such as ep_size, into the config.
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
