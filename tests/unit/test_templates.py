"""Properties of every template of trl, on random chats that mix text, reasoning, calls and results."""

import itertools
import json
import random
import re

import pytest

from common import Flags
from common.data.columns import Layout
from common.data.encode import Encoder, TokenizeOptions
from common.data.findings import findings_of
from common.data.opening import Record
from common.data.stats import DataStats
from common.data.tokenizer import stop_tokens
from common.errors import UserError
from common.masking import Chat, Message, Template, turns
from common.origin import ModelSource
from tests.tiny import CHATML, make_tokenizer
from tests.unit.test_masks import CALL, NAMES, TOOLS, chat, encode, tokenizer_for

HEADERS = (
    r"(?i)(start\|>|turn>|_id\|>|\n|<\|)(user|system|tool|ipython|environment)\b[^_]|\[INST\]|response:|<tool_response>"
)


def random_row(generator, turns_at_most=3):
    """Each word is unique, and says whose it is: OWN is to be trained, and OTHER is not."""
    numbers, with_tools = itertools.count(1000), generator.random() < 0.6

    def word(kind):
        return f"{kind}{next(numbers)}"

    def answer(calls):
        kind = "OWN" if generator.random() < 0.85 else "OTHER"
        message = {"role": "assistant", "content": word(kind) if not calls or generator.random() < 0.5 else ""}
        message |= {"reasoning_content": word(kind)} if generator.random() < 0.4 else {}
        functions = [{"name": "get_weather", "arguments": {"city": word(kind)}} for _ in range(calls)]
        message |= {"tool_calls": [CALL | {"id": word("idnum"), "function": f} for f in functions]} if calls else {}
        return message | {"weight": int(kind == "OWN")}

    messages = [{"role": "system", "content": word("OTHER")}] * (generator.random() < 0.3)
    for _ in range(generator.randint(1, turns_at_most)):
        messages.append({"role": "user", "content": word("OTHER")})
        for _ in range(generator.randint(0, 2) * with_tools):
            messages.append(asking := answer(generator.choice([1, 1, 2])))
            for call in asking["tool_calls"]:
                content = word("OTHER") if generator.random() < 0.9 else ""
                messages.append({"role": "tool", "content": content, "tool_call_id": call["id"], "name": "get_weather"})
        messages.append(answer(0))
    messages[-1] |= {"content": word("OWN"), "weight": 1}
    messages[-1] |= {"reasoning_content": word("OWN")} if "reasoning_content" in messages[-1] else {}
    options = generator.choice([{}, {}, {"enable_thinking": False}, {"enable_thinking": True}])
    return {"messages": messages, "tools": TOOLS if with_tools else None, "chat_template_kwargs": options}


def stock_texts(tokenizer, row, **more):
    """What `apply_chat_template` gives, with the arguments as objects or as JSON, and the text whole or in parts."""
    for as_json, in_parts in itertools.product((False, True), repeat=2):
        messages = json.loads(json.dumps(row["messages"]))
        for message in messages:
            message["content"] = [{"type": "text", "text": message["content"]}] if in_parts else message["content"]
            for call in message.get("tool_calls", []) if as_json else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            options = row["chat_template_kwargs"] | more
            yield tokenizer.apply_chat_template(messages, row["tools"], tokenize=False, **options)
        except Exception:
            yield None


@pytest.mark.parametrize("name", NAMES)
def test_random_chats(name):
    tokenizer, generator = tokenizer_for(name), random.Random(name)
    encoder = Encoder(tokenizer, TokenizeOptions(Layout(), 10**6, 10**6))
    for _ in range(12):
        row = random_row(generator)
        added = encoder.stats.notes["stop token added, as the template ends the chat with none"]
        moved = encoder.stats.notes[turns.PREFILLED]
        try:
            (encoded,) = encoder.rows([Record("row", row)])
        except UserError as error:
            assert "template refuses it" in str(error) and None in stock_texts(tokenizer, row), (error, row)
            continue
        added = encoder.stats.notes["stop token added, as the template ends the chat with none"] - added
        text = tokenizer.decode(encoded.input_ids[: len(encoded) - added])
        assert encoder.stats.notes[turns.PREFILLED] > moved or text in stock_texts(tokenizer, row), row
        stretches = itertools.groupby(encoded.labels.tolist(), lambda label: label >= 0)
        trained = "\0".join(tokenizer.decode(list(labels)) for is_trained, labels in stretches if is_trained)
        assert "OTHER" not in trained and set(re.findall(r"OWN\d+", text)) == set(re.findall(r"OWN\d+", trained)), (
            text,
            trained,
        )
        assert not re.search(HEADERS, re.sub(r"<\|\w+\|>(\0|$)", "", trained)), (text, trained)


THINKS = "{% if m.reasoning_content and KEEP %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
OWN_TEMPLATES = {
    "prefills a phrase": CHATML + "{{ 'Sure: ' if add_generation_prompt }}",
    "prefills an empty thought": CHATML + "{{ '<think></think>' if add_generation_prompt }}",
    "opens a thought": CHATML.replace("{{ m.content }}", THINKS.replace("KEEP", "true"))
    + "{{ '<think>' if add_generation_prompt }}",
    "forgets earlier thoughts": CHATML.replace("{{ m.content }}", THINKS.replace("KEEP", "loop.last")),
    "counts its turns": "{{ messages | length }} turns\n" + CHATML,
}


@pytest.mark.parametrize("name", [*OWN_TEMPLATES, *(name for name in NAMES if not name.endswith("_training"))])
def test_every_trained_answer_follows_the_prompt_of_inference(name):
    tokenizer = make_tokenizer(OWN_TEMPLATES[name]) if name in OWN_TEMPLATES else tokenizer_for(name)
    encoder, generator = Encoder(tokenizer, TokenizeOptions(Layout(), 10**6, 10**6, train_on=None)), random.Random(name)
    if not encoder.template.generation_prompt:
        return
    checked = 0
    for _ in range(200):
        row, encoder.stats = random_row(generator), DataStats()
        try:
            encoded = list(encoder.rows([Record("row", row)]))
        except UserError:
            continue
        if findings_of(encoder.stats, Flags()):  # the run would stop
            continue
        for index, message in enumerate(row["messages"]):
            if not message.get("weight"):
                continue
            texts = stock_texts(tokenizer, row | {"messages": row["messages"][:index]}, add_generation_prompt=True)
            prompts = [tokenizer.encode(text, add_special_tokens=False) for text in set(texts) if text]
            word = re.search(r"OWN\d+", json.dumps(message))[0]
            (own,) = (x for x in encoded if word in tokenizer.decode(x.labels[x.labels >= 0]))
            prompt = next((ids for ids in prompts if own.input_ids[: len(ids)].tolist() == ids), None)
            assert prompt, (row, index, tokenizer.decode(own.input_ids))
            assert word in tokenizer.decode(own.input_ids[len(prompt) :])
            checked += 1
        if checked >= 15:
            break
    needs_a_thought = "<think>" in encoder.template.generation_prompt and not encoder.template.keeps_reasoning
    assert checked or needs_a_thought  # which only an answer's text could give it


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")][::3])
def test_the_shortcuts_change_no_mask(name, monkeypatch):
    tokenizer, generator = tokenizer_for(name), random.Random(name)
    rows = [random_row(generator, 5) for _ in range(4)] + [{"messages": chat(*[f" t{n}\n" * n] * 4)} for n in (1, 2, 3)]

    def labels(groups):
        encoding = TokenizeOptions(Layout(), 10**6, 10**6, skip_bad_rows=True)
        encoded = (Encoder(tokenizer, encoding).rows([Record("row", row) for row in group]) for group in groups)
        return [row.labels.tolist() for group in encoded for row in group]

    monkeypatch.setattr(turns, "FULL_CONTEXT", 4)
    with_shortcuts = labels([rows])
    monkeypatch.setattr(turns, "FULL_CONTEXT", 999)
    assert with_shortcuts == labels([row] for row in rows)


def test_a_long_chat_takes_linear_work(monkeypatch):
    render, work = Template._render, []
    monkeypatch.setattr(Template, "_render", lambda *args: work.append(len(args[1].messages)) or render(*args))
    totals = []
    for count in (200, 2000):
        work.clear()
        assert len(encode(make_tokenizer(), {"messages": chat(*["a"] * count)})[1]) == count // 2
        totals.append(sum(work))
    assert totals[1] < 11 * totals[0]


def test_a_result_inside_the_assistants_turn_is_not_trained():
    asking = {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]}
    row = {
        "tools": TOOLS,
        "messages": [*chat("q"), asking, {"role": "tool", "content": "RESULT"}, chat("q", "Cold.")[1]],
    }
    call, *texts = encode(tokenizer_for("gemma4"), row)[1]
    assert (
        call.startswith("<|tool_call>")
        and call.endswith("<|tool_response>")
        and "".join(texts) == "Wait.<turn|>Cold.<turn|>"
    )


@pytest.mark.parametrize("alone", [False, True])
def test_a_template_for_tool_use(alone):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    source = "{{ tools | length }} tools" + CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)
    tokenizer = make_tokenizer(source if alone else {"default": CHATML, "tool_use": source})
    messages = [*chat("q"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    text, trained, _, _ = encode(tokenizer, {"messages": messages, "tools": TOOLS})
    assert text == tokenizer.apply_chat_template(messages, TOOLS, tokenize=False)
    assert trained == ['get_weather {"city": "Oslo"}<|im_end|>']


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_no_stop_token_stands_between_the_reasoning_and_the_answer(name, tmp_path):
    tokenizer = tokenizer_for(name)
    text = Template(tokenizer).render(Chat([Message("user", "q"), Message("assistant", "ANSWER", "THOUGHT")]))
    between = text.partition("THOUGHT")[2].partition("ANSWER")[0]
    assert not set(tokenizer.encode(between)) & set(stop_tokens(ModelSource(str(tmp_path)), tokenizer))
