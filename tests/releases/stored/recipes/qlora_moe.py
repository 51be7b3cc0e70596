"""QLoRA on mixture-of-experts models, from a 1B model on a laptop to DeepSeek-V3 on one node.

    make qlora-moe                                  # a small real model on the bundled sample
    make qlora-moe DATA=chats.jsonl ARGS=--dry_run  # check the masks and the memory plan first
    make qlora-moe GPUS=8 MODEL=deepseek-ai/DeepSeek-V3-Base DATA=chats.jsonl ARGS='--prompt_format plain'

The base weights are NF4, routed experts included. With several ranks, each holds a share of the experts and tokens
travel to them; everything else is replicated. The result is a peft adapter.
"""

import functools
import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import InitProcessGroupKwargs

from common import ranks
from common.checkpoint.export import result_writer
from common.checkpoint.load import empty_model, load_weights, set_precision
from common.checkpoint.quantized import Quantization
from common.checkpoint.state import LossScale, TorchState, trained_parameters
from common.checkpoint.untrained import warn_of_untrained_stop
from common.checkpoint.weights import stock_skeleton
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
    read_ds_config,
    sharding_of,
    stated_rows_per_rank,
    step_was_skipped,
)
from common.entry import start
from common.errors import UserError
from common.experts import Experts, expert_ranges, is_stock_experts, routers
from common.flags import Flags, flag
from common.linear import Lora
from common.lora import add_lora, block_linears, match_modules, routed_experts
from common.masking.loss import PackedLM, held_out_loss
from common.plan import Plan, Sharding, make_plan, planned_ranks
from common.run import Run

# ---- config

ROWS_PER_RANK = 16


@dataclass
class Config(Flags):
    model: str = flag("ibm-granite/granite-3.1-1b-a400m-instruct")
    gradient_checkpointing: bool | None = flag(True)
    global_batch_size: int | None = flag(None, f"rows in an optimiser step; without it, {ROWS_PER_RANK} for each rank")
    micro_batch_size: int | None = flag(None, "rows in a forward pass; without it, the largest of 4, 2, 1 that fits")

    prompt_format: Literal["chat", "plain"] | None = flag(
        None, "chat, or plain for a base model; chat if there is a template"
    )
    lora_r: int = flag(16, "rank of each adapter")
    lora_alpha: float = flag(16.0, "adapters are scaled by alpha / rank")
    lora_dropout: float = flag(0.0, "dropout on the adapters' input")
    lora_experts: bool = flag(True, "adapt the routed experts")
    lora_targets: str | None = flag(None, "modules to adapt instead, such as q_proj,o_proj,experts")
    router_aux_loss_coef: float = flag(0.0, "weight of the load-balancing loss")
    weight_decay: float = flag(0.01, "AdamW's decay")
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping")
    ep_size: int | None = flag(None, "ranks that share the experts; without it, as many as divide both")
    deepspeed: str | None = flag(None, "DeepSpeed file to use instead, such as ds_configs/zero3_offload.json")

    sample_settings: ClassVar = {"global_batch_size": 8, "learning_rate": 3e-4, "eval_fraction": 0.125}
    free_on_resume: ClassVar = {"ep_size", "deepspeed"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lora_r", "lora_alpha", "ep_size")


# ---- model


def choose_ep_size(config: Config) -> int:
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
    """This rank's model, still without memory."""
    lm = empty_model(config, Quantization(), expert_share=(ranks.rank() % ep_size, ep_size))
    # EDIT: what is trained
    if config.lora_targets:
        targets = match_modules(lm, config.lora_targets, "--lora_targets")
    else:
        targets = block_linears(lm)
    if config.lora_experts and (not config.lora_targets or "lora_experts" in config.given):
        targets += routed_experts(lm)
    add_lora(lm, targets, Lora(config.lora_r, config.lora_alpha, config.lora_dropout))
    set_precision(lm, config.compute_dtype)
    if config.router_aux_loss_coef and not routers(lm):
        raise UserError(f"{config.model} has no router to balance. Remove --router_aux_loss_coef.")
    return PackedLM(lm, config.compute_dtype, config.gradient_checkpointing)


def fit_micro_batch(config: Config, model: PackedLM, data: Data, schedule: Schedule, sharding: Sharding) -> Plan:
    """Halves the schedule's micro-batch until the plan fits on every rank, unless the user chose its size."""
    while True:
        plan = make_plan(config, model.lm, data, schedule, sharding)
        if all(ranks.gather(plan.fits)) or config.micro_batch_size or schedule.micro_batch_size == 1:
            return plan
        schedule.micro_batch_size //= 2


# ---- expert parallelism


class AllToAll(torch.autograd.Function):
    """Sends `sent[i]` rows to rank i of the group. Gradients travel back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


def exchange_tokens(
    group: Any, experts: Experts, rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor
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
    arrived = AllToAll.apply(torch.cat([rows, weights], dim=1), sent, received, group).index_select(0, order)
    results = experts.compute(arrived[:, :-1].contiguous(), arrived[:, -1:], received_counts.sum(0))
    return AllToAll.apply(results.index_select(0, order.argsort()), received, sent, group)


def connect_experts(model: PackedLM, ep_size: int) -> Any:
    """Neighbouring ranks share the experts. Returns the group of the ranks that hold the same experts as this one."""
    if ep_size == 1:
        return None
    grid = torch.arange(ranks.world_size()).view(-1, ep_size)
    sharing, _ = dist.new_subgroups_by_enumeration(grid.tolist())
    twins, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
    for module in model.modules():
        if isinstance(module, Experts):
            module.dispatch = functools.partial(exchange_tokens, sharing)
    return twins


def reduce_gradients(model: PackedLM, ep_size: int, twins: Any) -> torch.Tensor:
    """Sums the gradients over the ranks that hold the same weights, and returns their true global norm.
    An expert's gradient already covers every token of the ranks that share it."""
    split = expert_ranges(model.lm) if ep_size > 1 else {}
    gradients: dict[bool, list[Any]] = {True: [], False: []}
    for name, weight in trained_parameters(model.lm).items():
        gradients[name in split].append(weight.grad)
    squares = torch.zeros((), device=ranks.device())
    for is_split, group, copies in ((False, None, ranks.world_size()), (True, twins, ranks.world_size() // ep_size)):
        if copies > 1:
            for work in [dist.all_reduce(gradient, group=group, async_op=True) for gradient in gradients[is_split]]:
                work.wait()
        squares += torch.nn.utils.get_total_norm(gradients[is_split]).to(squares.device) ** 2 / copies
    return ranks.total(squares).sqrt()


# ---- loss


def balance_loss(model: PackedLM, batch: Batch, routed: list[tuple[Any, Any]]) -> torch.Tensor:
    """Experts x sum over experts of (share of the slots x mean probability): 1 when the load is even. It is computed
    for each row and weighted by the row's trained tokens, so it does not depend on how a step is split."""
    lengths = batch.bounds.offsets.diff()
    row_of_token = torch.arange(len(lengths), device=lengths.device).repeat_interleave(
        lengths, output_size=len(batch.input_ids)
    )
    in_row = torch.nn.functional.one_hot(row_of_token, len(lengths)).T.float()
    row_means, trained_in_row = in_row / lengths[:, None], in_row[:, batch.trained].sum(1)
    total = torch.zeros((), device=lengths.device)
    for router, outputs in routed:
        logits = model.real_tokens(outputs[0], batch).float()
        chosen = model.real_tokens(next(output for output in outputs if not output.is_floating_point()), batch)
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(-1)
        probability = row_means @ (scores / scores.sum(-1, keepdim=True))
        share = row_means @ torch.zeros_like(logits).scatter_(1, chosen, 1 / chosen.shape[1])
        total = total + logits.shape[1] * (share * probability).sum(1) @ trained_in_row
    return total / len(routed)


def compute_loss(config: Config, engine: Any, model: PackedLM, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """This micro-batch's part of the step's loss, and of its load-balancing loss."""
    routed: list[tuple[Any, Any]] = []
    balanced = routers(model.lm).values() if config.router_aux_loss_coef else ()
    with ExitStack() as hooks:
        for router in balanced:
            hooks.enter_context(
                router.register_forward_hook(lambda module, _, outputs: routed.append((module, outputs)))
            )
        token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    loss = token_losses.sum() * batch.weight
    if not routed:
        return loss, torch.zeros_like(loss)
    return loss, balance_loss(model, batch, routed[-len(balanced) :]) * batch.weight


# ---- loop


def make_accelerator(config: Config, ds_config: dict[str, Any] | None) -> Accelerator:
    on_cpu = ranks.device().type == "cpu"
    if ds_config is None:
        return Accelerator(cpu=on_cpu, mixed_precision="no")  # the model computes in its own dtype
    plugin = DeepSpeedPlugin(hf_ds_config=ds_config, zero3_init_flag=False)
    precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(config.compute_dtype, "no")
    backend = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl")
    return Accelerator(deepspeed_plugin=plugin, mixed_precision=precision, kwargs_handlers=[backend])


def train(
    config: Config,
    run: Run,
    model: PackedLM,
    data: Data,
    schedule: Schedule,
    ep_size: int,
    ds_config: dict[str, Any] | None,
) -> None:
    accelerator = make_accelerator(config, ds_config)
    load_weights(model.lm, config, partitioner(ds_config, config.compute_dtype))
    adapters = list(trained_parameters(model.lm).values())
    # EDIT: the optimiser
    optimizer = torch.optim.AdamW(adapters, config.learning_rate, weight_decay=config.weight_decay, fused=True)
    scale = LossScale() if config.compute_dtype == torch.float16 and not ds_config else None
    if ds_config:
        engine, _ = accelerator.prepare(model, optimizer)
        gradient_norm = gradient_norm_reader(engine)
        run.attach(engine_state(model.lm, engine))
    else:  # no DDP wrapper: it would average the experts of different ranks
        engine, twins = model, connect_experts(model, ep_size)
        run.attach(TorchState(model.lm, optimizer, scale))

    def evaluate(step: int) -> None:
        run.log(step, {"eval/loss": held_out_loss(engine, data.held_out, schedule.micro_batch_size)})

    if run.evaluation_due(0):
        evaluate(0)
    for step in run.steps():
        batches, sums = schedule.batches(step), torch.zeros(2, device=ranks.device())
        factor = ranks.world_size() if ds_config else scale.value if scale else 1  # DeepSpeed averages over ranks
        for batch in batches:
            loss, balance = compute_loss(config, engine, model, batch)
            objective = (loss + config.router_aux_loss_coef * balance) * factor
            sums += torch.stack([loss, balance]).detach()
            if ds_config:
                engine.backward(objective, scale_wrt_gas=False)
                engine.step()  # clips and updates after the last micro-batch
            else:
                accelerator.backward(objective)
        loss, balance = ranks.total(sums).cpu()

        if ds_config:
            grad_norm, skipped = gradient_norm(), step_was_skipped(engine)
        else:
            grad_norm = reduce_gradients(model, ep_size, twins).item() / factor
            skipped = scale is not None and not scale.accepts(grad_norm)
            if not skipped:
                run.require_finite(step, loss=loss, gradient_norm=grad_norm)
                clip = min(1, (config.grad_clip or math.inf) / (grad_norm + 1e-6))
                torch._foreach_mul_([weight.grad for weight in adapters], clip / factor)
                optimizer.step()
            optimizer.zero_grad()

        run.log_step(step, batches, loss, grad_norm, config.learning_rate, skipped)
        if config.router_aux_loss_coef:
            run.log(step, {"train/router_aux_loss": float(balance)})
        if run.evaluation_due(step):
            evaluate(step)
        if run.save_due(step):
            run.save(step)


# ---- main


def main(config: Config) -> None:
    ranks.connect(even_alone=bool(config.deepspeed))
    ds_config = read_ds_config(config.deepspeed, config.compute_dtype) if config.deepspeed else None
    if ds_config:
        if {"optimizer", "scheduler"} & set(ds_config):
            raise UserError(
                f"This recipe makes its own optimiser and schedule. Remove those blocks from {config.deepspeed}."
            )
        adopt_settings(config, ds_config)
        adopt(config, "grad_clip", ds_config.get("gradient_clipping"))
    run = Run(config, __file__, stated_rows_per_rank(config, ds_config or {}, ROWS_PER_RANK))
    tokenizer = load_tokenizer(config, config.prompt_format)
    data = prepare_data(config, tokenizer)
    ep_size = config.ep_size = choose_ep_size(config)
    if ep_size > 1:
        say(f"The experts are split over {ep_size} ranks.")
    model = build_model(config, ep_size)
    schedule = run.schedule(data, config.micro_batch_size or 4)
    plan = fit_micro_batch(config, model, data, schedule, sharding_of(ds_config))
    if not run.begin(data, plan, tokenizer):
        return
    warn_of_untrained_stop(model.lm, config, tokenizer, data.tally.stop_tokens, "Use --prompt_format plain.")
    if ds_config:
        width = model.config.get_text_config().hidden_size
        ds_config = fill_ds_config(
            ds_config, schedule, config.compute_dtype, width, {"gradient_clipping": config.grad_clip}
        )
    train(config, run, model, data, schedule, ep_size, ds_config)
    run.finish(result_writer(model.lm, config, tokenizer, as_adapter=True))


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
