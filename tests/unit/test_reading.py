"""Nothing in a user's files, folders or rows is guessed at or ignored in silence."""

import json
import math
import resource

import openpyxl
import pytest

from common import Flags, UserError
from common.data import json_files, load_tokenizer, prepare_corpora
from common.data.sources import find_source
from tests.tiny import CHATML, make_pairs, make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer()


def trained(data):
    return [TOKENIZER.decode(row.labels[row.labels >= 0]).replace("<|im_end|>", "|") for row in data.train]


def chat(*texts, **keys):
    """The first answer gets the `keys`."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [messages[0], *(message | keys for message in messages[1:2]), *messages[2:]]


# ---- files


@pytest.mark.parametrize(
    "text",
    ["One\n\nHe read the\ntext, and left.\nShe sat, too.\nThe end.", "text, he said, is all.\nYes.\nNo, not at all."],
)
def test_prose_is_no_table(text, prepare, tmp_path):
    (tmp_path / "novel.txt").write_text(text)
    assert trained(prepare(tmp_path / "novel.txt")) == [text[1:] + "|"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("kinds.csv", "name,story,kind\nA,Long,text\nB,Longer,video\n", "['kind', 'name', 'story']"),
        ("kinds.csv", "id,first,second\n1,question,answer\n2,answer,question\n", "['first', 'id', 'second']"),
        ("rows.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("rows.jsonl", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("rows.parquet", "<!DOCTYPE html>\n<html>Not found</html>", "HTML page"),
        ("rows.parquet", "Access denied", "named as parquet, but is not"),
        ("rows.tsv", 'prompt\tresponse\na\tb\nc\t"open\nd\t5"\n', "line 3: broken quotes"),
    ],
)
def test_a_file_that_is_not_what_it_seems_is_named(name, content, words, prepare, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError) as raised:
        prepare(tmp_path / name)
    assert words in str(raised.value)


def test_a_code_page_is_never_guessed(prepare, tmp_path):
    (tmp_path / "rows.csv").write_bytes("prompt,response\nDokąd idziesz?,Idę do domu nad rzeką.\n".encode("cp1250"))
    with pytest.raises(UserError, match="line 2.*--encoding"):
        prepare(tmp_path / "rows.csv")
    assert trained(prepare(tmp_path / "rows.csv", encoding="cp1250")) == ["Idę do domu nad rzeką.|"]


def test_a_workbook(prepare, tmp_path, capsys):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Rows")
    for row in (["Sums"], [], ["Question", "Answer"], ["6 x 7", 42], ["1 / 10", 0.1], [], ["Bond", "007"]):
        sheet.append(row)
    book.save(tmp_path / "rows.xlsx")
    assert trained(prepare(tmp_path / "rows.xlsx")) == ["42|", "0.1|", "007|"]
    assert "not read: Sheet" in capsys.readouterr().out


@pytest.mark.parametrize("indent", [None, 1])
def test_rows_inside_an_object_larger_than_a_row_may_be(indent, prepare, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 500)
    rows = make_pairs(50)
    (tmp_path / "rows.json").write_text(json.dumps({"version": [1], "data": rows, "test": rows[:1]}, indent=indent))
    assert trained(prepare(tmp_path / "rows.json")) == [row["response"] + "|" for row in rows]
    assert "not used: version, test" in capsys.readouterr().out


# ---- folders


def folder_of(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / name, [{"prompt": name, "response": name}])
    return root


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("train.jsonl extra.jsonl", "test.jsonl Validation.jsonl dev-v2.0.json test_prompts.jsonl"),
        ("data/train-00000-of-00002.jsonl", "data/test_sft-00000-of-00001.jsonl"),
        ("a/b.jsonl", "test/b.jsonl a/eval/c.jsonl"),
        ("sums.jsonl contest.jsonl latest.jsonl dev-diary.jsonl", "gsm_test.jsonl"),
        ("test-match.txt the_turing_test.txt news.txt", "news_test.txt valid.txt"),
        ("train.jsonl", "train.jsonl.bak get.sh LICENSE-APACHE README_fr.md notes.md requirements.txt picture.png"),
        ("part-00000.json", "_SUCCESS"),
        ("a.md b.py", "README.md get.sh"),
        ("train.jsonl", "out/run.json out/metrics.jsonl out/final/config.json"),
    ],
)
def test_which_files_of_a_folder_are_read(read, left_out, prepare, tmp_path, capsys):
    root = folder_of(tmp_path / "data", f"{read} {left_out}".split())
    (root / ".part-00000.json.crc").write_bytes(b"crc\0\0\0\2\0")
    assert sorted(trained(prepare(root))) == sorted(f"{name}|" for name in read.split())
    output = capsys.readouterr().out
    assert all(name in output for name in f"{read} {left_out}".split())


def test_held_out_files_by_name_by_glob_and_by_flag(prepare, tmp_path):
    root = folder_of(tmp_path / "data", ["a.jsonl", "b.jsonl", "test.jsonl"])
    assert trained(prepare(root / "test.jsonl")) == trained(prepare(root / "test*")) == ["test.jsonl|"]
    assert trained(prepare(root / "*.jsonl")) == ["a.jsonl|", "b.jsonl|"]
    assert trained(prepare(root, eval_data=str(root / "b.jsonl"))) == ["a.jsonl|"]
    assert find_source(str(root), held_out=True).files == [root / "test.jsonl"]


def test_many_loose_corpora_with_few_open_files(model_of, tmp_path):
    (root := tmp_path / "books").mkdir()
    for name in ["test-match", "news", "news_test", *map(str, range(200))]:
        (root / f"{name}.txt").write_text(f"Book {name}")
    flags = Flags(model=str(model_of()), data=str(root), cache_dir=str(tmp_path), eval_fraction=0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (150, limits[1]))
    try:
        data, held_out = prepare_corpora(flags, load_tokenizer(flags), None, None, None)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(data.train) == 202 and "ook test-match|" in trained(data) and list(held_out) == ["news"]


# ---- rows

SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "old"}, {"from": "human", "value": "again"}]
MARKS = [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": "false"}, {"masked": True}, {"loss_mask": 0}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        *(({"messages": chat("q", "bad", "r", "good", **mark)}, "good|") for mark in MARKS),
        ({"messages": chat("q", [{"type": "text", "text": "bad", "train": False}], "r", "good")}, "good|"),
        ({"messages": chat([{"type": "text", "value": "q"}], [{"type": "text", "value": "a"}])}, "a|"),
        *(
            ({"input_ids": TOKENIZER.encode("abcd"), mask: [0, 0, 1, 1]}, "cd")
            for mask in ("completion_mask", "assistant_masks", "loss_mask")
        ),
        ({"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "good"}, "rejected": {}}, "good|"),
        ({"prompt": "q", "chosen": "good", "rejected": "bad"}, "good|"),
        ({"prompt": "q", "chosen": chat("q", "old", "r", "good"), "rejected": chat("q", "old", "r", "bad")}, "good|"),
        ({"prompt": chat("q"), "chosen": chat("q", "good")[1:], "rejected": []}, "good|"),
        ({"prompt": "q", "completion": "a", "label": True, "images": []}, "a|"),
        ({"text": "a review", "label": 0}, " review|"),
    ],
    ids=str,
)
def test_what_a_row_marks_is_not_trained(row, expected, prepare, tmp_path):
    assert trained(prepare(write_jsonl(tmp_path / "rows.jsonl", [row]))) == [expected]


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "False"}, {"kto_tag": False}, {"weight": 0}], ids=str)
def test_a_rejected_row_is_dropped_and_counted(mark, prepare, tmp_path):
    data = prepare(
        write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("q", "bad")} | mark, {"messages": chat("q", "a")}])
    )
    assert trained(data) == ["a|"] and data.stats.dropped.total() == 1


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": chat("q", "a"), "images": ["cat.png"]}, "has 'images', and only text"),
        ({"messages": chat([{"type": "image", "value": "cat.png"}], "a")}, "only text"),
        ({"messages": chat("q", "a", loss_weight=0.5)}, "only 0 and 1"),
        ({"messages": chat("q", "a"), "chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        (
            {"messages": [*chat("q"), {"role": "tool_call", "content": '{"name": "f"}'}]},
            "--chat_template chatml_tools writes them",
        ),
    ],
)
def test_a_row_that_cannot_be_followed_says_so(row, words, prepare, tmp_path):
    with pytest.raises(UserError, match=words):
        prepare(write_jsonl(tmp_path / "rows.jsonl", [row]))


def test_unused_keys_are_named_once_on_every_run(prepare, tmp_path, capsys):
    rows = [{"messages": chat("q", "a", mood="calm"), "id": 7}, {"prompt": "q", "chosen": "a", "rejected": "b"}] * 3
    for _ in range(2):
        prepare(write_jsonl(tmp_path / "rows.jsonl", rows), chat_template_kwargs='{"typo": 1}')
        named = "not used: column 'id', column 'rejected', message key 'mood', template argument 'typo'\n"
        assert capsys.readouterr().out.count(named) == 1


def test_nan_is_empty_and_zero_is_not(prepare, tmp_path):
    rows = [{"instruction": "i", "input": value, "system": math.nan, "output": "o"} for value in (math.nan, 0)]
    data = prepare(write_jsonl(tmp_path / "rows.jsonl", [*rows, {"instruction": "i", "output": math.nan}]))
    expected = [TOKENIZER.apply_chat_template(chat(asked, "o"))["input_ids"] for asked in ("i", "i\n\n0")]
    assert [row.input_ids.tolist() for row in data.train] == expected and data.stats.dropped == {"nothing to train": 1}


@pytest.mark.parametrize("result", ["tool_response", "ipython"])
def test_other_names_for_the_tool_roles(result, prepare, tmp_path):
    (tmp_path / "calls.jinja").write_text(
        CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | map(attribute='function.name') | join }}")
    )
    calls = [{"role": "tool_call", "content": json.dumps({"name": name})} for name in "fg"]
    row = {"messages": [*chat("q"), *calls, {"role": result, "content": "r"}, chat("q", "a")[1]]}
    data = prepare(write_jsonl(tmp_path / "rows.jsonl", [row]), chat_template=str(tmp_path / "calls.jinja"))
    assert trained(data) == ["fg|a|"]


def test_a_rows_template_arguments_win_over_the_flag(prepare, tmp_path):
    (tmp_path / "mode.jinja").write_text("{{ mode }}" + CHATML)
    rows = [{"messages": chat("q", "a")} | own for own in ({}, {"chat_template_kwargs": {"mode": "B"}}, {})]
    flags = {"chat_template": str(tmp_path / "mode.jinja"), "chat_template_kwargs": '{"mode": "A"}'}
    data = prepare(write_jsonl(tmp_path / "rows.jsonl", rows), **flags)
    assert TOKENIZER.decode([row.input_ids[0] for row in data.train]) == "ABA"


@pytest.mark.parametrize(("train_on", "expected"), [("all", ["a|b|"]), ("last", ["b|"]), ("each", ["a|", "b|"])])
def test_train_on(train_on, expected, prepare, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("q", "a", "r", "b")}])
    assert trained(prepare(path, train_on=train_on)) == expected


def test_control_tokens_can_be_kept(prepare, tmp_path, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "<s>q", "response": "<s>a"}])
    for keep in (False, True):
        (row,) = prepare(path, keep_control_tokens=keep).train
        assert row.input_ids.tolist().count(TOKENIZER.bos_token_id) == 2 * keep
        assert ("--keep_control_tokens" in capsys.readouterr().out) != keep
