"""Continued pretraining on a weighted mixture of corpora, with Lightning Fabric and FSDP.

    make lit-lora-pretrain                              # a small real model on the bundled sample
    make lit-lora-pretrain DATA=corpora/ ARGS='--weights FR/Novels=3,EN/Plays=1 --try_small'
    .venv/bin/python recipes/lit_lora_pretrain.py --devices 8 --checkpoint_dir tiiuae/falcon-7b --data_dir DIR

The data is a folder that Lit-Claire prepared, or raw corpora: a file or a folder each. The base model is a hub id,
a transformers folder or a lit-gpt folder. The result is a peft adapter, or a full model.
"""

import json
import math
import time
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from peft import LoraConfig
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from common import Auto, LanguageModelFlags, Optim, Schedule, UserError, entry_point, flag, ranks, say, start
from common.checkpoint import LossScale, TorchState
from common.data import Batch, load_tokenizer, prepare_corpora, show_rows
from common.run import Engine, RunFolder, TrainingRun, adamw, by_rate, learning_rates, warmup_of
from fast_lm import FastLM, add_adapters, empty_model, find_targets

# ---- config

BETAS = (0.9, 0.999)
MAX_HELD_OUT = 4000  # rows in an evaluation, over all corpora
PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16": "bf16", "bf16-true": "bf16", "bf16-mixed": "bf16"}
PRECISIONS |= {"16": "fp16", "16-true": "fp16", "16-mixed": "fp16"}
SWITCHES = ("query", "key", "value", "projection", "mlp", "head")


@dataclass
class Config(LanguageModelFlags):
    model: str | None = flag(
        None, "hub id, or a folder; lit-gpt's too", "--checkpoint_dir", auto="HuggingFaceTB/SmolLM2-135M"
    )
    data: str | None = flag(None, "raw corpora, or a folder of Lit-Claire's; without it, a sample", "--data_dir")
    output_dir: str | None = flag(None, aliases="--out_dir")
    max_length: int | None = flag(None, "tokens in a row of raw corpora; else 2,048 of text, and chats in full")
    micro_batch_size: int | None = flag(None, auto=12)
    seed: int = flag(1337)
    gradient_checkpointing: bool | None = flag(None, "recompute activations; without it, on with FSDP")
    save_steps: float | None = flag(None, "steps between checkpoints, instead of --save_interval")
    eval_steps: float | None = flag(None, "steps between evaluations, instead of --eval_interval")

    language: str | None = flag(None, "keep the corpora whose names start with this, such as fr")
    weights: str | None = flag(None, "NAME=W,... for every corpus; without it, from the metadata, or by size")
    metadata_csv: str | None = flag(None, "CSV with the columns dataset and weight, or Lit-Claire's", free=True)
    devices: int | None = flag(None, "on each node; else the launcher's; 0 is the CPU", not_negative=True, free=True)
    num_nodes: int = flag(1, "nodes, when no launcher says", positive=True, free=True)
    precision: str | None = flag(None, "Fabric's name for --dtype, such as bf16-true", free=True)
    force_fsdp: bool = flag(False, "shard even on one device", free=True)
    batch_size: int | None = flag(None, "rows on each rank in a step; else up to 132", positive=True, free=True)
    optim: Optim = flag("adamw_torch", "on one device also adamw_8bit, paged_adamw_8bit, paged_adamw_32bit")
    lr_scheduler_type: Schedule | None = flag(None, "as in transformers; without it, constant after the warm-up")
    warmup_steps: float | Auto = flag(None, "warm-up; below 1, a fraction of the run", auto=50, not_negative=True)
    weight_decay: float = flag(0.01, "AdamW's decay", not_negative=True)
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping", not_negative=True)
    use_lora: bool = flag(True, "train adapters instead of all weights")
    lora_r: int | None = flag(None, "rank of each adapter", auto=8, positive=True)
    lora_alpha: float | None = flag(None, "adapters are scaled by alpha / rank", auto=16.0, positive=True)
    lora_dropout: float | None = flag(None, "dropout on the adapters' input", auto=0.05, share=True)
    lora_targets: str | None = flag(None, "modules to adapt instead, such as q_proj,v_proj; or all-linear")
    lora_query: bool | None = flag(None, "adapt the queries", auto=True)
    lora_key: bool | None = flag(None, "adapt the keys", auto=True)
    lora_value: bool | None = flag(None, "adapt the values", auto=True)
    lora_projection: bool | None = flag(None, "adapt attention's output", auto=True)
    lora_mlp: bool | None = flag(None, "adapt the MLPs, and any experts", auto=True)
    lora_head: bool | None = flag(None, "adapt the output layer", auto=False)
    full_learning_rate: float | None = flag(None, "of weights that train in full beside adapters", not_negative=True)
    enable_validation: bool = flag(True, "evaluate on held-out rows")
    save_interval: float = flag(3540.0, "between checkpoints, in --interval_unit", positive=True, free=True)
    eval_interval: float = flag(3540.0, "between evaluations, in --interval_unit", positive=True, free=True)
    interval_unit: Literal["time", "step"] = flag("time", "time, in seconds, or step", free=True)
    log_interval: int = flag(1, "steps between lines of metrics.csv", positive=True, free=True)
    max_checkpoints: int | None = flag(None, "end the run with this many scheduled checkpoints", positive=True)
    early_stopping: int | None = flag(None, "end the run after this many evaluations without gain", positive=True)
    try_small: bool = flag(False, "a two-step trial of everything")
    debug: bool = flag(False, "print decoded rows of the first step", free=True)

    rows_per_rank: ClassVar = 132
    sample: ClassVar = "corpora"
    window_length: ClassVar = 2048
    sample_settings: ClassVar = {"max_length": 128, "global_batch_size": 4, "num_epochs": 2.0}
    memory_savers: ClassVar = [{"use_lora": True}]

    def __post_init__(self) -> None:
        super().__post_init__()
        switches = [name for name in SWITCHES if getattr(self, f"lora_{name}") is not None]
        if self.lora_targets and switches:
            raise UserError(f"--lora_targets and --lora_{switches[0]} both choose the modules. Keep one.")
        if self.init_adapter and not self.use_lora:
            raise UserError("--init_adapter continues adapters. Remove --use_lora false.")
        if self.precision:
            if self.precision not in PRECISIONS or self.dtype not in ("auto", PRECISIONS[self.precision]):
                raise UserError(f"--precision must be one of {', '.join(PRECISIONS)}, and agree with any --dtype.")
            self.dtype = PRECISIONS[self.precision]  # type: ignore[assignment]
        if self.interval_unit == "step":
            self.save_steps = self.save_steps or self.save_interval
            self.eval_steps = self.eval_steps or self.eval_interval
        if self.try_small:
            self.max_steps = 2
            self.batch_size = min(self.batch_size or self.rows_per_rank, 2 * (self.micro_batch_size or 12))

    @property
    def is_sharded(self) -> bool:
        return self.planned_ranks > 1 or self.force_fsdp

    @property
    def scales_loss(self) -> bool:
        return not self.is_sharded


# ---- model


def lora_targets(config: Config, lm: PreTrainedModel) -> list[str]:
    if config.lora_targets:
        return find_targets(lm, config.lora_targets)
    targets = []
    for name in find_targets(lm, None, experts=bool(config.lora_mlp)):
        roles = lm.family.roles_of(name)  # such as query and key
        wanted = {getattr(config, f"lora_{role}") for role in roles}
        if len(wanted) > 1:
            flags = ", ".join(f"--lora_{role}" for role in roles)
            raise UserError(f"This model computes {', '.join(roles)} in one matrix, {name}. Set {flags} alike.")
        if wanted.pop():
            targets.append(name)
    if config.lora_head and ("lora_head" in config.given or not config.found.added_tokens):  # peft cannot hold both
        targets += [name for name, module in lm.named_modules() if module is lm.get_output_embeddings()]
    return targets


def build_model(config: Config) -> FastLM:
    """Builds the model on the meta device; `load_weights` fills it."""
    lm = empty_model(config)
    if not config.use_lora:
        config.warn_of_unused_lora_flags("Remove --use_lora false.")
        return FastLM(lm, config)

    # EDIT: what is trained
    adapters = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        use_rslora=config.use_rslora,
        target_modules=lora_targets(config, lm),
    )
    add_adapters(lm, config, adapters)
    return FastLM(lm, config)


# ---- loss


def compute_loss(engine: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """This micro-batch's part of the step's loss."""
    token_losses = engine(batch)
    # EDIT: the loss. `token_losses[i]` belongs to the token `batch.targets[i]`.
    return token_losses.sum() * batch.loss_weight


# ---- loop


def launch_fabric(config: Config) -> Fabric:
    """Joins a launcher's ranks, or starts them. Fabric computes in the model's own dtype, over fp32 masters."""

    def shard(model: FastLM, mesh: DeviceMesh) -> FastLM:
        policy = MixedPrecisionPolicy(config.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*model.blocks(), model]:
            fully_shard(module, mesh=mesh["data_parallel"], mp_policy=policy)
        model.load_weights()  # each rank keeps its slice of one tensor at a time
        return model

    devices, nodes, started_by = ranks.layout(config.devices, config.num_nodes)
    strategy: Any = "auto"
    if devices * nodes > 1 or config.force_fsdp:
        if config.dtype == "fp16":
            raise UserError("fp16 is not supported with FSDP. Use --precision bf16-true or 32-true.")
        strategy = ModelParallelStrategy(shard, data_parallel_size=devices * nodes, tensor_parallel_size=1)
    plugins = {"torchrun": [TorchElasticEnvironment()], "launcher": [LightningEnvironment()], None: []}[started_by]
    fabric = Fabric(
        accelerator=ranks.device().type,
        strategy=strategy,
        devices=devices,
        num_nodes=nodes,
        precision="32-true",
        plugins=plugins,
    )
    fabric.launch()
    ranks.adopt(fabric.global_rank, fabric.local_rank, devices)
    return fabric


def describe_engine(config: Config) -> Engine:
    return Engine.fsdp(config.optim) if config.is_sharded else Engine()


def log_csv(config: Config, logger: CSVLogger, line: dict[str, Any]) -> None:
    if line["step"] % config.log_interval == 0 or "eval/loss" in line:
        speed = {"tokens_per_second": line["train/tokens"] / line["train/seconds"]} if line["step"] else {}
        logger.log_metrics(line | speed, line["step"])


def is_due(run: TrainingRun, steps: float | None, seconds: float, interval: float) -> bool:
    """Whether an interval in steps, or else in seconds, has passed. So has the first step: a fault shows early."""
    return run.step == 1 or (run.every(run.step, steps) if steps else seconds >= interval)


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


def train(config: Config, run: TrainingRun, fabric: Fabric, model: FastLM, held_out: dict[str, Any]) -> None:
    sampler = run.sampler
    if not isinstance(fabric.strategy, ModelParallelStrategy):
        model.load_weights()
    engine = fabric.setup_module(model)
    model.require_engine(model)  # FSDP works through this module's own call
    weights = by_rate(model.named_parameters(), config)
    # EDIT: the optimiser and its schedule
    optimizer = adamw(config.optim)(weights, config.learning_rate, betas=BETAS, weight_decay=config.weight_decay)
    warmup = warmup_of(config.warmup_steps, sampler.steps)
    schedule = config.lr_scheduler_type
    rate_of = schedule and learning_rates(schedule, config.learning_rate, warmup, sampler.steps)
    scale = LossScale() if config.compute_dtype == torch.float16 else None
    run.restore(TorchState(model.lm, optimizer, scale))

    logger = CSVLogger(run.folder, name=None, version="")
    if ranks.is_main():  # the logger starts its file anew
        for line in run.metrics.lines():
            log_csv(config, logger, line)
    last_evaluation = time.monotonic()
    if run.evaluation_due(0):
        run.evaluate_corpora(engine, held_out)
        log_csv(config, logger, run.metrics.line)

    for step in run.steps():
        batches = sampler.batches(step)
        learning_rate = rate_of(step) if rate_of else config.learning_rate * min(1, step / max(warmup, 1))
        run.set_learning_rate(optimizer, learning_rate)
        factor = scale.value if scale else 1
        loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            batch_loss = compute_loss(engine, batch)
            loss += batch_loss.detach()
            fabric.backward(batch_loss * (factor * ranks.world_size()))  # FSDP averages over ranks
        loss = ranks.all_reduce_sum(loss).cpu()

        if scale:
            torch._foreach_div_([weight.grad for weight in model.parameters() if weight.grad is not None], factor)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip or math.inf)
        grad_norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        skipped = scale is not None and not scale.accepts(grad_norm)
        if not skipped:
            run.require_finite(step, loss=loss, gradient_norm=grad_norm)
            optimizer.step()
        optimizer.zero_grad()
        run.end_step(batches, loss, grad_norm, learning_rate, skipped)

        since_evaluation = ranks.all_gather(time.monotonic() - last_evaluation)[0]  # rank 0's clock decides for all
        evaluate = is_due(run, config.eval_steps, since_evaluation, config.eval_interval)
        save = is_due(run, config.save_steps, run.seconds_since_save, config.save_interval)
        run.notes["checkpoints"] = run.notes.get("checkpoints", 0) + save
        if config.max_checkpoints and run.notes["checkpoints"] >= config.max_checkpoints:
            say(f"Ending at checkpoint {config.max_checkpoints}, as --max_checkpoints asks.")
            run.ended_early = True
        if held_out and (evaluate or run.is_last(step)):
            run.evaluate_corpora(engine, held_out)
            save |= note_evaluation(config, run, step)
            last_evaluation = time.monotonic()
        log_csv(config, logger, run.metrics.line)
        if save or run.stopping or run.is_last(step):
            logger.save()
            run.save(step)
    logger.save()


# ---- main


def write_settings(config: Config, run: TrainingRun) -> None:
    """Writes the two files that Lit-Claire's tools read."""
    (run.folder / "hparams.json").write_text(json.dumps(run.record["settings"], indent=2, default=str))
    if config.use_lora and not (config.lora_targets or config.init_adapter):
        lora = {"r": config.lora_r, "alpha": config.lora_alpha, "dropout": config.lora_dropout}
        switches = {f"to_{name}": getattr(config, f"lora_{name}") for name in SWITCHES}
        (run.folder / "lora_config.json").write_text(json.dumps(lora | switches, indent=2))


@entry_point
def main(config: Config) -> None:
    fabric = launch_fabric(config)
    if config.is_sharded:
        config.choose(gradient_checkpointing=True)
    folder = RunFolder(config, __file__, config.batch_size)
    tokenizer = load_tokenizer(config)
    most_held_out = 2 * (config.batch_size or 1) if config.try_small else MAX_HELD_OUT
    if not config.enable_validation:
        most_held_out = 0
    data, held_out = prepare_corpora(
        config, tokenizer, config.language, config.weights, config.metadata_csv, most_held_out
    )
    if config.early_stopping and tokenizer and not held_out:
        raise UserError("--early_stopping needs held-out rows. Turn on --enable_validation, or give --eval_data.")
    run = folder.start(build_model, data, tokenizer, describe_engine)
    if run is None:  # a dry run, or nothing is left to train
        return
    if config.debug:
        show_rows(run.sampler.rows(1), tokenizer)
    ranks.on_main(lambda: write_settings(config, run))
    train(config, run, fabric, run.model, held_out)
    run.finish(as_adapter=config.use_lora)


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
