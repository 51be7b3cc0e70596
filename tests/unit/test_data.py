"""Files, rows and the token cache."""

import bz2
import gzip
import json
import lzma
import os

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data import file_formats
from common.data.columns import Layout
from common.data.sources import find_source
from common.data.tokenizer import load_tokenizer
from common.errors import BadRow, UserError
from common.flags import Flags
from tests.tiny import CHATML, make_pairs, make_tokenizer, write_jsonl

PAIRS = [("007", "NA"), ('Say "café", twice;', "café,\ncafé"), ("null", "1.50")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,response\n007,NA\n"Say ""café"", twice;","café,\ncafé"\nnull,1.50\n'
SEMICOLONS = 'prompt;response\n007;NA\n"Say ""café"", twice;";"café,\ncafé"\nnull;1.50\n'
TEXTS = {
    "rows.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "lines-named.json": JSONL,
    "lines-named.csv": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array-named.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "rows.csv": CSV,
    "table-named.txt": CSV,
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "My export, 2026\n\n" + CSV.replace("prompt,response", " Prompt ,RESPONSE,") + ",,\n\n",
    "rows.tsv": 'prompt\tresponse\n007\tNA\nSay "café", twice;\t"café,\ncafé"\nnull\t1.50\n',
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: b"".join(pa.compress(part.encode(), "zstd", asbytes=True) for part in (text[:9], text[9:])),
}


def read_pairs(name):
    chats = [Layout().recognise(record.value) for record in find_source(str(name)).records(Layout())]
    return [tuple(message.content for message in chat.messages) for chat in chats]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them(name, saved_as, tmp_path):
    (tmp_path / name).write_bytes(SAVED_AS[saved_as](TEXTS[name]))
    assert read_pairs(tmp_path / name) == PAIRS


def test_parquet_folders_globs_and_datasets(tmp_path):
    (tmp_path / "parts").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS[:2]), tmp_path / "parts" / "a.data")
    write_jsonl(tmp_path / "parts" / "b.data", ROWS[2:])
    (tmp_path / "parts" / "README.md").write_text("Not data.")
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name in ("parts", "parts/*.data", "saved", "saved/train"):
        assert read_pairs(tmp_path / name) == PAIRS
        assert find_source(str(tmp_path / name)).fingerprint()
    assert len(find_source(str(tmp_path / "saved"), held_out=True).dataset) == 1


def sharegpt(*speakers):
    return {"conversations": [{"from": speaker, "value": speaker[0]} for speaker in speakers]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": "a"}, "user:q assistant:a"),
        ({"Question": "q", "Answer ": 42}, "user:q assistant:42"),
        ({"instruction": "q", "input": "x", "output": "a", "text": "rendered"}, "user:q\n\nx assistant:a"),
        ({"instruction": "q", "input": "", "output": "a", "system": "s"}, "system:s user:q assistant:a"),
        ([{"system": "s"}, {"user": "q"}, {"assistant": "a"}], "system:s user:q assistant:a"),
        (sharegpt("human", "human", "gpt"), "user:h user:h assistant:g"),
        (sharegpt("gpt", "human", "gpt"), "assistant:g user:h assistant:g"),
        (sharegpt("system", "human", "gpt", "human", "gpt"), "system:s user:h assistant:g user:h assistant:g"),
        (sharegpt("human", "gpt") | {"system": "top"}, "system:top user:h assistant:g"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "q"}]},
                    {"role": "assistant", "content": "a"},
                ]
            },
            "user:q assistant:a",
        ),
    ],
    ids=str,
)
def test_rows_are_recognised(row, expected, prepare, tmp_path):
    (encoded,) = prepare(write_jsonl(tmp_path / "row.jsonl", [row])).train
    turns = [f"<|im_start|>{turn.replace(':', chr(10))}<|im_end|>\n" for turn in expected.split(" ")]
    assert make_tokenizer().decode(encoded.input_ids) == "".join(turns)


def test_ready_tokens_keep_their_labels_and_lose_their_padding(prepare, tmp_path):
    row = {"input_ids": [5, 6, 7, 1, 1], "labels": [-100, -100, 9, 1, 1], "attention_mask": [1, 1, 1, 1, 0]}
    (encoded,) = prepare(write_jsonl(tmp_path / "row.jsonl", [row])).train
    assert (encoded.input_ids.tolist(), encoded.labels.tolist()) == ([5, 6, 7, 1], [-100, -100, 9, 1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_mixed_json_types_stay_as_they_are(encoding, tmp_path):
    arguments = [{"t": "x"}, {"t": 1}, {"u": 1}]
    rows = [
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": entry}}]}]}
        for entry in arguments
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding=encoding)
    records = file_formats.read_file(tmp_path / "rows.jsonl", Layout())
    assert [Layout().recognise(record.value).messages[0].tool_calls[0]["arguments"] for record in records] == arguments


@pytest.mark.parametrize("split_text", [False, True])
def test_a_long_text_loses_nothing(split_text, prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(file_formats, "TEXT_PIECE_CHARACTERS", 50)
    paragraphs = ["[Anna:] " + "word, " * (3 + number * 7) + "\n  end" for number in range(6)]
    (tmp_path / "book.txt").write_bytes("\n\n".join(paragraphs).replace("\n", "\r\n").encode())
    rows = list(prepare(tmp_path / "book.txt", max_length=32, split_text=split_text).train)
    documents = paragraphs if split_text else ["\n\n".join(paragraphs)]
    assert make_tokenizer().decode([label for row in rows for label in row.labels[1:]]) == "".join(
        f"{text[1:]}<|im_end|>" for text in documents
    )
    assert max(map(len, rows)) == 32


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "response": ', "invalid JSON"),
        (b'{"prompt": "a", "response": null}', "must be text"),
        (b'{"prompt": "a"}', "the columns are ['prompt']"),
        (b'{"prompt": "a", "response": "b", "response": "c"}', "appears twice"),
        (b'{"prompt": "a", "response": "\xff"}', "not valid text"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "role 'narrator'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
        (b'{"input_ids": [1, 99999]}', "outside the model's vocabulary"),
        (b"[" * 100 + b"]" * 100, "limit of 64 levels"),
        (b"[" * 100_000, "limit of 64 levels"),
        (b"large", "limit of 16,777,216 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_or_counted(line, cause, prepare, tmp_path):
    line = b'{"text": "' + b"a" * 2**24 + b'"}' if line == b"large" else line
    (tmp_path / "rows.jsonl").write_bytes(JSONL.encode() + b"\n" + line + b"\n" + JSONL.encode())
    with pytest.raises(UserError, match="rows.jsonl, line 5: .*--skip_bad_rows") as raised:
        prepare(tmp_path / "rows.jsonl")
    assert cause in str(raised.value)
    data = prepare(tmp_path / "rows.jsonl", skip_bad_rows=True)
    assert len(data.train) == 6 and data.stats.dropped == {"bad row": 1}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("empty.jsonl", "\n", "no rows"),
        ("header.csv", "prompt,response\n", "no rows"),
        ("columns.csv", "frage,antwort\na,b\n", "['antwort', 'frage']. Name the columns with --prompt_field"),
        ("mbpp.jsonl", '{"text": "task", "code": "pass"}', "--prompt_field"),
        ("both.jsonl", '{"prompt": "a", "response": "b", "completion": "c"}', "can be read as"),
        ("commas.csv", "prompt,response\na,b\nc,d,e\n", "line 3: 3 cells under 2 columns"),
        ("quotes.csv", 'prompt,response\na,"b\nc,d\n', "line 2: broken quotes"),
        ("cut.json", json.dumps(ROWS, indent=1)[:-1], "ends early"),
        ("broken.json", json.dumps(ROWS, indent=1).replace('"NA"', "NA"), "line 4: invalid JSON"),
    ],
)
def test_unusable_files_say_why(name, content, words, prepare, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError) as raised:
        prepare(tmp_path / name)
    assert words in str(raised.value) and name in str(raised.value)


def test_cut_rows_and_rows_with_nothing_to_train_are_counted(prepare, tmp_path):
    rows = [
        {"prompt": "a" * 40, "response": "b"},
        {"prompt": "a", "response": "b" * 40},
        {"prompt": "a", "response": ""},
    ]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    data = prepare(path, max_length=32, eval_data=str(path))
    assert data.stats.dropped == {"nothing to train within --max_length": 1, "nothing to train": 1}
    assert data.stats.notes["row cut by --max_length"] == 1 and [len(row) for row in [*data.train, *data.held_out]] == [
        32,
        32,
    ]


def test_sampling_and_holding_out_split_the_rows(prepare, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", make_pairs(200))
    for flags, sizes in (({}, (190, 10)), ({"max_samples": 40}, (38, 2))):
        data = prepare(path, eval_fraction=0.05, **flags)
        train, held_out = ({row.origin for row in rows} for rows in (data.train, data.held_out))
        assert (len(train), len(held_out)) == sizes and not train & held_out
        assert data.sizes.tokens == sum(map(len, data.train))
    assert held_out != {row.origin for row in prepare(path, eval_fraction=0.05, max_samples=40, seed=1).held_out}


def test_the_cache_is_keyed_on_all_that_shapes_it(prepare, tmp_path, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", make_pairs(3))
    (tmp_path / "other.jinja").write_text("Hello " + CHATML)
    changes = [
        {},
        {"max_length": 40},
        {"system_prompt": "s"},
        {"chat_template": str(tmp_path / "other.jinja")},
        {"text_field": "prompt"},
    ]
    assert len({prepare(path, **flags).fingerprint for flags in changes}) == len(changes)
    capsys.readouterr()
    before, stat = prepare(path, seed=7), path.stat()
    assert "Reusing" in capsys.readouterr().out
    path.write_text(path.read_text().replace("one", "two"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare(path).fingerprint != before.fingerprint


PUBLIC = [
    "gsm8k_train.jsonl", "gsm8k_test.jsonl", "mbpp.jsonl", "sharegpt_glaive_toolcall_en.json",
    "sharegpt_fastchat_identity.json", "openai_toy_chat_fine_tuning.jsonl", "en_shakespeare.txt",
    "en_pride_and_prejudice.txt", "fr_madame_bovary.txt",
]  # fmt: skip


@pytest.mark.parametrize("name", PUBLIC)
def test_public_data_with_a_real_tokenizer(name, shared, prepare):
    path, model = shared / "data" / name, "HuggingFaceTB/SmolLM2-135M-Instruct"
    fields = {"prompt_field": "text", "response_field": "code"} if name == "mbpp.jsonl" else {}
    data = prepare(path, model=model, max_length=512 if name.endswith(".txt") else 10**5, **fields)
    tokenizer, content = load_tokenizer(Flags(model=model)), path.read_text(encoding="utf-8-sig")
    if name.endswith(".txt"):
        rows = list(data.train)
        ids = [rows[0].input_ids[0], *(label for row in rows for label in row.labels[1:])]
        assert tokenizer.decode(ids).strip() == content.strip() + tokenizer.eos_token
        return
    records = json.loads(content) if name.endswith(".json") else [json.loads(line) for line in content.splitlines()]
    assert len(data.train) + data.stats.dropped.total() == len(records)
    texts, missing = {row.origin: tokenizer.decode(row.input_ids) for row in data.train}, 0
    for record, source in zip(records, file_formats.read_file(path, Layout()), strict=True):
        messages = (
            record.get("messages")
            or record.get("conversations")
            or [{"content": record[key]} for key in ("question", "answer", "text", "code") if key in record]
        )
        if source.origin in texts:
            missing += sum(
                message.get("content", message.get("value")) not in texts[source.origin] for message in messages
            )
    assert missing <= data.stats.notes["tool call dropped by the template"] and (missing > 0) == ("glaive" in name)


def test_a_row_that_is_no_object_is_bad():
    with pytest.raises(BadRow, match="must be an object"):
        Layout().recognise(7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("lead", range(4))
def test_a_large_file_is_decoded_wherever_its_head_ends(encoding, lead, tmp_path):
    text = " " * lead + "a hello there x😀 Привет 😀😀\n" * 40_000
    (tmp_path / "book.txt").write_bytes(text.encode(encoding))
    assert "".join(record.value for record in file_formats.read_file(tmp_path / "book.txt", Layout())) == text.rstrip()


def test_another_code_page_is_refused(prepare, tmp_path):
    (tmp_path / "book.txt").write_bytes("Привет, как дела? Это длинный текст.\n".encode("cp1251") * 20)
    with pytest.raises(UserError, match="--encoding"):
        prepare(tmp_path / "book.txt")
    assert "Привет" in make_tokenizer().decode(
        next(iter(prepare(tmp_path / "book.txt", encoding="cp1251").train)).input_ids
    )


def test_a_revision_of_a_local_file_is_refused(prepare, pairs):
    with pytest.raises(UserError, match="--data_revision is for data sets on the hub"):
        prepare(pairs["data"], data_revision="v2")
