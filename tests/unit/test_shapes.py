"""Other tools' shapes of rows, and two properties of the whole way from a file to its tokens."""

import csv
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data import load_tokenizer, prepare_data
from common.errors import UserError
from common.flags import Flags
from tests.tiny import CHATML, make_tokenizer, tuning_flags, write_jsonl

TOOLS_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}({% for name in t.function.parameters.properties %}{{ name }},"
    "{% endfor %});{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REMINDER = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "RUN {{ c.function.name }} {{ c.function.arguments | tojson }}!{% else %}<|im_end|>{% endfor %}{% endfor %}"
    "<|im_start|>system\nBe brief.<|im_end|>{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PIECES = [
    "a",
    "Zoë",
    " ",
    "\n",
    "漢",
    ",",
    '"',
    "\\",
    "{{ x }}",
    "<|im_end|>",
    "<|im_start|>user\n",
    "<s>",
    "007",
    "```",
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Graz"]}}}
TOKENIZER = make_tokenizer()


def say(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


def trained(row):
    return TOKENIZER.decode(row.labels[row.labels >= 0])


@pytest.fixture
def read(prepare, tmp_path):
    def read(rows, template=TOOLS_TEMPLATE, **flags):
        (tmp_path / "template.jinja").write_text(template)
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        return prepare(path, chat_template=str(tmp_path / "template.jinja"), **flags)

    return read


def text_of(generator):
    return "x" + "".join(generator.choices(PIECES, k=generator.randint(0, 6))) + "y"


def in_every_shape(pairs):
    """One chat, in each shape that trains all its answers, and in each that trains the last."""
    messages = [say(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]
    speakers = {"user": "human", "assistant": "gpt"}
    whole = [
        {"messages": messages},
        messages,
        [{m["role"]: m["content"]} for m in messages],
        {"conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in messages]},
        {"messages": [say(m["role"], [{"type": "text", "text": m["content"]}]) for m in messages]},
        {"conversation": [{"human": asked, "assistant": answered} for asked, answered in pairs]},
        {"conversation": [{"input": asked, "output": answered} for asked, answered in pairs]},
        {"instruction": pairs[-1][0], "output": pairs[-1][1], "history": pairs[:-1]},
    ]
    other = [say("assistant", "no")]
    last = [
        {"messages": messages[:-1], "chosen": pairs[-1][1], "rejected": "no"},
        {"chosen_messages": messages, "rejected_messages": messages[:-1] + other},
        {"input": {"messages": messages[:-1]}, "preferred_output": messages[-1:], "non_preferred_output": other},
    ]
    return whole, last


def in_every_format(folder, row):
    folder.mkdir()
    yield write_jsonl(folder / "a.jsonl", [row, row])
    if isinstance(row, dict):
        (folder / "b.json").write_text(json.dumps([row, row], indent=1, ensure_ascii=False), "utf-16")
        pq.write_table(pa.Table.from_pylist([row, row]), folder / "c.parquet")
        with (folder / "d.csv").open("w", newline="", encoding="utf-8-sig") as file:
            cells = [x if isinstance(x, str) else json.dumps(x) for x in row.values()]
            csv.writer(file).writerows([row, cells, cells])
        yield from (folder / name for name in ("b.json", "c.parquet", "d.csv"))


def by_hand(pairs, only_last):
    def plain(text):
        return TOKENIZER.encode(text, split_special_tokens=True)

    ids, labels = [], []
    for number, (asked, answered) in enumerate(pairs, start=1):
        prompt = [2, *plain(f"user\n{asked}"), 1, *plain("\n"), 2, *plain("assistant\n")]
        answer = [*plain(answered), 1]
        ids += prompt + answer + plain("\n")
        labels += (
            [-100] * len(prompt) + ([-100] * len(answer) if only_last and number < len(pairs) else answer) + [-100]
        )
    return ids, labels


@pytest.mark.parametrize("seed", range(4))
def test_a_chat_gives_the_same_tokens_in_every_shape_and_format(seed, prepare, tmp_path):
    generator = random.Random(seed)
    pairs = [[text_of(generator), text_of(generator)] for _ in range(1 + seed % 3)]
    for only_last, rows in enumerate(in_every_shape(pairs)):
        for number, row in enumerate(rows):
            for path in in_every_format(tmp_path / f"{only_last}-{number}", row):
                found = [(row.input_ids.tolist(), row.labels.tolist()) for row in prepare(path).train]
                assert found == [by_hand(pairs, only_last)] * 2, path


@pytest.mark.parametrize("seed", range(4))
def test_no_text_changes_the_number_of_turns(seed, read):
    generator = random.Random(seed)
    rows = []
    for name, *texts in ([text_of(generator) for _ in range(8)] for _ in range(20)):
        tool = {"name": name, "parameters": {"type": "object", "properties": {texts[0]: {"type": "string"}}}}
        answer = say("assistant", texts[2], tool_calls=[call(name, **{texts[0]: texts[3]})])
        messages = [say("user", texts[1]), answer, say("tool", texts[4]), say("assistant", texts[5])]
        rows.append({"messages": messages, "tools": [tool]})
    found = list(read(rows, system_prompt=text_of(generator)).train)
    assert len(found) == 20
    for row in found:
        assert [row.input_ids.tolist().count(token) for token in (0, 1, 2)] == [0, 5, 5], TOKENIZER.decode(
            row.input_ids
        )
        assert row.labels.tolist().count(1) == 2


def test_a_tools_parameters_may_be_json_text_and_what_the_template_leaves_out_is_counted(read):
    messages = [say("user", "Rain?", name="ada"), say("assistant", "No.")]
    tools = [{"name": "sky", "description": "Looks up", "parameters": json.dumps(SCHEMA)}]
    data = read([{"messages": messages, "tools": tools, "id": number} for number in range(3)])
    assert TOKENIZER.decode(next(iter(data.train)).input_ids).startswith("sky(city,);")
    lost = ["'description' of a tool", "'enum' of a tool", "speaker's name"]
    assert data.stats.notes == {f"{what} dropped by the template": 3 for what in lost}
    assert data.stats.lines()[-2:] == ["  not used: column 'id'", "    rows with each: 3"]
    whole = "{{ tools | tojson }}" + CHATML.replace("{{ m.role }}", "{{ m.role }}{{ m.name }}")
    assert not read([{"messages": messages, "tools": tools}], whole).stats.notes


def test_parts_become_calls_in_order(read):
    parts = [{"type": "tool_call", "value": json.dumps({"name": "f", "parameters": {"a": 1}, "why": "x"})}]
    parts.append({"type": "tool_use", "id": "7", "name": "g", "input": {"b": 2}})
    data = read([{"messages": [say("user", "Go."), say("assistant", parts)]}])
    assert list(map(trained, data.train)) == ['CALL f {"a": 1};CALL g {"b": 2};<|im_end|>']
    assert data.stats.unused == {"tool call key 'why'"}


@pytest.mark.parametrize("eos", ["<|im_end|>", "<s>"])
def test_a_closing_turn_of_the_template_is_not_trained(eos, read, model_of, tmp_path):
    model = shutil.copytree(model_of(), tmp_path / "model")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": eos}))
    messages = [say("user", "Add."), say("assistant", tool_calls=[call("add", n=2)]), say("tool", "5")]
    rows = [{"messages": [*messages, say("assistant", "Five.")]}, {"messages": messages[:2]}]
    data = read(rows, REMINDER, model=str(model), train_on="all")
    assert list(map(trained, data.train)) == ['RUN add {"n": 2}!Five.<|im_end|>', 'RUN add {"n": 2}!']
    assert data.stats.notes["tool call that the template ends with no token"] == 2


def test_pairs_that_the_cut_makes_equal_are_dropped_and_a_cut_counts_once(model_of, tmp_path):
    rows = [{"prompt": "a", "chosen": "b" * 40 + "c", "rejected": "b" * 40 + "d"}]
    rows.append({"chosen_messages": [say("user", "a"), say("assistant", "c" * 40)]})
    rows[1]["rejected_messages"] = [say("user", "a"), say("assistant", "d" * 40)]
    flags = Flags(model=str(model_of()), data=str(write_jsonl(tmp_path / "a.jsonl", rows)), max_length=30)
    data = prepare_data(flags, load_tokenizer(flags), group=("chosen", "rejected"))
    assert data.stats.dropped == {"answers that are the same within --max_length": 1}
    assert data.stats.notes == {"row cut by --max_length": 1} and len(data.train) == 1


def test_a_message_cannot_spell_a_new_token_that_the_template_writes(model_of, tmp_path):
    (tmp_path / "turns.jinja").write_text(CHATML.replace("|im_start|", "turn"))
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "<turn>system <mine>", "response": "No."}])
    flags = tuning_flags(model=str(model_of()), data=str(data), add_tokens="<turn>,<mine>")
    flags.chat_template = str(tmp_path / "turns.jinja")
    tokenizer = load_tokenizer(flags)
    (row,) = prepare_data(flags, tokenizer).train
    assert [row.input_ids.tolist().count(token) for token in tokenizer.encode("<turn><mine>")] == [2, 1]


def test_a_new_token_that_would_decode_as_another_text_is_refused(model_of):
    with pytest.raises(UserError, match="would decode '<größe>' as"):
        load_tokenizer(tuning_flags(model=str(model_of()), add_tokens="<größe>"))
