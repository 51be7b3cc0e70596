"""Has a model rewrite the answers of a chat file: in batches, resumably, and into the cache."""

import copy
import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from common import ranks
from common.console import Progress, say, warn
from common.data.prepare import encoding_of, source_of
from common.data.tokenizer import tokenizer_fingerprint
from common.errors import BadRow, UserError
from common.files import digest, read_json, write_file, write_json
from common.flags import Flags
from common.hub import model_fingerprint
from common.masking.chat import Chat, Message, as_openai_row
from common.masking.template import Template
from fast_lm.inference.generate import Answerer
from fast_lm.inference.prompts import first_prompt, read_prompts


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


def _rewrite(chats: list[Chat], answer: Answerer, keeps_reasoning: bool) -> dict[str, Any]:
    """Returns a batch's rows, how many answers were cut, and why any chats are left out."""
    slots, cut, dropped = [_answer_slots(chat) for chat in chats], 0, dict[int, str]()
    for turn in range(max(map(len, slots))):
        waiting = [(i, places[turn]) for i, places in enumerate(slots) if turn < len(places) and i not in dropped]
        answers = answer([chats[i].with_messages(chats[i].messages[:place]) for i, place in waiting]) if waiting else []
        for (index, place), found in zip(waiting, answers, strict=True):
            if isinstance(found, BadRow):
                dropped[index] = str(found)
                continue
            message = found[0] if isinstance(found[0], Message) else Message("assistant", found[0])
            if message.reasoning and not keeps_reasoning:  # such a model writes it into its text
                message = Message("assistant", f"<think>{message.reasoning}</think>{message.content}")
            message.trained = chats[index].messages[place].trained
            chats[index].messages[place], cut = message, cut + found[1]
    rows = [as_openai_row(chat) for index, chat in enumerate(chats) if index not in dropped]
    return {"rows": rows, "cut": cut, "dropped": list(dropped.values())}


def regenerate(
    flags: Flags, tokenizer: PreTrainedTokenizerFast, answer: Answerer, batch_size: int, settings: Any
) -> Flags:
    """Rewrites the answers of --data and --eval_data, and returns the flags with which `prepare_data` reads them.
    `settings` are all that shapes `answer`."""
    ranks.require_shared(flags.cache, "--cache_dir")
    shape = [settings, batch_size, tokenizer_fingerprint(tokenizer), encoding_of(flags).hashed()]
    keeps_reasoning = Template(tokenizer).keeps_reasoning
    stored = flags.found.record.get("regenerated_with", {})  # so a stored run finds its answers
    if keeps_reasoning and stored.get("reasoning_apart", True):
        shape.append("reasoning apart")
    if flags.dry_run:  # no weights: the masks and the plan are those of a stand-in answer
        say("A dry run rewrites nothing: every answer below is a stand-in, so real rows will be longer.")
        answer, shape = lambda chats: [("(the target's answer)", False)] * len(chats), [*shape, "dry run"]
    else:
        model = stored.get("model") or ranks.on_main(lambda: model_fingerprint(flags.base, flags.cache))
        shape += [model, str(flags.compute_dtype)]

    def rewritten(name: str, limit: int | None, held_out: bool) -> str:
        key = digest([shape, source_of(name, flags, held_out).fingerprint(), limit, limit and flags.seed])
        folder = flags.cache / "regenerated" / key
        if not ranks.on_main((folder / "chats.jsonl").exists):
            _write(folder, read_prompts(name, flags, tokenizer, limit, held_out), answer, batch_size, keeps_reasoning)
        cut, dropped = (summary := read_json(folder / "summary.json"))["cut"], summary.get("dropped", {})
        say(f"The answers of {name} are rewritten in {folder / 'chats.jsonl'}; {cut:,} reached --max_new_tokens.")
        for reason, count in dropped.items():
            warn(f"left out {count:,} x {reason}. To ask again, delete {folder}")
        return str(folder / "chats.jsonl")

    data = rewritten(str(flags.data), flags.max_samples, held_out=False)
    eval_data = rewritten(flags.eval_sources[0], None, held_out=True) if flags.eval_sources else None
    flags = copy.copy(flags)
    flags.data, flags.eval_data, flags.prompt_field, flags.response_field = data, eval_data, None, None
    flags.messages_field = flags.encoding = flags.data_split = flags.eval_split = flags.data_revision = None
    return flags


def _write(folder: Path, chats: list[Chat], answer: Answerer, batch_size: int, keeps_reasoning: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Prompts of like length share a batch, so that little of it is padding.
    chats.sort(key=lambda chat: sum(len(message.content) for message in first_prompt(chat).messages))
    batches = {
        folder / f"batch-{start}.json": chats[start : start + batch_size] for start in range(0, len(chats), batch_size)
    }
    missing = ranks.on_main(lambda: [path for path in batches if not path.exists()])
    with Progress("regenerating", len(batches), "batches", done=len(batches) - len(missing)) as progress:
        for path in missing[ranks.rank() :: ranks.world_size()]:
            write_json(path, _rewrite(batches[path], answer, keeps_reasoning))
            progress.advance(min(ranks.world_size(), len(batches) - progress.done))
    ranks.barrier()

    def join() -> None:
        parts = [read_json(path) for path in batches]
        dropped = Counter(reason for part in parts for reason in part.get("dropped", ()))
        if not any(part["rows"] for part in parts):
            shutil.rmtree(folder)
            raise UserError(f"No prompt got an answer: {dict(dropped)}. Check the server, and --max_new_tokens.")
        write_json(folder / "summary.json", {"cut": sum(part["cut"] for part in parts), "dropped": dropped})
        write_file(
            folder / "chats.jsonl", "".join(json.dumps(row) + "\n" for part in parts for row in part["rows"]).encode()
        )

    ranks.on_main(join)
