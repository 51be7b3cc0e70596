"""Scores of answers, and their intervals."""

import random

import pytest

from common.errors import UserError
from common.masking.chat import Chat, Message
from common.masking.template import PROBE_TOOLS, Template
from common.masking.turns import render_with_spans
from fast_lm.inference.scores import last_number, score_interval, student_interval
from fast_lm.inference.tool_calls import call_reader, written_call
from tests.tiny import make_tokenizer
from tests.unit.test_masks import NAMES, tokenizer_for


def test_calls_are_read_in_each_templates_own_format(subtests):
    def written(name, **arguments):
        answer = Message("assistant", tool_calls=[{"name": name, "arguments": arguments, "id": None}])
        rendered = render_with_spans(template, Chat([Message("user", "Go."), answer], PROBE_TOOLS))
        return "".join(rendered.text[start:end] for start, end in rendered.trained)

    templates = {name: Template(tokenizer_for(name)) for name in NAMES}
    templates = {name: template for name, template in templates.items() if "7310002" in written_call(template)}
    assert len(templates) >= 20
    for name, template in templates.items():
        with subtests.test(name):
            read = call_reader(template)
            (call,) = read(written("book", city="New York", nights=2))
            assert call[0] == "book" and call[1].keys() == {"city", "nights"} and call[1]["nights"] == 2
            assert read(written("book", nights=2, city="New York")) == [call]
            assert read(written("book", city="New Yor", nights=2)) != [call] and not read("No call here.")
    with pytest.raises(UserError, match="chatml_tools"):
        call_reader(Template(make_tokenizer()))


@pytest.mark.parametrize(
    ("text", "number"), [("3 + 4 = 7.", "7"), ("It costs $1,250.", "1250"), ("#### -3", "-3"), ("none", None)]
)
def test_the_last_number(text, number):
    assert last_number(text) == number


def test_the_intervals_are_the_textbooks_and_cover_the_truth_when_turns_go_together():
    apart = list(map(str, range(10)))
    assert score_interval([1.0] * 8 + [0.0] * 2, apart) == pytest.approx([0.490, 0.943], abs=1e-3)
    assert student_interval(list(range(10)), apart) == pytest.approx([2.334, 6.666], abs=2e-3)
    generator, covered = random.Random(0), 0
    for _ in range(400):
        chats = [float(generator.random() < 0.3) for _ in range(30)]
        low, high = score_interval(chats * 4, [str(number) for number in range(30)] * 4)
        covered += low <= 0.3 <= high
    assert 0.9 < covered / 400 < 0.98
