"""Answers the prompts of held-out rows, and compares with the rows' own answers."""

import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import Progress
from common.data.batches import Limits
from common.data.encode import STAND_IN
from common.data.rows import IGNORE, Row
from common.flags import Flags
from common.masking.chat import Chat
from common.masking.template import Template
from fast_lm.inference.generate import generate

CONTINUED_TOKENS = 32  # of plain text
SCORED_TOKENS = 256  # the least default limit where an answer may be worded otherwise than expected


def is_cut(group: Row, stops: list[int], max_length: int | None) -> bool:
    """Whether --max_length has ended a row inside its answer."""
    row = group.members()[0]
    return row.has_prompt and len(row) == max_length and row.labels[-1] != IGNORE and row.input_ids[-1] not in stops


class Question(NamedTuple):
    """A row up to its last answer, and that answer. Of plain text, its first half and what follows."""

    origin: str
    prompt: list[int]
    expected: list[int]
    has_stop: bool  # else only as many tokens are compared as are expected
    limit: int  # of the tokens to generate
    is_chat: bool


class Asker:
    """Turns rows into questions for a `score`, and what a model has written into samples."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        stops: list[int],
        flags: Flags,
        score: str | None,
        max_new_tokens: int | None = None,
    ) -> None:
        self.tokenizer, self.stops, self.max_new_tokens = tokenizer, stops, max_new_tokens
        self.least_tokens = 0 if score in (None, "none", "exact") else SCORED_TOKENS
        self.options = json.loads(flags.chat_template_kwargs or "{}")

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.options)

    def question(self, group: Row) -> Question:
        row = group.members()[0]
        trained, ids = np.flatnonzero(row.labels != IGNORE), row.input_ids.tolist()
        start, end = int(np.flatnonzero(row.labels[: trained[-1]] == IGNORE)[-1]) + 1, int(trained[-1]) + 1
        if start == 1:
            start = max(1, end // 2)
            end = min(end, start + CONTINUED_TOKENS)
        if ids[end - 1] not in self.stops:
            limit = min(end - start, self.max_new_tokens or end)
            return Question(row.origin, ids[:start], ids[start:end], False, limit, row.has_prompt)
        expected = ids[start : end - 1]
        usual = max(2 * len(expected) + 16, self.least_tokens)  # enough for a right answer, and much of a wrong one
        return Question(row.origin, ids[:start], expected, True, self.max_new_tokens or usual, row.has_prompt)

    def without_reasoning(self, prompt: str, text: str, is_cut: bool) -> str | None:
        """Returns the answer behind any thought; None if a thought never ends."""
        if "</think>" in text:
            return text.rpartition("</think>")[2].lstrip("\n")
        if text.lstrip().startswith("<think>") or prompt.rstrip().endswith("<think>"):
            return None
        if "</think>" in self.template.source or not self.template.keeps_reasoning:
            return text
        message = self.template.read_answer(Chat([], None, self.options), text)  # in the template's own markers
        if message.content or not message.reasoning:
            return message.content
        return None if is_cut else text  # it may have ended in a tool call

    def judge(self, question: Question, text: str, is_cut: bool) -> dict[str, Any]:
        """Returns the sample. An exact match is the same text, apart from the spaces around it."""
        prompt, expected = self.tokenizer.decode(question.prompt), self.tokenizer.decode(question.expected)
        is_cut &= question.has_stop
        answer: str | None = text
        if question.is_chat:
            expected = self.without_reasoning(prompt, expected, False) or expected
            answer = self.without_reasoning(prompt, text, is_cut)
        if expected.strip() == STAND_IN:
            expected = ""
        sample: dict[str, Any] = {"origin": question.origin, "prompt": prompt, "expected": expected}
        sample |= {"answer": answer or "", "cut": is_cut}
        if answer != text:
            sample |= {"with_reasoning": text, "unfinished_thought": answer is None}
        return sample | {"exact_match": answer is not None and answer.strip() == expected.strip() and not is_cut}

    def judge_tokens(self, question: Question, tokens: list[int]) -> dict[str, Any]:
        has_stopped = tokens[-1] in self.stops
        return self.judge(question, self.tokenizer.decode(tokens[:-1] if has_stopped else tokens), not has_stopped)


@torch.no_grad()
def answer_questions(
    engine: nn.Module,
    questions: list[Question],
    stops: list[int],
    limits: Limits,
    temperature: float = 0.0,
    seeds: list[int] | None = None,
) -> list[list[int]]:
    """Returns the tokens of each question's answer. The ranks share the work, and each gets all the answers."""
    longest = max(len(question.prompt) + question.limit for question in questions)
    size = max(1, min(limits.rows, (limits.tokens or longest * limits.rows) // longest)) * ranks.world_size()
    order = sorted(range(len(questions)), key=lambda index: (questions[index].limit, len(questions[index].prompt)))
    answers = {}
    engine.eval()
    with Progress("answering", len(questions), "prompts") as progress:
        for chosen in (order[start : start + size] for start in range(0, len(order), size)):
            own = (chosen + chosen[:1] * (-len(chosen) % ranks.world_size()))[ranks.rank() :: ranks.world_size()]
            work = functools.partial(
                generate,
                prompts=[questions[index].prompt for index in own],
                stops=stops,
                max_new_tokens=questions[chosen[-1]].limit,
                temperature=temperature,
                together=True,
                seeds=seeds and [seeds[index] for index in own],
            )
            for index, tokens in zip(own, engine(work), strict=True):
                answers[index] = list(tokens)[: questions[index].limit]
            progress.advance(len(chosen))
    engine.train()
    getattr(engine, "reshard", lambda: None)()  # as in `held_out_metrics`
    for others in reversed(ranks.all_gather(answers)):
        answers = answers | others
    return [answers[index] for index in range(len(questions))]


def answer_rows(engine: nn.Module, rows: Iterable[Row], asker: Asker, limits: Limits) -> list[dict[str, Any]]:
    """Returns a sample for each row, by greedy decoding. Call it on every rank."""
    questions = list(map(asker.question, rows))
    return list(map(asker.judge_tokens, questions, answer_questions(engine, questions, asker.stops, limits)))


def exact_match(samples: list[dict[str, Any]]) -> float:
    return sum(sample["exact_match"] for sample in samples) / len(samples)
