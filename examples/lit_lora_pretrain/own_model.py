"""Pretraining of a small transformer from nothing, with Lightning Fabric and FSDP. The model is written in this file.

    bash launch/torchrun.sh my_model.py       # the bundled sample
    GPUS=8 bash launch/torchrun.sh my_model.py --data corpora/ --width 1024 --layers 16 --heads 16

The data is raw corpora: a file or a folder each. --tokenizer is a hub id or a folder, whose weights are never read.
The result is the module's state dict, its settings and the tokenizer.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from common import Auto, RecipeFlags, Schedule, UserError, entry_point, flag, ranks, start
from common.checkpoint import TorchState
from common.data import Batch, load_tokenizer, prepare_corpora
from common.run import PlainLM, RunFolder, TrainingRun, learning_rates

# ---- config

BETAS = (0.9, 0.95)


@dataclass
class Config(RecipeFlags):
    model: str | None = flag(
        None, "hub id or folder of the tokenizer", "--tokenizer", auto="HuggingFaceTB/SmolLM2-135M"
    )
    max_length: int | None = flag(None, "tokens in a row; else 1,024 of text, and chats in full")
    micro_batch_size: int | None = flag(None, auto=4)
    learning_rate: float | Auto = flag(None, "peak learning rate", auto=1e-3)

    width: int | Auto = flag(None, "of the hidden states", auto=512, positive=True)
    layers: int | Auto = flag(None, "transformer blocks", auto=8, positive=True)
    heads: int | Auto = flag(None, "of attention", auto=8, positive=True)
    language: str | None = flag(None, "keep the corpora whose names start with this, such as fr")
    weights: str | None = flag(None, "NAME=W,... for every corpus; without it, from the metadata, or by size")
    devices: int | None = flag(None, "on each node; else the launcher's; 0 is the CPU", not_negative=True, free=True)
    num_nodes: int = flag(1, "nodes, when no launcher says", positive=True, free=True)
    lr_scheduler_type: Schedule = flag("cosine", "as in transformers")
    warmup_steps: float = flag(0.02, "warm-up steps; below 1, a share of the run", not_negative=True)
    weight_decay: float = flag(0.1, "AdamW's decay, of matrices only", not_negative=True)
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping", not_negative=True)

    only_tokenizer: ClassVar = True
    rows_per_rank: ClassVar = 32
    sample: ClassVar = "corpora"
    sample_settings: ClassVar = {
        "width": 128,
        "layers": 2,
        "max_length": 128,
        "global_batch_size": 4,
        "num_epochs": 4.0,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype == "fp16":
            raise UserError("This loop does not scale its loss, as fp16 needs. Use --dtype bf16 or fp32.")

    @property
    def scales_loss(self) -> bool:
        return False


# ---- model
# EDIT: the model. It gets rows end to end, as [tokens], and must not let one row see another.


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Applies rotary position embeddings to [tokens, heads, head size]."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10000 ** -(torch.arange(half, device=x.device) / half)
    first, second = x.float().chunk(2, dim=-1)
    turned = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.cat(turned, dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.RMSNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-6)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, positions: Tensor, lengths: list[int]) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
        inputs = rotate(query, positions), rotate(key, positions), value
        by_row = [each.transpose(0, 1)[None].split(lengths, dim=2) for each in inputs]  # [1, heads, tokens, head size]
        attended = [F.scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in zip(*by_row, strict=True)]
        x = x + self.out(torch.cat(attended, dim=2)[0].transpose(0, 1).flatten(1))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, vocab_size: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.recompute = False
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.embedding.weight
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor, positions: Tensor, lengths: list[int]) -> Tensor:
        """Returns the logits, [tokens, vocabulary]."""
        x = self.embedding(ids)
        for block in self.blocks:
            if self.recompute:
                x = checkpoint(block, x, positions, lengths, use_reentrant=False)
            else:
                x = block(x, positions, lengths)
        return self.head(self.norm(x))


# ---- loss


def compute_loss(config: Config, engine: nn.Module, batch: Batch) -> Tensor:
    """Returns this micro-batch's part of the step's loss."""
    with torch.autocast(ranks.device().type, config.compute_dtype, enabled=config.compute_dtype != torch.float32):
        logits = engine(batch.input_ids, batch.position_ids, batch.bounds.lengths)
    # EDIT: the loss. The position before each trained token predicts it.
    summed = F.cross_entropy(logits[batch.label_positions - 1].float(), batch.targets, reduction="sum")
    return summed * batch.loss_weight  # 1 / the trained tokens of the whole step, on all ranks


# ---- loop


def shard(model: PlainLM, mesh: DeviceMesh) -> PlainLM:
    for module in [*model.lm.blocks, model]:
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def launch_fabric(config: Config) -> Fabric:
    """Joins a launcher's ranks, or starts them."""
    devices, nodes, started_by = ranks.layout(config.devices, config.num_nodes)
    strategy: Any = "auto"
    if devices * nodes > 1:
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


def make_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    # EDIT: the optimiser
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    vectors = [weight for weight in model.parameters() if weight.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, config.learning_rate, betas=BETAS)


def train(config: Config, run: TrainingRun, fabric: Fabric, model: PlainLM, held_out: dict[str, Any]) -> None:
    model.load_weights()  # makes the module, the same on every rank
    model.lm.recompute = bool(config.gradient_checkpointing)
    engine = fabric.setup_module(model)
    optimizer = make_optimizer(config, model)
    rate_of = learning_rates(config.lr_scheduler_type, config.learning_rate, config.warmup_steps, run.sampler.steps)
    run.restore(TorchState(model.lm, optimizer))  # names what is saved, and loads the newest checkpoint

    def evaluate_and_save(step: int) -> None:
        if run.evaluation_due(step):
            run.evaluate_corpora(engine, held_out, lambda batch: compute_loss(config, engine, batch))
        if run.save_due(step):
            run.save(step)

    evaluate_and_save(step=0)
    for step in run.steps():
        batches = run.sampler.batches(step)  # this rank's micro-batches
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(config, engine, batch)
            step_loss += loss.detach()
            fabric.backward(loss * ranks.world_size())  # FSDP averages over ranks
        step_loss = ranks.all_reduce_sum(step_loss).cpu()

        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip or math.inf)
        grad_norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        run.require_finite(step, loss=step_loss, gradient_norm=grad_norm)
        run.set_learning_rate(optimizer, rate_of(step))
        optimizer.step()
        optimizer.zero_grad()
        run.end_step(batches, step_loss, grad_norm, rate_of(step))
        evaluate_and_save(step)


# ---- main


@entry_point
def main(config: Config) -> None:
    fabric = launch_fabric(config)
    folder = RunFolder(config, __file__)  # fills in the config's Nones
    if config.width % (2 * config.heads):
        raise UserError(f"--width {config.width} must be a multiple of twice --heads {config.heads}. Change one.")
    tokenizer = load_tokenizer(config)
    data, held_out = prepare_corpora(config, tokenizer, config.language, config.weights, metadata_csv=None)
    sizes = {"vocab_size": len(tokenizer), "width": config.width, "layers": config.layers, "heads": config.heads}
    run = folder.start(lambda config: PlainLM(Transformer, config, **sizes), data, tokenizer)
    if run is None:  # a dry run, or nothing is left to train
        return
    train(config, run, fabric, run.model, held_out)
    run.finish(then="make a Transformer from settings.json, and load model.safetensors into it")


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
