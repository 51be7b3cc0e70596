"""Which split a file belongs to, by the hub's naming conventions."""

import re
from pathlib import PurePath

SPLITS = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(
    ("validation", "valid", "dev", "val"), "validation"
)
SPLITS |= dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test")
HELD_OUT_WORDS = {word for word, split in SPLITS.items() if split != "train"}
GENERIC_WORDS = {"data", "dataset", "set", "split", "part", "shard", "of", "v", "raw"}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def splits_of(stems: list[PurePath], is_prose: list[bool]) -> list[str | None]:
    """Returns each file's split, given its path inside the data folder without its suffixes; None if it names none.

    A split's word must stand alone, or in a name that another file has too. A book can be called "test-match-cricket".
    Among rows of data it may also end a name, or stand anywhere once some file is called train."""
    named = [[_words(part) for part in stem.parts] for stem in stems]
    has_train = any(SPLITS.get(word) == "train" for parts in named for words in parts for word in words)
    variants: dict[tuple[str, ...], set[str | None]] = {}
    for words in (words for parts in named for words in parts):
        rest = tuple(word for word in words if word not in SPLITS)
        variants.setdefault(rest, set()).add(next(filter(None, map(SPLITS.get, words)), None))

    def split_of(words: list[str], prose: bool) -> str | None:
        found, rest = list(filter(None, map(SPLITS.get, words))), tuple(word for word in words if word not in SPLITS)
        if not found or "train" in found:
            return "train" if found else None
        is_split = set(rest) <= GENERIC_WORDS or len(variants[rest]) > 1
        return found[0] if is_split or (not prose and (has_train or words[-1] in SPLITS or words[-1] == "of")) else None

    return [
        next(filter(None, (split_of(words, prose) for words in reversed(parts))), None)
        for parts, prose in zip(named, is_prose, strict=True)
    ]


def has_held_out_word(stem: PurePath) -> bool:
    return not HELD_OUT_WORDS.isdisjoint(_words(str(stem)))


def without_split(name: str) -> str:
    """Returns what is left of a name without its split's word; nothing, if the rest says nothing."""
    rest = re.sub(rf"(?i)[-_ ]*(?<![a-z])({'|'.join(SPLITS)})(?![a-z])", "", name).strip("-_ ")
    return "" if set(_words(rest)) <= GENERIC_WORDS else rest
