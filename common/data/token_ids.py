"""Tokenises a text of any length in bounded memory. The library keeps over a hundred bytes for each token."""

import bisect
from typing import Any

import numpy as np
from tokenizers import Tokenizer

PIECE_CHARACTERS = 2**19
OVERLAP_TOKENS = 512


def first_token_from(tokens: Any, character: int) -> int:
    """Returns the index of the first token that begins at or after this character."""
    return bisect.bisect_left(range(len(tokens)), character, key=lambda index: tokens.token_to_chars(index)[0])


def leading_tokens(backend: Tokenizer, text: str, count: int) -> Any:
    """Returns a text's tokens. Of a long text, only the first `count` are sure to be there and right."""
    size = PIECE_CHARACTERS
    while len(tokens := backend.encode(text[:size], add_special_tokens=False)) < count + OVERLAP_TOKENS and size < len(
        text
    ):
        size *= 2
    return tokens


def all_token_ids(backend: Tokenizer, text: str) -> np.ndarray:
    """Returns a text's tokens. A long text is taken in pieces that overlap, and that must agree where they meet."""
    parts: list[np.ndarray] = []
    start = seam = 0
    while len(text) > PIECE_CHARACTERS:
        tokens: Any = backend.encode(text[start : start + PIECE_CHARACTERS], add_special_tokens=False)
        ids, first = np.array(tokens.ids, dtype=np.int32), first_token_from(tokens, seam - start) if parts else 0
        if parts and (first == len(ids) or tokens.token_to_chars(first)[0] != seam - start):
            break
        if parts and not np.array_equal(ids[:first][-16:], parts[-1][-16:]):
            break
        if start + PIECE_CHARACTERS >= len(text):
            return np.concatenate([*parts, ids[first:]])
        if len(ids) - first < 3 * OVERLAP_TOKENS:
            break
        next_seam, next_start = (tokens.token_to_chars(len(ids) - n * OVERLAP_TOKENS)[0] for n in (1, 2))
        parts.append(ids[first : first_token_from(tokens, next_seam)])
        start, seam = start + next_start, start + next_seam
    return np.array(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, dtype=np.int32)
