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
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding, rotate_half

from common import RecipeFlags, UserError, digest, flag, hint, ranks, read_json, say, start
from common.data import IGNORE, Batch, BatchSampler, Data, RowStore, load_tokenizer, prepare_data, trained_tokens
from common.engines import DeepSpeedSetup, engine_state, guard_optimizer_step, read_ds_file, step_was_skipped
from common.export.draft import NORMS, TAPS, StoredDraft, draft_writer, flat_settings, read_draft
from common.inference import evaluation_batches, model_answerer, regenerate, server_answerer
from common.inference.speculative import measure, replay
from common.model import PackedLM, Quantization, blocks_of, load_weights, make_blocks_lean, set_precision
from common.ops import CHUNK_LOGITS, RowBounds, attend
from common.run import RunFolder, TrainingRun, finish_run, locate, make_plan, open_model, start_run
from common.weights import model_fingerprint

# ---- config

ROWS_PER_RANK = 2
STEP_WEIGHT = 0.8  # unroll step i counts STEP_WEIGHT ** i


@dataclass
class Config(RecipeFlags):
    model: str = flag(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "the target: hub id, folder, or a run with its adapter", "--basepath"
    )
    data: str | None = flag(None, aliases="--trainpath")
    eval_data: str | None = flag(None, aliases="--testpath")
    output_dir: str | None = flag(None, aliases="--savedir")
    max_length: int = flag(1536, "tokens in a row; longer rows are dropped and counted")
    num_epochs: float = flag(15.0)
    global_batch_size: int | None = flag(None, f"rows in an optimiser step; without it, {ROWS_PER_RANK} for each rank")
    micro_batch_size: int | None = flag(None, f"rows in a forward pass; without it, {ROWS_PER_RANK}")
    save_steps: float | None = flag(None, "steps between checkpoints (below 1: share of the run); else each epoch")

    model_type: Literal["llama", "qwen3"] | None = flag(None, "only checked against the target's own type")
    bits: Literal[4, 8, 16] | None = flag(None, "4 or 8 quantise the target; without it, as a run has trained it")
    init_draft: str | None = flag(None, "start from this draft: ours, the EAGLE authors', SpecForge's or speculators'")
    deepspeed_config: str = flag("ds_configs/eagle.json", "DeepSpeed file; the numbers that it states win over flags")
    draft_config: str | None = flag(None, "JSON file that overrides the config derived from the target")
    draft_vocab_size: int = flag(32000, "most frequent trained tokens that the draft can propose")
    draft_norms: str | None = flag(None, f"further norms, with commas: {', '.join(NORMS)}")
    ttt_steps: int = flag(7, "unroll steps in training")
    loss: Literal["ce", "lk"] = flag("ce", "ce, cross-entropy to the target; or lk, which aims at acceptance")
    grad_clip: float = flag(0.5, "largest global gradient norm; 0 for no clipping")
    regenerate: bool = flag(False, "have the target rewrite the answers first; prompts alone are then enough")
    regenerate_url: str | None = flag(None, "an OpenAI-compatible server that does the rewriting")
    regenerate_batch_size: int = flag(64, "prompts answered at a time")
    max_new_tokens: int = flag(512, "longest answer, for --regenerate and --measure")
    temperature: float = flag(0.0, "of --regenerate, --measure and test/acceptance_length; 0 is greedy")
    cache_features: bool = flag(False, "keep the target's states on disk, so that later epochs skip it")
    measure: str | None = flag(None, "do not train: decode --data speculatively with this draft folder")
    chain: int = flag(3, "tokens drafted at a time, for --measure and test/acceptance_length")

    sample_settings: ClassVar = {
        "learning_rate": 1e-3, "draft_vocab_size": 2048, "num_epochs": 4.0, "global_batch_size": 4,
    }  # fmt: skip
    free_on_resume: ClassVar = {
        "deepspeed_config", "draft_config", "cache_features", "regenerate_url", "model_type", "chain",
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("draft_vocab_size", "ttt_steps", "regenerate_batch_size", "max_new_tokens", "chain")
        self.require_not_negative("temperature")
        if unknown := set((self.draft_norms or NORMS[0]).split(",")) - set(NORMS):
            raise UserError(f"--draft_norms does not know {min(unknown)}. Choose from {', '.join(NORMS)}.")
        if self.init_draft and (self.draft_config or self.draft_norms):
            raise UserError("--init_draft brings its own shapes and norms. Remove --draft_config and --draft_norms.")


def derive_draft_config(
    config: Config, target: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast, first: StoredDraft | None = None
) -> dict[str, Any]:
    """Returns the config.json to export. The draft is built from this dict, so training and serving cannot differ."""
    if config.model_type and not target.model_type.startswith(config.model_type):
        raise UserError(f"--model_type is {config.model_type}, but the target is {target.model_type}. Remove the flag.")
    layers, rope = target.num_hidden_layers, getattr(target, "rope_parameters", None) or {}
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
        "target_vocabulary": digest(tokenizer.get_vocab()) if tokenizer else None,
    }
    draft |= dict.fromkeys(config.draft_norms.split(",") if config.draft_norms else (), True)
    source = config.init_draft or config.draft_config
    given = first.settings if first else flat_settings(read_json(Path(source))) if source else {}
    fixed = {key: draft[key] for key in ("hidden_size", "vocab_size", "num_hidden_layers", "attention_bias")}
    fixed |= {"draft_vocab_size": config.draft_vocab_size} if "draft_vocab_size" in config.given else {}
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


def choose_vocabulary(data: Data, size: int, target_size: int, eos: int) -> list[int]:
    """Returns the most frequent trained tokens and EOS, in ascending order. Ties and unseen tokens go by id."""
    counts = np.zeros(target_size, dtype=np.int64)
    for row in data.train:
        np.add.at(counts, row.labels[row.labels != IGNORE], 1)
    priority = -counts
    priority[eos] = priority.min() - 1
    chosen = np.sort(np.argsort(priority, kind="stable")[:size])
    say(f"The draft's {size:,} tokens cover {counts[chosen].sum() / counts.sum():.2%} of the trained tokens.")
    return chosen.tolist()


# ---- model


class Target:
    """The frozen model, as far as the draft sees it."""

    def __init__(self, config: Config) -> None:
        self.name, self.result = config.model, open_model(config)
        if config.bits:
            self.result.layers.quantization = Quantization(config.bits) if config.bits < 16 else None
        lm = self.result.skeleton(self.result.layers.quantization).requires_grad_(False).eval()
        set_precision(lm, config.compute_dtype)
        self.config, self.model, self.head = config, PackedLM(lm, config.compute_dtype), lm.get_output_embeddings()
        self.store: RowStore | None = None

    def loaded(self) -> PackedLM:
        if self.head.weight.is_meta:
            load_weights(self.model.lm, self.config, together=False)
        return self.model

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.model.lm.get_input_embeddings().weight).to(self.config.compute_dtype)

    @contextmanager
    def tapped(self, taps: list[int]) -> Iterator[list[Tensor]]:
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for tap in taps:
                block = blocks_of(self.model.lm)[tap]
                hooks.enter_context(block.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])))
            yield states

    @torch.no_grad()
    def states(self, batch: Batch, taps: list[int]) -> dict[str, Tensor]:
        """Every token's `features`, and each trained token's `last` state; with a store, also its `best` token."""
        stored: list[Any] = [self.store.get(row) for row in batch.rows] if self.store else [None]
        if all(stored):
            return {name: torch.cat([row[name] for row in stored]) for name in stored[0]}
        with self.tapped(taps) as tapped:
            last = self.model.hidden_states(batch).index_select(0, batch.label_positions)
        features = torch.cat([torch.cat(tapped[tap :: len(taps)], dim=1) for tap in range(len(taps))], dim=-1)
        states = {"features": self.model.real_tokens(features, batch), "last": last}
        if self.store:
            states["best"] = torch.cat([self.head(part).argmax(-1) for part in last.split(self.chunk(last))])
            trained = [row.trained_tokens for row in batch.rows]
            parts = {
                name: x.split(batch.bounds.lengths if name == "features" else trained) for name, x in states.items()
            }
            for index, row in enumerate(batch.rows):
                self.store.put(row, {name: part[index] for name, part in parts.items()})
        return states

    def chunk(self, like: Tensor, draft_logits: int = 0) -> int:
        """Tokens whose logits are held at a time, when the draft has `draft_logits` more for each."""
        return max(1, 2 * CHUNK_LOGITS[like.device.type] // (self.head.out_features + draft_logits) // 32) * 32

    @torch.no_grad()
    def teach(self, states: dict[str, Tensor], vocabulary: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For a chunk of trained tokens at a time: the distribution over `vocabulary`, and the best of all tokens."""
        last, size = states["last"], self.chunk(states["last"], self.config.ttt_steps * len(vocabulary))
        if knows_best := "best" in states and not self.head.lora:
            weight = self.head.weight[vocabulary].to(last.dtype)
            bias = None if self.head.bias is None else self.head.bias[vocabulary]
        for first in range(0, len(last), size):
            rows = slice(first, first + size)
            if knows_best:
                logits, best = F.linear(last[rows], weight, bias), states["best"][rows]
            else:
                logits = self.head(last[rows])
                logits, best = logits.index_select(1, vocabulary), logits.argmax(-1)
            yield rows, self.head.final_logits(logits).softmax(-1), best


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
        self.taps, self.feeds_normed, self.recompute = settings[TAPS], settings.get("norm_output"), False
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
        teacher = target.teach(states, self.vocabulary)
        settings = (teacher, self.vocabulary, exists, LOSSES[loss], torch.is_grad_enabled())
        return *HeadLoss.apply(outputs, self.lm_head.weight, *settings), exists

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
        for rows, p, best in teacher:
            # Where the target's own choice is not in the draft's vocabulary, p is not worth learning.
            known = vocabulary[torch.searchsorted(vocabulary, best).clamp(max=len(vocabulary) - 1)] == best
            states, counted = outputs[:, rows].contiguous(), known & exists[:, rows]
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
        ctx.mark_non_differentiable(sums, hits)
        return sums @ step_weights, sums, hits

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        return *(saved.mul_(grad) for saved in ctx.saved_tensors), None, None, None, None, None


def compute_loss(config: Config, engine: nn.Module, target: Target, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns this micro-batch's part of the step's loss, and [3, steps] sums: loss, hits and chances."""
    loss, sums, hits, exists = engine(batch, target, config.ttt_steps, config.loss)
    return loss * batch.loss_weight, torch.stack([sums, hits.sum(1), exists.sum(1)]) * bool(batch.loss_weight)


def summarise(tally: Tensor, prefix: str) -> tuple[float, dict[str, float]]:
    """Returns a tally's weighted loss, and each unroll step's loss and accuracy as metrics."""
    sums, hits, chances = tally.tolist()
    losses = [value / chances[0] for value in sums]  # every trained token has a step 0
    metrics = {f"{prefix}ploss_{step}": value for step, value in enumerate(losses)}
    metrics |= {f"{prefix}acc_{step}": value / max(chances[step], 1) for step, value in enumerate(hits)}
    return sum(value * STEP_WEIGHT**step for step, value in enumerate(losses)), metrics


# ---- loop


def make_engine(config: Config, draft: Draft, sampler: BatchSampler, zero: DeepSpeedSetup) -> Any:
    import deepspeed

    # EDIT: the optimiser and its schedule, here or in the DeepSpeed file
    warmup = max(2, math.ceil(0.015 * sampler.steps))
    values = {"betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.0}
    values |= {"warmup_num_steps": warmup, "warmup_min_lr": config.learning_rate / warmup}
    ds_config = zero.filled(sampler, draft.fc.out_features, **values)
    return deepspeed.initialize(model=draft, model_parameters=list(draft.parameters()), config=ds_config)[0]


def train(config: Config, run: TrainingRun, draft: Draft, target: Target, data: Data, zero: DeepSpeedSetup) -> None:
    sampler = run.sampler
    engine = make_engine(config, draft, sampler, zero)
    gradient_norm = guard_optimizer_step(engine)
    run.restore(engine_state(draft, engine), engine.lr_scheduler)

    @torch.no_grad()
    def evaluate(step: int) -> None:
        tallies, replays = [], []
        for batch in evaluation_batches(data.held_out, sampler.limits):
            tallies.append(compute_loss(config, engine, target, batch)[1])
            replays.append(replay(target, draft, batch, config.chain, config.temperature))
        tally, (tokens, passes) = (ranks.all_reduce_sum(torch.stack(parts).sum(0)) for parts in (tallies, replays))
        (loss, metrics), acceptance = summarise(tally, "test/epoch"), float(tokens / passes.clamp(min=1))
        run.metrics.log(step, {"eval/loss": loss, **metrics, "test/acceptance_length": acceptance})
        say(f"step {step}: estimated acceptance length {acceptance:.3f}, chain of {config.chain}")

    if run.evaluation_due(0):
        evaluate(0)
    for step in run.steps():
        batches, learning_rate = sampler.batches(step), engine.get_lr()[0]
        if target.store:
            target.store.prefetch(sampler.own_rows(step + 1))
        tally = torch.zeros(3, config.ttt_steps, device=ranks.device())
        for batch in batches:
            loss, batch_tally = compute_loss(config, engine, target, batch)
            tally += batch_tally
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # clips and updates after the last micro-batch
        tally = ranks.all_reduce_sum(tally).cpu().double()

        step_loss, metrics = summarise(tally, "train/")
        run.end_step(batches, step_loss, gradient_norm(), learning_rate, step_was_skipped(engine))
        run.metrics.log(step, metrics)
        tally += torch.tensor(run.notes.pop("epoch_tally", [0])[:3], dtype=tally.dtype)
        if step % sampler.steps_per_epoch:
            run.notes["epoch_tally"] = tally.tolist()
        if step % sampler.steps_per_epoch == 0 or run.is_last(step):
            run.metrics.log(step, summarise(tally, "train/epoch")[1])
        if run.evaluation_due(step):
            evaluate(step)
        if run.save_due(step):
            run.save(step)


# ---- main


def open_draft(name: str, target: Target, tokenizer: PreTrainedTokenizerFast) -> StoredDraft:
    sizes = target.model.config.get_text_config()
    ours = {"vocab_size": sizes.vocab_size, "hidden_size": sizes.hidden_size}
    ours["target_vocabulary"] = tokenizer and digest(tokenizer.get_vocab())
    return read_draft(locate(name, exact=True), ours, sizes.num_hidden_layers, target.config.cache)


def load_draft(config: Config, target: Target, tokenizer: PreTrainedTokenizerFast) -> Draft:
    """Returns the draft of --measure, ready to decode."""
    stored = open_draft(str(config.measure), target, tokenizer)
    draft = Draft(stored.settings, stored.vocabulary)
    stored.fill(draft, target.loaded().lm.get_input_embeddings().weight)
    for weight in draft.parameters():  # not `draft.to`, which would round RoPE's frequencies too
        weight.data = weight.data.to(config.compute_dtype)
    return draft.to(ranks.device())


def load_data(config: Config, target: Target, tokenizer: PreTrainedTokenizerFast) -> Data:
    if not (config.regenerate or config.regenerate_url) or not tokenizer:
        return prepare_data(config, tokenizer, drop_long=True)
    if config.regenerate_url:
        answer = server_answerer(config.regenerate_url, target.name, config.max_new_tokens, config.temperature)
    else:
        answer = model_answerer(target.loaded, config, tokenizer, config.max_new_tokens, config.temperature)
    settings = [config.max_new_tokens, bool(config.regenerate_url), *target.result.fingerprint]
    settings += [config.temperature, config.seed] * bool(config.temperature)
    flags = regenerate(config, tokenizer, answer, config.regenerate_batch_size, settings)
    return prepare_data(flags, tokenizer, drop_long=True)


def feature_bytes(config: Config, data: Data, settings: dict[str, Any]) -> int:
    tokens = data.sizes.tokens + sum(map(len, data.held_out))
    states = len(settings[TAPS]) * tokens + data.sizes.trained_tokens + trained_tokens(data.held_out)
    return states * settings["hidden_size"] * config.compute_dtype.itemsize


def open_feature_store(config: Config, target: Target, data: Data, settings: dict[str, Any]) -> RowStore:
    shape = [ranks.on_main(lambda: model_fingerprint(config.model)), settings[TAPS], str(config.compute_dtype)]
    shape += target.result.fingerprint
    store, size = RowStore(config.cache / "features" / digest(shape)), feature_bytes(config, data, settings)
    ranks.on_main(lambda: store.require_space(size, "Move --cache_dir, lower --max_samples, or drop --cache_features."))
    return store


def load_target(config: Config) -> tuple[Target, PreTrainedTokenizerFast]:
    """Returns the target, still empty, and its tokenizer. A run's chats are in the template that it was trained in."""
    target = Target(config)
    is_own = target.result.folder and not config.chat_template
    return target, target.result.tokenizer if is_own else load_tokenizer(config, fallback="chatml")


def main(config: Config) -> None:
    ranks.connect(even_alone=True)
    if config.measure:
        target, tokenizer = load_target(config)
        return measure(config, target, load_draft(config, target, tokenizer), tokenizer)
    bundled = read_ds_file("eagle.json", config.compute_dtype)
    zero = DeepSpeedSetup(config, config.deepspeed_config, {key: bundled[key] for key in ("optimizer", "scheduler")})
    if zero.sharding.stage > 2:
        raise UserError(
            f"A draft is one layer, which ZeRO-3 cannot split usefully. Set stage 2 in {config.deepspeed_config}."
        )
    folder = RunFolder(config, __file__, zero.rows_per_rank(ROWS_PER_RANK))
    (target, tokenizer), stored = load_target(config), config.is_resumed and folder.record
    first = open_draft(config.init_draft, target, tokenizer) if config.init_draft and not stored else None
    if stored and not config.draft_config:  # it goes on as it began
        settings = stored["identity"]["draft"]
    else:
        settings = derive_draft_config(config, target.model.config.get_text_config(), tokenizer, first)
    data = load_data(config, target, tokenizer)
    rows = config.micro_batch_size or ROWS_PER_RANK
    sampler = folder.batch_sampler(data, rows, target.model.family, fixed_count=True)
    config.save_steps = config.save_steps or sampler.steps_per_epoch
    if config.cache_features and not config.dry_run:
        target.store = open_feature_store(config, target, data, settings)

    with torch.device("meta"):
        outline = Draft(settings, [])
    kept = 16 * settings["hidden_size"] + (0 if config.gradient_checkpointing else 2 * settings["intermediate_size"])
    activations = config.ttt_steps * kept * config.compute_dtype.itemsize
    plan = make_plan(config, target.model.lm, data, sampler, zero.sharding, outline, activations)
    if config.cache_features:
        plan.disk["features"] = feature_bytes(config, data, settings)
    identity = {"draft": settings, "target's layers": target.result.fingerprint or None, **zero.resume_identity}
    run = start_run(folder, data, sampler, plan, tokenizer, identity)
    if run is None:
        return
    if first:
        run.notes["vocabulary"] = first.vocabulary
    elif "vocabulary" not in run.notes:  # a resumed run keeps the one in its checkpoint
        sizes = settings["draft_vocab_size"], settings["vocab_size"]
        run.notes["vocabulary"] = ranks.on_main(lambda: choose_vocabulary(data, *sizes, tokenizer.eos_token_id))
    target.loaded().check()  # also a barrier: ranks load at their own pace, and DeepSpeed would not wait for that
    torch.manual_seed(config.seed)
    draft = Draft(settings, run.notes["vocabulary"]).to(ranks.device())
    draft.lm_head.weight.data.copy_(target.head.weight[draft.vocabulary])
    if first:
        first.fill(draft, target.model.lm.get_input_embeddings().weight)
    draft.recompute = bool(config.gradient_checkpointing)
    make_blocks_lean(draft, draft.recompute)
    train(config, run, draft, target, data, zero)
    words = ["--model", target.name, "--data", config.eval_data or config.data, "--max_samples", 20]
    for name in ("bits", "temperature", "prompt_field", "response_field", "system_prompt", "chat_template", "encoding"):
        words += [f"--{name}", getattr(config, name)] * (name in config.given)
    then = hint("launch", __file__, *words, "--measure", run.folder / "final")
    finish_run(run, draft_writer(settings, config, tokenizer), then=then)


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
