"""Records -> rows of tokens and labels, with a count of everything that was cut, dropped or changed."""

import bisect
import dataclasses
import itertools
import json
import sys
from collections import Counter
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
from common.data.shapes import Completion, Example, Tokens, UnknownColumns
from common.data.stats import DataStats
from common.data.token_ids import all_token_ids, all_tokens, first_token_from
from common.data.tokenizer import adds_bos
from common.errors import BadRow, UserError
from common.files import hashed_fields
from common.masking.chat import Chat, Message
from common.masking.lost import lost_parts
from common.masking.outlines import Outlines
from common.masking.template import Template
from common.masking.turns import CLOSED_THOUGHT, EARLIER_REASONING, OPEN_THOUGHT, Rendered, Span

Replacements = dict[int, tuple[np.ndarray, np.ndarray]]  # a token's place -> the ids and labels to put there
MAX_MESSAGES = 2000
CUT = "row cut by --max_length"
BEYOND_LIMIT = "nothing to train within --max_length"
SPLIT = "chat split into a row for each answer, so that each has the prompt of inference"
OTHER_PROMPT = "chat with an answer behind another prompt than inference sends"
CHAT_AS_TEXT = "text that is a chat in the template already"
NO_PROMPT = "it is plain text, and this recipe needs a prompt. If it is one, name it with --prompt_field"
UNANSWERED = "prompt without an answer"
STAND_IN = "(the model's own answer)"  # in such a prompt's row, to mark where an answer begins
DOUBTFUL_COLUMN = "row with an unused column that may change its meaning: "


@dataclass(frozen=True)
class TokenizeOptions:
    """All that shapes the rows, besides the data and the tokenizer."""

    layout: Layout
    max_length: int  # of a row; with `keeps_long`, only of a window of plain text
    vocab_size: int
    system_prompt: str | None = None
    skip_bad_rows: bool = False
    drop_long: bool = False
    train_on: str | None = "all"  # None: all, unless only a row for each answer gives them their prompts
    chat_template_kwargs: str | None = None  # JSON
    keep_control_tokens: bool = False
    columns: tuple[str, ...] = ()  # numbers to carry to the batches
    keeps_long: bool = False
    asks: bool = False  # the rows are questions, so even an answer that cannot follow its prompt stands behind it

    @property
    def limit(self) -> int:
        """The most tokens in a chat, or in a row that is tokens already."""
        return sys.maxsize if self.keeps_long else self.max_length

    def hashed(self) -> dict[str, Any]:
        """Returns the settings as they go into a cache's key."""
        layout = hashed_fields(self.layout, "prompt_field response_field text_field split_text prompts_suffice")
        return hashed_fields(self, "max_length vocab_size system_prompt skip_bad_rows drop_long") | {"layout": layout}

    def examples(self, records: Iterable[Record], stats: DataStats) -> Iterator[tuple[Record, Example]]:
        """Yields each usable record with the chat, tokens or text in it."""
        understood, options = False, json.loads(self.chat_template_kwargs or "{}")
        for record in records:
            unused: set[str] = set()
            doubtful: set[str] = set()
            try:
                # Text files have no columns, whatever the flags say about the other files.
                is_prose = isinstance(record.value, Prose)
                if is_prose and self.layout.group:
                    raise UnknownColumns(f"this recipe needs the columns {list(self.layout.group)}, not plain text.")
                value = _take_numbers(record, self.columns)
                example = value if is_prose else self.layout.recognise(value, unused, doubtful)
            except Unwanted as reason:
                stats.drop(str(reason), record.origin)
                continue
            except BadRow as error:
                if isinstance(error, UnknownColumns) and not (understood or self.skip_bad_rows):
                    raise UserError(f"{record.origin}: {error}") from None
                self.reject(record, error, stats)
                continue
            understood = True
            stats.leave_unused(unused)
            for name in doubtful:
                stats.note(DOUBTFUL_COLUMN + name, record.origin)
            members = example if isinstance(example, list) else [example]
            if chats := [member for member in members if isinstance(member, Chat)]:
                for chat in chats:
                    chat.options = options | chat.options
                    if self.system_prompt and chat.messages[0].role != "system":
                        chat.messages.insert(0, Message("system", self.system_prompt))
            elif (self.system_prompt or options or self.train_on in ("last", "each")) and not record.continues:
                stats.note("text or tokens, which flags such as --system_prompt do not change", record.origin)
            yield record, example

    def reject(self, record: Record, error: BadRow, stats: DataStats) -> None:
        """Stops at a bad row, or counts it under --skip_bad_rows."""
        if not self.skip_bad_rows:
            cause = str(error).rstrip(".")
            raise UserError(f"{record.origin}: {cause}. Fix the row, or skip such rows with --skip_bad_rows.") from None
        stats.drop("bad row", f"{record.origin}: {error}")


def _take_numbers(record: Record, names: tuple[str, ...]) -> Any:
    """Gives the record these `columns`, and returns its value without them."""
    if not names or isinstance(record.value, Exception):
        return record.value
    row = by_name(record.value) if isinstance(record.value, dict) else {}
    record.columns = {name: as_number(row.pop(column_name(name), None), name) for name in names}
    return row


def _label_spans(tokens: Any, ids: np.ndarray, spans: list[Span], stats: DataStats) -> np.ndarray:
    """Returns labels for the tokens inside these spans of characters, and notes the token that ends each."""
    labels = np.full_like(ids, IGNORE)
    for start, end in spans:
        first, last = first_token_from(tokens, start), first_token_from(tokens, end)
        while first and tokens.token_to_chars(first - 1)[1] > start:  # it begins with a space before the answer
            first -= 1
        if first < last:
            labels[first:last] = ids[first:last]
            if tokens.token_to_chars(last - 1)[1] >= end:
                stats.stop_tokens.add(int(ids[last - 1]))
    return labels


class Piece(NamedTuple):
    """A row; or, without labels, a text or a part of one that is still to be cut into rows."""

    ids: np.ndarray
    labels: np.ndarray | None
    origin: str
    continues: bool = False
    columns: dict[str, float] | None = None


class Encoder:
    """Turns records into rows of tokens and labels, and keeps their stats."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, encoding: TokenizeOptions) -> None:
        self.tokenizer, self.encoding, self.stats = tokenizer, encoding, DataStats()
        self.backend, self.eos, self.eos_id = tokenizer.backend_tokenizer, tokenizer.eos_token, tokenizer.eos_token_id
        self.special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_ids = self.special_ids - {tokenizer.unk_token_id}
        self.control_texts = tuple(tokenizer.convert_ids_to_tokens(sorted(self.control_ids)))
        self._preamble = lru_cache(16)(self._tokenise_preamble)
        self.bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    @cached_property
    def outlines(self) -> Outlines:
        return Outlines(self.template)

    def rows(self, records: Iterable[Record]) -> Iterator[Row]:
        """Does both halves of the work in this process."""
        return self.rows_of(self.pieces(records, self.stats))

    def pieces(self, records: Iterable[Record], stats: DataStats) -> Iterator[Piece]:
        """The slow half, in which no record depends on another."""
        for record, example in self.encoding.examples(records, stats):
            try:
                for piece in self._pieces_of(example, record, stats):
                    yield piece._replace(columns=record.columns) if record.columns else piece
            except BadRow as error:
                self.encoding.reject(record, error, stats)

    def _pieces_of(self, example: Example, record: Record, stats: DataStats) -> Iterable[Piece]:
        if isinstance(example, str):
            if self.encoding.layout.prompts_suffice:
                raise BadRow(NO_PROMPT)
            if self._is_written_chat(example):
                stats.note(CHAT_AS_TEXT, record.origin)
                example = example.rstrip()  # so that a stop token at its end counts as the text's EOS
            ids = all_token_ids(self.backend, as_text(example, "the text"))
            return [Piece(ids, None, record.origin, record.continues)]
        if isinstance(example, Tokens):
            return self._fit(record.origin, *self._ready_tokens(example), stats)
        if isinstance(example, list):
            return self._group(example, record.origin, stats)
        return self._answered(example, record.origin, stats)

    def _is_written_chat(self, text: str) -> bool:
        if not text.lstrip().startswith(self.control_texts):
            return False
        try:
            return self.template.has_written(text)
        except UserError:  # a run on plain text needs no working template
            return False

    def _answered(self, example: Chat | Completion, origin: str, stats: DataStats) -> Iterator[Piece]:
        """Yields the rows of a chat, or of a text whose end is trained."""
        if isinstance(example, Completion):
            start = (self.tokenizer.bos_token if self.bos else "") + example.prompt
            text = start + example.answer.removesuffix(self.eos) + self.eos
            renderings: Iterable[Rendered] = [Rendered(text, [(len(start), len(text))], [], Counter(), False)]
        else:
            if self.encoding.layout.prompts_suffice and example.messages[-1].role != "assistant":
                example.messages.append(Message("assistant", STAND_IN))
                stats.note(UNANSWERED, origin)
            renderings = self._render(example, origin, stats)
            for what in lost_parts(self.template.for_chat(example), example):
                stats.note(what, origin)
        for rendered in renderings:
            yield from self._fit(origin, *self._tokenise_chat(rendered, origin, stats), stats)

    def _group(self, chats: list[Chat | Completion], origin: str, stats: DataStats) -> Iterator[Piece]:
        """Yields the chats as one row, unless one of them is dropped, or nothing tells them apart."""
        members, own = [], DataStats()
        for chat in chats:
            if len(pieces := list(self._answered(chat, origin, own))) > 1:
                raise BadRow("--train_on each would split an answer of several messages")
            if not pieces or pieces[0].labels is None:
                break
            members.append(Row.of(pieces[0].ids, pieces[0].labels, origin))
        was_cut = bool(own.notes.pop(CUT, 0))
        stats.add(own)
        if len(members) < len(chats):
            return
        if len(members) > 1 and all(np.array_equal(row.input_ids, members[0].input_ids) for row in members):
            where = " within --max_length" if was_cut else ""
            stats.drop(f"answers that are the same{where}", origin)
            return
        if was_cut:
            stats.note(CUT, origin)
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
                self.stats.drop("nothing to train", origin)
            if unfinished is None and len(ids) > limit:
                self.stats.note("long text split into windows, with nothing lost", origin)
            while len(ids) >= (limit if continues else 2):
                yield Row.of(ids[:limit], ids[:limit], origin, columns)
                ids = ids[limit - 1 :]
            unfinished = ids if continues else None

    def _ready_tokens(self, example: Tokens) -> tuple[np.ndarray, np.ndarray]:
        for token in itertools.chain(example.input_ids, (label for label in example.labels if label != IGNORE)):
            if not 0 <= token < self.encoding.vocab_size:
                raise BadRow(f"the id {token} is outside the model's vocabulary of {self.encoding.vocab_size}")
        return np.array(example.input_ids, dtype=np.int32), np.array(example.labels, dtype=np.int32)

    def _render(self, chat: Chat, origin: str, stats: DataStats) -> Iterator[Rendered]:
        """Yields the chat's text, or else that of the chat up to each answer."""
        if sum(len(message.content) for message in chat.messages) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        if len(chat.messages) > MAX_MESSAGES:
            raise BadRow(f"the chat has more than the limit of {MAX_MESSAGES:,} messages")
        template = self.template.for_chat(chat)
        stats.leave_unused(f"template argument '{key}'" for key in chat.options if not template.reads(key))
        answers = [index for index, message in enumerate(chat.messages) if message.role == "assistant"]
        for message in map(chat.messages.__getitem__, answers):  # data prepared by hand often has the stop token
            for stop in (*template.stops, self.eos):
                if stop in template.added_tokens and message.content.rstrip().endswith(stop):
                    message.content = message.content.rstrip().removesuffix(stop)
                    stats.note("answer that already ended with the stop token", origin)
            if not message.trained:
                stats.note("answer that is marked as not to be trained, or is part of the prompt", origin)
        mode = self.encoding.train_on
        history = [dataclasses.replace(message, trained=False) for message in chat.messages]
        wanted = [index for index in answers if chat.messages[index].trained]
        if mode == "last":
            wanted = [index for index in wanted if index == answers[-1]]
            chat = chat.with_messages([(chat.messages if i in wanted else history)[i] for i in range(len(history))])

        if mode != "each" or not wanted:
            rendered = self._text_of(chat)
            is_exact = rendered.follows_prompts and not rendered.notes[EARLIER_REASONING]
            is_one_row = len(wanted) > 1 and (mode == "all" or self.encoding.layout.group)
            if is_one_row and not rendered.follows_prompts:
                stats.note(OTHER_PROMPT, origin)
            if is_exact or is_one_row or wanted == [len(history) - 1]:
                yield rendered
                return
            if len(wanted) > 1:
                stats.note(SPLIT, origin)
        for number, index in enumerate(wanted, start=1):
            rendered = self._text_of(chat.with_messages([*history[:index], chat.messages[index]]))
            yield rendered
            # Later prompts are longer still. Only after a tool's result may they lose reasoning that this one has.
            if history[index - 1].role == "user" and self._prompt_passes_limit(rendered):
                for _ in wanted[number:]:
                    stats.drop("longer than --max_length" if self.encoding.drop_long else BEYOND_LIMIT, origin)
                return

    def _text_of(self, chat: Chat) -> Rendered:
        rendered = self.outlines.render(chat)
        if not (self.encoding.asks and (rendered.notes[OPEN_THOUGHT] or rendered.notes[CLOSED_THOUGHT])):
            return rendered
        prompt = self.template.render(chat.with_messages(chat.messages[:-1]), prompt=True)
        text = prompt + rendered.text[rendered.trained[0][0] : rendered.trained[-1][1]]
        return Rendered(text, [(len(prompt), len(text))], [], Counter())

    def _prompt_passes_limit(self, rendered: Rendered) -> bool:
        limit = self.encoding.limit
        prompt = rendered.text[: rendered.trained[0][0]] if rendered.trained else ""
        return len(prompt) > limit and len(all_token_ids(self.backend, prompt)) > limit

    def _tokenise_preamble(self, text: str) -> tuple[int, np.ndarray]:
        """Tokenises what the template writes before the first message, which most rows share. It stops before the last
        control token, where the tokenizer starts afresh. Returns the characters that it took, and their ids."""
        tokens = self.backend.encode(text, add_special_tokens=False)
        count = max((index for index, token in enumerate(tokens.ids) if token in self.control_ids), default=0)
        end = tokens.token_to_chars(count)[0] if count else 0
        if self.backend.encode(text[end:], add_special_tokens=False).ids != tokens.ids[count:]:
            count = end = 0
        return end, np.array(tokens.ids[:count], dtype=np.int32)

    def _tokenise_chat(self, rendered: Rendered, origin: str, stats: DataStats) -> tuple[np.ndarray, np.ndarray]:
        """Returns a rendered chat's ids, and the labels of the assistant's tokens."""
        as_text(rendered.text, "the chat")
        for what, count in rendered.notes.items():
            stats.note(what, origin, count)
        first_message = min((start for start, _ in rendered.quoted + rendered.trained), default=0)
        skipped, preamble = self._preamble(rendered.text[:first_message])
        rest = rendered.without_start(skipped)

        tokens = all_tokens(self.backend, rest.text)
        ids = np.array(tokens.ids, dtype=np.int32)
        labels = _label_spans(tokens, ids, rest.trained, stats)
        replacements = self._escape_control_tokens(rest, tokens, ids, labels, origin, stats)
        if rest.follows_prompts and self.encoding.train_on != "all" and self.template.generation_prompt:
            replacements |= self._split_at_prompts(rest, tokens, ids)
        id_parts, label_parts, copied = [preamble], [np.full_like(preamble, IGNORE)], 0
        for index, (new_ids, new_labels) in sorted(replacements.items()):
            id_parts += [ids[copied:index], new_ids]
            label_parts += [labels[copied:index], new_labels]
            copied = index + 1
        return np.concatenate([*id_parts, ids[copied:]]), np.concatenate([*label_parts, labels[copied:]])

    def _split_at_prompts(self, chat: Rendered, tokens: Any, ids: np.ndarray) -> Replacements:
        """Splits a token that joins a prompt and its answer, since inference tokenises the prompt alone."""
        replacements = {}
        for boundary, _ in chat.trained:
            index = first_token_from(tokens, boundary) - 1
            start, end = tokens.token_to_chars(index) if index >= 0 else (0, 0)
            if end > boundary:
                before = self._as_plain_text(chat.text[start:boundary])
                after = self._as_plain_text(chat.text[boundary:end])
                parts = np.concatenate([before, after])
                if self.backend.decode(parts.tolist()) == self.backend.decode([ids[index]]):
                    replacements[index] = parts, np.concatenate([np.full_like(before, IGNORE), after])
        return replacements

    def _escape_control_tokens(
        self, chat: Rendered, tokens: Any, ids: np.ndarray, labels: np.ndarray, origin: str, stats: DataStats
    ) -> Replacements:
        """Turns a control token that a message merely spells out into plain text, so that it ends no turn."""
        quoted = sorted(chat.quoted)
        furthest_ends = list(itertools.accumulate((end for _, end in quoted), max))  # spans may nest
        special = [index for index, token in enumerate(ids.tolist()) if token in self.special_ids]
        replacements = {}
        for index in special:
            start, end = tokens.token_to_chars(index)
            spans_before = bisect.bisect_left(quoted, (end,))
            if not spans_before or furthest_ends[spans_before - 1] <= start:  # the template wrote it
                continue
            if ids[index] == self.tokenizer.unk_token_id and self.tokenizer.unk_token not in chat.text:
                stats.note("character that the tokenizer does not know", origin)
            elif not self.encoding.keep_control_tokens:
                plain = self._as_plain_text(chat.text[start:end])
                replacements[index] = plain, np.full_like(plain, IGNORE) if labels[index] == IGNORE else plain
                stats.note("control token in a message, kept as plain text", origin)
        return replacements

    def _as_plain_text(self, text: str) -> np.ndarray:
        self.backend.encode_special_tokens = True
        ids = self.backend.encode(text, add_special_tokens=False).ids
        self.backend.encode_special_tokens = False
        return np.array(ids, dtype=np.int32)

    def _fit(self, origin: str, ids: np.ndarray, labels: np.ndarray, stats: DataStats) -> Iterator[Piece]:
        """Cuts or drops a long row."""
        limit = self.encoding.limit
        stats.rows_with_answers += 1
        stats.longest = max(stats.longest, min(len(ids), limit))
        if len(ids) > limit and (end := int(np.flatnonzero(labels != IGNORE).max(initial=0)) + 1) > limit:
            stats.answer_ends[end + -end % 8] += 1
        if labels[1:].max(initial=IGNORE) == IGNORE:
            stats.drop("nothing to train", origin)
        elif len(ids) <= limit:
            yield Piece(ids, labels, origin)
        elif self.encoding.drop_long:
            stats.drop("longer than --max_length", origin)
        elif not (labels[1:limit] != IGNORE).any():
            stats.drop(BEYOND_LIMIT, origin)
        else:
            stats.note(CUT, origin)
            yield Piece(ids[:limit].copy(), labels[:limit].copy(), origin)
