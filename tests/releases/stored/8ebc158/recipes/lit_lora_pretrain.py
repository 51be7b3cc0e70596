"""Continued pretraining on a weighted mixture of corpora, with Lightning Fabric and FSDP.

    make lit-lora-pretrain                              # a small real model on the bundled sample
    make lit-lora-pretrain DATA=corpora/ ARGS='--weights FR/Novels=3,EN/Plays=1 --try_small'
    .venv/bin/python recipes/lit_lora_pretrain.py --devices 8 --checkpoint_dir tiiuae/falcon-7b --data_dir DIR

The data is a folder that Lit-Claire prepared, or raw corpora: a file or a folder each. The base model is a hub id,
a transformers folder or a lit-gpt folder. The result is a peft adapter, or a whole model.
"""

import math
import os
import time
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from common import Optim, Schedule, TuningFlags, UserError, flag, ranks, say, start, stop, write_json
from common.checkpoint import LossScale, TorchState, trained_parameters
from common.data import Batch, BatchSampler, Row, load_tokenizer, prepare_corpora, show_rows, trained_tokens
from common.export import result_writer
from common.inference import held_out_metrics
from common.model import (
    Lora,
    PackedLM,
    adapt,
    adaptable,
    blocks_of,
    empty_model,
    load_weights,
    match_modules,
    roles_of,
    routed_experts,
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
    read_metrics,
    require_plain_adamw,
    settings_of,
    start_run,
    warmup_of,
)

# ---- config

MAX_HELD_OUT = 4000  # rows in an evaluation, over all corpora
PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16": "bf16", "bf16-true": "bf16", "bf16-mixed": "bf16"}
PRECISIONS |= {"16": "fp16", "16-true": "fp16", "16-mixed": "fp16"}
SWITCHES = ("query", "key", "value", "projection", "mlp", "head")


@dataclass
class Config(TuningFlags):
    model: str = flag("HuggingFaceTB/SmolLM2-135M", "hub id, transformers folder or lit-gpt folder", "--checkpoint_dir")
    data: str | None = flag(
        None, "raw corpora, or a folder that Lit-Claire prepared; without it, a sample", "--data_dir"
    )
    output_dir: str | None = flag(None, aliases="--out_dir")
    max_length: int = flag(2048, "tokens in a row of raw corpora")
    micro_batch_size: int | None = flag(12)
    seed: int = flag(1337)
    gradient_checkpointing: bool | None = flag(None, "recompute activations; without it, on with FSDP")
    save_steps: float | None = flag(None, "steps between checkpoints, instead of --save_interval")
    eval_steps: float | None = flag(None, "steps between evaluations, instead of --eval_interval")

    language: str | None = flag(None, "keep the corpora whose names start with this, such as fr")
    weights: str | None = flag(None, "NAME=W,... for every corpus; without it, from the metadata, or by size")
    metadata_csv: str | None = flag(None, "CSV with the columns dataset and weight, or with Lit-Claire's")
    devices: int | None = flag(None, "ranks on each node; without it, the launcher's, else 1; 0 is the CPU")
    num_nodes: int = flag(1, "nodes, when no launcher says")
    precision: str | None = flag(None, "Fabric's name for --dtype, such as bf16-true")
    force_fsdp: bool = flag(False, "shard even on one device")
    batch_size: int = flag(132, "rows on each rank in a step, unless --global_batch_size is given")
    optim: Optim = flag("adamw_torch", "on one device also adamw_8bit, paged_adamw_8bit, paged_adamw_32bit")
    lr_scheduler_type: Schedule | None = flag(None, "as in transformers; without it, constant after the warm-up")
    warmup_steps: float = flag(50, "steps until the learning rate is reached; below 1, a share of the run")
    weight_decay: float = flag(0.01, "AdamW's decay")
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping")
    use_lora: bool = flag(True, "train adapters instead of all weights")
    lora_r: int = flag(8, "rank of each adapter")
    lora_alpha: float = flag(16.0, "adapters are scaled by alpha / rank")
    lora_dropout: float = flag(0.05, "dropout on the adapters' input")
    lora_targets: str | None = flag(
        None, "modules to adapt instead of those below, such as q_proj,v_proj; or all-linear"
    )
    lora_query: bool = flag(True, "adapt the queries")
    lora_key: bool = flag(True, "adapt the keys")
    lora_value: bool = flag(True, "adapt the values")
    lora_projection: bool = flag(True, "adapt attention's output")
    lora_mlp: bool = flag(True, "adapt the MLPs, and any experts")
    lora_head: bool = flag(True, "adapt the output layer")
    enable_validation: bool = flag(True, "evaluate on held-out rows")
    save_interval: float = flag(3540.0, "between checkpoints, in --interval_unit")
    eval_interval: float = flag(3540.0, "between evaluations, in --interval_unit")
    interval_unit: Literal["time", "step"] = flag("time", "time, in seconds, or step")
    log_interval: int = flag(1, "steps between lines of metrics.csv")
    max_checkpoints: int | None = flag(None, "end the run with this many scheduled checkpoints")
    early_stopping: int | None = flag(None, "end the run after this many evaluations without gain")
    try_small: bool = flag(False, "a two-step trial of everything")
    debug: bool = flag(False, "print decoded rows of the first step")

    sample: ClassVar = "corpora"
    sample_settings: ClassVar = {
        "max_length": 128, "batch_size": 4, "learning_rate": 1e-3, "warmup_steps": 2, "num_epochs": 2.0,
    }  # fmt: skip
    memory_savers: ClassVar = [{"use_lora": True}]
    free_on_resume: ClassVar = {
        "devices", "num_nodes", "precision", "force_fsdp", "batch_size", "save_interval", "eval_interval",
        "interval_unit", "log_interval", "debug", "metadata_csv",
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("num_nodes", "batch_size", "lora_r", "lora_alpha", "max_checkpoints", "early_stopping")
        self.require_positive("save_interval", "eval_interval", "log_interval")
        self.warmup_steps = (
            int(self.warmup_steps) if self.warmup_steps % 1 == 0 else self.warmup_steps
        )  # as runs record it
        if self.init_adapter and not self.use_lora:
            raise UserError("--init_adapter goes on with adapters. Remove --use_lora false.")
        if self.precision:
            if self.precision not in PRECISIONS or self.dtype not in ("auto", PRECISIONS[self.precision]):
                raise UserError(
                    f"--precision must be one of {', '.join(PRECISIONS)}, and agree with --dtype if both are given."
                )
            self.dtype = PRECISIONS[self.precision]  # type: ignore[assignment]
        if self.interval_unit == "step":
            self.save_steps, self.eval_steps = (
                self.save_steps or self.save_interval,
                self.eval_steps or self.eval_interval,
            )
        if self.try_small:
            self.max_steps, self.batch_size = 2, min(self.batch_size, 2 * (self.micro_batch_size or 1))


# ---- model


def lora_targets(config: Config, lm: PreTrainedModel) -> list[str]:
    if config.lora_targets:
        if switches := sorted(config.given & {f"lora_{name}" for name in SWITCHES}):
            raise UserError(f"--lora_targets and --{switches[0]} both choose the modules. Keep one.")
        return match_modules(lm, config.lora_targets, "--lora_targets")
    targets, head = routed_experts(lm) if config.lora_mlp else [], lm.get_output_embeddings()
    for name, module in adaptable(lm).items():
        roles = ["head"] if module is head else roles_of(name)
        wanted = {getattr(config, f"lora_{role}") for role in roles}
        if len(wanted) > 1:
            flags = ", ".join(f"--lora_{role}" for role in roles)
            raise UserError(f"This model computes {', '.join(roles)} in one matrix, {name}. Set {flags} alike.")
        if wanted.pop() and not (module is head and config.added_tokens and "lora_head" not in config.given):
            targets.append(name)
    return targets


def build_model(config: Config) -> PackedLM:
    """Builds the model on the meta device; `load_weights` fills it."""
    lm = empty_model(config)
    # EDIT: what is trained
    if config.use_lora:
        adapt(lm, config, lora_targets(config, lm), Lora(config.lora_r, config.lora_alpha, config.lora_dropout))
    else:
        config.warn_of_unused_lora_flags("Remove --use_lora false.")
    set_precision(lm, config.compute_dtype)
    return PackedLM(lm, config.compute_dtype, config.gradient_checkpointing)


# ---- loss


def compute_loss(engine: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """This micro-batch's part of the step's loss."""
    token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    return token_losses.sum() * batch.loss_weight


def corpus_metrics(run: TrainingRun, engine: torch.nn.Module, held_out: dict[str, list[Row]]) -> dict[str, float]:
    found = {name: held_out_metrics(engine, rows, run.sampler.limits) for name, rows in held_out.items()}
    tokens, keys = {name: trained_tokens(rows) for name, rows in held_out.items()}, next(iter(found.values()))
    metrics = {key: sum(found[name][key] * tokens[name] for name in found) / sum(tokens.values()) for key in keys}
    metrics |= {f"eval/loss/{name}": own["eval/loss"] for name, own in found.items()}
    return metrics | run.answer_samples(engine, [row for rows in held_out.values() for row in rows])


# ---- loop


def launch_fabric(config: Config) -> Fabric:
    """Joins a launcher's ranks, or starts them. Fabric computes in the model's own dtype, over fp32 masters."""

    def shard(model: PackedLM, mesh: DeviceMesh) -> PackedLM:
        policy = MixedPrecisionPolicy(config.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*blocks_of(model.lm), model]:
            fully_shard(module, mesh=mesh["data_parallel"], mp_policy=policy)
        load_weights(model.lm, config)  # each rank keeps its slice of one tensor at a time
        return model

    if config.devices == 0:
        os.environ["DEVICE"] = "cpu"
    devices, nodes, plugins = config.devices or 1, config.num_nodes, []
    if "RANK" in os.environ:
        devices = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or os.environ["WORLD_SIZE"])
        nodes, plugins = int(os.environ["WORLD_SIZE"]) // devices, [TorchElasticEnvironment()]
        if (config.devices or devices) != devices:
            raise UserError(
                f"--devices is {config.devices}, but the launcher started {devices} ranks. Set GPUS instead."
            )
    elif "RECIPES_WORLD_SIZE" in os.environ:  # our launcher with one process; Fabric may start more
        del os.environ["RECIPES_WORLD_SIZE"]
        plugins = [LightningEnvironment()]
    elif "LOCAL_RANK" in os.environ:  # one of the ranks that Fabric started
        stop.follow(os.getppid())
    if ranks.on_gpu() or os.environ.get("DEVICE") == "cuda":
        ranks.require_gpus(devices)
    strategy: Any = "auto"
    if devices * nodes > 1 or config.force_fsdp:
        config.may_use_fp16 = False
        if config.compute_dtype == torch.float16:
            raise UserError("fp16 is not supported with FSDP. Use --precision bf16-true or 32-true.")
        strategy = ModelParallelStrategy(shard, data_parallel_size=devices * nodes, tensor_parallel_size=1)
    fabric = Fabric(
        accelerator=ranks.device().type,
        strategy=strategy,
        devices=devices,
        num_nodes=nodes,
        precision="32-true",
        plugins=plugins,
    )
    fabric.launch()
    if strategy != "auto":
        os.environ.update(
            RANK=str(fabric.global_rank), LOCAL_RANK=str(fabric.local_rank), LOCAL_WORLD_SIZE=str(devices)
        )
    ranks.connect()
    return fabric


def note_evaluation(config: Config, run: TrainingRun, step: int) -> bool:
    """Counts an evaluation towards early stopping. Returns whether this step is the best so far, and has to be kept."""
    if not config.early_stopping:
        return False
    best = run.metrics.line["eval/loss"] < run.notes.get("best_loss", math.inf)
    if best:
        run.notes |= {"best_loss": run.metrics.line["eval/loss"], "best_step": step}
    run.notes["without_gain"] = 0 if best else run.notes.get("without_gain", 0) + 1
    if run.notes["without_gain"] >= config.early_stopping:
        say(f"Ending early: {config.early_stopping} evaluations without gain since step {run.notes['best_step']}.")
        run.ended_early = True
    return best


def train(config: Config, run: TrainingRun, fabric: Fabric, model: PackedLM, held_out: dict[str, list[Row]]) -> None:
    sampler = run.sampler
    if not isinstance(fabric.strategy, ModelParallelStrategy):
        load_weights(model.lm, config)
    engine = fabric.setup_module(model)
    model.require_engine(model)  # FSDP works through this module's own call
    weights = list(trained_parameters(model.lm).values())
    # EDIT: the optimiser and its schedule
    optimizer = adamw(config.optim)(weights, config.learning_rate, weight_decay=config.weight_decay)
    schedule, warmup = config.lr_scheduler_type, warmup_of(config.warmup_steps, sampler.steps)
    rate_of = schedule and learning_rates(schedule, config.learning_rate, warmup, sampler.steps)
    scale = LossScale() if config.compute_dtype == torch.float16 else None
    run.restore(TorchState(model.lm, optimizer, scale))
    logger, last_evaluation = CSVLogger(run.folder, name=None, version=""), time.monotonic()

    def log_csv(line: dict[str, Any]) -> None:
        if line["step"] % config.log_interval == 0 or "eval/loss" in line:
            speed = {"tokens_per_second": line["train/tokens"] / line["train/seconds"]} if line["step"] else {}
            logger.log_metrics(line | speed, line["step"])

    for line in read_metrics(run.folder) if ranks.is_main() else []:  # the logger starts its file anew
        log_csv(line)
    if run.evaluation_due(0):
        run.metrics.log(0, corpus_metrics(run, engine, held_out))
        log_csv(run.metrics.line)
    for step in run.steps():
        batches, loss = sampler.batches(step), torch.zeros((), device=ranks.device())
        learning_rate = rate_of(step) if rate_of else config.learning_rate * min(1, step / max(warmup, 1))
        optimizer.param_groups[0]["lr"] = learning_rate
        factor = scale.value if scale else 1
        for batch in batches:
            batch_loss = compute_loss(engine, batch)
            loss += batch_loss.detach()
            fabric.backward(batch_loss * (factor * ranks.world_size()))  # FSDP averages over ranks
        loss = ranks.all_reduce_sum(loss).cpu()

        if scale:
            torch._foreach_div_([weight.grad for weight in weights], factor)
        norm = torch.nn.utils.clip_grad_norm_(weights, config.grad_clip or math.inf)
        grad_norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        skipped = scale is not None and not scale.accepts(grad_norm)
        if not skipped:
            run.require_finite(step, loss=loss, gradient_norm=grad_norm)
            optimizer.step()
        optimizer.zero_grad()
        run.end_step(batches, loss, grad_norm, learning_rate, skipped)

        # Rank 0's clock decides for all. The first step saves and evaluates, so that a fault shows early.
        since_evaluation = ranks.all_gather(time.monotonic() - last_evaluation)[0]
        save = step == 1 or (
            run.every(step, config.save_steps) if config.save_steps else run.seconds_since_save >= config.save_interval
        )
        evaluate = step == 1 or (
            run.every(step, config.eval_steps) if config.eval_steps else since_evaluation >= config.eval_interval
        )
        run.notes["checkpoints"] = run.notes.get("checkpoints", 0) + save
        if config.max_checkpoints and run.notes["checkpoints"] >= config.max_checkpoints:
            say(f"Ending at checkpoint {config.max_checkpoints}, as --max_checkpoints asks.")
            run.ended_early = True
        if held_out and (evaluate or run.is_last(step)):
            run.metrics.log(step, corpus_metrics(run, engine, held_out))
            save, last_evaluation = note_evaluation(config, run, step) or save, time.monotonic()
        log_csv(run.metrics.line)
        if save or run.stopping or run.is_last(step):
            logger.save()
            run.save(step)
    logger.save()


# ---- main


def main(config: Config) -> None:
    fabric = launch_fabric(config)
    sharded = planned_ranks(config) > 1 or config.force_fsdp
    if config.gradient_checkpointing is None:
        config.gradient_checkpointing = sharded
    if sharded:
        require_plain_adamw(config.optim, "FSDP", "Remove it, or use one device.")
    folder = RunFolder(config, __file__, config.batch_size)
    tokenizer = load_tokenizer(config)
    held_out_rows = 0 if not config.enable_validation else 2 * config.batch_size if config.try_small else MAX_HELD_OUT
    data, held_out = prepare_corpora(
        config, tokenizer, config.language, config.weights, config.metadata_csv, held_out_rows
    )
    if config.early_stopping and tokenizer and not held_out:
        raise UserError("--early_stopping needs held-out rows. Turn on --enable_validation, or give --eval_data.")
    model = build_model(config)
    sampler = folder.batch_sampler(data, config.micro_batch_size or 1, model.family)
    sharding = Sharding(stage=3 if sharded else 0)

    def replan(config: Config, sampler: BatchSampler) -> Plan:
        return make_plan(config, build_model(config).lm, data, sampler, sharding)

    plan = make_plan(config, model.lm, data, sampler, sharding)
    run = start_run(folder, data, sampler, plan, tokenizer, replan=replan)
    if run is None:
        return
    if config.debug:
        show_rows(sampler.rows(1), tokenizer)
    warn_of_untrained_stop(model.lm, config, tokenizer, data.tally.stop_tokens, "Use --use_lora false.")
    if ranks.is_main():
        write_json(run.folder / "hparams.json", settings_of(config))
        lora = {"r": config.lora_r, "alpha": config.lora_alpha, "dropout": config.lora_dropout}
        if config.use_lora and not (config.lora_targets or config.init_adapter):
            write_json(
                run.folder / "lora_config.json",
                lora | {f"to_{name}": getattr(config, f"lora_{name}") for name in SWITCHES},
            )
    train(config, run, fabric, model, held_out)
    finish_run(run, result_writer(model.lm, config, tokenizer, as_adapter=config.use_lora), run.notes.get("best_step"))


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
