"""Records -> rows of tokens and labels, with a count of everything that was cut, dropped or changed."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from common.console import Progress
from common.data.columns import Layout, Tokens, UnknownColumns, as_text
from common.data.file_formats import MAX_ROW_CHARACTERS, TOO_LARGE, Prose, Record
from common.data.rows import IGNORE, Row
from common.data.tokenizer import adds_bos
from common.errors import BadRow, UserError
from common.files import hashed_fields
from common.masking.chat import Chat, Message
from common.masking.template import Template
from common.masking.turns import Rendered, render_with_spans

BATCH_CHARACTERS = 2**17
MAX_MESSAGES = 2000


@dataclass
class Tally:
    """Counts the rows that were dropped or changed, and keeps the first place of each kind."""

    dropped: Counter[str] = field(default_factory=Counter)  # reason -> rows
    notes: Counter[str] = field(default_factory=Counter)  # what happened to rows that were kept -> times
    examples: dict[str, str] = field(default_factory=dict)  # reason or note -> where it first happened
    stop_tokens: set[int] = field(default_factory=set)

    def drop(self, reason: str, origin: str) -> None:
        self.dropped[reason] += 1
        self.examples.setdefault(reason, origin)

    def note(self, what: str, origin: str, count: int = 1) -> None:
        self.notes[what] += count
        self.examples.setdefault(what, origin)


@dataclass(frozen=True)
class Encoding:
    """All that shapes the rows, besides the data and the tokenizer."""

    layout: Layout
    max_length: int
    vocab_size: int
    system_prompt: str | None = None
    skip_bad_rows: bool = False
    drop_long: bool = False

    def hashed(self) -> dict[str, Any]:
        """Returns the settings as they go into a cache's key."""
        layout = hashed_fields(self.layout, "prompt_field response_field text_field split_text prompts_suffice")
        return hashed_fields(self, "max_length vocab_size system_prompt skip_bad_rows drop_long") | {"layout": layout}

    def examples(self, records: Iterable[Record], tally: Tally) -> Iterator[tuple[Record, Chat | Tokens | str]]:
        """Yields each usable record with the chat, tokens or text in it."""
        understood = False
        for record in records:
            try:
                # Text files have no columns, whatever the flags say about the other files.
                example = record.value if isinstance(record.value, Prose) else self.layout.recognise(record.value)
            except BadRow as error:
                if isinstance(error, UnknownColumns) and not (understood or self.skip_bad_rows):
                    raise UserError(f"{record.origin}: {error}") from None
                self.reject(record, error, tally)
                continue
            understood = True
            if isinstance(example, Chat) and self.system_prompt and example.messages[0].role != "system":
                example.messages.insert(0, Message("system", self.system_prompt))
            yield record, example

    def reject(self, record: Record, error: BadRow, tally: Tally) -> None:
        """Stops at a bad row, or counts it under --skip_bad_rows."""
        if not self.skip_bad_rows:
            cause = str(error).rstrip(".")
            raise UserError(f"{record.origin}: {cause}. Fix the row, or skip such rows with --skip_bad_rows.") from None
        tally.drop("bad row", f"{record.origin}: {error}")


class Encoder:
    """Turns records into rows of tokens and labels, and keeps their tally."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, encoding: Encoding) -> None:
        self.tokenizer, self.encoding, self.tally = tokenizer, encoding, Tally()
        self.special_ids = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        self.bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self.unfinished: list[int] | None = None  # the end of a text that goes on in the next record

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    def rows(self, records: Iterable[Record]) -> Iterator[Row]:
        with Progress("tokenising", None, "rows") as progress:
            for batch in self._rendered_batches(records):
                texts = [item.text if isinstance(item, Rendered) else item for _, item in batch]
                texts = [text if isinstance(text, str) else "" for text in texts]
                encoded = self.tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
                for (record, item), tokens in zip(batch, encoded, strict=True):
                    if isinstance(item, str):
                        yield from self._windows(record, tokens.ids)
                    elif isinstance(item, Tokens):
                        yield from self._fit(record, np.array(item.input_ids), np.array(item.labels))
                    else:
                        yield from self._fit(record, *self._label(record, item, tokens))
                progress.advance(len(batch))

    def _rendered_batches(self, records: Iterable[Record]) -> Iterator[list[tuple[Record, Rendered | Tokens | str]]]:
        batch, size = [], 0
        for record, example in self.encoding.examples(records, self.tally):
            try:
                item = self._render(example)
            except BadRow as error:
                self.encoding.reject(record, error, self.tally)
                continue
            batch.append((record, item))
            size += 1 + len(item if isinstance(item, str) else item.text if isinstance(item, Rendered) else item.labels)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _render(self, example: Chat | Tokens | str) -> Rendered | Tokens | str:
        if isinstance(example, Tokens):
            for token in itertools.chain(example.input_ids, (label for label in example.labels if label != IGNORE)):
                if not 0 <= token < self.encoding.vocab_size:
                    raise BadRow(f"the id {token} is outside the model's vocabulary of {self.encoding.vocab_size}")
            return example
        if isinstance(example, Chat):
            if sum(len(message.content) for message in example.messages) > MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LARGE)
            if len(example.messages) > MAX_MESSAGES:
                raise BadRow(f"the chat has more than the limit of {MAX_MESSAGES:,} messages")
            for message in example.messages:
                if message.role == "assistant":  # data prepared by hand often ends an answer with the stop token
                    for stop in (*self.template.stops, self.tokenizer.eos_token):
                        if stop in self.template.added_tokens and message.content.rstrip().endswith(stop):
                            message.content = message.content.rstrip().removesuffix(stop)
                            self.tally.notes["answer that already ended with the stop token"] += 1
            rendered = render_with_spans(self.template, example)
            as_text(rendered.text, "the chat")
            return rendered
        return as_text(example, "the text")

    def _label(self, record: Record, rendered: Rendered, tokens: tokenizers.Encoding) -> tuple[np.ndarray, np.ndarray]:
        for what, count in rendered.notes.items():
            self.tally.note(what, record.origin, count)
        ids = np.array(tokens.ids, dtype=np.int64)
        starts, ends = np.array(tokens.offsets, dtype=np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in rendered.trained:
            inside = (starts < end) & ((ends > start) | (starts >= start))
            trained |= inside
            self.tally.stop_tokens.update(ids[inside][-1:].tolist())
        # A control token that the user's text merely spells out must not end a turn or open one.
        for index in np.flatnonzero(np.isin(ids, self.special_ids))[::-1]:
            if any(start < ends[index] and starts[index] < end for start, end in rendered.quoted):
                if ids[index] == self.tokenizer.unk_token_id and self.tokenizer.unk_token not in rendered.text:
                    self.tally.note("character that the tokenizer does not know", record.origin)
                    continue
                spelled = rendered.text[starts[index] : ends[index]]
                plain = self.tokenizer.encode(spelled, add_special_tokens=False, split_special_tokens=True)
                self.tokenizer.backend_tokenizer.encode_special_tokens = False  # that call leaves it switched on
                ids = np.concatenate([ids[:index], plain, ids[index + 1 :]])
                trained = np.concatenate([trained[:index], [trained[index]] * len(plain), trained[index + 1 :]])
                self.tally.note("control token in a message, kept as plain text", record.origin)
        return ids, np.where(trained, ids, IGNORE)

    def _fit(self, record: Record, ids: np.ndarray, labels: np.ndarray) -> Iterator[Row]:
        limit = self.encoding.max_length
        if not (labels[1:] != IGNORE).any():
            self.tally.drop("nothing to train", record.origin)
        elif len(ids) > limit and self.encoding.drop_long:
            self.tally.drop("longer than --max_length", record.origin)
        elif not (labels[1:limit] != IGNORE).any():
            self.tally.drop("nothing to train within --max_length", record.origin)
        else:
            if len(ids) > limit:
                self.tally.note("row cut by --max_length", record.origin)
            yield self._row(record, ids[:limit], labels[:limit])

    def _windows(self, record: Record, ids: list[int]) -> Iterator[Row]:
        """Cuts a text into rows. They overlap by one token, so every token but the very first is predicted once."""
        if self.unfinished is not None:
            ids = self.unfinished + ids
        elif not ids:
            self.tally.drop("nothing to train", record.origin)
            return
        elif ids[:1] != self.bos:
            ids = self.bos + ids
        if not record.continues and ids[-1] != self.tokenizer.eos_token_id:
            ids = [*ids, self.tokenizer.eos_token_id]
        if len(ids) < 2 and self.unfinished is None:
            self.tally.drop("nothing to train", record.origin)
        limit, start = self.encoding.max_length, 0
        if len(ids) > limit and self.unfinished is None:
            self.tally.note("long text split into windows, with nothing lost", record.origin)
        while len(ids) - start >= (limit if record.continues else 2):
            window = np.array(ids[start : start + limit])
            yield self._row(record, window, window)
            start += limit - 1
        self.unfinished = ids[start:] if record.continues else None

    def _row(self, record: Record, ids: np.ndarray, labels: np.ndarray) -> Row:
        if ids.max() >= self.encoding.vocab_size:
            raise UserError(
                f"{record.origin}: the tokenizer gives the id {ids.max()}, but the model has only "
                f"{self.encoding.vocab_size} embeddings. Use the tokenizer that belongs to the model."
            )
        return Row.of(ids, labels, record.origin)
