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
    return _in_pieces(backend, text) or backend.encode(text, add_special_tokens=False)


def all_token_ids(backend: Tokenizer, text: str) -> np.ndarray:
    """Returns only the ids of a text's tokens, which is faster."""
    tokens = _in_pieces(backend, text) or backend.encode_batch_fast([text], add_special_tokens=False)[0]
    return np.array(tokens.ids, dtype=np.int32)


def _in_pieces(backend: Tokenizer, text: str) -> _Joined | None:
    """Tokenises a long text in pieces that overlap. Returns None if it is short, or they disagree where they meet."""
    id_parts: list[np.ndarray] = []
    offset_parts: list[np.ndarray] = []
    start = seam = 0
    while len(text) > PIECE_CHARACTERS:
        tokens: Any = backend.encode(text[start : start + PIECE_CHARACTERS], add_special_tokens=False)
        ids = np.array(tokens.ids, dtype=np.int32)
        offsets = np.array(tokens.offsets, dtype=np.int32) + start
        first = 0
        if id_parts:
            first = first_token_from(tokens, seam - start)
            if first == len(ids) or offsets[first, 0] != seam:
                return None
            if not np.array_equal(ids[:first][-16:], id_parts[-1][-16:]):
                return None
        if start + PIECE_CHARACTERS >= len(text):
            return _Joined(np.concatenate([*id_parts, ids[first:]]), np.concatenate([*offset_parts, offsets[first:]]))
        if len(ids) - first < 3 * OVERLAP_TOKENS:
            return None
        seam = int(offsets[-OVERLAP_TOKENS, 0])
        end = first_token_from(tokens, seam - start)
        id_parts.append(ids[first:end])
        offset_parts.append(offsets[first:end])
        start = int(offsets[-2 * OVERLAP_TOKENS, 0])
    return None
