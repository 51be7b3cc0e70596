"""With default flags, data is read in full and as it is meant, or a check fails."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from common import Flags, UserError
from common.checks import Finding, require_accepted
from common.data import load_tokenizer, prepare_data
from common.data.columns import Layout
from common.data.encode import Encoder, TokenizeOptions
from common.data.opening import Record
from tests.tiny import CHATML, make_pairs, make_tokenizer, write_jsonl
from tests.unit.test_masks import CALL, TOOLS, chat

TOKENIZER = make_tokenizer()


def texts(rows):
    return [TOKENIZER.decode(row.input_ids) for row in rows]


def trained(rows):
    return [TOKENIZER.decode(x.labels[x.labels >= 0]).replace("<|im_end|>", "|") for row in rows for x in row.members()]


def failed(data):
    return {finding.check for finding in data.findings}


@pytest.fixture
def read(prepare, tmp_path):
    def read(rows, template=None, **flags):
        if template:
            (tmp_path / "own.jinja").write_text(template)
            flags["chat_template"] = tmp_path / "own.jinja"
        return prepare(write_jsonl(tmp_path / "rows.jsonl", rows), **flags)

    return read


def test_an_error_names_every_failed_check_and_keeps_those_that_are_accepted():
    findings = [Finding("long_rows", "Too long."), Finding("tokenizer", "Garbled."), Finding("diverged", "Rising.")]
    with pytest.raises(UserError, match="(?s)^Too long.\nGarbled.\n.*--accept diverged,long_rows,tokenizer$"):
        require_accepted(findings, "diverged")
    require_accepted(findings, "diverged, long_rows,tokenizer")
    with pytest.raises(UserError, match="does not know long"):
        Flags(accept="long")


# ---- length


def test_no_chat_is_cut_and_text_keeps_its_windows(read):
    data = read([{"prompt": "a", "response": "b" * 3000}, {"text": "c" * 3000}])
    assert trained(data.train)[0] == "b" * 3000 + "|"
    assert [len(row) for row in data.train][1:] == [1024, 1024, 955]
    assert len(next(iter(read([{"prompt": "a", "response": "b" * 3000}], max_length=99).train))) == 99


# ---- meaning

CALLING = [*chat("Weather?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
CALLING += [{"role": "tool", "content": "Rain"}, {"role": "assistant", "content": "It rains."}]
REASONED = [*chat("Why?"), {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}]


@pytest.mark.parametrize(
    "row",
    [{"messages": CALLING}, {"messages": chat("a", "b"), "tools": TOOLS}, {"messages": REASONED}],
    ids=["call", "tools", "reasoning"],
)
def test_what_the_template_drops_fails_a_check(row, read):
    data = read([{"messages": chat("fine", "too")}, row])
    assert failed(data) == {"template_drops"}
    assert all("line 2" in finding.message for finding in data.findings)


def test_the_template_that_the_error_names_keeps_calls(read):
    assert not read([{"messages": CALLING, "tools": TOOLS}], chat_template="chatml_tools").findings


@pytest.mark.parametrize("names", [("prompt", "response"), ("question", "answer"), ("prompt", "output")])
def test_input_joins_the_prompt(names, read):
    data = read([{names[0]: "Translate.", "input": "Bonjour", names[1]: "Hello"}])
    assert "Translate.\n\nBonjour<|im_end|>" in texts(data.train)[0]
    assert not data.findings


@pytest.mark.parametrize(
    "more", [{"choices": ["x", "y"]}, {"reasoning": "since"}, {"weight": 0.25}, {"label": 0}], ids=str
)
def test_a_column_that_changes_the_meaning_fails_a_check_unless_columns_are_named(more, read):
    rows = [{"prompt": "a", "response": "b"} | more]
    assert failed(read(rows)) == {"unused_columns"}
    assert not read(rows, prompt_field="prompt", response_field="response").findings


def test_other_columns_pass(read):
    assert not read([{"prompt": "a", "response": "b", "id": 3, "label": 1, "choices": []}]).findings
    assert not read([{"text": "A review.", "label": 0}]).findings
    assert failed(read([{"text": "A caption.", "image": "cat.png"}])) == {"unused_columns"}


def test_a_chat_that_is_written_out_fails_a_check_and_has_one_stop_token(read):
    data = read([{"text": TOKENIZER.apply_chat_template(chat("a", "b"), tokenize=False)}])
    assert failed(data) == {"chats_as_text"}
    assert texts(data.train)[0].endswith("b<|im_end|>")


# ---- folders


def folder_of(root, names):
    root.mkdir()
    for name in names.split():
        (root / name).write_text(json.dumps({"text": name}) if ".json" in name else name)
    return root


@pytest.mark.parametrize(
    ("names", "pattern", "count"),
    [
        ("humans.txt a.md b.md", "*.md", 2),
        ("faq.jsonl changelog_entries.jsonl", "*.jsonl", 2),
        ("cooking.jsonl game_dev.jsonl load_testing.jsonl", "*.jsonl", 3),
    ],
)
def test_a_folder_that_needs_a_guess_fails_a_check_and_a_glob_decides(names, pattern, count, prepare, tmp_path):
    root = folder_of(tmp_path / "data", names)
    (finding,) = prepare(root).findings
    assert finding.check == "guessed_files"
    assert pattern in finding.message
    data = prepare(root / pattern)
    assert (len(data.train), data.findings) == (count, [])


def test_a_plain_folder_passes(prepare, tmp_path):
    data = prepare(folder_of(tmp_path / "data", "math_train.jsonl math_test.jsonl README.md LICENSE get.sh notes.md"))
    assert (len(data.train), data.findings) == (1, [])


def test_a_glob_keeps_out_a_test_split_beside_a_train_split(prepare, tmp_path):
    root = folder_of(tmp_path / "data", "train.jsonl math_test.jsonl")
    assert texts(prepare(root / "*.jsonl").train) == texts(prepare(root).train) == ["train.jsonl<|im_end|>"]


def test_a_name_that_suggests_a_key_is_not_read_and_fails_a_check(prepare, tmp_path):
    data = prepare(folder_of(tmp_path / "data", "book.txt openai_key.txt") / "*.txt")
    assert (len(data.train), failed(data)) == (1, {"guessed_files"})


def test_answers_that_begin_alike_are_no_prompt_if_another_column_may_be(read):
    assert failed(read([{"query": "2 + 2?", "chosen": "It is 4", "rejected": "It is 5"}])) == {"unused_columns"}


def test_a_call_as_an_item_keeps_its_weight():
    call = {"type": "function_call", "name": "tide", "arguments": "{}", "weight": 0}
    assert not Layout().recognise({"messages": [*chat("Tide?"), call]}).messages[1].trained


def test_keys_are_read_only_if_they_are_named(prepare, tmp_path):
    root = folder_of(tmp_path / "code", "main.py tls.key staging.env id_ed25519 credentials.json")
    (root / "backup").write_text("-----BEGIN OPENSSH PRIVATE KEY-----\nabc")
    assert texts(prepare(root).train) == texts(prepare(root / "*").train) == ["main.py<|im_end|>"]
    assert len(prepare(root / "staging.env").train) == 1


# ---- the prompt of inference

EMPTY_THOUGHT = CHATML + "{{ '<think></think>' if add_generation_prompt }}"


def test_a_prefill_stands_before_each_answer_unless_train_on_decides(read):
    rows = [{"messages": chat("a", "b", "c", "d")}]
    data = read(rows, EMPTY_THOUGHT)
    assert trained(data.train) == ["b|", "d|"]
    assert [text.count("<think></think>") for text in texts(data.train)] == [1, 1]
    assert texts(data.train)[1].endswith("assistant\n<think></think>d<|im_end|>")
    given = read(rows, EMPTY_THOUGHT, train_on="all")
    assert (trained(given.train), given.findings) == (["b|d|"], [])


def test_an_open_thought_before_an_answer_without_one_fails_a_check(read):
    assert failed(read([{"messages": chat("a", "b")}], CHATML + "{{ '<think>' if add_generation_prompt }}")) == {
        "other_prompt"
    }


def test_no_token_joins_the_prompt_and_the_answer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|im_start|>", "<|im_end|>"], initial_alphabet=alphabet)
    core.train_from_iterator(["\n\n"] * 9, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML)
    encoder = Encoder(tokenizer, TokenizeOptions(Layout(), 99, 999, train_on=None))
    (row,) = encoder.rows([Record("row", {"messages": chat("a", "\nb")})])
    prompt = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True)["input_ids"]
    assert row.input_ids[row.labels < 0].tolist()[: len(prompt)] == prompt
    assert tokenizer.decode(row.labels[row.labels >= 0]) == "\nb<|im_end|>"


# ---- held-out rows


@pytest.mark.parametrize("seed", range(4))
def test_equal_rows_and_the_rows_of_a_chat_fall_on_one_side(seed, read):
    rows = [{"messages": chat(f"q{n % 30}", "a", f"r{n % 30}", "b")} for n in range(45)]
    data = read(rows, train_on="each", eval_fraction=0.2, seed=seed)
    assert len(data.train) + len(data.held_out) == 90
    assert 18 <= len(data.held_out) < 24
    assert not set(texts(data.train)) & set(texts(data.held_out))
    assert not {row.origin for row in data.train} & {row.origin for row in data.held_out}


def test_a_greeting_that_most_chats_share_stays_in_training(read):
    rows = [{"messages": chat("Hi" if n > 4 else f"Hi {n}", "Hello", f"q{n}", "a")} for n in range(40)]
    data = read(rows, train_on="each", eval_fraction=0.1)
    assert len(data.held_out) == 8
    assert not set(texts(data.train)) & set(texts(data.held_out))


def test_trained_rows_are_left_out_of_eval_data(read, tmp_path, capsys):
    pairs = make_pairs(8)
    data = read(pairs[:5], eval_data=write_jsonl(tmp_path / "some.jsonl", pairs[3:]))
    assert (len(data.held_out), data.findings) == (3, [])
    assert "Left out 2 of 5 held-out rows" in capsys.readouterr().out
    assert failed(read(pairs[:5], eval_data=write_jsonl(tmp_path / "all.jsonl", pairs[:2]))) == {"held_out_leak"}


# ---- vendors' shapes

SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "High water"}
ARGUMENTS = {"town": "Hull"}
OPENAI = {
    "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {
            "role": "assistant",
            "content": "Wait.",
            "tool_calls": [{"function": {"name": "tide", "arguments": ARGUMENTS}}],
        },
        {"role": "tool", "content": '{"at": 6}'},
        {"role": "assistant", "content": "At six."},
    ],
}
VENDORS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": "Tide?"},
            {
                "role": "assistant",
                "content": [
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "name": "tide", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": '{"at": 6}'}]}]},
            {"role": "assistant", "content": "At six."},
        ],
    },
    "Bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": FUNCTION | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            {"role": "user", "content": [{"text": "Tide?"}]},
            {"role": "assistant", "content": [{"text": "Wait."}, {"toolUse": {"name": "tide", "input": ARGUMENTS}}]},
            {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 6}}]}}]},
            {"role": "assistant", "content": [{"text": "At six."}]},
        ],
    },
    "Gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [FUNCTION | {"parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {"role": "model", "parts": [{"text": "Wait."}, {"functionCall": {"name": "tide", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 6}}}]},
            {"role": "model", "parts": [{"text": "At six."}]},
        ],
    },
    "Responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA}],
        "messages": [
            {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "1", "name": "tide", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "1", "output": '{"at": 6}'},
            {"role": "assistant", "content": "At six."},
        ],
    },
    "Firefly": OPENAI
    | {
        "messages": [
            *OPENAI["messages"][:2],
            {"role": "assistant", "content": "Wait."},
            {"role": "tool", "name": "tide", "parameters": ARGUMENTS, "observation": {"at": 6}},
            OPENAI["messages"][-1],
        ]
    },
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_vendors_trace_gives_the_row_of_openais(vendor, read):
    expected, found = read([OPENAI, VENDORS[vendor]], chat_template="chatml_tools").train
    assert texts([found]) == texts([expected])
    assert trained([found]) == trained([expected])


@pytest.mark.parametrize(
    "answer",
    [
        [{"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "So."}]}],
        [{"role": "assistant", "content": [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "So."}]}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, chat("", "So.")[1]],
    ],
    ids=["Gemini", "Bedrock", "Responses"],
)
def test_a_vendors_reasoning(answer):
    assert Layout().recognise({"messages": [*chat("Why?"), *answer]}) == Layout().recognise({"messages": REASONED})


def test_a_flag_names_the_chats_column_and_errors_name_that_flag(read):
    rows = [{"trace": chat("a", "b")}]
    assert trained(read(rows, messages_field="trace").train) == ["b|"]
    for flags in ({}, {"prompt_field": "trace"}, {"prompt_field": "trace", "response_field": "trace"}):
        with pytest.raises(UserError, match="--messages_field"):
            read(rows, **flags)


def test_the_role_pretrain_is_plain_text(read):
    assert texts(read([{"messages": [{"role": "pretrain", "content": "Just text."}]}]).train) == [
        "Just text.<|im_end|>"
    ]


def test_pairs_split_at_their_first_difference(model_of, tmp_path):
    rows = [
        {"chosen": chat("a", "same", "b", "good", "c", "end"), "rejected": chat("a", "same", "b", "bad", "c", "end")},
        {"chosen": chat("a", "same", "b", "more"), "rejected": chat("a", "same")},
        {"chosen": "Q: Tea?\nA: Yes.", "rejected": "Q: Tea?\nA: No."},
    ]
    flags = Flags(model=model_of(), data=write_jsonl(tmp_path / "pairs.jsonl", rows), eval_fraction=0)
    data = prepare_data(flags, load_tokenizer(flags), group=("chosen", "rejected"))
    assert trained(data.train) == ["good|end|", "bad|end|", " Yes.|", " No.|"]
    assert data.stats.dropped == {"nothing to train": 1}


def test_a_glob_of_held_out_files_reads_them_all(prepare, pairs, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": "a", "response": "b"}])
    write_jsonl(tmp_path / "more_test.jsonl", [{"prompt": "c", "response": "d"}])
    assert len(prepare(pairs["data"], eval_data=str(tmp_path / "*test.jsonl")).held_out) == 2
