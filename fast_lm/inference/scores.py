"""Scores answers, and says how sure a mean of scores is."""

import json
import math
import re
import runpy
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from common.console import quiet
from common.data.prepare import encoding_of, source_of
from common.errors import ScoreError, UserError
from common.flags import Flags
from common.masking.template import Template
from fast_lm.inference.tool_calls import call_reader

Sample = dict[str, Any]  # as `Asker.judge` gives it
Z = 1.96  # for 95%
NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")  # as lm-evaluation-harness finds GSM8K's


def last_number(text: str) -> str | None:
    numbers = NUMBER.findall(text)
    return re.sub("[,$]", "", numbers[-1]).removesuffix(".") if numbers else None


def _same_number(sample: Sample) -> bool:
    expected = last_number(sample["expected"])
    if expected is None:
        raise ScoreError(f"{sample['origin']}: its answer has no number to compare. Choose another score.")
    return last_number(sample["answer"]) == expected


def _same_calls(tokenizer: PreTrainedTokenizerFast) -> Callable[[Sample], bool]:
    read = call_reader(Template(tokenizer))

    def score(sample: Sample) -> bool:
        found, expected = (
            [json.dumps(_as_floats(call), sort_keys=True) for call in read(sample[key])]
            for key in ("answer", "expected")
        )
        sample["expected_calls"] = len(expected)
        return Counter(found) == Counter(expected)

    return score


def _as_floats(value: Any) -> Any:
    """Makes 5 and 5.0 the same."""
    return json.loads(json.dumps(value), parse_int=float)


def _own_function(name: str) -> Callable[[Sample], Any]:
    path, _, attribute = name.rpartition(":")
    if not Path(path).is_file():
        raise UserError(f"The score {name} is unknown. Give exact, number, tool_call, none, or FILE.py:function.")
    function = runpy.run_path(path).get(attribute)
    if not callable(function):
        raise UserError(f"{path} has no function {attribute}. Define it as {attribute}(answer, expected, row).")

    def score(sample: Sample) -> Any:
        try:
            return function(sample["answer"], sample["expected"], sample.pop("row"))
        except Exception:  # it is the user's own code
            cause = traceback.format_exc(limit=-1).split("\n", 1)[1].rstrip()
            raise ScoreError(f"{sample['origin']}: {name} fails on this row:\n{cause}") from None

    return score


class Scorer:
    """Gives each sample a `score`. `data` names the files of the raw rows, each with whether it is held out."""

    def __init__(
        self, name: str, flags: Flags, tokenizer: PreTrainedTokenizerFast, data: Sequence[tuple[str, bool]]
    ) -> None:
        self.name, self.flags, self.data = name, flags, data
        self.rows: dict[str, Any] = {}  # by origin
        self.needs_rows = name not in ("exact", "number", "tool_call")
        self.function: Callable[[Sample], Any]
        if self.needs_rows:
            self.function = _own_function(name)
        elif name == "tool_call":
            self.function = _same_calls(tokenizer)
        else:
            self.function = _same_number if name == "number" else lambda sample: sample["exact_match"]

    def __call__(self, samples: list[Sample]) -> float:
        """Returns their mean."""
        if self.needs_rows:
            self.read_rows({sample["origin"] for sample in samples} - self.rows.keys())
        for sample in samples:
            sample |= {"row": self.rows[sample["origin"]]} if self.needs_rows else {}
            score = self.function(sample)
            if not (hasattr(score, "__float__") and math.isfinite(score)):
                raise ScoreError(f"{sample['origin']}: {self.name} returns {score!r:.40}. It must return a number.")
            sample["score"] = 0.0 if sample.get("unfinished_thought") else float(score)
        return sum(sample["score"] for sample in samples) / len(samples)

    def read_rows(self, origins: set[str]) -> None:
        """Keeps these raw rows, which takes one pass over the data."""
        if not origins:
            return
        for name, held_out in self.data:
            with quiet():
                records = source_of(name, self.flags, held_out).records(encoding_of(self.flags).layout)
                self.rows |= {record.origin: record.value for record in records if record.origin in origins}
        if missing := origins - self.rows.keys():
            raise ScoreError(f"{self.name} needs the raw row of {min(missing)}. Give the data under that very name.")


def _variance_of_mean(values: list[float], origins: list[str]) -> float:
    """The turns of one chat are not independent, so they count together."""
    mean = sum(values) / len(values)
    by_chat: dict[str, float] = defaultdict(float)
    for value, origin in zip(values, origins, strict=True):
        by_chat[origin] += value - mean
    return sum(total**2 for total in by_chat.values()) / len(values) ** 2


def student_interval(values: list[float], origins: list[str]) -> list[float] | None:
    """Returns the 95% interval of the mean. A single chat has none."""
    mean, degrees = sum(values) / len(values), len(set(origins)) - 1
    if not degrees:
        return None
    quantile = {1: 12.71, 2: 4.30, 3: 3.18}.get(degrees) or Z + 2.37 / degrees + 2.82 / degrees**2 + 2.56 / degrees**3
    half = quantile * math.sqrt(_variance_of_mean(values, origins) * (degrees + 1) / degrees)
    return [mean - half, mean + half]


def score_interval(values: list[float], origins: list[str]) -> list[float] | None:
    """As `student_interval`; but of zeros and ones it is Wilson's, which also holds near 0 and 1."""
    if not set(values) <= {0, 1}:
        return student_interval(values, origins)
    mean, variance = sum(values) / len(values), _variance_of_mean(values, origins)
    size = min(len(values), mean * (1 - mean) / variance) if variance else len(set(origins))
    middle, scale = mean + Z**2 / (2 * size), 1 + Z**2 / size
    half = Z * math.sqrt(mean * (1 - mean) / size + Z**2 / (4 * size**2))
    return [max(0, (middle - half) / scale), min(1, (middle + half) / scale)]
