"""Records -> rows of tokens and labels, with a count of everything that was cut, dropped or changed."""

import bisect
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerFast

from common.data.cells import as_number, as_text, by_name, column_name
from common.data.columns import Layout, Unwanted
from common.data.file_formats import Prose
from common.data.opening import MAX_ROW_CHARACTERS, TOO_LARGE, Record
from common.data.rows import IGNORE, Row
from common.data.shapes import Example, Tokens, UnknownColumns
from common.data.tally import Tally
from common.data.token_ids import PIECE_CHARACTERS, all_token_ids, first_token_from, leading_tokens
from common.data.tokenizer import adds_bos
from common.errors import BadRow, UserError
from common.files import hashed_fields
from common.masking.chat import Chat, Message
from common.masking.lost import lost_parts
from common.masking.outlines import Outlines
from common.masking.template import Template
from common.masking.turns import Rendered

MAX_MESSAGES = 2000
CUT = "row cut by --max_length"


@dataclass(frozen=True)
class Encoding:
    """All that shapes the rows, besides the data and the tokenizer."""

    layout: Layout
    max_length: int
    vocab_size: int
    system_prompt: str | None = None
    skip_bad_rows: bool = False
    drop_long: bool = False
    train_on: str = "all"
    chat_template_kwargs: str | None = None  # JSON
    keep_control_tokens: bool = False
    columns: tuple[str, ...] = ()  # numbers to carry to the batches

    def hashed(self) -> dict[str, Any]:
        """Returns the settings as they go into a cache's key."""
        layout = hashed_fields(self.layout, "prompt_field response_field text_field split_text prompts_suffice")
        return hashed_fields(self, "max_length vocab_size system_prompt skip_bad_rows drop_long") | {"layout": layout}

    def examples(self, records: Iterable[Record], tally: Tally) -> Iterator[tuple[Record, Example]]:
        """Yields each usable record with the chat, tokens or text in it."""
        understood, options = False, json.loads(self.chat_template_kwargs or "{}")
        for record in records:
            unused: set[str] = set()
            try:
                # Text files have no columns, whatever the flags say about the other files.
                is_prose = isinstance(record.value, Prose)
                if is_prose and self.layout.group:
                    raise UnknownColumns(f"this recipe needs the columns {list(self.layout.group)}, not plain text.")
                value = _take_numbers(record, self.columns)
                example = value if is_prose else self.layout.recognise(value, unused)
            except Unwanted as reason:
                tally.drop(str(reason), record.origin)
                continue
            except BadRow as error:
                if isinstance(error, UnknownColumns) and not (understood or self.skip_bad_rows):
                    raise UserError(f"{record.origin}: {error}") from None
                self.reject(record, error, tally)
                continue
            understood = True
            tally.leave_unused(unused)
            if isinstance(example, Chat | list):
                for chat in example if isinstance(example, list) else [example]:
                    chat.options = options | chat.options
                    if self.system_prompt and chat.messages[0].role != "system":
                        chat.messages.insert(0, Message("system", self.system_prompt))
            elif (self.system_prompt or options or self.train_on != "all") and not record.continues:
                tally.note("text or tokens, which flags such as --system_prompt do not change", record.origin)
            yield record, example

    def reject(self, record: Record, error: BadRow, tally: Tally) -> None:
        """Stops at a bad row, or counts it under --skip_bad_rows."""
        if not self.skip_bad_rows:
            cause = str(error).rstrip(".")
            raise UserError(f"{record.origin}: {cause}. Fix the row, or skip such rows with --skip_bad_rows.") from None
        tally.drop("bad row", f"{record.origin}: {error}")


def _take_numbers(record: Record, names: tuple[str, ...]) -> Any:
    """Gives the record these `columns`, and returns its value without them."""
    if not names or isinstance(record.value, Exception):
        return record.value
    row = by_name(record.value) if isinstance(record.value, dict) else {}
    record.columns = {name: as_number(row.pop(column_name(name), None), name) for name in names}
    return row


class Piece(NamedTuple):
    """A row; or, without labels, a text or a part of one that is still to be cut into rows."""

    ids: np.ndarray
    labels: np.ndarray | None
    origin: str
    continues: bool = False
    columns: dict[str, float] | None = None


class Encoder:
    """Turns records into rows of tokens and labels, and keeps their tally."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, encoding: Encoding) -> None:
        self.tokenizer, self.encoding, self.tally = tokenizer, encoding, Tally()
        self.backend, self.eos, self.eos_id = tokenizer.backend_tokenizer, tokenizer.eos_token, tokenizer.eos_token_id
        self.special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_ids = self.special_ids - {tokenizer.unk_token_id}
        self._opening = lru_cache(16)(self._tokenise_opening)
        self.bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    @cached_property
    def outlines(self) -> Outlines:
        return Outlines(self.template)

    def rows(self, records: Iterable[Record]) -> Iterator[Row]:
        """Does both halves of the work in this process."""
        return self.rows_of(self.pieces(records, self.tally))

    def pieces(self, records: Iterable[Record], tally: Tally) -> Iterator[Piece]:
        """The slow half, in which no record depends on another."""
        for record, example in self.encoding.examples(records, tally):
            try:
                for piece in self._pieces_of(example, record, tally):
                    yield piece._replace(columns=record.columns) if record.columns else piece
            except BadRow as error:
                self.encoding.reject(record, error, tally)

    def _pieces_of(self, example: Example, record: Record, tally: Tally) -> Iterable[Piece]:
        if isinstance(example, str):
            ids = all_token_ids(self.backend, as_text(example, "the text"))
            return [Piece(ids, None, record.origin, record.continues)]
        if isinstance(example, Tokens):
            return self._fit(record.origin, *self._ready_tokens(example), tally)
        if isinstance(example, Chat):
            return self._chat(example, record.origin, tally)
        return self._group(example, record.origin, tally)

    def _chat(self, chat: Chat, origin: str, tally: Tally) -> Iterator[Piece]:
        for number, rendered in enumerate(self._render(chat, origin, tally)):
            if not number:
                rendered.notes.update(lost_parts(self.template.for_chat(chat), chat))
            if any(message.tool_calls for message in chat.messages):
                tally.calls.update(rows=1, dropped=int("tool call dropped by the template" in rendered.notes))
            ids, labels = self._label(rendered, origin, tally)
            if len(rendered.text) > PIECE_CHARACTERS and rendered.trained and len(ids) > self.encoding.max_length:
                end = len(all_token_ids(self.backend, rendered.text[: rendered.trained[-1][1]]))  # `ids` may be a part
            else:
                end = 0
            yield from self._fit(origin, ids, labels, tally, end)

    def _group(self, chats: list[Chat], origin: str, tally: Tally) -> Iterator[Piece]:
        """Yields the chats as one row, unless one of them is dropped, or nothing tells them apart."""
        members, own = [], Tally()
        for chat in chats:
            if len(pieces := list(self._chat(chat, origin, own))) > 1:
                raise BadRow("--train_on each would split an answer of several messages")
            if not pieces or pieces[0].labels is None:
                break
            members.append(Row.of(pieces[0].ids, pieces[0].labels, origin))
        was_cut = bool(own.notes.pop(CUT, 0))
        tally.add(own)
        if len(members) < len(chats):
            return
        if len(members) > 1 and all(np.array_equal(row.input_ids, members[0].input_ids) for row in members):
            tally.drop("answers that are the same" + " within --max_length" * was_cut, origin)
            return
        if was_cut:
            tally.note(CUT, origin)
        group = Row.group(members)
        yield Piece(group.input_ids, group.labels, origin)

    def rows_of(self, pieces: Iterable[Piece]) -> Iterator[Row]:
        """The quick half, which cuts texts into rows. They overlap by one token, so every token but the very first is
        predicted once."""
        limit, unfinished = self.encoding.max_length, None
        for ids, labels, origin, continues, columns in pieces:
            if len(ids) and ids.max() >= self.encoding.vocab_size:
                raise UserError(
                    f"{origin}: the tokenizer gives the id {ids.max()}, but the model has only "
                    f"{self.encoding.vocab_size} embeddings. Use the tokenizer that belongs to the model."
                )
            if labels is not None:
                yield Row.of(ids, labels, origin, columns)
                continue
            if unfinished is not None:
                ids = np.concatenate([unfinished, ids])
            elif len(ids) and self.bos and ids[0] != self.bos[0]:
                ids = np.insert(ids, 0, self.bos)
            if len(ids) and not continues and ids[-1] != self.eos_id:
                ids = np.insert(ids, len(ids), self.eos_id)
            if unfinished is None and len(ids) < 2:
                self.tally.drop("nothing to train", origin)
            if unfinished is None and len(ids) > limit:
                self.tally.note("long text split into windows, with nothing lost", origin)
            while len(ids) >= (limit if continues else 2):
                yield Row.of(ids[:limit], ids[:limit], origin, columns)
                ids = ids[limit - 1 :]
            unfinished = ids if continues else None

    def _ready_tokens(self, example: Tokens) -> tuple[np.ndarray, np.ndarray]:
        for token in itertools.chain(example.input_ids, (label for label in example.labels if label != IGNORE)):
            if not 0 <= token < self.encoding.vocab_size:
                raise BadRow(f"the id {token} is outside the model's vocabulary of {self.encoding.vocab_size}")
        return np.array(example.input_ids, dtype=np.int32), np.array(example.labels, dtype=np.int32)

    def _render(self, chat: Chat, origin: str, tally: Tally) -> Iterator[Rendered]:
        """Yields the chat's text, or with `--train_on each` that of the chat up to each answer."""
        if sum(len(message.content) for message in chat.messages) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        if len(chat.messages) > MAX_MESSAGES:
            raise BadRow(f"the chat has more than the limit of {MAX_MESSAGES:,} messages")
        template = self.template.for_chat(chat)
        tally.leave_unused(f"template argument '{key}'" for key in chat.options if not template.reads(key))
        answers = [index for index, message in enumerate(chat.messages) if message.role == "assistant"]
        for message in map(chat.messages.__getitem__, answers):  # data prepared by hand often has the stop token
            for stop in (*template.stops, self.eos):
                if stop in template.added_tokens and message.content.rstrip().endswith(stop):
                    message.content = message.content.rstrip().removesuffix(stop)
                    tally.note("answer that already ended with the stop token", origin)
            if not message.trained:
                tally.note("answer that is marked as not to be trained, or is part of the prompt", origin)
        wanted = [index for index in answers if chat.messages[index].trained]
        if self.encoding.train_on == "all" or not wanted:
            yield self.outlines.render(chat)
            return
        history = [dataclasses.replace(message, trained=False) for message in chat.messages]
        if self.encoding.train_on == "last":
            history[answers[-1]] = chat.messages[answers[-1]]
            yield self.outlines.render(chat.with_messages(history))
        for index in wanted if self.encoding.train_on == "each" else ():
            yield self.outlines.render(chat.with_messages([*history[:index], chat.messages[index]]))

    def _tokenise_opening(self, text: str) -> tuple[int, tuple[np.ndarray, np.ndarray]]:
        """Takes what the template writes before the first message, which most rows share. Returns the characters,
        ids and labels before its last control token, where the tokenizer starts afresh."""
        tokens = self.backend.encode(text, add_special_tokens=False)
        count = max((index for index, token in enumerate(tokens.ids) if token in self.control_ids), default=0)
        end = tokens.token_to_chars(count)[0] if count else 0
        if self.backend.encode(text[end:], add_special_tokens=False).ids != tokens.ids[count:]:
            count = end = 0
        return end, (np.array(tokens.ids[:count], dtype=np.int32), np.full(count, IGNORE, dtype=np.int32))

    def _label(self, rendered: Rendered, origin: str, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        as_text(rendered.text, "the chat")
        skipped, opening = self._opening(rendered.text[: min(rendered.quoted + rendered.trained, default=(0,))[0]])
        text = rendered.text[skipped:]
        trained, quoted = (
            [(a - skipped, b - skipped) for a, b in spans] for spans in (rendered.trained, rendered.quoted)
        )
        tokens = leading_tokens(self.backend, text, self.encoding.max_length)
        for what, count in rendered.notes.items():
            tally.note(what, origin, count)
        listed = tokens.ids
        ids, labels = np.array(listed, dtype=np.int32), np.full(len(listed), IGNORE, dtype=np.int32)
        for start, end in trained:
            first, last = first_token_from(tokens, start), first_token_from(tokens, end)
            while first and tokens.token_to_chars(first - 1)[1] > start:  # it begins with a space before the answer
                first -= 1
            if first == len(ids):  # beyond what was tokenised, and so beyond --max_length
                labels[-1] = ids[-1]
            elif first < last:
                labels[first:last] = ids[first:last]
                tally.stop_tokens.update(listed[last - 1 : last] if tokens.token_to_chars(last - 1)[1] >= end else ())
        # A control token that the user's text merely spells out must not end a turn or open one.
        quoted, kept, done = sorted(quoted), [opening], 0
        reach = list(itertools.accumulate((end for _, end in quoted), max))  # spans may nest
        for index in [index for index, token in enumerate(listed) if token in self.special_ids]:
            start, end = tokens.token_to_chars(index)
            if not (before := bisect.bisect_left(quoted, (end,))) or reach[before - 1] <= start:
                continue
            if listed[index] == self.tokenizer.unk_token_id and self.tokenizer.unk_token not in rendered.text:
                tally.note("character that the tokenizer does not know", origin)
            elif not self.encoding.keep_control_tokens:
                self.backend.encode_special_tokens = True
                plain = np.array(self.backend.encode(text[start:end], add_special_tokens=False).ids)
                self.backend.encode_special_tokens = False
                plain_labels = plain if labels[index] != IGNORE else np.full_like(plain, IGNORE)
                kept += [(ids[done:index], labels[done:index]), (plain, plain_labels)]
                done = index + 1
                tally.note("control token in a message, kept as plain text", origin)
        ids, labels = map(np.concatenate, zip(*kept, (ids[done:], labels[done:]), strict=True))
        return ids, labels

    def _fit(self, origin: str, ids: np.ndarray, labels: np.ndarray, tally: Tally, end: int = 0) -> Iterator[Piece]:
        """Cuts or drops a long row. `end` is where its last answer ends, if the labels do not show that."""
        limit = self.encoding.max_length
        tally.rows_with_answers += 1
        if len(ids) > limit and (end := end or int(np.flatnonzero(labels != IGNORE).max(initial=0)) + 1) > limit:
            tally.answer_ends[end + -end % 8] += 1
        if labels[1:].max(initial=IGNORE) == IGNORE:
            tally.drop("nothing to train", origin)
        elif len(ids) <= limit:
            yield Piece(ids, labels, origin)
        elif self.encoding.drop_long:
            tally.drop("longer than --max_length", origin)
        elif not (labels[1:limit] != IGNORE).any():
            tally.drop("nothing to train within --max_length", origin)
        else:
            tally.note(CUT, origin)
            yield Piece(ids[:limit].copy(), labels[:limit].copy(), origin)
