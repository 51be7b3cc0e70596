"""lm-evaluation-harness reads numbers as we do."""

import json

import pytest

from fast_lm.inference.scores import last_number

pytestmark = pytest.mark.engines
HARNESS = """
import json, pathlib, sys, yaml, lm_eval
from lm_eval.api.metrics import exact_match_hf_evaluate as match
from lm_eval.filters.extraction import RegexFilter

task = yaml.safe_load((pathlib.Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
(flexible,) = [own["filter"][0] for own in task["filter_list"] if own["name"] == "flexible-extract"]
extract = RegexFilter(flexible["regex_pattern"], flexible["group_select"])
rules = {key: task["metric_list"][0][key] for key in ("regexes_to_ignore", "ignore_case", "ignore_punctuation")}
pairs = json.loads(pathlib.Path(sys.argv[1]).read_text())
found = extract.apply([[answer] for answer, _ in pairs], [{}] * len(pairs))
print(json.dumps([bool(match(own, [pair[1]], **rules)["exact_match"]) for own, pair in zip(found, pairs)]))
"""


def test_the_number_score_is_the_harnesss_flexible_extraction(python, shared, tmp_path):
    solutions = [json.loads(line)["answer"] for line in (shared / "data" / "gsm8k_test.jsonl").read_text().splitlines()]
    pairs = []
    for solution in solutions:
        steps, _, number = solution.rpartition("#### ")
        answers = [
            solution,
            steps,
            steps[: len(steps) // 2],
            f"It is ${number}.",
            f"{number}.00",
            f"{number}, or so...",
        ]
        pairs += [(answer, solution) for answer in answers]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    theirs = json.loads(python("-c", HARNESS, tmp_path / "pairs.json").splitlines()[-1])
    assert [last_number(answer) == last_number(expected) for answer, expected in pairs] == theirs
    assert 0.2 < sum(theirs) / len(theirs) < 0.8
