"""Reads the prompts of a data file, to be answered."""

import numpy as np
from transformers import PreTrainedTokenizerFast

from common.console import say
from common.data.prepare import encoding_of, source_of
from common.data.stats import DataStats
from common.errors import BadRow, UserError
from common.flags import Flags
from common.masking.chat import Chat
from common.masking.template import Template


def read_prompts(
    name: str, flags: Flags, tokenizer: PreTrainedTokenizerFast, limit: int | None, held_out: bool = False
) -> list[Chat]:
    """Returns at most `limit` chats of a file, chosen by the seed. Prompts alone are enough."""
    encoding, stats, template = encoding_of(flags, prompts_suffice=True), DataStats(), Template(tokenizer)
    chats = []
    (source := source_of(name, flags, held_out)).show()
    for record, example in encoding.examples(source.records(encoding.layout), stats):
        try:
            if not isinstance(example, Chat) or not any(message.role == "user" for message in example.messages):
                raise BadRow("there is no prompt in it")
            template.render(first_prompt(example), prompt=True)
            chats.append(example)
        except BadRow as error:
            encoding.reject(record, error, stats)
    if not chats:
        raise UserError(f"{name} has no prompts. Check the file.")
    say("\n".join([f"{name}: {len(chats):,} prompts", *stats.lines()]))
    chosen = np.sort(np.random.default_rng(flags.seed).permutation(len(chats))[:limit])
    return [chats[index] for index in chosen]


def first_prompt(chat: Chat) -> Chat:
    """Returns the chat up to its first user message."""
    asked = next(index for index, message in enumerate(chat.messages) if message.role == "user")
    return chat.with_messages(chat.messages[: asked + 1])


def first_prompt_ids(flags: Flags, tokenizer: PreTrainedTokenizerFast) -> list[list[int]]:
    """Returns the tokens of the first prompt of each chat in --data, at most --max_samples of them."""
    chats, template = (
        read_prompts(str(flags.data), flags, tokenizer, flags.max_samples, held_out=True),
        Template(tokenizer),
    )
    return [template.prompt_ids(first_prompt(chat)) for chat in chats]
