"""Shows what will be trained: rows with their trained tokens marked, and the rows' lengths."""

import itertools
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerFast

from common.console import say
from common.data.rows import IGNORE, Row, Sizes
from common.files import write_file

PREVIEW_ROWS = 1000
SHOWN_CHARACTERS = 600


def show_rows(rows: Iterable[Row], tokenizer: PreTrainedTokenizerFast, count: int = 3) -> None:
    """Prints the first rows, with their trained tokens marked."""
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    opening, closing = ("\033[32m[[", "]]\033[0m") if colour else ("[[", "]]")
    say(f"Trained tokens are {opening}in double brackets{closing}.")
    for row in (member for group in itertools.islice(rows, count) for member in group.members()):
        text = ""
        pairs = zip(row.input_ids.tolist(), row.labels != IGNORE, strict=True)
        for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
            piece = tokenizer.decode([token for token, _ in run]).replace("\033", "\\033")
            if (hidden := len(piece) - SHOWN_CHARACTERS) > 0:
                half = SHOWN_CHARACTERS // 2
                piece = f"{piece[:half]} ...({hidden:,} more characters)... {piece[-half:]}"
            text += f"{opening}{piece}{closing}" if trained else piece
        say(f"--- {row.origin}: {len(row):,} tokens, {row.trained_tokens:,} trained\n{text}")
    say("---")


def show_lengths(sizes: Sizes) -> None:
    """Prints a histogram of the rows' lengths."""
    lengths = np.array(list(sizes.lengths))
    width = (lengths.max() - lengths.min()) // 8 + 1
    counts = np.bincount((lengths - lengths.min()) // width, weights=list(sizes.lengths.values()))
    say("Row lengths, in tokens:")
    for index, count in enumerate(counts):
        low = lengths.min() + index * width
        say(f"  {low:>6} - {low + width - 1:<6} {int(count):>9,} {'#' * int(np.ceil(40 * count / counts.max()))}")


def write_preview(path: Path, rows: Iterable[Row]) -> None:
    """Writes the first rows' `input_ids` and `labels` as JSON Lines."""
    first = (member for row in itertools.islice(rows, PREVIEW_ROWS) for member in row.members())
    lines = [json.dumps({"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}) + "\n" for row in first]
    write_file(path, "".join(lines).encode())
