"""An EAGLE-3 draft for speculative decoding, trained with DeepSpeed.

    bash launch/deepspeed.sh recipes/eagle_draft.py     # a small real target on the bundled sample
    GPUS=8 bash launch/deepspeed.sh recipes/eagle_draft.py --model Qwen/Qwen3-8B --data chats.jsonl --regenerate
    make eagle-draft MODEL=runs/tuned DATA=prompts.jsonl ARGS='--regenerate --init_draft PUBLISHED_DRAFT'
    .venv/bin/python recipes/eagle_draft.py --model Qwen/Qwen3-8B --data prompts.jsonl --measure runs/NAME/final

The draft is one Llama-style layer. From three of the target's hidden states at position t, and the token at t + 1,
it predicts the target's distribution for t + 2; then it feeds on its own state, as it will in an engine.
The result is a folder for vLLM, SGLang and llama.cpp's converter.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, LlamaConfig, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding, rotate_half

from common import Auto, RecipeFlags, UserError, entry_point, flag, ranks, say, start
from common.data import IGNORE, Batch
from common.engines import DeepSpeedSetup
from common.run import RunFolder, TrainingRun, evaluation_batches, is_automatic
from fast_lm.drafts import NORMS, TAPS, DraftPair, RowBounds, StoredDraft, Target, attend, measure, replay

# ---- config

STEP_WEIGHT = 0.8  # unroll step i counts STEP_WEIGHT ** i
DEFAULT_NORM = "norm_before_fc"  # every engine has it


@dataclass
class Config(RecipeFlags):
    model: str | None = flag(None, "the target: hub id, folder, or a run with its adapter", "--basepath")
    data: str | None = flag(None, aliases="--trainpath")
    eval_data: str | None = flag(None, aliases="--testpath")
    output_dir: str | None = flag(None, aliases="--savedir")
    max_length: int | None = flag(None, "most tokens in a row; longer rows are dropped and counted")
    num_epochs: float | None = flag(None, auto=5.0)
    learning_rate: float | Auto = flag(None, "peak learning rate; without it, lower for a wider target")
    global_batch_size: int | None = flag(None, "rows in an optimiser step; without it, 2 for each rank")
    micro_batch_size: int | None = flag(None, auto=2)
    save_steps: float | None = flag(None, "steps between checkpoints (below 1: a fraction); else each epoch")

    model_type: Literal["llama", "qwen3"] | None = flag(None, "only checked against the target's own type", free=True)
    bits: Literal[4, 8, 16] | None = flag(None, "4 or 8 quantise the target; without it, as a run has trained it")
    init_draft: str | None = flag(None, "start from this draft: ours, the EAGLE authors', SpecForge's or speculators'")
    deepspeed_config: str = flag("ds_configs/eagle.json", "DeepSpeed file; its numbers win over flags", free=True)
    draft_config: str | None = flag(None, "JSON file that overrides the config derived from the target", free=True)
    draft_vocab_size: int | None = flag(None, "most frequent tokens, which it can propose", auto=32000, positive=True)
    draft_norms: str | None = flag(None, f"none, or with commas: {', '.join(NORMS)}; else {DEFAULT_NORM}")
    ttt_steps: int = flag(7, "unroll steps in training", positive=True)
    loss: Literal["ce", "lk"] | Auto = flag(None, "lk aims at acceptance; ce is cross-entropy", auto="lk")
    grad_clip: float = flag(0.5, "largest global gradient norm; 0 for no clipping", not_negative=True)
    regenerate: bool = flag(False, "have the target rewrite the answers first; prompts alone are then enough")
    regenerate_url: str | None = flag(None, "an OpenAI-compatible server that does the rewriting", free=True)
    regenerate_batch_size: int = flag(64, "prompts answered at a time", positive=True)
    max_new_tokens: int = flag(512, "longest answer, for --regenerate and --measure", positive=True)
    temperature: float = flag(0.0, "of --regenerate and of measured acceptance; 0 is greedy", not_negative=True)
    cache_features: bool = flag(False, "keep the target's states on disk, so that later epochs skip it", free=True)
    measure: str | None = flag(None, "do not train: decode --data speculatively with this draft folder")
    chain: int = flag(3, "tokens drafted at a time, when acceptance is measured", positive=True, free=True)

    rows_per_rank: ClassVar = 2
    window_length: ClassVar = 1536
    sample_settings: ClassVar = {"draft_vocab_size": 2048, "num_epochs": 4.0, "global_batch_size": 4}

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := set(self.norms) - set(NORMS):
            raise UserError(f"--draft_norms does not know {min(unknown)}. Give none, or some of {', '.join(NORMS)}.")
        if self.init_draft and (self.draft_config or self.draft_norms):
            raise UserError("--init_draft brings its own shapes and norms. Remove --draft_config and --draft_norms.")

    @property
    def norms(self) -> list[str]:
        """The norms beyond the original's. A stored draft or a config file states its own."""
        if self.draft_norms is None:
            return [] if self.init_draft or self.draft_config else [DEFAULT_NORM]
        return [] if self.draft_norms in ("none", "") else self.draft_norms.split(",")


def default_rate(width: int) -> float:
    """Returns 1.5e-3 up to a width of 576, and less in proportion above that: 2.1e-4 at 4,096."""
    return float(f"{1.5e-3 * min(1, 576 / width):.2g}")


def derive_draft_config(
    config: Config, target: PreTrainedConfig, vocabulary_digest: str | None, first: StoredDraft | None = None
) -> dict[str, Any]:
    """Returns the config.json to export. The draft is built from this dict, so training and serving cannot differ."""
    if config.model_type and not target.model_type.startswith(config.model_type):
        raise UserError(f"--model_type is {config.model_type}, but the target is {target.model_type}. Remove the flag.")
    layers = target.num_hidden_layers
    rope = getattr(target, "rope_parameters", None) or {}
    rope = dict(rope.get("full_attention") or rope)  # Gemma has one for each kind of layer
    scaled = rope.get("rope_type") in ("llama3", "linear", "yarn") and not hasattr(target, "qk_rope_head_dim")
    draft = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": getattr(target, "intermediate_size", None) or 4 * target.hidden_size,
        "num_attention_heads": target.num_attention_heads,
        "num_key_value_heads": getattr(target, "num_key_value_heads", None) or target.num_attention_heads,
        "head_dim": getattr(target, "head_dim", None) or target.hidden_size // target.num_attention_heads,
        "hidden_act": "silu",
        "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-5),
        "attention_bias": False,
        "tie_word_embeddings": False,  # else SGLang takes the embedding for the head
        "vocab_size": target.vocab_size,
        "draft_vocab_size": config.draft_vocab_size,
        "max_position_embeddings": target.max_position_embeddings,
        "rope_theta": float(rope.pop("rope_theta", 10000)),
        "rope_scaling": rope if scaled else None,
        "torch_dtype": str(config.compute_dtype).removeprefix("torch."),
        "bos_token_id": getattr(target, "bos_token_id", None),
        "eos_token_id": getattr(target, "eos_token_id", None),
        TAPS: [2, layers // 2, layers - 3],  # inputs of these blocks
        "target_vocabulary": vocabulary_digest,
    }
    draft |= dict.fromkeys(config.norms, True)
    source = config.init_draft or config.draft_config
    given = first.settings if first else StoredDraft.read_settings(source) if source else {}
    fixed = {key: draft[key] for key in ("hidden_size", "vocab_size", "num_hidden_layers", "attention_bias")}
    if "draft_vocab_size" in config.given:
        fixed["draft_vocab_size"] = config.draft_vocab_size
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise UserError(f"{source} has {key} {given[key]}, but this run needs {value}. Remove that key or flag.")
    free = set(draft) - {"architectures", "model_type", "tie_word_embeddings", "torch_dtype"}
    if unused := sorted(set(given) - free - set(NORMS)):
        say(f"{source}: not used: {', '.join(unused)}")
    draft |= {key: value for key, value in given.items() if key in free or (key in NORMS and value)}
    if draft.get("fc_norm") and draft.get("norm_before_fc"):
        raise UserError("Engines take fc_norm or norm_before_fc, but not both. Keep one.")
    if draft["draft_vocab_size"] > target.vocab_size:
        say(f"The draft's vocabulary is the target's whole one, {target.vocab_size:,} tokens.")
        draft["draft_vocab_size"] = target.vocab_size
    taps = draft[TAPS]
    if (len(taps) != 3 and not first) or taps != sorted(set(taps) & set(range(layers))):
        raise UserError(
            f"The target has {layers} layers, so {taps} are not three rising layers of it. The default needs 7 or "
            f'more; else name three in --draft_config, as in {{"{TAPS}": [1, 2, 3]}}.'
        )
    if taps != [2, layers // 2, layers - 3]:  # SGLang reads this key, and counts the blocks' outputs
        draft["eagle_config"] = {TAPS: [tap - 1 for tap in taps], "use_aux_hidden_state": True}
    return draft


# ---- data


def choose_vocabulary(run: TrainingRun, settings: dict[str, Any], first: StoredDraft | None) -> list[int]:
    """Returns the most frequent trained tokens and EOS, in ascending order; or those of the `first` draft. Ties and
    unseen tokens go by id."""
    counts = np.zeros(settings["vocab_size"], dtype=np.int64)
    for row in run.data.train:
        np.add.at(counts, row.labels[row.labels != IGNORE], 1)
    priority = -counts
    priority[run.tokenizer.eos_token_id] = priority.min() - 1
    chosen = first.vocabulary if first else sorted(np.argsort(priority, kind="stable")[: settings["draft_vocab_size"]])
    say(f"The draft's {len(chosen):,} tokens cover {counts[chosen].sum() / counts.sum():.2%} of the trained tokens.")
    return list(map(int, chosen))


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


class Layer(nn.Module):
    """A Llama layer whose attention reads the token's embedding beside the state. Its names are those of the export."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        shapes = {
            "q_proj": (2 * width, queries),
            "k_proj": (2 * width, keys),
            "v_proj": (2 * width, keys),
            "o_proj": (queries, width),
        }
        self.self_attn = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
        self.input_layernorm = LlamaRMSNorm(width, config.rms_norm_eps)
        self.hidden_norm = LlamaRMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = LlamaRMSNorm(width, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)
        self.rope = LlamaRotaryEmbedding(config)
        self.norms_residual = getattr(config, "norm_before_residual", False)

    def project(self, embedded: Tensor, state: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value, each [tokens, heads, head size]."""
        both = torch.cat([self.input_layernorm(embedded), self.hidden_norm(state)], dim=-1)
        query, key, value = (self.self_attn[f"{name}_proj"](both).unflatten(1, (-1, self.head_dim)) for name in "qkv")
        cos, sin = (angle[0, :, None] for angle in self.rope(state, positions[None]))
        return query * cos + rotate_half(query) * sin, key * cos + rotate_half(key) * sin, value

    def finish(self, state: Tensor, attended: Tensor) -> Tensor:
        state = self.hidden_norm(state) if self.norms_residual else state
        state = state + self.self_attn["o_proj"](attended.flatten(1))
        return state + self.mlp(self.post_attention_layernorm(state))


class UnrollAttention:
    """Under one softmax, a row sees the step-0 keys up to itself, and its own key from each later step.

    Those own keys stand in as one extra token at the start of the sequence. Two extra query dimensions give that token
    their joint score, and an extra value dimension reports the share that it won. So each step is one ordinary fused
    causal attention, and no T x T scores are stored.
    """

    PADDING = 8  # the kernels want head sizes in multiples of 8

    def __init__(self, key: Tensor, value: Tensor, batch: Batch, active: Tensor) -> None:
        self.size = key.shape[-1]
        self.bounds = RowBounds([length + 1 for length in batch.bounds.lengths], key.device)
        slots = torch.arange(len(key), device=key.device) + (batch.position_ids == 0).cumsum(0)
        self.slots = slots.index_select(0, active)
        extra = key.new_zeros(len(key) + len(batch.rows), key.shape[1], self.size + self.PADDING)
        extra[..., self.size : self.size + 2] = 1
        self.key, self.value = (extra.index_copy(0, slots, F.pad(x, (0, self.PADDING))) for x in (key, value))
        self.own: list[tuple[Tensor, Tensor]] = []

    def __call__(self, query: Tensor) -> Tensor:
        """Returns the attention of one unroll step's queries."""
        scale = self.size**-0.5
        grouped = query.unflatten(1, (self.key.shape[1], -1))
        if self.own:
            keys, values = (torch.stack(parts, dim=2) for parts in zip(*self.own, strict=True))
            scores = (grouped @ keys.transpose(2, 3)).float() * scale
            joint = scores.logsumexp(-1, keepdim=True).flatten(1, 2) / scale
            own_result = (scores.softmax(-1).to(values.dtype) @ values).flatten(1, 2)
        else:
            joint, own_result = torch.full_like(query[..., :1], -3e4, dtype=torch.float32), query.new_zeros(())
        coarse = joint.detach().to(query.dtype)  # two parts, since half precision is too coarse for a score
        query = F.pad(torch.cat([query, coarse, (joint - coarse).to(query.dtype)], dim=-1), (0, self.PADDING - 2))
        queries = query.new_zeros(len(self.key), *query.shape[1:]).index_copy(0, self.slots, query)
        result = attend(queries, self.key, self.value, self.bounds, scale).index_select(0, self.slots)
        return result[..., : self.size] + result[..., self.size : self.size + 1] * own_result


class Draft(nn.Module):
    vocabulary: Tensor  # the target's id of each draft token

    def __init__(self, settings: dict[str, Any], vocabulary: list[int]) -> None:
        super().__init__()
        config = LlamaConfig.from_dict(json.loads(json.dumps(settings)))  # a copy: it rewrites what it is given
        self.taps = settings[TAPS]
        self.feeds_normed = settings.get("norm_output")
        self.recompute = False
        width, eps = config.hidden_size, config.rms_norm_eps
        # EDIT: what is trained. Engines load only these tensors, under these names.
        self.fc = nn.Linear(len(self.taps) * width, width, bias=False)
        self.midlayer = Layer(config)
        self.norm = LlamaRMSNorm(width, eps)
        self.lm_head = nn.Linear(width, settings["draft_vocab_size"], bias=False)
        self.input_norm = LlamaRMSNorm(self.fc.in_features, eps) if settings.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(LlamaRMSNorm(width, eps) for _ in self.taps if settings.get("fc_norm"))
        self.register_buffer("vocabulary", torch.tensor(vocabulary), persistent=False)

    def fuse(self, features: Tensor) -> Tensor:
        """Turns the target's tapped states into the draft's first state."""
        if self.fc_norm:
            taps = features.chunk(len(self.taps), dim=-1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=-1)
        return self.fc(self.input_norm(features))

    def unroll(self, batch: Batch, features: Tensor, embedded: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """At step k, position t reads token t + 1 + k and is held to the target's output at that token.

        Returns [steps, trained tokens, width]: for each trained token, the state of the position that reads it at each
        step; and where such a position exists within the token's row.
        """
        trained = np.flatnonzero(np.concatenate([row.labels for row in batch.rows]) != IGNORE)
        depth = np.concatenate([np.arange(len(row)) for row in batch.rows])[trained]
        distance = 1 + np.arange(steps)[:, None]
        # Past step 0 no position reads another, so only those that some step trains have to be computed.
        needed, reader = np.unique(trained - np.minimum(distance, depth), return_inverse=True)
        active, readers, exists = (
            torch.from_numpy(x).to(features.device, non_blocking=True)
            for x in (needed, reader.reshape(steps, -1), distance <= depth)
        )

        state = self.fuse(features)
        query, key, value = self.midlayer.project(embedded.roll(-1, 0), state, batch.position_ids)
        attention = UnrollAttention(key, value, batch, active)
        state, query, positions = (x.index_select(0, active) for x in (state, query, batch.position_ids))
        finish: Any = self.midlayer.finish
        if self.recompute:
            finish = functools.partial(torch.utils.checkpoint.checkpoint, finish, use_reentrant=False)
        outputs = []
        for step in range(steps):
            if step:
                tokens = embedded.index_select(0, (active + 1 + step).clamp(max=len(embedded) - 1))
                query, key, value = self.midlayer.project(tokens, state, positions + step)
                attention.own.append((key, value))
            state = finish(state, attention(query))
            normed = self.norm(state)
            outputs.append(normed.index_select(0, readers[step]))
            state = normed if self.feeds_normed else state
        return torch.stack(outputs), exists

    def forward(self, batch: Batch, target: Target, steps: int, loss: str) -> tuple[Tensor, ...]:
        """The summed loss; its unweighted part from each step; and [steps, trained tokens] hits and chances to hit."""
        states = target.states(batch, self.taps)
        outputs, exists = self.unroll(batch, states["features"], target.embed(batch.input_ids), steps)
        teacher = target.teach(states, self.vocabulary, steps)
        settings = (teacher, self.vocabulary, exists, LOSSES[loss], torch.is_grad_enabled())
        total, sums, hits, known = HeadLoss.apply(outputs, self.lm_head.weight, *settings)
        batch.log(in_vocabulary=known.sum() * batch.loss_weight)  # the share of the positions that count
        return total, sums, hits, exists

    def decode(self, embedded: Tensor, state: Tensor, cache: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Plain causal drafting, as an engine does it. Extends `cache`; returns the last state and its logits."""
        seen = len(cache[0]) if cache else 0
        positions = torch.arange(seen, seen + len(state), device=state.device)
        query, *new = self.midlayer.project(embedded, state, positions)
        cache[:] = [torch.cat(pair) for pair in zip(cache, new, strict=True)] if cache else new
        query, key, value = (x.transpose(0, 1)[None] for x in (query[-1:], *cache))
        state = self.midlayer.finish(state[-1:], F.scaled_dot_product_attention(query, key, value, enable_gqa=True))
        normed = self.norm(state)
        return normed if self.feeds_normed else state, self.lm_head(normed)


# ---- loss
# EDIT: the loss. From the teacher's p [tokens, vocabulary] and the draft's log q [steps, tokens, vocabulary], it gives
# each token's loss at each step, and its gradient to the logits.


def cross_entropy(p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    return -torch.einsum("tv,stv->st", p, log_q), log_q.exp_().sub_(p)


def lk_loss(p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """KL while the draft is poor, and 1 - acceptance as it gets good (arXiv 2602.23881, with eta 3)."""
    q = log_q.exp()
    acceptance = torch.minimum(p, q).sum(-1, keepdim=True)
    blend, below = torch.exp(-3 * acceptance), q * (q < p)
    losses = blend * (torch.xlogy(p, p) - p * log_q).sum(-1, keepdim=True) + (1 - blend) * (1 - acceptance)
    return losses[..., 0], blend * (q - p) - (1 - blend) * (below - q * below.sum(-1, keepdim=True))


LOSSES = {"ce": cross_entropy, "lk": lk_loss}


class HeadLoss(torch.autograd.Function):
    """The head and the loss of every step, with their gradients, while each chunk of the teacher is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        head: Tensor,
        teacher: Iterator[tuple[slice, Tensor, Tensor]],
        vocabulary: Tensor,
        exists: Tensor,
        loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        training: bool,
    ) -> Any:
        sums, hits = torch.zeros(len(outputs), device=head.device), torch.zeros_like(exists)
        grad_outputs, grad_head = torch.zeros_like(outputs), torch.zeros_like(head, dtype=torch.float32)
        step_weights = STEP_WEIGHT ** torch.arange(len(outputs), device=head.device)
        known = torch.zeros_like(exists[0])
        for rows, p, best in teacher:
            # Where the target's own choice is not in the draft's vocabulary, p is not worth learning.
            known[rows] = vocabulary[torch.searchsorted(vocabulary, best).clamp(max=len(vocabulary) - 1)] == best
            states, counted = outputs[:, rows].contiguous(), known[rows] & exists[:, rows]
            logits = (states @ head.T).float()
            hits[:, rows] = counted & (vocabulary[logits.max(-1).indices] == best)
            losses, gradient = loss(p, torch.log_softmax(logits, -1, out=logits))
            sums += (losses * counted).sum(1)
            if training:
                gradient, weights = gradient.to(head.dtype), (counted * step_weights[:, None])[..., None]
                grad_outputs[:, rows] = (gradient @ head) * weights
                gradient, states = gradient.flatten(0, 1), (states * weights).to(head.dtype).flatten(0, 1)
                if head.dtype == torch.float32:
                    grad_head.addmm_(gradient.T, states)
                else:
                    grad_head += gradient.T @ states
            del logits, gradient  # before the next chunk's are made
        ctx.save_for_backward(grad_outputs, grad_head)
        ctx.mark_non_differentiable(sums, hits, known)
        return sums @ step_weights, sums, hits, known

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        return *(saved.mul_(grad) for saved in ctx.saved_tensors), None, None, None, None, None


def compute_loss(config: Config, engine: nn.Module, target: Target, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns this micro-batch's part of the step's loss, and [3, steps] sums: loss, hits and chances."""
    loss, sums, hits, exists = engine(batch, target, config.ttt_steps, config.loss)
    return loss * batch.loss_weight, torch.stack([sums, hits.sum(1), exists.sum(1)]) * bool(batch.loss_weight)


def summarise(totals: Tensor, prefix: str) -> tuple[float, dict[str, float]]:
    """Returns the totals' weighted loss, and each unroll step's loss and accuracy as metrics."""
    sums, hits, chances = totals.tolist()
    losses = [value / chances[0] for value in sums]  # every trained token has a step 0
    metrics = {f"{prefix}ploss_{step}": value for step, value in enumerate(losses)}
    metrics |= {f"{prefix}acc_{step}": value / max(chances[step], 1) for step, value in enumerate(hits)}
    return sum(value * STEP_WEIGHT**step for step, value in enumerate(losses)), metrics


# ---- loop


def make_engine(config: Config, run: TrainingRun, draft: Draft, zero: DeepSpeedSetup) -> Any:
    import deepspeed

    # EDIT: the optimiser and its schedule, here or in the DeepSpeed file
    warmup = max(2, math.ceil(0.015 * run.sampler.steps))
    values = {"betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.0}
    values |= {"warmup_num_steps": warmup, "warmup_min_lr": config.learning_rate / warmup}
    ds_config = zero.filled(run.sampler, draft.fc.out_features, **values)
    return deepspeed.initialize(model=draft, model_parameters=list(draft.parameters()), config=ds_config)[0]


@torch.no_grad()
def evaluate(config: Config, run: TrainingRun, engine: Any, target: Target) -> None:
    totals, replays, shares = [], [], []
    for batch in evaluation_batches(run.data.held_out, run.sampler.limits):
        totals.append(compute_loss(config, engine, target, batch)[1])
        shares.append(batch.metrics["in_vocabulary"])
        replays.append(replay(target, engine.module, batch, config.chain, config.temperature))
    loss, metrics = summarise(ranks.all_reduce_sum(torch.stack(totals).sum(0)), "test/epoch")
    tokens, passes = ranks.all_reduce_sum(torch.stack(replays).sum(0))
    acceptance = float(tokens / passes.clamp(min=1))
    share = ranks.all_reduce_sum(torch.stack(shares).sum()).item()
    metrics |= {"eval/in_vocabulary": share, "test/acceptance_length": acceptance}
    run.metrics.log(run.step, {"eval/loss": loss, **metrics})
    say(f"step {run.step}: estimated acceptance length {acceptance:.3f}, chain of {config.chain}")
    if run.step == 0:
        report_coverage(share)


def report_coverage(share: float) -> None:
    say(f"{share:.2%} of the positions count: the target's own choice is in the draft's vocabulary.")
    if not share:
        raise UserError("The draft would learn nothing. Raise --draft_vocab_size, or add --regenerate.")


def log_epoch(run: TrainingRun, totals: Tensor) -> None:
    """Adds a step's totals to those of its epoch, which are logged at its end."""
    totals = totals + torch.tensor(run.notes.pop("epoch_tally", [0])[:3], dtype=totals.dtype)
    ends_epoch = run.step % run.sampler.steps_per_epoch == 0
    if not ends_epoch:
        run.notes["epoch_tally"] = totals.tolist()
    if ends_epoch or run.is_last(run.step):
        run.metrics.log(run.step, summarise(totals, "train/epoch")[1])


def note_best(config: Config, run: TrainingRun) -> bool:
    """Makes this step the result, unless an earlier one had a higher acceptance length. Returns whether it did."""
    acceptance = run.metrics.line["test/acceptance_length"]
    is_comparable = run.notes.get("best_chain") == config.chain  # a resumed run may have another
    is_best = not is_comparable or acceptance >= run.notes["best_acceptance"]
    if is_best:
        run.notes |= {"best_acceptance": acceptance, "best_chain": config.chain, "best_step": run.step}
    return is_best


def train(config: Config, run: TrainingRun, draft: Draft, target: Target, zero: DeepSpeedSetup) -> None:
    engine = make_engine(config, run, draft, zero)
    last_update = zero.attach(run, draft, engine)  # this also loads the newest checkpoint

    if run.evaluation_due(0):
        evaluate(config, run, engine, target)
    for step in run.steps():
        batches = run.sampler.batches(step)
        learning_rate = engine.get_lr()[0]
        target.prefetch(run.sampler, step + 1)
        totals = torch.zeros(3, config.ttt_steps, device=ranks.device())
        for batch in batches:
            loss, batch_totals = compute_loss(config, engine, target, batch)
            totals += batch_totals
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # clips and updates after the last micro-batch
        totals = ranks.all_reduce_sum(totals).cpu().double()

        if step == 1 and not run.evaluates:
            shares = torch.stack([batch.metrics["in_vocabulary"] for batch in batches])
            report_coverage(ranks.all_reduce_sum(shares.sum()).item())
        step_loss, metrics = summarise(totals, "train/")
        grad_norm, skipped = last_update()
        run.end_step(batches, step_loss, grad_norm, learning_rate, skipped)
        run.metrics.log(step, metrics)
        log_epoch(run, totals)
        is_best = False
        if run.evaluation_due(step):
            evaluate(config, run, engine, target)
            is_best = note_best(config, run)
        if is_best or run.save_due(step):
            run.save(step)


# ---- main


def load_draft(config: Config, target: Target) -> Draft:
    """Returns the draft of --measure, ready to decode."""
    stored = target.read_draft(str(config.measure))
    draft = Draft(stored.settings, stored.vocabulary)
    stored.fill(draft, target.loaded().lm.get_input_embeddings().weight)
    for weight in draft.parameters():  # not `draft.to`, which would round RoPE's frequencies too
        weight.data = weight.data.to(config.compute_dtype)
    return draft.to(ranks.device())


def new_draft(config: Config, run: TrainingRun, settings: dict[str, Any], first: StoredDraft | None) -> Draft:
    """Returns a draft with its starting weights: those of `first`, or random ones and the target's head."""
    target = run.model.target
    if "vocabulary" not in run.notes:  # a resumed run keeps the one in its checkpoint
        run.notes["vocabulary"] = ranks.on_main(lambda: choose_vocabulary(run, settings, first))
    torch.manual_seed(config.seed)
    draft = Draft(settings, run.notes["vocabulary"]).to(ranks.device())
    draft.lm_head.weight.data.copy_(target.head.weight[draft.vocabulary])
    if first:
        first.fill(draft, target.model.lm.get_input_embeddings().weight)
    draft.recompute = bool(config.gradient_checkpointing)
    return run.model.make_lean(draft)


def outline(config: Config, target: Target, settings: dict[str, Any]) -> DraftPair:
    """Returns the target with an empty draft, from which the run is planned."""
    with torch.device("meta"):
        draft = Draft(settings, [])
    kept = 16 * settings["hidden_size"] + (0 if config.gradient_checkpointing else 2 * settings["intermediate_size"])
    return DraftPair(target, draft, settings, bytes_a_token=config.ttt_steps * kept * config.compute_dtype.itemsize)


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
    first = target.first_draft(config.init_draft)  # None once the run has a checkpoint
    if config.found.record and not (first or config.draft_config):  # a stored run keeps the shapes that it began with
        settings = folder.stored_identity["draft"]
    else:
        settings = derive_draft_config(config, target.sizes, target.vocabulary_digest, first)
    if is_automatic(config, "learning_rate"):
        config.learning_rate = default_rate(settings["hidden_size"])
    data = target.prepare_data()  # with --regenerate, in the target's own words

    build = functools.partial(outline, target=target, settings=settings)
    run = folder.start(build, data, target.tokenizer, set_up_deepspeed, {"draft": settings} | target.identity)
    if run is None:  # a dry run, or nothing is left to train
        return
    config.choose(save_steps=run.sampler.steps_per_epoch)
    train(config, run, new_draft(config, run, settings, first), target, zero)
    run.finish(then=target.measure_command(__file__, run))


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
