"""Has a model rewrite the answers of a chat file: greedily, in batches, resumably, and into the cache."""

import dataclasses
import json
import os
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface, GenerationConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from common import ranks
from common.checkpoint.hub import model_fingerprint
from common.console import Progress, say
from common.data.encode import Tally
from common.data.prepare import encoding_of
from common.data.records import Chat, Message
from common.data.sources import find_source
from common.data.tokenizer import stop_tokens, tokenizer_fingerprint
from common.errors import BadRow, UserError
from common.files import digest, read_json, write_file, write_json
from common.flags import Flags
from common.masking.template import Template

Answerer = Callable[[list[Chat]], list[tuple[str, bool]]]  # each answer, and whether the token limit cut it
DECODING = "grouped_sdpa"


def read_prompts(name: str, flags: Flags, tokenizer: Any, limit: int | None, held_out: bool = False) -> list[Chat]:
    """The chats of a file, in which prompts alone are enough. At most `limit`, chosen by the seed."""
    encoding, tally, template = encoding_of(flags, prompts_suffice=True), Tally(), Template(tokenizer)
    chats = []
    for record, example in encoding.examples(find_source(name, held_out).records(encoding.layout), tally):
        try:
            if not isinstance(example, Chat) or not any(message.role == "user" for message in example.messages):
                raise BadRow("there is no prompt in it")
            template.render(first_prompt(example), prompt=True)
            chats.append(example)
        except BadRow as error:
            encoding.reject(record, error, tally)
    if not chats:
        raise UserError(f"{name} has no prompts. Check the file.")
    for reason, count in tally.dropped.items():
        say(f"{name}: dropped {count:,} x {reason} (first: {tally.examples[reason]})")
    chosen = np.sort(np.random.default_rng(flags.seed).permutation(len(chats))[:limit])
    return [chats[index] for index in chosen]


def first_prompt(chat: Chat) -> Chat:
    asked = next(index for index, message in enumerate(chat.messages) if message.role == "user")
    return Chat(chat.messages[: asked + 1], chat.tools)


def _answer_slots(chat: Chat) -> list[int]:
    """Gives every unanswered user turn an empty answer, and returns the places of the answers to write.
    Tool calls stay as they are, since the results after them belong to them."""
    messages, unanswered = [], not any(message.role == "assistant" for message in chat.messages)
    for message in chat.messages:
        messages.append(message)
        if message.role == "user" and (unanswered or message is chat.messages[-1]):
            messages.append(Message("assistant"))
    chat.messages = messages
    return [i for i, message in enumerate(messages) if i and message.role == "assistant" and not message.tool_calls]


def _as_row(chat: Chat) -> dict[str, Any]:
    messages = []
    for message in chat.messages:
        item: dict[str, Any] = {"role": message.role, "content": message.content, **message.extras}
        item |= {"reasoning_content": message.reasoning} if message.reasoning else {}
        item |= {} if message.trained else {"weight": 0}
        for number, call in enumerate(message.tool_calls):
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
            entry = {"id": call["id"] or f"call{number:05d}", "type": "function", "function": function}
            item.setdefault("tool_calls", []).append(entry)
        messages.append(item)
    return {"messages": messages} | ({"tools": chat.tools} if chat.tools else {})


def _rewrite(chats: list[Chat], answer: Answerer) -> dict[str, Any]:
    slots, cut = [_answer_slots(chat) for chat in chats], 0
    for turn in range(max(map(len, slots))):
        waiting = [(chat, places[turn]) for chat, places in zip(chats, slots, strict=True) if turn < len(places)]
        answers = answer([Chat(chat.messages[:place], chat.tools) for chat, place in waiting])
        for (chat, place), (text, was_cut) in zip(waiting, answers, strict=True):
            chat.messages[place] = Message("assistant", text, trained=chat.messages[place].trained)
            cut += was_cut
    return {"rows": [_as_row(chat) for chat in chats], "cut": cut}


def regenerate(flags: Flags, tokenizer: Any, answer: Answerer, batch_size: int, settings: Any) -> Flags:
    """The flags with which `prepare_data` reads the rewritten data. `settings` are all that shapes `answer`."""
    ranks.require_shared(flags.cache, "--cache_dir")
    shape = [settings, batch_size, tokenizer_fingerprint(tokenizer), dataclasses.asdict(encoding_of(flags))]
    if flags.dry_run:  # no weights: the masks and the plan are those of a stand-in answer
        say("A dry run rewrites nothing: every answer below is a stand-in, so real rows will be longer.")
        answer, shape = lambda chats: [("(the target's answer)", False)] * len(chats), [*shape, "dry run"]
    else:
        shape += [ranks.on_main(lambda: model_fingerprint(flags.model)), str(flags.compute_dtype)]

    def rewritten(name: str, limit: int | None, held_out: bool) -> str:
        key = digest([shape, find_source(name, held_out).fingerprint(), limit, limit and flags.seed])
        folder = flags.cache / "regenerated" / key
        if not ranks.on_main((folder / "chats.jsonl").exists):
            _write(folder, read_prompts(name, flags, tokenizer, limit, held_out), answer, batch_size)
        cut = read_json(folder / "summary.json")["cut"]
        say(f"The answers of {name} are rewritten in {folder / 'chats.jsonl'}; {cut:,} reached --max_new_tokens.")
        return str(folder / "chats.jsonl")

    data = rewritten(str(flags.data), flags.max_samples, held_out=False)
    eval_data = rewritten(flags.eval_data, None, held_out=True) if flags.eval_data else None
    return dataclasses.replace(flags, data=data, eval_data=eval_data, prompt_field=None, response_field=None)


def _write(folder: Path, chats: list[Chat], answer: Answerer, batch_size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Prompts of like length share a batch, so that little of it is padding.
    chats.sort(key=lambda chat: sum(len(message.content) for message in first_prompt(chat).messages))
    batches = {
        folder / f"batch-{start}.json": chats[start : start + batch_size] for start in range(0, len(chats), batch_size)
    }
    missing = ranks.on_main(lambda: [path for path in batches if not path.exists()])
    with Progress("regenerating", len(batches), "batches", done=len(batches) - len(missing)) as progress:
        for path in missing[ranks.rank() :: ranks.world_size()]:
            write_json(path, _rewrite(batches[path], answer))
            progress.advance(min(ranks.world_size(), len(batches) - progress.done))
    ranks.gather(None)

    def join() -> None:
        parts = [read_json(path) for path in batches]
        write_json(folder / "summary.json", {"cut": sum(part["cut"] for part in parts)})
        write_file(
            folder / "chats.jsonl", "".join(json.dumps(row) + "\n" for part in parts for row in part["rows"]).encode()
        )

    ranks.on_main(join)


def _grouped_attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any) -> Any:
    """With a mask, the stock function copies the whole cache for each query head on every token."""
    if query.shape[2] > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=kwargs.get("scaling"))
    return output.reshape(len(query), 1, query.shape[1], -1), None


def model_answerer(load_model: Callable[[], Any], flags: Flags, tokenizer: Any, max_new_tokens: int) -> Answerer:
    """`load_model` gives a PackedLM, and is not called when all is cached."""
    template, stops = Template(tokenizer), stop_tokens(flags.model, tokenizer)
    AttentionInterface.register(DECODING, _grouped_attention)
    AttentionMaskInterface.register(DECODING, sdpa_mask)
    greedy = GenerationConfig(
        do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stops, pad_token_id=stops[0],
        cache_implementation="static", disable_compile=True,
    )  # fmt: skip

    @torch.no_grad()
    def answer(chats: list[Chat]) -> list[tuple[str, bool]]:
        prompts = [tokenizer.encode(template.render(chat, prompt=True), add_special_tokens=False) for chat in chats]
        width, model = max(map(len, prompts)), load_model()
        ids = torch.tensor([stops[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=ranks.device())
        real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        with model.stock(DECODING if model.packed else None) as lm:
            generated = lm.generate(input_ids=ids, attention_mask=real, generation_config=greedy)[:, width:].tolist()
        ends = [next((place for place, token in enumerate(tokens) if token in stops), None) for tokens in generated]
        return [(tokenizer.decode(tokens[:end]), end is None) for tokens, end in zip(generated, ends, strict=True)]

    return answer


def server_answerer(url: str, model: str, max_new_tokens: int) -> Answerer:
    """An OpenAI-compatible server. Its key, if it wants one, is read from REGENERATE_API_KEY."""
    if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
        raise UserError("--regenerate_url must look like http://localhost:8000/v1; put any key in REGENERATE_API_KEY.")
    endpoint = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1/chat/completions"

    def ask(chat: Chat) -> tuple[str, bool]:
        body = _as_row(chat) | {"model": model, "temperature": 0, "max_tokens": max_new_tokens}
        request = urllib.request.Request(endpoint, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := os.environ.get("REGENERATE_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=1800) as response:
                choice = json.load(response)["choices"][0]
            thought = choice["message"].get("reasoning_content") or choice["message"].get("reasoning")
            text = (f"<think>{thought}</think>" if thought else "") + (choice["message"]["content"] or "")
            return text, choice.get("finish_reason") == "length"
        except (OSError, ValueError, LookupError) as error:
            raise UserError(
                f"{endpoint} gave no answer for the model {model}: {error}. Check --regenerate_url and the server; "
                "the same command keeps the finished batches."
            ) from None

    def answer(chats: list[Chat]) -> list[tuple[str, bool]]:
        with ThreadPoolExecutor(len(chats)) as pool:
            return list(pool.map(ask, chats))

    return answer
