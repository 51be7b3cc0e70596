"""Samples and scores a model's own answers inside a step, for a loss that learns from them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from common import ranks
from common.data.encode import UNANSWERED
from common.data.rows import Row
from common.data.tokenizer import stop_tokens
from common.errors import UserError
from common.files import digest
from common.run.training import TrainingRun
from fast_lm.inference.samples import Asker, answer_questions
from fast_lm.inference.scores import Sample, Scorer


@dataclass(frozen=True)
class SampledAnswer:
    """What the model has written behind a row's prompt."""

    source: Row
    prompt: list[int]
    tokens: list[int]  # with the stop token, unless the limit has cut them
    sample: Sample  # its line for samples.jsonl, with the text as `answer`

    @property
    def score(self) -> float:
        return float(self.sample["score"])

    def as_row(self, **columns: float) -> Row:
        """Returns a row that trains this answer. These numbers reach `batch.columns`, beside those of its source."""
        return Row.answered(self.prompt, self.tokens, self.source.origin, **(self.source.columns or {}) | columns)


class AnswerSampler:
    """Answers the rows of `prepare_data(new_tokens=N)`. `score` is as for `eval --score`, and runs on rank 0. Each rank
    writes at most `batch_size` answers at a time. Make it and call it on every rank."""

    def __init__(self, run: TrainingRun, score: str | None = None, batch_size: int = 64) -> None:
        if not run.data.new_tokens:
            raise UserError("AnswerSampler needs prompts. Give prepare_data the longest answer as new_tokens.")
        self.run, self.batch_size = run, batch_size
        stops = stop_tokens(run.config.base, run.tokenizer)
        self.asker = Asker(run.tokenizer, stops, run.config, score, run.data.new_tokens)
        self.scorer: Scorer | None = None
        if score:
            ranks.on_main(lambda: self._open_scorer(score))

    def _open_scorer(self, name: str) -> None:
        config, data = self.run.config, self.run.data
        sources = [(source, False) for source in config.train_sources]
        sources += [(source, True) for source in config.eval_sources]
        self.scorer = Scorer(name, config, self.run.tokenizer, sources)
        if self.scorer.needs_rows:  # now, since each step would else read all the data
            self.scorer.read_rows({row.origin for rows in (data.train, data.held_out) for row in rows})
        elif count := data.stats.notes.get(UNANSWERED):
            raise UserError(
                f"The score {name} compares with a row's own answer, and {count:,} rows have none (first: "
                f"{data.stats.examples[UNANSWERED]}). Add the answers, or score with FILE.py:function."
            )

    def sample(
        self, engine: nn.Module, rows: Iterable[Row], count: int = 1, temperature: float = 1.0
    ) -> list[list[SampledAnswer]]:
        """Returns `count` answers for each row, the same on every rank. The draws depend only on the seed, the step,
        and the row with its place among these rows."""
        run, asker = self.run, self.asker
        sources, questions = [], []
        for row in rows:
            sources += [row] * count
            questions += [asker.question(row)._replace(has_stop=True, limit=run.data.new_tokens)] * count
        if not sources:
            return []
        seeds = [int(digest([run.config.seed, run.step, place, x.prompt]), 16) for place, x in enumerate(questions)]
        limits = replace(run.sampler.limits, rows=self.batch_size)
        written = answer_questions(engine, questions, asker.stops, limits, temperature, seeds)

        def judge() -> list[dict[str, Any]]:
            samples = list(map(asker.judge_tokens, questions, written))
            if self.scorer:
                self.scorer(samples)
                for start in range(0, len(samples), count):
                    _rank_unfinished_last(samples[start : start + count])
            return samples

        prompts = [question.prompt for question in questions]
        answers = list(map(SampledAnswer, sources, prompts, written, ranks.on_main(judge)))
        return [answers[start : start + count] for start in range(0, len(answers), count)]


def _rank_unfinished_last(group: list[Sample]) -> None:
    """Gives a thought that never ended the group's lowest score. Its 0 would else win among negative rewards."""
    lowest = min(sample["score"] for sample in group)
    for sample in group:
        if sample.get("unfinished_thought"):
            sample["score"] = lowest
