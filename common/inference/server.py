"""Greedy answers from an OpenAI-compatible server."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from common.errors import UserError
from common.inference.generate import Answerer
from common.masking.chat import Chat, as_openai_row

RETRIES = 5


def server_answerer(url: str, model: str, max_new_tokens: int) -> Answerer:
    """Returns a function that asks the server. Its key, if it wants one, is read from REGENERATE_API_KEY."""
    import openai

    if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
        raise UserError("--regenerate_url must look like http://localhost:8000/v1; put any key in REGENERATE_API_KEY.")
    url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
    # Never without a key: the client would send OPENAI_API_KEY to this server.
    key = os.environ.get("REGENERATE_API_KEY") or "none"
    client = openai.OpenAI(base_url=url, api_key=key, timeout=1800, max_retries=RETRIES)

    def ask(chat: Chat) -> tuple[str, bool]:
        body = as_openai_row(chat) | {"model": model, "temperature": 0, "max_tokens": max_new_tokens}
        body["extra_body"] = {"chat_template_kwargs": body.pop("chat_template_kwargs")} if chat.options else None
        try:
            choice = json.loads(client.chat.completions.with_raw_response.create(**body).content)["choices"][0]
            thought = choice["message"].get("reasoning_content") or choice["message"].get("reasoning")
            text = (f"<think>{thought}</think>" if thought else "") + (choice["message"]["content"] or "")
            return text, choice.get("finish_reason") == "length"
        except (openai.OpenAIError, ValueError, LookupError) as error:
            cause = str(error).replace(key, "***") if key != "none" else error
            raise UserError(
                f"{url} gave no answer for the model {model}: {cause}. Check --regenerate_url and the server; "
                "the same command keeps the finished batches."
            ) from None

    def answer(chats: list[Chat]) -> list[tuple[str, bool]]:
        with ThreadPoolExecutor(len(chats)) as pool:
            return list(pool.map(ask, chats))

    return answer
