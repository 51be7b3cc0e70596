"""Tokenises a text of any length in bounded memory. The library keeps over a hundred bytes for each token."""

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

PIECE_CHARACTERS = 2**19
OVERLAP_TOKENS = 512


@dataclass
class _Joined:
    """The tokens of a long text, with the part of the library's `Encoding` that we use."""

    ids: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def token_to_chars(self, index: int) -> list[int]:
        return self.offsets[index].tolist()


def first_token_from(tokens: Any, character: int) -> int:
    """Returns the index of the first token that begins at or after this character."""
    return bisect.bisect_left(range(len(tokens)), character, key=lambda index: tokens.token_to_chars(index)[0])


def all_tokens(backend: Tokenizer, text: str) -> Any:
    """Returns a text's tokens, with the characters of each."""
    return _in_pieces(backend, text, with_offsets=True) or backend.encode(text, add_special_tokens=False)


def all_token_ids(backend: Tokenizer, text: str) -> np.ndarray:
    """Returns only the ids of a text's tokens, which is faster."""
    joined = _in_pieces(backend, text, with_offsets=False)
    tokens = joined or backend.encode_batch_fast([text], add_special_tokens=False)[0]
    return np.array(tokens.ids, dtype=np.int32)


def _in_pieces(backend: Tokenizer, text: str, with_offsets: bool) -> _Joined | None:
    """Tokenises a long text in pieces that overlap. Returns None if it is short, or they disagree where they meet."""
    id_parts: list[np.ndarray] = []
    offset_parts = [np.empty((0, 2), dtype=np.int32)]
    start = seam = 0
    while len(text) > PIECE_CHARACTERS:
        tokens: Any = backend.encode(text[start : start + PIECE_CHARACTERS], add_special_tokens=False)
        ids = np.array(tokens.ids, dtype=np.int32)
        first, end = 0, len(ids)
        if id_parts:
            first = first_token_from(tokens, seam - start)
            if first == len(ids) or tokens.token_to_chars(first)[0] != seam - start:
                return None
            if not np.array_equal(ids[:first][-16:], id_parts[-1][-16:]):
                return None
        is_last = start + PIECE_CHARACTERS >= len(text)
        if not is_last:
            if len(ids) - first < 3 * OVERLAP_TOKENS:
                return None
            seam = start + tokens.token_to_chars(len(ids) - OVERLAP_TOKENS)[0]
            end = first_token_from(tokens, seam - start)
        id_parts.append(ids[first:end])
        if with_offsets:
            offset_parts.append(np.array(tokens.offsets, dtype=np.int32)[first:end] + start)
        if is_last:
            return _Joined(np.concatenate(id_parts), np.concatenate(offset_parts))
        start += tokens.token_to_chars(len(ids) - 2 * OVERLAP_TOKENS)[0]
    return None
