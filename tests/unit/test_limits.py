"""Input past a stated limit is refused. benchmarks/limits.py measures the time and the memory."""

import gzip
import json

import pytest

from common.data import json_files
from common.data.encode import BEYOND_LIMIT
from common.errors import UserError
from common.masking import template
from common.masking.outlines import Outlines
from tests.tiny import write_jsonl


@pytest.mark.parametrize("blank", [b" ", b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("suffix", "start"), [("txt", b"Some words"), ("jsonl", b'{"text": "a b"}\n'), ("csv", b"prompt,response\na,b\n")]
)
def test_endless_white_space(blank, suffix, start, prepare, tmp_path):
    (path := tmp_path / f"blank.{suffix}.gz").write_bytes(gzip.compress(start + blank * 2**22))
    with pytest.raises(UserError, match="blanks in a row"):
        prepare(path)


def test_the_end_of_an_endless_line_is_not_looked_for(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 100)
    rows = [{"text": "a b"}, {"text": "x" * 500}, {"text": "c d"}]
    assert len(prepare(write_jsonl(tmp_path / "long.jsonl", rows), skip_bad_rows=True).train) == 2
    with pytest.raises(UserError, match="line 4.*by far"):
        prepare(write_jsonl(tmp_path / "endless.jsonl", [*rows, {"text": "x" * 5000}]), skip_bad_rows=True)


def test_a_template_that_loops(prepare, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(template, "MAX_RENDER_SECONDS", 0.3)
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (tmp_path / "loop.jinja").write_text(loops + "{{ messages }}")
    with pytest.raises(UserError, match="runs for over"):
        prepare(pairs["data"], chat_template=str(tmp_path / "loop.jinja"))


def test_answers_far_beyond_max_length_are_counted_and_not_rendered(prepare, tmp_path, monkeypatch):
    messages = [{"role": role, "content": "a few words"} for _ in range(300) for role in ("user", "assistant")]
    render, lengths = Outlines.render, []
    monkeypatch.setattr(Outlines, "render", lambda own, chat: lengths.append(len(chat.messages)) or render(own, chat))
    data = prepare(write_jsonl(tmp_path / "long.jsonl", [{"messages": messages}]), train_on="each", max_length=200)
    assert len(data.train) + data.stats.dropped[BEYOND_LIMIT] == 300
    assert max(lengths) <= 2 * len(data.train) + 4


def test_a_number_with_too_many_digits(prepare, tmp_path):
    (tmp_path / "big.json").write_text(json.dumps([{"text": "a", "id": "N"}]).replace('"N"', "7" * 5000))
    with pytest.raises(UserError, match="too many digits"):
        prepare(tmp_path / "big.json")
