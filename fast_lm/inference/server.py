"""Answers from an OpenAI-compatible server."""

import contextlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common import ranks
from common.console import say
from common.errors import BadRow, UserError
from common.masking.chat import Chat, Message, as_openai_row
from fast_lm.inference.generate import Answer, Answerer

RETRIES = 8  # of a request that meets a busy or failing server; the client waits longer each time
TRIES_FOR_AN_ANSWER = 3
TOO_LONG = re.compile(r"context.(length|size|window)|too long|too many tokens|max_model_len|longer than", re.IGNORECASE)


class Server:
    """A client with retries. The server's key, if it wants one, is read from REGENERATE_API_KEY."""

    def __init__(self, url: str, flag: str) -> None:
        import openai

        if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
            raise UserError(f"{flag} must look like http://localhost:8000/v1; put any key in REGENERATE_API_KEY.")
        self.url, self.flag = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1", flag
        self.model = ""
        self.is_ollama = False
        # Never without a key: the client would send OPENAI_API_KEY to this server.
        self.key = os.environ.get("REGENERATE_API_KEY")
        self.client = openai.OpenAI(base_url=self.url, api_key=self.key or "none", timeout=1800, max_retries=RETRIES)

    def ask(self, endpoint: Any, **body: Any) -> dict[str, Any]:
        """Returns the first choice. A prompt that is too long for the server is a BadRow."""
        import openai

        try:
            return dict(json.loads(endpoint.with_raw_response.create(**body).content)["choices"][0])
        except (openai.OpenAIError, ValueError, LookupError, TypeError) as error:
            cause = (
                f"{error.status_code} {error.response.text[:500]}"
                if isinstance(error, openai.APIStatusError)
                else repr(error)
            )
            if getattr(error, "status_code", 0) in (400, 413, 422) and (
                TOO_LONG.search(cause) or cause.startswith("413")
            ):
                raise BadRow("prompt that is too long for the server") from None
            raise UserError(
                f"{self.url} gave no answer: {cause.replace(self.key, '***') if self.key else cause}. "
                f"Check {self.flag} and the server, and run the same command again."
            ) from None

    def choose_model(self, name: str | None) -> None:
        """Sets the model that `complete` asks for. Only a server with one model needs no name."""
        import openai

        try:
            entries = self.client.models.list().data
            listed = [model.id for model in entries]
        except (openai.OpenAIError, AttributeError, TypeError) as error:
            raise UserError(f"{self.url} gave no answer: {error}. Check {self.flag} and the server.") from None
        # Ollama lists NAME:latest, and SGLang takes BASE:ADAPTER.
        is_listed = name and (name in listed or f"{name}:latest" in listed or set(name.split(":")) <= set(listed))
        if not (is_listed or (not name and len(listed) == 1)):
            raise UserError(f"{self.url} serves {listed}. Name one of them with --served_model.")
        self.model = name or listed[0]
        if any(getattr(x, "owned_by", "") == "sglang" and x.id == name and getattr(x, "parent", None) for x in entries):
            raise UserError(f"SGLang answers {name} with its base model. Give --served_model BASE:{name}.")
        with contextlib.suppress(openai.OpenAIError, ValueError, TypeError):
            self.is_ollama = "version" in self.client.get(f"{self.url.removesuffix('/v1')}/api/version", cast_to=object)
        say(f"Scoring the model {self.model} of {self.url}")

    def complete(self, prompt: str, max_new_tokens: int) -> tuple[str, bool]:
        """Returns the greedy continuation of a text, and whether the limit cut it."""
        try:
            if self.is_ollama:  # its completions would wrap the prompt in the template again
                options = {"temperature": 0, "repeat_penalty": 1, "num_predict": max_new_tokens}
                body = {"model": self.model, "prompt": prompt, "raw": True, "stream": False, "options": options}
                answer = self.client.post(f"{self.url.removesuffix('/v1')}/api/generate", body=body, cast_to=object)
                return answer["response"], answer.get("done_reason") == "length"
            body = {"model": self.model, "prompt": prompt, "temperature": 0, "max_tokens": max_new_tokens}
            choice = self.ask(self.client.completions, **body, extra_body={"skip_special_tokens": False})
        except UserError:
            raise
        except Exception as error:  # the client's own errors, or a prompt that is too long
            raise UserError(f"{self.url} gave no answer: {error}. Check {self.flag} and the server.") from None
        return choice.get("text") or "", choice.get("finish_reason") == "length"


def server_answerer(url: str, model: str, max_new_tokens: int, temperature: float = 0.0) -> Answerer:
    """Returns a function that asks the server. All ranks together have about one batch of requests open."""
    server = Server(url, "--regenerate_url")

    def ask(chat: Chat) -> Answer:
        body = as_openai_row(chat) | {"model": model, "temperature": temperature, "max_tokens": max_new_tokens}
        body["extra_body"] = {"chat_template_kwargs": body.pop("chat_template_kwargs")} if chat.options else None
        for _ in range(TRIES_FOR_AN_ANSWER):
            try:
                choice = server.ask(server.client.chat.completions, **body)
            except BadRow as reason:
                return reason
            message, ending = choice.get("message") or {}, choice.get("finish_reason") or "stop"
            text, thought = (
                message.get("content") or "",
                message.get("reasoning_content") or message.get("reasoning") or "",
            )
            if (ending == "stop" and text.strip()) or (ending == "length" and (text + thought).strip()):
                return Message("assistant", text, thought), ending == "length"
        return BadRow("empty answer" if ending in ("stop", "length") else f"answer that ended with '{ending}'")

    def answer(chats: list[Chat]) -> list[Answer]:
        pool = ThreadPoolExecutor(max(1, len(chats) // ranks.world_size()))
        try:
            return list(pool.map(ask, chats))
        finally:
            pool.shutdown(cancel_futures=True)

    return answer
