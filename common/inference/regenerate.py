"""Has a model rewrite the answers of a chat file: greedily, in batches, resumably, and into the cache."""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import Progress, say
from common.data.prepare import encoding_of, source_of
from common.data.tokenizer import tokenizer_fingerprint
from common.files import digest, read_json, write_file, write_json
from common.flags import Flags
from common.inference.generate import Answerer
from common.inference.prompts import first_prompt, read_prompts
from common.masking.chat import Chat, Message, as_openai_row
from common.weights.hub import model_fingerprint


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


def _rewrite(chats: list[Chat], answer: Answerer) -> dict[str, Any]:
    slots, cut = [_answer_slots(chat) for chat in chats], 0
    for turn in range(max(map(len, slots))):
        waiting = [(chat, places[turn]) for chat, places in zip(chats, slots, strict=True) if turn < len(places)]
        answers = answer([chat.with_messages(chat.messages[:place]) for chat, place in waiting])
        for (chat, place), (text, was_cut) in zip(waiting, answers, strict=True):
            chat.messages[place] = Message("assistant", text, trained=chat.messages[place].trained)
            cut += was_cut
    return {"rows": [as_openai_row(chat) for chat in chats], "cut": cut}


def regenerate(
    flags: Flags, tokenizer: PreTrainedTokenizerFast, answer: Answerer, batch_size: int, settings: Any
) -> Flags:
    """Rewrites the answers of --data and --eval_data, and returns the flags with which `prepare_data` reads them.
    `settings` are all that shapes `answer`."""
    ranks.require_shared(flags.cache, "--cache_dir")
    shape = [settings, batch_size, tokenizer_fingerprint(tokenizer), encoding_of(flags).hashed()]
    if flags.dry_run:  # no weights: the masks and the plan are those of a stand-in answer
        say("A dry run rewrites nothing: every answer below is a stand-in, so real rows will be longer.")
        answer, shape = lambda chats: [("(the target's answer)", False)] * len(chats), [*shape, "dry run"]
    else:
        shape += [ranks.on_main(lambda: model_fingerprint(flags.model)), str(flags.compute_dtype)]

    def rewritten(name: str, limit: int | None, held_out: bool) -> str:
        key = digest([shape, source_of(name, flags, held_out).fingerprint(), limit, limit and flags.seed])
        folder = flags.cache / "regenerated" / key
        if not ranks.on_main((folder / "chats.jsonl").exists):
            _write(folder, read_prompts(name, flags, tokenizer, limit, held_out), answer, batch_size)
        cut = read_json(folder / "summary.json")["cut"]
        say(f"The answers of {name} are rewritten in {folder / 'chats.jsonl'}; {cut:,} reached --max_new_tokens.")
        return str(folder / "chats.jsonl")

    data = rewritten(str(flags.data), flags.max_samples, held_out=False)
    eval_data = rewritten(flags.eval_data, None, held_out=True) if flags.eval_data else None
    flags = copy.copy(flags)
    flags.data, flags.eval_data, flags.prompt_field, flags.response_field = data, eval_data, None, None
    if flags.is_common("encoding"):
        flags.encoding = None
    return flags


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
    ranks.barrier()

    def join() -> None:
        parts = [read_json(path) for path in batches]
        write_json(folder / "summary.json", {"cut": sum(part["cut"] for part in parts)})
        write_file(
            folder / "chats.jsonl", "".join(json.dumps(row) + "\n" for part in parts for row in part["rows"]).encode()
        )

    ranks.on_main(join)
