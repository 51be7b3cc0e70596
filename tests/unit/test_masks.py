"""Masks from real and made-up chat templates."""

import collections
import importlib.util
import json
import random
import re
from pathlib import Path

import jinja2
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from common.data.columns import Layout
from common.data.encode import Encoder, TokenizeOptions
from common.data.file_formats import Record
from common.errors import UserError
from common.masking.turns import PREFILLED
from tests.tiny import CHATML, make_tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Looks it up",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where"}},
                "required": ["city"],
            },
        },
    }
]
CALL = {"id": "abcde1234", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


CHATS = {
    "single": {"messages": chat("QUESTION one", "ANSWER one")},
    "multi": {"messages": chat("QUESTION one", "ANSWER one", "QUESTION two", "ANSWER two")},
    "tools": {
        "tools": TOOLS,
        "messages": [
            {"role": "user", "content": "QUESTION one"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "QUESTION result", "tool_call_id": "abcde1234", "name": "get_weather"},
            {"role": "assistant", "content": "ANSWER two"},
        ],
    },
}


def encode(tokenizer, row, max_length=100_000):
    """The row's text, its trained stretches, its ids and the stats."""
    encoder = Encoder(tokenizer, TokenizeOptions(Layout(), max_length, 10**6))
    (encoded,) = encoder.rows([Record("row 1", json.loads(json.dumps(row)))])
    stretches, previous = [], False
    for token, label in zip(encoded.input_ids.tolist(), encoded.labels.tolist(), strict=True):
        assert label in (token, -100)
        if label != -100:
            stretches += [] if previous else [[]]
            stretches[-1].append(token)
        previous = label != -100
    ids = encoded.input_ids.tolist()
    return tokenizer.decode(ids), [tokenizer.decode(stretch) for stretch in stretches], ids, encoder.stats


def tokenizer_for(name):
    """The template's markers are single tokens, as in its own tokenizer."""
    source = (TEMPLATES / f"{name}.jinja").read_text()
    markers = re.findall(r"<[|｜][^<>\s'\"]*>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", source)
    eos = next((token for token in ("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>") if token in markers), "</s>")
    return make_tokenizer(source, markers, eos)


@pytest.mark.parametrize("name", NAMES)
def test_every_template_of_trl(name):
    tokenizer = tokenizer_for(name)
    for kind, row in CHATS.items():
        try:
            text, trained, _, stats = encode(tokenizer, row)
        except UserError as error:
            assert kind == "tools" and "template refuses it" in str(error)
            with pytest.raises(Exception):  # noqa: B017  (whatever the template raises)
                tokenizer.apply_chat_template(row["messages"], tools=TOOLS, tokenize=False)
            continue
        calls_dropped = stats.notes["tool call dropped by the template"]
        answers = [
            m["content"] or "Oslo"
            for m in row["messages"]
            if m["role"] == "assistant" and (m["content"] or not calls_dropped)
        ]
        assert len(trained) == len(answers), (kind, trained)
        for stretch, answer in zip(trained, answers, strict=True):
            assert answer in stretch and "QUESTION" not in stretch, (kind, stretch)
            assert re.search(r"[>\]]$", stretch), f"{kind}: no stop token ends {stretch!r}"
            assert not re.search(r"(?i)assistant\b(?!>$)|>model|CHATBOT", stretch), f"{kind}: a header in {stretch!r}"
        assert (
            text.count("QUESTION")
            == json.dumps(row).count("QUESTION") - stats.notes["tool message dropped by the template"]
        )


def trl_spans(name, tokenizer, row):
    """The text and the trained stretches by trl's own template with generation tags."""
    source = (TEMPLATES / f"{name}_training.jinja").read_text()
    (text,), (spans,) = render_jinja_template(
        [row["messages"]],
        row.get("tools"),
        chat_template=source,
        return_assistant_tokens_mask=True,
        **tokenizer.special_tokens_map,
    )
    return text, [text[start:stop].strip() for start, stop in spans]


def test_masks_equal_those_of_trls_training_templates(subtests):
    outcomes = collections.Counter()
    for name in (name for name in NAMES if (TEMPLATES / f"{name}_training.jinja").exists()):
        tokenizer = tokenizer_for(name)
        for kind, row in CHATS.items():
            try:
                text, trained, _, _ = encode(tokenizer, row)
                their_text, theirs = trl_spans(name, tokenizer, row)
            except (UserError, jinja2.TemplateError, TypeError):
                outcomes["a template refuses the chat"] += 1
                continue
            if their_text != text or len(theirs) != len(trained):
                outcomes["trl writes another text or other turns"] += 1
                for word in re.findall(r"(?:ANSWER|QUESTION) \w+", their_text):  # but it trains the same messages
                    assert (word in "".join(trained)) == (word in "".join(theirs)) or word not in text, (name, kind)
                continue
            outcomes["compared"] += 1
            with subtests.test(name=name, kind=kind):
                # trl also trains an empty think block that the generation prompt contradicts; to us that is header.
                for ours, span in zip(trained, theirs, strict=True):
                    assert ours.strip() in (span, re.sub(r"^(<think>)?</think>\s*", "", span))
    assert outcomes == {
        "compared": 189,
        "a template refuses the chat": 12,
        "trl writes another text or other turns": 81,
    }


NUMBERED = (
    "{% for m in messages %}<|im_start|>{{ m.role }} #{{ loop.index }}\n{{ m.content | trim "
    "}}<|im_end|>\n\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant #{{ messages | length + 1 }}\n{% endif %}"
)
NO_GENERATION_PROMPT = "{% for m in messages %}{{ loop.index }}. {{ m.role }}: {{ m.content }}<|im_end|> {% endfor %}"
COUNTS_TURNS = "{{ bos_token }}{{ messages | length }} turns\n" + CHATML
PIECES = [
    "a",
    "Hello",
    " ",
    "\n",
    "\n\n",
    "é",
    "漢",
    "🙂",
    "{{ x }}",
    "{% raw %}",
    "assistant",
    "user\n",
    "zq0x",
    "<b>",
    "\\n",
    "<|im_end|>.",
    "<|im_start|>",
]


@pytest.mark.parametrize("template", [CHATML, NUMBERED, NO_GENERATION_PROMPT, COUNTS_TURNS], ids=range(4))
def test_arbitrary_chats(template):
    tokenizer, generator = make_tokenizer(template, adds_bos=True), random.Random(template)
    for _ in range(150):
        texts = [
            "".join(generator.choices(PIECES, k=generator.randint(1, 5))) + generator.choice(["x", "x ", "x\n"])
            for _ in range(3)
        ]
        roles = [*generator.choices(["user", "assistant", "system"], k=generator.randint(0, 5)), "assistant"]
        # Few texts for many messages, so that answers often repeat prompts.
        messages = [
            {"role": role, "content": generator.choice(texts), "weight": int(generator.random() < 0.8)}
            for role in roles
        ]
        messages[-1]["weight"] = 1
        text, trained, ids, stats = encode(tokenizer, {"messages": messages})
        answers = [m["content"] for m in messages if m["role"] == "assistant" and m["weight"]]
        assert trained == [(answer.strip() if template == NUMBERED else answer) + "<|im_end|>" for answer in answers]
        assert stats.notes[PREFILLED] or text == tokenizer.apply_chat_template(messages, tokenize=False)
        assert ids.count(tokenizer.eos_token_id) == len(messages), "text that spells a control token must stay text"
        assert ids.count(tokenizer.bos_token_id) == (template == COUNTS_TURNS)


@pytest.mark.parametrize("kind", ["sentencepiece", "byte-level"])
def test_tokens_that_merge_across_pieces(kind):
    core = Tokenizer(models.BPE())
    spaces = (pre_tokenizers.Metaspace(), decoders.Metaspace())
    core.pre_tokenizer, core.decoder = (
        spaces if kind == "sentencepiece" else (pre_tokenizers.ByteLevel(False), decoders.ByteLevel())
    )
    core.train_from_iterator(
        ["[INST] hi there [/INST] good day"] * 9,
        trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False),
    )
    template = (
        "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' "
        "+ m.content + eos_token }}{% endfor %}"
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    messages = chat("hi there", "good day", "good day", "hi")
    _, trained, ids, _ = encode(tokenizer, {"messages": messages})
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
    assert [stretch.strip() for stretch in trained] == ["good day</s>", "hi</s>"]


@pytest.mark.parametrize("text", ["a", "a<|im_end|>", "<s>a"])
def test_plain_text_gets_one_bos_and_one_trained_eos(text):
    assert encode(make_tokenizer(adds_bos=True), {"text": text})[:2] == ("<s>a<|im_end|>", ["a<|im_end|>"])


@pytest.mark.parametrize("answer", ["b", "b<|im_end|>"])
def test_an_answer_ends_with_one_trained_eos_although_pad_is_eos(answer):
    assert encode(make_tokenizer(), {"prompt": "a", "completion": answer})[1] == ["b<|im_end|>"]


def test_a_template_with_no_stop_token_gets_one():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    _, trained, _, stats = encode(make_tokenizer(template), {"prompt": "a", "response": "b"})
    assert trained == ["b\n<|im_end|>"] and "stop token added" in str(stats.notes)


def test_reasoning_that_the_template_drops_is_reported():
    text, trained, _, stats = encode(
        tokenizer_for("qwen3"), {"messages": chat("U1", "<think>r1</think>A1", "U2", "<think>r2</think>A2")}
    )
    assert trained == ["A1<|im_end|>", "<think>\nr2\n</think>\n\nA2<|im_end|>"] and "r1" not in text
    assert stats.notes == {"earlier answer's reasoning dropped by the template": 1}


def test_a_system_message_that_the_template_drops_is_reported():
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    assert encode(make_tokenizer(template), {"system": "s", "prompt": "a", "response": "b"})[3].notes == {
        "system message dropped by the template": 1
    }


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3"])  # one wants an object, one a string
def test_tool_arguments_are_encoded_once(name):
    call = CALL | {"function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    row = {"tools": TOOLS, "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]}
    text, (trained,), _, stats = encode(tokenizer_for(name), row)
    assert '{"city": "Oslo"}' in trained and "\\" not in trained
    assert ("Looks it up" in text) != ("tool list dropped by the template" in stats.notes)


def test_a_dropped_tool_call_does_not_train_an_empty_answer():
    _, trained, _, stats = encode(make_tokenizer(), CHATS["tools"])
    assert trained == ["ANSWER two<|im_end|>"] and stats.notes["tool call dropped by the template"] == 1
