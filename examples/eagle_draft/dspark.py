"""A DSpark draft for speculative decoding, trained with DeepSpeed.

    bash launch/deepspeed.sh my_draft.py        # a small real target on the bundled sample
    GPUS=8 bash launch/deepspeed.sh my_draft.py --model Qwen/Qwen3-8B --data chats.jsonl --regenerate
    .venv/bin/python my_draft.py --model Qwen/Qwen3-8B --data prompts.jsonl --measure runs/NAME/final

The draft proposes a whole block in one pass. Its input is the newest token, the anchor, followed by mask tokens, and
each of its layers also attends to the target's states of all earlier tokens. A low-rank table then biases each slot by
the token drawn before it. The result is a folder for vLLM, SGLang and llama.cpp's converter.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm, Qwen3RotaryEmbedding, rotate_half

from common import Auto, RecipeFlags, UserError, digest, entry_point, flag, ranks, say, start
from common.data import IGNORE, Batch, Data, Row
from common.engines import DeepSpeedSetup
from common.run import RunFolder, TrainingRun, evaluation_batches, starts_from
from fast_lm.drafts import DraftPair, Target, measure

# ---- config

SLOT_DECAY = 4.0  # slot j of a block counts exp(-j / SLOT_DECAY)
TAP_COUNT = 5
BLOCKS_AT_A_TIME = 64  # in one call of attention


@dataclass
class Config(RecipeFlags):
    model: str | None = flag(None, "the target: hub id, folder, or a run with its adapter", "--basepath")
    data: str | None = flag(None, aliases="--trainpath")
    eval_data: str | None = flag(None, aliases="--testpath")
    output_dir: str | None = flag(None, aliases="--savedir")
    max_length: int | None = flag(None, "most tokens in a row; longer rows are dropped and counted")
    num_epochs: float | None = flag(None, auto=10.0)
    learning_rate: float | Auto = flag(None, auto=6e-4)
    global_batch_size: int | None = flag(None, "rows in an optimiser step; without it, 2 for each rank")
    micro_batch_size: int | None = flag(None, auto=2)
    save_steps: float | None = flag(None, "steps between checkpoints (below 1: a fraction); else each epoch")

    bits: Literal[4, 8, 16] | None = flag(None, "4 or 8 quantise the target; without it, as a run has trained it")
    init_draft: str | None = flag(None, "start from this DSpark draft: ours, DeepSpec's, SpecForge's or speculators'")
    deepspeed_config: str = flag("ds_configs/eagle.json", "DeepSpeed file; its numbers win over flags", free=True)
    draft_layers: int | Auto = flag(None, "layers of the draft", auto=5, positive=True)
    block_size: int | Auto = flag(None, "tokens drafted in one pass", auto=7, positive=True)
    markov_rank: int | Auto = flag(None, "rank of the bias from the token before", auto=256, positive=True)
    anchors: int | Auto = flag(None, "most blocks to train in a row, drawn in each epoch", auto=512, positive=True)
    ce_weight: float = flag(0.1, "the share of cross-entropy in the loss; the rest is the L1 distance to the target")
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping", not_negative=True)
    regenerate: bool = flag(False, "have the target rewrite the answers first; prompts alone are then enough")
    regenerate_url: str | None = flag(None, "an OpenAI-compatible server that does the rewriting", free=True)
    regenerate_batch_size: int = flag(64, "prompts answered at a time", positive=True)
    max_new_tokens: int = flag(512, "longest answer, for --regenerate and --measure", positive=True)
    temperature: float = flag(0.0, "of --regenerate and of measured acceptance; 0 is greedy", not_negative=True)
    cache_features: bool = flag(False, "keep the target's states on disk, so that later epochs skip it", free=True)
    measure: str | None = flag(None, "do not train: decode --data speculatively with this draft folder")
    chain: int | Auto = flag(None, "tokens drafted at a time in --measure; else a block", positive=True, free=True)

    rows_per_rank: ClassVar = 2
    window_length: ClassVar = 1536
    sample_settings: ClassVar = {
        "draft_layers": 1,
        "markov_rank": 32,
        "anchors": 8,
        "global_batch_size": 4,
        "max_steps": 40,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.ce_weight <= 1:
            raise UserError("--ce_weight is a share; give a value from 0 to 1.")


def unused_token(target: Target, data: Data) -> int:
    """Returns the id for the mask: a spare row of the embedding, or else a special token that the data lacks."""
    tokenizer = target.tokenizer
    if tokenizer is None or len(tokenizer) < target.head.out_features:
        return len(tokenizer or ())
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    for row in data.train:
        special.difference_update(row.input_ids.tolist())
    if not special:
        raise UserError("The target has neither a spare id nor an unused special token for the mask. Use eagle_draft.")
    return max(special)


def derive_settings(config: Config, target: Target, data: Data) -> dict[str, Any]:
    """Returns the config.json to export. The draft is built from this dict, so training and serving cannot differ."""
    sizes = target.sizes
    layers, heads = sizes.num_hidden_layers, sizes.num_attention_heads
    rope = getattr(sizes, "rope_parameters", None) or {}
    # EDIT: the draft's shape. Only its hidden size and its vocabulary must be the target's.
    return {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "num_hidden_layers": config.draft_layers,
        "layer_types": ["full_attention"] * config.draft_layers,
        "hidden_size": sizes.hidden_size,
        "intermediate_size": getattr(sizes, "intermediate_size", None) or 4 * sizes.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(sizes, "num_key_value_heads", None) or heads,
        "head_dim": getattr(sizes, "head_dim", None) or sizes.hidden_size // heads,
        "hidden_act": "silu",
        "rms_norm_eps": getattr(sizes, "rms_norm_eps", 1e-6),
        "attention_bias": False,
        "tie_word_embeddings": False,
        "vocab_size": sizes.vocab_size,
        "max_position_embeddings": sizes.max_position_embeddings,
        "rope_theta": float((rope.get("full_attention") or rope).get("rope_theta", 1e6)),
        "rope_scaling": None,
        "torch_dtype": str(config.compute_dtype).removeprefix("torch."),
        "block_size": config.block_size,
        "mask_token_id": unused_token(target, data),
        # The outputs of these blocks.
        "target_layer_ids": sorted({round(x) for x in np.linspace(min(1, layers - 1), max(layers - 3, 0), TAP_COUNT)}),
        "num_target_layers": layers,
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": False,  # SGLang takes a missing key for true
        "target_vocabulary": target.vocabulary_digest,
    }


def read_draft(config: Config, target: Target, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a stored draft's settings under our keys, and the tensors that we train."""
    stated, tensors = target.read_files(name)
    if "aux_hidden_state_layer_ids" in stated:  # speculators counts the blocks' inputs
        stated["target_layer_ids"] = [tap - 1 for tap in stated["aux_hidden_state_layer_ids"]]
    stated |= stated.get("dflash_config", {})
    if not stated.get("markov_rank") or stated.get("markov_head_type", "vanilla") != "vanilla":
        raise UserError(f"{name} is not a DSpark draft with the vanilla Markov head. Give the folder of one.")
    if not stated.get("sample_from_anchor", "transformer_layer_config" not in stated):
        raise UserError(f"{name} does not draft from its anchor, as this script does. Give another draft.")
    if "sliding_attention" in stated.get("layer_types", ()) or stated.get("logit_scale", 1) != 1:
        raise UserError(f"{name} has a sliding window or a logit scale, which this script lacks. Give another draft.")
    sizes = target.sizes
    needed = {"hidden_size": sizes.hidden_size, "vocab_size": sizes.vocab_size, "draft_vocab_size": sizes.vocab_size}
    needed |= {"num_target_layers": sizes.num_hidden_layers, "target_vocabulary": target.vocabulary_digest}
    for key, value in needed.items():
        if stated.get(key, value) != value:
            raise UserError(f"{name} has {key} {stated[key]}, but this target needs {value}. Give its own as --model.")
    for own, key in (("draft_layers", "num_hidden_layers"), ("block_size",) * 2, ("markov_rank",) * 2):
        if own in config.given and getattr(config, own) != stated[key]:
            raise UserError(f"{name} has {key} {stated[key]}, which cannot change. Remove --{own}.")

    tensors = {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
    others = [key for key in tensors if key.startswith(("embed_tokens", "lm_head", "confidence_head", "verifier_"))]
    if others:
        say(f"{name}: not used, since the draft uses the target's embedding and head: {', '.join(others)}")
    stated["layer_types"] = ["full_attention"] * stated["num_hidden_layers"]
    return stated, {key: tensor for key, tensor in tensors.items() if key not in others}


# ---- data


@dataclass
class Blocks:
    """The blocks of one row."""

    anchors: np.ndarray  # [blocks], ascending places in the row
    weights: np.ndarray  # [blocks, slots]; slot j predicts the token at anchor + j + 1


def draw_blocks(config: Config, row: Row, size: int, epoch: int) -> Blocks:
    """Draws a row's anchors from its tokens and the epoch alone, so that no rank or restart changes them."""
    trained = np.pad(row.labels != IGNORE, (0, size))
    candidates = np.flatnonzero(trained[:-1] & trained[1:])
    generator = np.random.default_rng([config.seed, epoch, int(digest(row.input_ids.tolist()), 16)])
    anchors = np.sort(generator.permutation(candidates)[: config.anchors])
    is_alive = trained[anchors[:, None] + 1 + np.arange(size)].cumprod(1)  # a block ends with its answer
    return Blocks(anchors, is_alive * np.exp(-np.arange(size) / SLOT_DECAY))


def total_weight(config: Config, rows: Iterable[Row], size: int, epoch: int) -> float:
    return float(sum(draw_blocks(config, row, size, epoch).weights.sum() for row in rows)) or 1.0


# ---- model


def open_target(config: Config) -> Target:
    """Returns the frozen model, still empty."""
    if config.bits is None:
        return Target(config)
    quantization = BitsAndBytesConfig(
        load_in_4bit=config.bits == 4,
        load_in_8bit=config.bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=config.compute_dtype,
    )
    return Target(config, quantization)


Rope = Callable[[Tensor], Tensor]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the slots' queries, keys and values


class Layer(nn.Module):
    """A Qwen3 layer on the slots. Its keys and values also come from the context. Its names are those of the export."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        shapes = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "o": (queries, width)}
        self.self_attn = nn.ModuleDict(
            {f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
        )
        self.self_attn.update({f"{name}_norm": Qwen3RMSNorm(self.head_dim, config.rms_norm_eps) for name in "qk"})
        self.input_layernorm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.mlp = Qwen3MLP(config)

    def heads(self, name: str, x: Tensor) -> Tensor:
        return self.self_attn[f"{name}_proj"](x).unflatten(1, (-1, self.head_dim))

    def key_and_value(self, x: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        """Each [tokens, heads, head size]."""
        return rope(self.self_attn["k_norm"](self.heads("k", x))), self.heads("v", x)

    def forward(self, slots: Tensor, rope: Rope, attention: Attention) -> Tensor:
        normed = self.input_layernorm(slots)
        query = rope(self.self_attn["q_norm"](self.heads("q", normed)))
        attended = attention(query, *self.key_and_value(normed, rope))
        slots = slots + self.self_attn["o_proj"](attended.flatten(1))
        return slots + self.mlp(self.post_attention_layernorm(slots))


def attend(context: Iterable[Tensor], mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """One softmax over the context's keys and the slots' own."""
    key, value = (torch.cat(pair) for pair in zip(context, (key, value), strict=True))
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)  # [key heads, their queries, slots, head size]
    key, value = (x.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, mask).permute(2, 0, 1, 3).flatten(1, 2)


def attend_in_blocks(context: tuple[Tensor, Tensor], starts: np.ndarray, anchors: np.ndarray, *own: Tensor) -> Tensor:
    """Has each slot see its row before the anchor, and its whole block. `starts` has where each anchor's row begins."""
    size, device = len(own[0]) // len(anchors), own[0].device
    firsts = [i for i in range(len(anchors)) if i % BLOCKS_AT_A_TIME == 0 or starts[i] != starts[i - 1]]
    anchor_of_slot = torch.from_numpy(anchors.repeat(size)).to(device, non_blocking=True)
    outputs = []
    for first, stop in zip(firsts, [*firsts[1:], len(anchors)], strict=True):
        seen, slots = slice(int(starts[first]), int(anchors[stop - 1])), slice(first * size, stop * size)
        anchor = anchor_of_slot[slots, None]
        mask = torch.cat([torch.arange(seen.start, seen.stop, device=device) < anchor, anchor == anchor.T], dim=1)
        outputs.append(attend((x[seen] for x in context), mask, *(x[slots] for x in own)))
    return torch.cat(outputs)


class Draft(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        config = Qwen3Config.from_dict(copy.deepcopy(settings))  # it rewrites what it is given
        width, rank = config.hidden_size, settings["markov_rank"]
        self.block_size, self.mask_id = settings["block_size"], settings["mask_token_id"]
        self.taps = [block + 1 for block in settings["target_layer_ids"]]  # a block's output is the next one's input
        self.recompute = False
        self.fc = nn.Linear(len(self.taps) * width, width, bias=False)
        self.hidden_norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        down, up = nn.Embedding(config.vocab_size, rank), nn.Linear(rank, config.vocab_size, bias=False)
        for table in (down, up):  # a small bias at first, from which both tables can learn
            nn.init.normal_(table.weight, std=config.initializer_range)
        self.markov_head: Any = nn.ModuleDict({"markov_w1": down, "markov_w2": up})
        self.rotary = Qwen3RotaryEmbedding(config)

    def rope_at(self, positions: Tensor) -> Rope:
        cos, sin = (angle[0, :, None] for angle in self.rotary(self.fc.weight, positions[None]))
        return lambda x: x * cos + rotate_half(x) * sin

    def context(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns each layer's keys and values of the target's tapped states."""
        states, rope = self.hidden_norm(self.fc(features)), self.rope_at(positions)
        return [layer.key_and_value(states, rope) for layer in self.layers]

    def slots(self, target: Target, tokens: Tensor, positions: Tensor, size: int, attentions: list[Any]) -> Tensor:
        """Returns the last states of the blocks that begin with these tokens, as [blocks x size, width]."""
        slots = target.embed(F.pad(tokens[:, None], (0, size - 1), value=self.mask_id).flatten())
        rope = self.rope_at((positions[:, None] + torch.arange(size, device=tokens.device)).flatten())
        for layer, attention in zip(self.layers, attentions, strict=True):
            run = functools.partial(checkpoint, layer, use_reentrant=False) if self.recompute else layer
            slots = run(slots, rope, attention)
        return self.norm(slots)

    def forward(self, batch: Batch, features: Tensor, target: Target, blocks: list[Blocks], loss: Any) -> Any:
        """Returns `loss` of the slots that count: their states, the tokens that they follow, and their places."""
        edges = np.cumsum([0, *batch.bounds.lengths])
        starts = edges[:-1].repeat([len(own.anchors) for own in blocks])
        anchors = starts + np.concatenate([own.anchors for own in blocks])
        places = (anchors[:, None] + np.arange(self.block_size)).flatten()
        counted = np.flatnonzero(np.concatenate([own.weights for own in blocks]))
        firsts, kept, previous = (
            torch.from_numpy(x).to(features.device, non_blocking=True) for x in (anchors, counted, places[counted])
        )

        context = self.context(features, batch.position_ids)
        attentions = [functools.partial(attend_in_blocks, own, starts, anchors) for own in context]
        states = self.slots(target, batch.input_ids[firsts], batch.position_ids[firsts], self.block_size, attentions)
        biases = self.markov_head.markov_w1(batch.input_ids[previous])
        return loss(places[counted], states[kept], biases, self.markov_head.markov_w2.weight)

    def proposer(self, target: Target) -> Callable[..., None]:
        """Returns the function that drafts for one prompt, as an engine does. Only verified tokens join its context."""
        context: list[Any] = []

        def propose(features: Tensor, following: Tensor, chain: int, choose: Callable[[Tensor], Tensor]) -> None:
            seen = len(context[0][0]) if context else 0
            positions = torch.arange(seen, seen + len(features) + 1, device=features.device)
            new = self.context(features, positions[:-1])
            pairs = zip(context, new, strict=True)
            context[:] = [list(map(torch.cat, zip(*pair, strict=True))) for pair in pairs] if context else new
            token = following[-1:]
            attentions = [functools.partial(attend, own, None) for own in context]
            for logits in self.slots(target, token, positions[-1:], chain, attentions) @ target.head_matrix.T:
                token = choose(logits + self.markov_head.markov_w2(self.markov_head.markov_w1(token))[0])

        return propose


# ---- loss


def slot_losses(config: Config, logits: Tensor, targets: Tensor, p: Tensor | None) -> Tensor:
    """Returns each slot's loss, from its logits, the true token, and the target's distribution."""
    # EDIT: the loss
    log_q = logits.log_softmax(-1)
    losses = config.ce_weight * F.nll_loss(log_q, targets, reduction="none")
    return losses if p is None else losses + (1 - config.ce_weight) * (log_q.exp() - p).abs().sum(-1)


def chances(config: Config, logits: Tensor, p: Tensor) -> Tensor:
    """Returns the chance that each slot's guess stands, if those before it have."""
    if not config.temperature:
        return (logits.argmax(-1) == p.argmax(-1)).float()
    return torch.minimum(*((x / config.temperature).softmax(-1) for x in (logits, p.log()))).sum(-1)


class InChunks(torch.autograd.Function):
    """Sums a loss over chunks, and differentiates each at once, so that the logits of only one exist."""

    @staticmethod
    def forward(
        ctx: Any, loss_of: Callable[..., Tensor], chunks: list[slice], training: bool, *inputs: Tensor
    ) -> Tensor:
        leaves = [x.detach().requires_grad_(training) for x in inputs]
        ctx.gradients = [torch.zeros_like(x, dtype=torch.float32) for x in inputs] if training else []
        total = torch.zeros((), device=inputs[0].device)
        for chunk in chunks:
            with torch.set_grad_enabled(training):
                loss = loss_of(chunk, *leaves)
            if training:
                torch._foreach_add_(ctx.gradients, torch.autograd.grad(loss, leaves))
            total += loss.detach()
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, None, *(gradient.mul_(grad) for gradient in ctx.gradients)


def compute_loss(config: Config, engine: Any, target: Target, batch: Batch, epoch: int) -> tuple[Tensor, Tensor]:
    """Returns this micro-batch's weighted sum of the slots' losses. Without gradients, also the tokens that its blocks
    would give, and their number."""
    draft, training, device = engine.module, torch.is_grad_enabled(), batch.input_ids.device
    blocks = [draw_blocks(config, row, draft.block_size, epoch) for row in batch.rows]
    counts = any(len(own.anchors) for own in blocks)
    if not counts:  # the other ranks still wait for this one's gradients
        blocks[0] = Blocks(np.flatnonzero(batch.rows[0].labels != IGNORE)[:1] - 1, np.eye(1, draft.block_size))
    all_weights = np.concatenate([own.weights for own in blocks])
    weights = torch.from_numpy(all_weights[all_weights > 0] * counts).float().to(device, non_blocking=True)
    trained = np.flatnonzero(np.concatenate([row.labels for row in batch.rows]) != IGNORE)
    states = target.states(batch, draft.taps)
    stands = []

    def loss(places: np.ndarray, *inputs: Tensor) -> Tensor:
        targets = batch.input_ids[torch.from_numpy(places + 1).to(device, non_blocking=True)]

        def of_chunk(chunk: slice, slots: Tensor, biases: Tensor, table: Tensor) -> Tensor:
            logits = torch.addmm(slots[chunk] @ target.head_matrix.T, biases[chunk], table.T).float()
            p = None
            if config.ce_weight < 1 or not training:
                p = target.distributions(states["last"], trained.searchsorted(places[chunk]))
            if p is not None and not training:
                stands.append(chances(config, logits, p))
            return slot_losses(config, logits, targets[chunk], p) @ weights[chunk]

        size = max(1, target.chunk(weights) // 8)  # autograd holds several copies
        chunks = [slice(first, first + size) for first in range(0, len(places), size)]
        return InChunks.apply(of_chunk, chunks, training, *inputs)

    total = engine(batch, states["features"], target, blocks, loss)
    by_slot = torch.zeros(all_weights.shape)
    if stands:
        by_slot[torch.from_numpy(all_weights > 0)] = torch.cat(stands).cpu()
    return total, torch.tensor([len(by_slot) + by_slot.cumprod(1).sum(), len(by_slot)]) * counts


# ---- loop


def make_engine(config: Config, run: TrainingRun, draft: Draft, zero: DeepSpeedSetup) -> Any:
    import deepspeed

    # EDIT: the optimiser and its schedule, here or in the DeepSpeed file
    warmup = max(2, math.ceil(0.04 * run.sampler.steps))
    values = {"betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
    values |= {"warmup_num_steps": warmup, "warmup_min_lr": config.learning_rate / warmup}
    ds_config = zero.filled(run.sampler, draft.fc.out_features, **values)
    return deepspeed.initialize(model=draft, model_parameters=list(draft.parameters()), config=ds_config)[0]


@torch.no_grad()
def evaluate(config: Config, run: TrainingRun, engine: Any, target: Target) -> None:
    totals = torch.zeros(3, device=ranks.device())
    for batch in evaluation_batches(run.data.held_out, run.sampler.limits):
        loss, counts = compute_loss(config, engine, target, batch, epoch=0)
        totals += torch.cat([loss[None], counts.to(loss.device)])
    summed, tokens, blocks = ranks.all_reduce_sum(totals).tolist()
    mean = summed / total_weight(config, run.data.held_out, engine.module.block_size, epoch=0)
    acceptance = tokens / max(blocks, 1)
    run.metrics.log(run.step, {"eval/loss": mean, "test/acceptance_length": acceptance})
    say(f"step {run.step}: acceptance length {acceptance:.3f} from random anchors; --measure decodes")


def train(config: Config, run: TrainingRun, draft: Draft, target: Target, zero: DeepSpeedSetup) -> None:
    engine = make_engine(config, run, draft, zero)
    last_update = zero.attach(run, draft, engine)  # this also loads the newest checkpoint

    if run.evaluation_due(0):
        evaluate(config, run, engine, target)
    for step in run.steps():
        batches = run.sampler.batches(step)
        learning_rate = engine.get_lr()[0]
        target.prefetch(run.sampler, step + 1)
        epoch = (step - 1) // run.sampler.steps_per_epoch
        weight = total_weight(config, run.sampler.rows(step), draft.block_size, epoch)  # of all ranks
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(config, engine, target, batch, epoch)[0] / weight
            step_loss += loss.detach()
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # clips and updates after the last micro-batch

        grad_norm, skipped = last_update()
        run.end_step(batches, ranks.all_reduce_sum(step_loss).item(), grad_norm, learning_rate, skipped)
        if run.evaluation_due(step):
            evaluate(config, run, engine, target)
        if run.save_due(step):
            run.save(step)


# ---- main


def make_draft(config: Config, settings: dict[str, Any], tensors: dict[str, Tensor] | None) -> Draft:
    """Returns a draft with these weights, or else with new ones."""
    torch.manual_seed(config.seed)
    draft = Draft(settings)
    shapes = [{(key, x.shape) for key, x in each.items()} for each in (draft.state_dict(), tensors or {})]
    if tensors and (odd := shapes[0] ^ shapes[1]):
        raise UserError(f"The draft's {min(odd)[0]} is missing, unknown or not as its config says. Give another draft.")
    if tensors:
        draft.load_state_dict(tensors)
    draft.recompute = bool(config.gradient_checkpointing)
    return draft.to(ranks.device())


def load_draft(config: Config, target: Target) -> Draft:
    """Returns the draft of --measure, ready to decode."""
    draft = make_draft(config, *read_draft(config, target, str(config.measure)))
    config.choose(chain=draft.block_size)
    if config.chain > draft.block_size:
        raise UserError(f"This draft proposes at most {draft.block_size} tokens at a time. Lower --chain.")
    for weight in draft.parameters():  # not `draft.to`, which would round RoPE's frequencies too
        weight.data = weight.data.to(config.compute_dtype)
    return draft


def outline(config: Config, target: Target, settings: dict[str, Any]) -> DraftPair:
    """Returns the target with an empty draft, from which the run is planned."""
    with torch.device("meta"):
        draft = Draft(settings)
    width = settings["hidden_size"]
    layers = 1 if config.gradient_checkpointing else settings["num_hidden_layers"]
    length = config.max_length or config.window_length
    slots = settings["block_size"] * min(1, 4 * config.anchors / length)  # for each token, if rows are long
    kept = (len(draft.taps) + 6) * width + slots * layers * (10 * width + 3 * settings["intermediate_size"])
    return DraftPair(target, draft, settings, bytes_a_token=int(kept) * config.compute_dtype.itemsize)


def set_up_deepspeed(config: Config) -> DeepSpeedSetup:
    zero = DeepSpeedSetup(config, config.deepspeed_config, defaults="eagle.json")
    if zero.sharding.stage > 2:
        raise UserError(f"A draft is too small for ZeRO-3 to split. Set stage 2 in {config.deepspeed_config}.")
    return zero


@entry_point
def main(config: Config) -> None:
    ranks.connect(even_alone=True)
    if config.measure:
        target = open_target(config)
        return measure(config, target, load_draft(config, target), target.tokenizer)
    zero = set_up_deepspeed(config)
    folder = RunFolder(config, __file__, zero.rows_per_rank())
    target = open_target(config)
    target.warn_if_not_served("dspark")
    source = config.init_draft and starts_from(config, config.init_draft)  # None once the run has a checkpoint
    stated, tensors = read_draft(config, target, str(source)) if source else ({}, None)
    data = target.prepare_data()  # with --regenerate, in the target's own words
    if config.found.is_resumed and config.init_draft:
        settings = folder.stored_identity["draft"]
    else:
        settings = derive_settings(config, target, data)
        ours = {"architectures", "model_type", "torch_dtype", "tie_word_embeddings", "enable_confidence_head"}
        settings |= {key: stated[key] for key in settings.keys() & stated.keys() - ours}

    build = functools.partial(outline, target=target, settings=settings)
    run = folder.start(build, data, target.tokenizer, set_up_deepspeed, {"draft": settings} | target.identity)
    if run is None:  # a dry run, or nothing is left to train
        return
    config.choose(save_steps=run.sampler.steps_per_epoch)
    train(config, run, run.model.make_lean(make_draft(config, settings, tensors)), target, zero)
    run.finish(then=target.measure_command(__file__, run))


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
