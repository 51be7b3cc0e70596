"""Answers the prompts of held-out rows, and compares with the rows' own answers."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import Progress
from common.data.batches import Limits
from common.data.rows import IGNORE, Row
from fast_lm.inference.generate import generate

CONTINUED_TOKENS = 32  # of plain text
SCORED_TOKENS = 256  # the default limit where an answer may be worded otherwise than expected


@dataclass
class Question:
    """A row up to its last answer, and that answer. Of plain text, its first half and what follows."""

    origin: str
    prompt: list[int]
    expected: list[int]
    is_complete: bool  # else the answer is cut, and only as many tokens are compared
    max_new_tokens: int | None = None

    @staticmethod
    def of(group: Row, stops: list[int], max_new_tokens: int | None = None) -> "Question":
        row = group.members()[0]
        trained, ids = np.flatnonzero(row.labels != IGNORE), row.input_ids.tolist()
        start, end = int(np.flatnonzero(row.labels[: trained[-1]] == IGNORE)[-1]) + 1, int(trained[-1]) + 1
        if start == 1:
            start = max(1, end // 2)
            end = min(end, start + CONTINUED_TOKENS)
        is_complete = ids[end - 1] in stops
        return Question(row.origin, ids[:start], ids[start : end - is_complete], is_complete, max_new_tokens)

    @property
    def limit(self) -> int:
        """The tokens to generate: enough to see a right answer end, and much of a wrong one."""
        if self.max_new_tokens:
            return self.max_new_tokens if self.is_complete else min(self.max_new_tokens, len(self.expected))
        return 2 * len(self.expected) + 16 if self.is_complete else len(self.expected)

    def judge(self, answer: str, is_cut: bool, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
        """Returns the sample. An exact match is the same text, apart from the spaces around it."""
        expected = tokenizer.decode(self.expected)
        sample = {
            "origin": self.origin,
            "prompt": tokenizer.decode(self.prompt),
            "expected": expected,
            "answer": answer,
        }
        is_cut &= self.is_complete
        return sample | {"cut": is_cut, "exact_match": answer.strip() == expected.strip() and not is_cut}


@torch.no_grad()
def answer_rows(
    engine: nn.Module,
    rows: Iterable[Row],
    tokenizer: PreTrainedTokenizerFast,
    stops: list[int],
    limits: Limits,
    max_new_tokens: int | None = None,
) -> list[dict[str, Any]]:
    """Returns a sample for each row, by greedy decoding. Call it on every rank."""
    questions, samples = [Question.of(row, stops, max_new_tokens) for row in rows], {}
    longest = max(len(question.prompt) + question.limit for question in questions)
    size = max(1, min(limits.rows, (limits.tokens or longest * limits.rows) // longest)) * ranks.world_size()
    order = sorted(range(len(questions)), key=lambda index: (questions[index].limit, len(questions[index].prompt)))
    engine.eval()
    with Progress("answering", len(questions), "prompts") as progress:
        for chosen in (order[start : start + size] for start in range(0, len(order), size)):
            own = (chosen + chosen[:1] * (-len(chosen) % ranks.world_size()))[ranks.rank() :: ranks.world_size()]
            prompts, limit = [questions[index].prompt for index in own], questions[chosen[-1]].limit
            work = functools.partial(generate, prompts=prompts, stops=stops, max_new_tokens=limit, together=True)
            for index, tokens in zip(own, engine(work), strict=True):
                tokens = list(tokens)[: questions[index].limit]
                is_cut = tokens[-1] not in stops
                samples[index] = questions[index].judge(
                    tokenizer.decode(tokens[: len(tokens) - (not is_cut)]), is_cut, tokenizer
                )
            progress.advance(len(chosen))
    engine.train()
    getattr(engine, "reshard", lambda: None)()  # as in `held_out_metrics`
    for others in reversed(ranks.all_gather(samples)):
        samples = samples | others
    return [samples[index] for index in range(len(questions))]


def exact_match(samples: list[dict[str, Any]]) -> float:
    return sum(sample["exact_match"] for sample in samples) / len(samples)
