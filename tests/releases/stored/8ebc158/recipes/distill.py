"""Distillation: QLoRA that also follows a teacher's distribution, or else stays close to the base model's.

    make qlora-moe                                  # a small real model on the bundled sample
    make qlora-moe DATA=chats.jsonl ARGS=--dry_run  # check the masks and the memory plan first
    make qlora-moe GPUS=8 MODEL=deepseek-ai/DeepSeek-V3-Base DATA=chats.jsonl ARGS='--prompt_format plain'

The base weights are NF4, routed experts included. With several ranks, each holds a share of the experts and tokens
travel to them; everything else is replicated. The result is a peft adapter.
"""

import functools
import math
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import InitProcessGroupKwargs
from torch.distributed._functional_collectives import all_to_all_single_autograd as all_to_all
from torch.distributed._functional_collectives import wait_tensor
from torch.distributed.device_mesh import init_device_mesh

from common import Optim, Schedule, TuningFlags, UserError, flag, ranks, say, start
from common.checkpoint import LossScale, TorchState, trained_parameters
from common.data import Batch, BatchSampler, Data, load_tokenizer, prepare_data
from common.engines import DeepSpeedSetup, engine_state, guard_optimizer_step, step_was_skipped
from common.export import result_writer
from common.model import (
    Experts,
    Lora,
    PackedLM,
    Quantization,
    adapt,
    block_linears,
    empty_model,
    expert_ranges,
    is_stock_experts,
    load_teacher,
    load_weights,
    match_modules,
    routed_experts,
    routers,
    set_precision,
    warn_of_untrained_stop,
)
from common.run import (
    Plan,
    RunFolder,
    Sharding,
    TrainingRun,
    adamw,
    finish_run,
    learning_rates,
    make_plan,
    planned_ranks,
    require_plain_adamw,
    start_run,
)
from common.weights import stock_skeleton

# ---- config

ROWS_PER_RANK = 16


@dataclass
class Config(TuningFlags):
    model: str = flag("ibm-granite/granite-3.1-1b-a400m-instruct")
    gradient_checkpointing: bool | None = flag(True)
    global_batch_size: int | None = flag(None, f"rows in an optimiser step; without it, {ROWS_PER_RANK} for each rank")
    micro_batch_size: int | None = flag(None, "rows in a forward pass; without it, as many tokens as fit")

    prompt_format: Literal["chat", "plain"] | None = flag(
        None, "chat, or plain for a base model; chat if there is a template"
    )
    teacher: str | None = flag(None, "hub id or folder, with the same tokenizer; without it, the base without adapters")
    teacher_bits: Literal[4, 8, 16] = flag(16, "each rank holds all of the teacher, beside what the plan counts")
    kl_weight: float = flag(0.5, "the share of KL(teacher || model) in the loss; the rest is cross-entropy")
    temperature: float = flag(1.0, "softens both distributions in the KL")
    lora_r: int = flag(16, "rank of each adapter")
    lora_alpha: float = flag(16.0, "adapters are scaled by alpha / rank")
    lora_dropout: float = flag(0.0, "dropout on the adapters' input")
    lora_experts: bool = flag(True, "adapt the routed experts")
    lora_targets: str | None = flag(None, "modules to adapt instead, such as q_proj,o_proj,experts; or all-linear")
    router_aux_loss_coef: float = flag(0.0, "weight of the load-balancing loss")
    optim: Optim = flag("adamw_torch", "or adamw_8bit, paged_adamw_8bit, paged_adamw_32bit")
    lr_scheduler_type: Schedule = flag("constant", "or linear, cosine, ..., as in transformers")
    warmup_steps: float = flag(0.0, "warm-up steps; below 1, a share of the run")
    weight_decay: float = flag(0.01, "AdamW's decay")
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping")
    ep_size: int | None = flag(None, "ranks that share the experts; without it, as many as divide both")
    deepspeed: str | None = flag(None, "DeepSpeed file to use instead, such as ds_configs/zero3_offload.json")

    sample_settings: ClassVar = {"global_batch_size": 8, "learning_rate": 3e-4, "eval_fraction": 0.125}
    free_on_resume: ClassVar = {"ep_size", "deepspeed"}
    memory_savers: ClassVar = [{"lora_experts": False}, {"ep_size": 1, "deepspeed": "ds_configs/zero3_offload.json"}]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lora_r", "lora_alpha", "ep_size", "temperature")
        if not 0 <= self.kl_weight <= 1:
            raise UserError("--kl_weight is a share; give a value from 0 to 1.")


# ---- model


def choose_ep_size(config: Config) -> int:
    """Returns the number of ranks that share the experts: --ep_size, or the largest that is possible."""
    stacks = [module for name, module in stock_skeleton(config).named_modules() if is_stock_experts(name, module)]
    experts = len(next(stacks[0].parameters())) if stacks else 1
    largest = 1 if config.deepspeed else math.gcd(planned_ranks(config), experts)
    if largest % (config.ep_size or 1):
        raise UserError(
            f"--ep_size {config.ep_size} must divide both the {planned_ranks(config)} ranks and the {experts} experts, "
            f"and must be 1 with --deepspeed. Use --ep_size {largest}."
        )
    return config.ep_size or largest


def build_model(config: Config, ep_size: int) -> PackedLM:
    """Builds this rank's model on the meta device; `load_weights` fills it."""
    lm = empty_model(config, Quantization(), expert_share=(ranks.rank() % ep_size, ep_size))
    # EDIT: what is trained
    if config.lora_targets:
        targets = match_modules(lm, config.lora_targets, "--lora_targets")
    else:
        targets = block_linears(lm)
    if config.lora_experts and (not config.lora_targets or "lora_experts" in config.given):
        targets += routed_experts(lm)
    adapt(lm, config, targets, Lora(config.lora_r, config.lora_alpha, config.lora_dropout))
    set_precision(lm, config.compute_dtype)
    if config.router_aux_loss_coef and not routers(lm):
        raise UserError(f"{config.model} has no router to balance. Remove --router_aux_loss_coef.")
    return PackedLM(lm, config.compute_dtype, config.gradient_checkpointing)


def fit_micro_batch(config: Config, model: PackedLM, data: Data, sampler: BatchSampler, sharding: Sharding) -> None:
    """Gives a micro-batch as many tokens as fit on every rank: each pass dequantises all experts, however few rows."""
    plan = make_plan(config, model.lm, data, sampler, sharding)
    if (tokens := min(ranks.all_gather(plan.tokens_that_fit))) < plan.tokens:
        say(f"A micro-batch holds at most {tokens:,} tokens, or one row, to fit in memory. See --micro_batch_tokens.")
        sampler.micro_batch_tokens = tokens


# ---- expert parallelism


def exchange_tokens(
    group: dist.ProcessGroup, experts: Experts, rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    """Takes rows, sorted by expert, to the ranks that own their experts, and brings the results back.
    A rank that receives nothing still runs all of it on empty tensors, and so stays in step in backward."""
    sent_counts = counts.view(group.size(), -1)  # [to rank, its expert]
    received_counts = torch.empty_like(sent_counts)  # [from rank, my expert]
    dist.all_to_all_single(received_counts, sent_counts, group=group)
    sent, received = torch.stack([sent_counts.sum(1), received_counts.sum(1)]).tolist()

    # Rows arrive sorted by sender and then by expert; the grouped products need them by expert alone.
    expert_of_run = torch.arange(counts.numel(), device=counts.device) % len(experts.owned)
    order = expert_of_run.repeat_interleave(received_counts.flatten(), output_size=sum(received)).argsort(stable=True)
    arrived = all_to_all(torch.cat([rows, weights], dim=1), received, sent, group).index_select(0, order)
    results = experts.compute(arrived[:, :-1].contiguous(), arrived[:, -1:], received_counts.sum(0))
    return wait_tensor(all_to_all(results.index_select(0, order.argsort()), sent, received, group))


def connect_experts(model: PackedLM, ep_size: int) -> dist.ProcessGroup | None:
    """Has neighbouring ranks share the experts. Returns the group of ranks that hold the same experts as this one."""
    if ep_size == 1:
        return None
    mesh = init_device_mesh(ranks.device().type, (ranks.world_size() // ep_size, ep_size), mesh_dim_names=("dp", "ep"))
    for module in model.modules():
        if isinstance(module, Experts):
            module.dispatch = functools.partial(exchange_tokens, mesh.get_group("ep"))
    return mesh.get_group("dp")


def reduce_gradients(model: PackedLM, ep_size: int, dp_group: dist.ProcessGroup | None) -> torch.Tensor:
    """Sums the gradients over the ranks that hold the same weights, and returns their true global norm.
    An expert's gradient already covers every token of the ranks that share it."""
    split = expert_ranges(model.lm) if ep_size > 1 else {}
    gradients: dict[bool, list[Any]] = {True: [], False: []}
    for name, weight in trained_parameters(model.lm).items():
        gradients[name in split].append(weight.grad)
    squares = torch.zeros((), device=ranks.device())
    for is_split, group, copies in ((False, None, ranks.world_size()), (True, dp_group, ranks.world_size() // ep_size)):
        own = gradients[is_split]
        if copies > 1 and own:  # as one message, not thousands
            flat = torch.nn.utils.parameters_to_vector(own)
            dist.all_reduce(flat, group=group)
            torch._foreach_copy_([x.view(-1) for x in own], flat.split([x.numel() for x in own]))
        squares += torch.nn.utils.get_total_norm(own).to(squares.device) ** 2 / copies
    return ranks.all_reduce_sum(squares).sqrt()


# ---- loss


def balance_loss(model: PackedLM, batch: Batch, routed: list[tuple[Any, Any]]) -> torch.Tensor:
    """Returns the load-balancing loss, which is 1 at an even load: experts x the sum of (share of the slots x mean
    probability). It is computed for each row and weighted by its trained tokens, so no split of a step changes it."""
    lengths = batch.bounds.cu_seqlens.diff()
    row_of_token = torch.arange(len(lengths), device=lengths.device).repeat_interleave(
        lengths, output_size=len(batch.input_ids)
    )
    in_row = torch.nn.functional.one_hot(row_of_token, len(lengths)).T.float()
    row_means, trained_in_row = in_row / lengths[:, None], in_row[:, batch.label_positions].sum(1)
    total = torch.zeros((), device=lengths.device)
    for router, outputs in routed:
        logits = model.real_tokens(outputs[0], batch).float()
        chosen = model.real_tokens(next(output for output in outputs if not output.is_floating_point()), batch)
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(-1)
        probability = row_means @ (scores / scores.sum(-1, keepdim=True))
        share = row_means @ torch.zeros_like(logits).scatter_(1, chosen, 1 / chosen.shape[1])
        total = total + logits.shape[1] * (share * probability).sum(1) @ trained_in_row
    return total / len(routed)


def distillation_loss(
    config: Config, logits: torch.Tensor, targets: torch.Tensor, teacher_logits: torch.Tensor
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Returns each token's loss, and its two parts as metrics. The square keeps the KL's gradient at its size."""
    log_q, log_p = ((x / config.temperature).log_softmax(-1) for x in (logits, teacher_logits))
    kl = (log_p.exp() * (log_p - log_q)).sum(-1) * config.temperature**2
    cross_entropy = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return config.kl_weight * kl + (1 - config.kl_weight) * cross_entropy, {"kl": kl, "cross_entropy": cross_entropy}


def compute_loss(
    config: Config, engine: torch.nn.Module, model: PackedLM, batch: Batch, teacher: PackedLM
) -> tuple[torch.Tensor, torch.Tensor]:
    """This micro-batch's part of the step's loss, and of its load-balancing loss."""
    routed: list[tuple[Any, Any]] = []
    balanced = routers(model.lm).values() if config.router_aux_loss_coef else ()
    with ExitStack() as hooks:
        for router in balanced:
            hooks.enter_context(
                router.register_forward_hook(lambda module, _, outputs: routed.append((module, outputs)))
            )
        token_losses = engine(batch, functools.partial(distillation_loss, config), teacher)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    loss = token_losses.sum() * batch.loss_weight
    if not routed:
        return loss, torch.zeros_like(loss)
    return loss, balance_loss(model, batch, routed[-len(balanced) :]) * batch.loss_weight


# ---- loop


def make_accelerator(config: Config, ds_config: dict[str, Any] | None) -> Accelerator:
    on_cpu = ranks.device().type == "cpu"
    if ds_config is None:
        return Accelerator(cpu=on_cpu, mixed_precision="no")  # the model computes in its own dtype
    plugin = DeepSpeedPlugin(hf_ds_config=ds_config, zero3_init_flag=False)
    precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(config.compute_dtype, "no")
    backend = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl")
    return Accelerator(deepspeed_plugin=plugin, mixed_precision=precision, kwargs_handlers=[backend])


def train(config: Config, run: TrainingRun, model: PackedLM, data: Data, zero: DeepSpeedSetup) -> None:
    sampler, ep_size, width = run.sampler, config.ep_size or 1, model.config.get_text_config().hidden_size
    bits = Quantization(config.teacher_bits) if config.teacher_bits < 16 else None
    teacher = load_teacher(config.teacher, config, bits) if config.teacher else model
    accelerator = make_accelerator(config, zero.filled(sampler, width) if zero else None)
    load_weights(model.lm, config, zero.partitioner())
    adapters = list(trained_parameters(model.lm).values())
    # EDIT: the optimiser and its schedule
    optimizer = adamw(config.optim)(adapters, config.learning_rate, weight_decay=config.weight_decay)
    rate_of = learning_rates(config.lr_scheduler_type, config.learning_rate, config.warmup_steps, sampler.steps)
    scale = LossScale() if config.compute_dtype == torch.float16 and not zero else None
    if zero:
        engine, _ = accelerator.prepare(model, optimizer)
        gradient_norm = guard_optimizer_step(engine)
        run.restore(engine_state(model.lm, engine))
    else:  # no DDP wrapper: it would average the experts of different ranks
        engine, dp_group = model, connect_experts(model, ep_size)
        run.restore(TorchState(model.lm, optimizer, scale))

    evaluate = functools.partial(
        run.evaluate, engine, data.held_out, lambda batch: compute_loss(config, engine, model, batch, teacher)[0]
    )
    if run.evaluation_due(0):
        evaluate()
    for step in run.steps():
        for group in (engine.optimizer if zero else optimizer).param_groups:
            group["lr"] = rate_of(step)
        batches, sums = sampler.batches(step), torch.zeros(2, device=ranks.device())
        factor = ranks.world_size() if zero else scale.value if scale else 1  # DeepSpeed averages over ranks
        for batch in batches:
            loss, balance = compute_loss(config, engine, model, batch, teacher)
            objective = (loss + config.router_aux_loss_coef * balance) * factor
            sums += torch.stack([loss, balance]).detach()
            if zero:
                engine.backward(objective, scale_wrt_gas=False)
                engine.step()  # clips and updates after the last micro-batch
            else:
                accelerator.backward(objective)
        loss, balance = ranks.all_reduce_sum(sums).cpu()

        if zero:
            grad_norm, skipped = gradient_norm(), step_was_skipped(engine)
        else:
            grad_norm = reduce_gradients(model, ep_size, dp_group).item() / factor
            skipped = scale is not None and not scale.accepts(grad_norm)
            if not skipped:
                run.require_finite(step, loss=loss, gradient_norm=grad_norm)
                clip = min(1, (config.grad_clip or math.inf) / (grad_norm + 1e-6))
                torch._foreach_mul_([weight.grad for weight in adapters], clip / factor)
                optimizer.step()
            optimizer.zero_grad()

        run.end_step(batches, loss, grad_norm, rate_of(step), skipped)
        if config.router_aux_loss_coef:
            run.metrics.log(step, {"train/router_aux_loss": float(balance)})
        if run.evaluation_due(step):
            evaluate()
        if run.save_due(step):
            run.save(step)


# ---- main


def main(config: Config) -> None:
    ranks.connect(even_alone=bool(config.deepspeed))
    zero = DeepSpeedSetup(config, config.deepspeed)
    if {"optimizer", "scheduler"} & set(zero.config):
        raise UserError(f"This recipe makes its own optimiser and schedule. Remove them from {config.deepspeed}.")
    if zero.sharding.stage:
        require_plain_adamw(config.optim, "ZeRO", "Remove it, or --deepspeed.")
    folder = RunFolder(config, __file__, zero.rows_per_rank(ROWS_PER_RANK))
    tokenizer = load_tokenizer(config, config.prompt_format)
    data = prepare_data(config, tokenizer)
    ep_size = config.ep_size = choose_ep_size(config)
    if ep_size > 1:
        say(f"The experts are split over {ep_size} ranks.")
    model = build_model(config, ep_size)
    # Dropout's draws follow the micro-batches, so a run that the first release began keeps its 4 rows.
    rows = 4 if config.lora_dropout and config.layer_rules == 1 else sys.maxsize
    sampler = folder.batch_sampler(data, config.micro_batch_size or rows, model.family)
    if not config.micro_batch_size and not config.micro_batch_tokens:
        fit_micro_batch(config, model, data, sampler, zero.sharding)
    if zero:
        sampler.fix_count(data.sizes.lengths, planned_ranks(config))
    plan = make_plan(config, model.lm, data, sampler, zero.sharding)

    def replan(config: Config, sampler: BatchSampler) -> Plan:
        sharding = DeepSpeedSetup(config, config.deepspeed).sharding
        return make_plan(config, build_model(config, config.ep_size or 1).lm, data, sampler, sharding)

    run = start_run(folder, data, sampler, plan, tokenizer, replan=replan)
    if run is None:
        return
    warn_of_untrained_stop(model.lm, config, tokenizer, data.tally.stop_tokens, "Use --prompt_format plain.")
    train(config, run, model, data, zero)
    finish_run(run, result_writer(model.lm, config, tokenizer, as_adapter=True))


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
