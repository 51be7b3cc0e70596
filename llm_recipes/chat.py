"""Talks to a result in the template that it was trained with. Each line of input is one message."""

import json
import sys
from argparse import Namespace

from transformers import PreTrainedTokenizerFast, TextStreamer

from common.data.tokenizer import adds_bos
from common.errors import BadRow, UserError
from common.masking.chat import Chat, Message
from common.masking.template import Template
from fast_lm.export.opening import Result, open_result
from fast_lm.inference.generate import generate


def opening_of(result: Result) -> Chat | None:
    """Returns how the result's chats begin; None if it saw only plain text."""
    flags = result.flags
    messages = [Message("system", flags.system_prompt)] if flags.system_prompt else []
    options = json.loads(flags.chat_template_kwargs or "{}")
    return Chat(messages, None, options) if result.record.get("trained_on_chats", True) else None


def text_ids(tokenizer: PreTrainedTokenizerFast, text: str) -> list[int]:
    """Returns the tokens of a text that the model is to continue."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return [tokenizer.bos_token_id, *ids] if adds_bos(tokenizer) else ids


def run(arguments: Namespace) -> None:
    if arguments.max_new_tokens < 1 or not arguments.temperature >= 0:
        raise UserError("--max_new_tokens must be above 0, and --temperature not below it.")
    given = {name: getattr(arguments, name) for name in ("model", "dtype", "trust_remote_code", "accept")}
    result = open_result(arguments.path, **given)
    models = result.load(arguments.base and not result.is_draft, not arguments.unquantized)
    if result.is_draft:
        print("A draft changes only its target's speed, so this is the target. To see the speed, use --measure.")
        models = {"target": models["tuned"]}
    opening = opening_of(result)
    histories = {name: list(opening.messages if opening else []) for name in models}
    print(f"{'Type a message' if opening else 'This run saw plain text, so it continues what you type'}; Ctrl-D ends.")
    while True:
        if sys.stdin.isatty():
            print("you> ", end="", flush=True)
        if not (line := sys.stdin.readline()):
            return
        if not line.strip():
            continue
        for name, (model, tokenizer, _, active) in models.items():
            histories[name].append(Message("user", line.strip()))
            template, chat = Template(tokenizer), (opening or Chat([])).with_messages(histories[name])
            try:
                prompt = template.prompt_ids(chat) if opening else text_ids(tokenizer, line.rstrip("\n"))
            except BadRow as error:
                raise UserError(f"This chat cannot continue: {error}. Start a new one.") from None
            print(f"{name}> ", end="", flush=True)
            streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
            with active():
                limits = arguments.max_new_tokens, arguments.temperature
                (answer,) = generate(model, [prompt], result.stops, *limits, streamer=streamer)
            is_cut = answer[-1] not in result.stops
            histories[name].append(template.read_answer(chat, tokenizer.decode(answer if is_cut else answer[:-1])))
            if is_cut:
                print(f"(cut at --max_new_tokens {arguments.max_new_tokens})")
