"""Decoding with a draft as an engine does it, and what that gains. `target` and `draft` are the recipe's."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, PreTrainedTokenizerFast

from common import ranks
from common.console import Progress, say, warn
from common.data.batches import Batch
from common.data.tokenizer import stop_tokens
from common.files import write_json
from fast_lm.inference.prompts import first_prompt_ids


def distribution(logits: Tensor, temperature: float) -> Tensor:
    """Returns the probabilities to draw from. At temperature 0, the best token has all."""
    if temperature:
        return (logits.float() / temperature).softmax(-1)
    return torch.zeros_like(logits, dtype=torch.float32).scatter_(-1, logits.argmax(-1, keepdim=True), 1)


def _draw(weights: Tensor, temperature: float) -> Tensor:
    return torch.multinomial(weights, 1) if temperature else weights.argmax(-1, keepdim=True)


def is_recurrent(target: Any) -> bool:
    """Whether the target has a state that cannot be taken back after a wrong guess."""
    kinds = set(getattr(target.model.config.get_text_config(), "layer_types", None) or ())
    return bool(kinds - {"full_attention", "sliding_attention", "chunked_attention"})


def _eagle_proposer(target: Any, draft: Any) -> Callable[..., None]:
    """Returns the function that drafts for one prompt with an EAGLE-3 draft. Any other has its own `proposer`.

    It gets the target's `features` of the newly verified tokens, and the token `following` each. It calls `choose` with
    the logits of each of `chain` guesses, and gets the token that was drawn."""
    cache: list[Tensor] = []

    def propose(features: Tensor, following: Tensor, chain: int, choose: Callable[[Tensor], Tensor]) -> None:
        state, logits = draft.decode(target.embed(following), draft.fuse(features), cache)
        token, guessing_cache = choose(logits[0]), list(cache)  # what is built on guesses must not stay
        for _ in range(chain - 1):
            state, logits = draft.decode(target.embed(token), state, guessing_cache)
            token = choose(logits[0])

    return propose


def _now() -> float:
    torch.get_device_module(ranks.device()).synchronize()
    return time.perf_counter()


@torch.no_grad()
def decode(
    target: Any,
    draft: Any,
    prompt: list[int],
    chain: int,
    stops: list[int],
    limit: int,
    temperature: float = 0.0,
    drafting_seconds: list[float] | None = None,
) -> tuple[list[int], int]:
    """Returns tokens with the target's own distribution, and an engine's passes of the target after the prompt's.
    A `chain` of 0 is plain decoding. A recurrent target checks one guess at a time, which accepts the same ones."""
    one_by_one, passes = is_recurrent(target), 0
    propose = draft.proposer(target) if hasattr(draft, "proposer") else _eagle_proposer(target, draft)
    vocabulary = getattr(draft, "vocabulary", torch.arange(target.head.out_features, device=ranks.device()))
    proposal: list[Tensor] = []
    guesses: list[Tensor] = []

    def choose(logits: Tensor) -> Tensor:
        guesses.append(distribution(logits, temperature))
        proposal.append(vocabulary[_draw(guesses[-1], temperature)])
        return proposal[-1]

    cache = DynamicCache(config=target.model.config.get_text_config()) if one_by_one else DynamicCache()

    def ask_target(ids: Tensor, keep: int) -> tuple[Tensor, Tensor]:
        # Not `logits_to_keep`, with which Gemma 4's last blocks skip the other tokens, whose states the draft needs.
        only_last = target.head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -keep:])
        with only_last, target.tapped(draft.taps) as tapped:
            logits = target.model.lm(input_ids=ids[None], cache=cache, use_cache=True).logits
        return distribution(logits[0], temperature), torch.cat(tapped, dim=-1)[0]

    ids = torch.tensor(prompt, device=ranks.device())
    p, features = ask_target(ids, 1)
    following = torch.cat([ids[1:], _draw(p[-1], temperature)])  # for each feature, the token after it
    tokens = following[-1:].tolist()
    while len(tokens) < limit and not set(stops) & set(tokens):
        proposal[:] = [following[-1:]]
        guesses.clear()
        started = _now()
        if chain:
            propose(features, following, chain, choose)
        if drafting_seconds is not None:
            drafting_seconds.append(_now() - started)
        checked = [] if one_by_one else list(zip(*ask_target(torch.cat(proposal), chain + 1), strict=True))
        for accepted in range(chain + 1):
            if one_by_one:
                checked += zip(*ask_target(proposal[accepted], 1), strict=True)
            p = checked[accepted][0]
            if accepted == chain:
                break
            # A guess stands with the chance min(1, p / q). Else the token is drawn from what p has beyond q.
            q, guess = torch.zeros_like(p).index_copy(0, vocabulary, guesses[accepted]), proposal[accepted + 1]
            if torch.rand((), device=p.device) * q[guess] >= p[guess]:
                p = (p - q).clamp(min=0) + 1e-30 * p
                break
        if accepted < chain and not one_by_one:
            cache.crop(accepted - chain)
        following = torch.cat([*proposal[1 : accepted + 1], _draw(p, temperature)])
        features = torch.stack([own for _, own in checked[: accepted + 1]])
        tokens, passes = tokens + following.tolist(), passes + 1
    end = next((place + 1 for place, token in enumerate(tokens) if token in stops), limit)
    return tokens[: min(end, limit)], passes


@torch.no_grad()
def replay(target: Any, draft: Any, batch: Batch, chain: int, temperature: float) -> Tensor:
    """Returns the tokens of a batch's answers, and the passes that `decode` is expected to take if it gives them.
    An engine starts a draft only where the last one ended, so most start at a hard token."""
    states = target.states(batch, draft.taps)
    outputs, exists = draft.unroll(batch, states["features"], target.embed(batch.input_ids), chain)
    following = batch.input_ids.roll(-1)[batch.label_positions]
    chances = torch.zeros(outputs.shape[:2], device=outputs.device)
    for rows in torch.arange(len(following), device=outputs.device).split(max(1, target.chunk(outputs) // 4)):
        p = distribution(target.head.final_logits(target.head(states["last"][rows])), temperature)
        q = distribution(draft.lm_head(outputs[:, rows]), temperature)
        token = following[rows] if temperature else p.argmax(-1)
        q_of_token = (q * (draft.vocabulary == token[:, None])).sum(-1)
        # Given that decoding put this token here, the chance that it came from the draft.
        chances[:, rows] = (q_of_token / p.gather(1, token[:, None])[:, 0].clamp(min=1e-30)).clamp(max=1)
    stands, positions = F.pad(chances * exists, (0, chain)).cpu().numpy(), batch.label_positions.cpu().numpy()
    tokens = passes = 0.0
    for answer in np.split(np.arange(len(positions)), np.flatnonzero(np.diff(positions) > 1) + 1):
        starts = np.eye(1, len(answer) + chain)[0]  # the chance that a draft starts at each token
        for place, token_index in enumerate(answer[:-1]):
            alive, passes = starts[place], passes + starts[place]
            for step in range(chain):
                starts[place + step + 1] += alive * (1 - stands[step, token_index + step])
                alive *= stands[step, token_index + step]
            starts[place + chain + 1] += alive
        tokens += len(answer) - 1
    return torch.tensor([tokens, passes], dtype=torch.float64, device=outputs.device) * bool(batch.loss_weight)


def measure(config: Any, target: Any, draft: Any, tokenizer: PreTrainedTokenizerFast) -> None:
    """Decodes the prompts with and without the draft, and reports acceptance length and speed-up."""
    stops, prompts = stop_tokens(config.base, tokenizer), first_prompt_ids(config, tokenizer)
    seconds, counts, passes, differing = [0.0, 0.0], [0, 0], 0, 0
    drafting: list[float] = []
    torch.manual_seed(config.seed)
    with target.loaded().stock(), Progress("measuring", len(prompts), "prompts") as progress:
        for prompt in prompts:
            results = []
            for index, chain in enumerate((0, config.chain)):
                started = time.perf_counter()
                limits = stops, config.max_new_tokens, config.temperature
                results.append(decode(target, draft, prompt, chain, *limits, drafting if chain else None))
                seconds[index] += time.perf_counter() - started
                counts[index] += len(results[-1][0]) - 1  # the first comes with the prompt's own pass
            passes, differing = passes + results[1][1], differing + (results[0][0] != results[1][0])
            progress.advance(note=f"acceptance length {counts[1] / max(passes, 1):.3f}")
    report = {"prompts": len(prompts), "chain": config.chain, "temperature": config.temperature, "tokens": counts[1]}
    report["acceptance_length"] = counts[1] / max(passes, 1)
    report["drafting_ms"] = 1e3 * sum(drafting) / max(counts[1] - passes, 1)  # for each accepted token
    report["speed_up"] = None if is_recurrent(target) else seconds[0] / max(counts[0], 1) * counts[1] / seconds[1]
    report["equal_to_greedy"] = None if config.temperature else len(prompts) - differing
    text = "Acceptance length {acceptance_length:.3f} with a chain of {chain}, "
    text += "{drafting_ms:.1f} ms of drafting for each accepted token, "
    text += (
        "no speed-up, since a recurrent target checks one guess at a time here"
        if is_recurrent(target)
        else "speed-up {speed_up:.2f}x"
    )
    text += (
        ", at temperature {temperature:g}."
        if config.temperature
        else "; {equal_to_greedy} of {prompts} answers equal plain greedy decoding."
    )
    say(text.format(**report))
    if differing and not config.temperature:
        warn("rounding can break a near-tie differently when tokens are checked together. Compare with --dtype fp32.")
    if config.output_dir and ranks.is_main():
        Path(config.output_dir).mkdir(parents=True, exist_ok=True)
        write_json(Path(config.output_dir) / "measure.json", report)
