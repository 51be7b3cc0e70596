"""Tunes a model's own head for multi-token prediction (MTP) on the model's own answers, with DeepSpeed.

    GPUS=8 bash launch/deepspeed.sh my_mtp.py --model runs/my_qwen --data prompts.jsonl
    .venv/bin/python my_mtp.py --model runs/NAME/final --data prompts.jsonl --measure

The head is one layer. From the model's last state at position t, and the token at t + 1, it predicts the model's
distribution for t + 2; then it feeds on its own state, as it will in an engine. The model itself stays frozen.
The result is the model, with any adapter merged in, and with the new head.
"""

import functools
import math
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, BitsAndBytesConfig

from common import Auto, RecipeFlags, UserError, entry_point, flag, ranks, say, start
from common.checks import Finding, require_accepted
from common.data import Batch
from common.engines import DeepSpeedSetup
from common.run import RunFolder, TrainingRun, evaluation_batches
from fast_lm.drafts import MtpHead, MtpPair, Target, measure, replay

# ---- config

STEP_WEIGHT = 0.6  # unroll step i counts STEP_WEIGHT ** i, as in FastMTP (arXiv 2509.18362)
QUERIES_AT_A_TIME = 512  # in one call of attention


@dataclass
class Config(RecipeFlags):
    model: str | None = flag(None, "a Qwen3.5 or GLM: hub id, folder, or a run", auto="Qwen/Qwen3.5-0.8B")
    max_length: int | None = flag(None, "most tokens in a row; longer rows are dropped and counted")
    num_epochs: float | None = flag(None, auto=3.0)
    learning_rate: float | Auto = flag(None, "peak learning rate", auto=5e-5)
    global_batch_size: int | None = flag(None, "rows in an optimiser step; without it, 8 for each rank")
    micro_batch_size: int | None = flag(None, auto=2)
    save_steps: float | None = flag(None, "steps between checkpoints (below 1: a fraction); else each epoch")

    bits: Literal[4, 8, 16] = flag(16, "4 or 8 quantise the target in training, but not in the result")
    deepspeed_config: str = flag("ds_configs/eagle.json", "DeepSpeed file; its numbers win over flags", free=True)
    ttt_steps: int = flag(3, "unroll steps in training", positive=True)
    grad_clip: float = flag(1.0, "largest global gradient norm; 0 for no clipping", not_negative=True)
    regenerate: bool = flag(True, "have the target rewrite the answers first; false if they are its own already")
    regenerate_url: str | None = flag(None, "an OpenAI-compatible server that does the rewriting", free=True)
    regenerate_batch_size: int = flag(64, "prompts answered at a time", positive=True)
    max_new_tokens: int = flag(512, "longest answer, for --regenerate and --measure", positive=True)
    temperature: float = flag(0.0, "of --regenerate and of measured acceptance; 0 is greedy", not_negative=True)
    cache_features: bool = flag(False, "keep the target's states on disk, so that later epochs skip it", free=True)
    measure: bool = flag(False, "do not train: decode --data speculatively with the head that --model has")
    chain: int = flag(3, "tokens drafted at a time, when acceptance is measured", positive=True)

    rows_per_rank: ClassVar = 8
    window_length: ClassVar = 1536

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gradient_checkpointing:
            raise UserError("This recipe always recomputes what is large. Remove --gradient_checkpointing.")

    def memory_options(self) -> dict[str, Iterable[Any]]:
        return {}


# ---- model


def open_target(config: Config) -> Target:
    """Returns the frozen model, still empty."""
    quantization = BitsAndBytesConfig(
        load_in_4bit=config.bits == 4,
        load_in_8bit=config.bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=config.compute_dtype,
    )
    return Target(config, quantization)


Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # of query, key, value and scale


def given_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Attention, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Has transformers' layer call `attend`, on tensors of [heads, tokens, head size]."""
    return attend(query[0], key[0], value[0], scaling).transpose(0, 1)[None], None


def attend_to(keys: list[Tensor], values: list[Tensor], query: Tensor, scale: float) -> Tensor:
    """The queries are the last tokens of `keys[0]`, and see that up to themselves. Of each further key tensor, a query
    sees only its own token."""
    count, seen = query.shape[1], keys[0].shape[1]
    causal = torch.ones(count, seen, dtype=torch.bool, device=query.device).tril(seen - count)
    own = torch.eye(count, dtype=torch.bool, device=query.device).repeat(1, len(keys) - 1)
    key, value = (torch.cat(x, dim=1).repeat_interleave(len(query) // len(x[0]), dim=0) for x in (keys, values))
    mask = torch.cat([causal, own], dim=1)
    return F.scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=scale)[0]


class UnrollAttention:
    """A position sees the step-0 keys of its row up to itself, and its own key from each later step."""

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.keys.append(key)
        self.values.append(value)
        outputs, row_start = [], 0
        for length in self.lengths:
            for first in range(row_start, row_start + length, QUERIES_AT_A_TIME):
                stop = min(first + QUERIES_AT_A_TIME, row_start + length)
                keys, values = (
                    [steps[0][:, row_start:stop], *(later[:, first:stop] for later in steps[1:])]
                    for steps in (self.keys, self.values)
                )
                # Recomputed, so that memory grows with the tokens and not with their square.
                outputs.append(checkpoint(attend_to, keys, values, query[:, first:stop], scale, use_reentrant=False))
            row_start += length
        return torch.cat(outputs, dim=1)


class Draft(nn.Module):
    """The head, which borrows the target's embedding, RoPE and output layer."""

    def __init__(self, target: Target, layer: Any) -> None:
        super().__init__()
        AttentionInterface.register("given", given_attention)
        layer.config._attn_implementation = "given"
        self.target, self.layer = target, layer
        self.taps = [target.sizes.num_hidden_layers]  # the last block's output
        self.vocabulary = torch.arange(target.head.out_features, device=ranks.device())
        # EDIT: what is trained. Routed experts are most of a head, and each sees few tokens.
        for name, weight in layer.named_parameters():
            weight.requires_grad_(".mlp.experts." not in name and ".mlp.gate." not in name)

    def fuse(self, features: Tensor) -> Tensor:
        """Returns the head's first state, which is the target's after its last norm."""
        return self.target.model.lm.get_decoder().norm(features)

    def lm_head(self, states: Tensor) -> Tensor:
        return states @ self.target.head_matrix.T

    def step(self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attention) -> Tensor:
        angles = self.target.model.lm.get_decoder().rotary_emb(state[None], positions[None])
        return self.layer(embedded[None], state[None], angles, None, positions[None], None, attend=attend)[0]

    def unroll(self, batch: Batch, features: Tensor, embedded: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """At step k, position t reads token t + 1 + k and is held to the target's output at that token.

        Returns [steps, trained tokens, width]: for each trained token, the state of the position that reads it at each
        step; and where such a position exists within the token's row.
        """
        state, attention = self.fuse(features), UnrollAttention(batch.bounds.lengths)
        outputs, exists = [], []
        for step in range(steps):
            state = self.step(embedded.roll(-1 - step, 0), state, batch.position_ids + step, attention)
            outputs.append(state[(batch.label_positions - 1 - step).clamp(min=0)])
            exists.append(batch.position_ids[batch.label_positions] > step)
        return torch.stack(outputs), torch.stack(exists)

    def forward(self, batch: Batch, steps: int) -> Tensor:
        """Returns each step's loss, summed over the trained tokens."""
        target = self.target
        states = target.states(batch, self.taps)
        outputs, exists = self.unroll(batch, states["features"], target.embed(batch.input_ids), steps)
        size = target.chunk(outputs, 2 * steps * len(self.vocabulary))
        chunks = zip(outputs.split(size, dim=1), states["last"].split(size), strict=True)
        losses = [checkpoint(token_losses, self, *chunk, use_reentrant=False) for chunk in chunks]  # keeps no logits
        return (torch.cat(losses, dim=1) * exists).sum(1)

    def decode(self, embedded: Tensor, state: Tensor, cache: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Plain causal drafting, as an engine does it. Extends `cache`; returns the last state and its logits."""

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            cache[:] = [torch.cat([cache[0], key], 1), torch.cat([cache[1], value], 1)] if cache else [key, value]
            return attend_to(cache[:1], cache[1:], query, scale)

        seen = cache[0].shape[1] if cache else 0
        state = self.step(embedded, state, torch.arange(seen, seen + len(state), device=state.device), attend)[-1:]
        return state, self.lm_head(state)


# ---- loss


def token_losses(draft: Draft, outputs: Tensor, last: Tensor) -> Tensor:
    """Returns [steps, tokens] losses, from the head's states and the target's last ones."""
    with torch.no_grad():
        p = draft.lm_head(last).float().softmax(-1)
    # EDIT: the loss, which is the cross-entropy to the target's distribution
    return -(p * draft.lm_head(outputs).float().log_softmax(-1)).sum(-1)


def compute_loss(config: Config, engine: nn.Module, batch: Batch) -> Tensor:
    """Returns this micro-batch's part of the step's loss."""
    losses = engine(batch, config.ttt_steps) * batch.loss_weight
    batch.log(**{f"ploss_{step}": loss for step, loss in enumerate(losses)})
    weights = STEP_WEIGHT ** torch.arange(config.ttt_steps, device=losses.device)
    return losses @ (weights / weights.sum())


# ---- loop


def make_engine(config: Config, run: TrainingRun, draft: Draft, zero: DeepSpeedSetup) -> Any:
    import deepspeed

    # EDIT: the optimiser and its schedule, here or in the DeepSpeed file
    warmup = max(2, math.ceil(0.05 * run.sampler.steps))
    values = {"betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.0}
    values |= {"warmup_num_steps": warmup, "warmup_min_lr": config.learning_rate / warmup}
    ds_config = zero.filled(run.sampler, draft.target.sizes.hidden_size, **values)
    trained = [weight for weight in draft.parameters() if weight.requires_grad]
    buffers = {name: buffer.clone() for name, buffer in draft.named_buffers()}
    engine = deepspeed.initialize(model=draft, model_parameters=trained, config=ds_config)[0]
    for name, buffer in buffers.items():  # DeepSpeed has rounded the router's bias, which engines keep in fp32
        draft.get_buffer(name).data = buffer
    return engine


@torch.no_grad()
def acceptance_length(config: Config, run: TrainingRun, draft: Draft, rows: Any) -> float:
    """Returns the tokens that one pass of the target yields, if these rows have its own answers."""
    batches = evaluation_batches(rows, run.sampler.limits)
    counts = [replay(draft.target, draft, batch, config.chain, config.temperature) for batch in batches]
    tokens, passes = ranks.all_reduce_sum(torch.stack(counts).sum(0))
    return float(tokens / passes.clamp(min=1))


def evaluate(config: Config, run: TrainingRun, engine: Any) -> bool:
    """Returns whether this step has the best trained head so far, which makes it the result."""
    run.evaluate(engine, run.data.held_out, functools.partial(compute_loss, config, engine))
    acceptance = acceptance_length(config, run, engine.module, run.data.held_out)
    run.metrics.log(run.step, {"test/acceptance_length": acceptance})
    say(f"step {run.step}: estimated acceptance length {acceptance:.3f}, chain of {config.chain}")
    if run.step == 0:
        run.notes["first_acceptance"] = acceptance
    is_best = run.step > 0 and acceptance >= run.notes.get("best_acceptance", 0)
    if is_best:
        run.notes |= {"best_acceptance": acceptance, "best_step": run.step}
    return is_best


def train(config: Config, run: TrainingRun, draft: Draft, zero: DeepSpeedSetup) -> None:
    engine = make_engine(config, run, draft, zero)
    last_update = zero.attach(run, draft, engine)  # this also loads the newest checkpoint

    if run.evaluation_due(0):
        evaluate(config, run, engine)
    for step in run.steps():
        batches = run.sampler.batches(step)
        learning_rate = engine.get_lr()[0]
        draft.target.prefetch(run.sampler, step + 1)
        step_loss = torch.zeros((), device=ranks.device())
        for batch in batches:
            loss = compute_loss(config, engine, batch)
            step_loss += loss.detach()
            engine.backward(loss * ranks.world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
            engine.step()  # clips and updates after the last micro-batch

        grad_norm, skipped = last_update()
        run.end_step(batches, ranks.all_reduce_sum(step_loss).item(), grad_norm, learning_rate, skipped)
        is_best = run.evaluation_due(step) and evaluate(config, run, engine)
        if is_best or run.save_due(step):
            run.save(step)


# ---- main


def require_gain(config: Config, run: TrainingRun) -> None:
    """Stops before the result replaces the model's head with a worse one."""
    old, new = run.notes["first_acceptance"], run.notes["best_acceptance"]
    if new < old:
        message = (
            f"The tuned head's acceptance length is {new:.3f} at best, and the old head's {old:.3f}, so no result was "
            "written. Keep the old head, or train again with more prompts or a lower --learning_rate."
        )
        require_accepted([Finding("worse_head", message)], config.accept)


def report(config: Config, run: TrainingRun, target: Target) -> None:
    """Prints the acceptance length before and after each tuning. The base model takes the target's place in memory."""
    figures = {}
    if base := target.swap_for_base():
        rows = base.answered(run.data.held_out)
        figures["the base model"] = acceptance_length(config, run, Draft(base, MtpHead(base).loaded()), rows)
    figures["this model with its old head"] = run.notes["first_acceptance"]
    figures["this model with its new head"] = run.notes["best_acceptance"]
    say(f"Acceptance length on {len(run.data.held_out):,} held-out rows, with a chain of {config.chain}:")
    for name, acceptance in figures.items():
        say(f"  {acceptance:.3f}  {name}")


def outline(config: Config, target: Target, head: MtpHead) -> MtpPair:
    """Returns the target with an empty head, from which the run is planned."""
    width = target.sizes.hidden_size
    kept = config.ttt_steps * 32 * width * config.compute_dtype.itemsize
    return MtpPair(target, Draft(target, head.empty()), {"hidden_size": width}, bytes_a_token=kept)


def set_up_deepspeed(config: Config) -> DeepSpeedSetup:
    zero = DeepSpeedSetup(config, config.deepspeed_config, defaults="eagle.json")
    if zero.sharding.stage > 2:
        raise UserError(f"A head is too small for ZeRO-3 to split. Set stage 2 in {config.deepspeed_config}.")
    return zero


@entry_point
def main(config: Config) -> None:
    ranks.connect(even_alone=True)
    if config.measure:
        target = open_target(config)
        return measure(config, target, Draft(target, MtpHead(target).loaded()), target.tokenizer)
    zero = set_up_deepspeed(config)
    folder = RunFolder(config, __file__, zero.rows_per_rank())
    target = open_target(config)
    head = MtpHead(target)
    data = target.prepare_data()  # in the target's own words

    build = functools.partial(outline, target=target, head=head)
    run = folder.start(build, data, target.tokenizer, set_up_deepspeed, {"mtp": True} | target.identity)
    if run is None:  # a dry run, or nothing is left to train
        return
    config.choose(save_steps=run.sampler.steps_per_epoch)
    train(config, run, Draft(target, head.loaded()), zero)
    is_measured = run.is_last(run.step) and "best_acceptance" in run.notes
    if is_measured:
        require_gain(config, run)
    speculation = f'{{"method": "mtp", "num_speculative_tokens": {config.chain}}}'
    run.finish(then=shlex.join(["vllm", "serve", str(run.folder / "final"), "--speculative-config", speculation]))
    if is_measured:
        report(config, run, target)


def cli() -> None:
    start(main, Config)


if __name__ == "__main__":
    cli()
