"""Tokenised rows on disk, and which of them a run trains on, holds out, and sees in which order."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import xxhash

IGNORE = -100
NEXT_MEMBER = -101  # in place of IGNORE, where a group's next member begins
MAX_HELD_OUT = 1000


@dataclass(frozen=True)
class Row:
    """One training sequence: its tokens, their labels, and the place in the user's file that it came from.
    A group, such as a chosen and a rejected answer, is one row that holds its members end to end."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted; IGNORE where a token is not trained
    origin: str
    columns: dict[str, float] | None = None  # the numbers that `prepare_data` was asked to carry

    @staticmethod
    def of(input_ids: np.ndarray, labels: np.ndarray, origin: str, columns: dict[str, float] | None = None) -> "Row":
        labels = labels.astype(np.int32)
        labels[:1] = IGNORE  # nothing in the row predicts its first token
        return Row(input_ids.astype(np.int32), labels, origin, columns)

    @staticmethod
    def answered(prompt: Sequence[int], answer: Sequence[int], origin: str = "", /, **columns: float) -> "Row":
        """Returns a row that trains the answer's tokens. Its numbers reach `batch.columns`."""
        labels = np.array([IGNORE] * len(prompt) + list(answer))
        numbers = {name: float(value) for name, value in columns.items()}
        return Row.of(np.array([*prompt, *answer]), labels, origin, numbers)

    @staticmethod
    def group(members: "list[Row]") -> "Row":
        labels = np.concatenate([row.labels for row in members])
        labels[np.cumsum([len(row) for row in members])[:-1]] = NEXT_MEMBER
        return Row(np.concatenate([row.input_ids for row in members]), labels, members[0].origin, members[0].columns)

    def members(self) -> "list[Row]":
        """Returns a group's sequences; of any other row, itself."""
        if not len(starts := np.flatnonzero(self.labels == NEXT_MEMBER)):
            return [self]
        parts = zip(np.split(self.input_ids, starts), np.split(self.labels, starts), strict=True)
        return [Row.of(ids, labels, self.origin) for ids, labels in parts]

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def has_prompt(self) -> bool:
        """Whether it is not plain text, which is trained from its second token on."""
        return len(self) > 1 and self.labels[1] == IGNORE

    @property
    def trained_tokens(self) -> int:
        return int((self.labels >= 0).sum())


class Partition(Protocol):
    """One file of rows. At most one partition's tokens are in memory at a time."""

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row: ...

    def few_rows(self, indices: np.ndarray) -> list[Row]:
        """Copies of some rows, without loading the rest."""

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's tokens, and its trained tokens."""


@dataclass
class Sizes:
    lengths: Counter[int] = field(default_factory=Counter)  # tokens in a row -> rows
    trained_tokens: int = 0

    def length_that_keeps(self, share: float) -> int:
        """Returns the shortest length that this share of the rows do not exceed."""
        lengths = sorted(self.lengths)
        kept = np.cumsum([self.lengths[length] for length in lengths])
        return lengths[int(kept.searchsorted(share * kept[-1]))]

    @property
    def tokens(self) -> int:
        return sum(length * count for length, count in self.lengths.items())


class Rows:
    """The rows of some partitions, numbered from 0 across them: `only` these (default: all), `without` those."""

    def __init__(
        self, partitions: Sequence[Partition], only: np.ndarray | None = None, without: np.ndarray | None = None
    ) -> None:
        self.partitions, self.only = partitions, only
        self.without = np.empty(0, dtype=np.int64) if without is None else without
        self.bounds = np.cumsum([0, *map(len, partitions)])
        self.counts = np.array([len(self._members(part)) for part in range(len(partitions))], dtype=np.int64)
        self._shuffled = functools.lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __iter__(self) -> Iterator[Row]:
        """In file order."""
        for part, partition in enumerate(self.partitions):
            yield from map(partition.row, self._members(part).tolist())

    def _members(self, part: int) -> np.ndarray:
        start, stop = self.bounds[part : part + 2]
        numbers = (
            np.arange(start, stop) if self.only is None else self.only[slice(*self.only.searchsorted([start, stop]))]
        )
        return np.setdiff1d(numbers, self.without[slice(*self.without.searchsorted([start, stop]))], True) - start

    def _shuffle(self, seed: int, epoch: int, part: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch, 1, part]).permutation(self._members(part))

    def shuffled(self, seed: int, epoch: int, start: int, stop: int) -> list[Row]:
        """Returns the rows at places start..stop of an epoch, in which the partitions are shuffled, and the rows in
        each."""
        order = np.random.default_rng([seed, epoch, 2]).permutation(len(self.partitions))
        ends = np.cumsum(self.counts[order])
        rows = []
        for place in range(start, min(stop, len(self))):
            slot = int(ends.searchsorted(place, side="right"))
            part = int(order[slot])
            index = self._shuffled(seed, epoch, part)[place - ends[slot] + self.counts[part]]
            rows.append(self.partitions[part].row(int(index)))
        return rows

    def _pick(self, count: int, seed: int, purpose: int) -> np.ndarray:
        places = np.sort(np.random.default_rng([seed, purpose]).choice(len(self), count, replace=False))
        if self.only is not None:
            return np.setdiff1d(self.only, self.without, True)[places]
        return places + (self.without - np.arange(len(self.without))).searchsorted(places, side="right")

    def sample(self, count: int | None, seed: int) -> "Rows":
        """Returns `count` rows chosen by the seed, or all if there are no more."""
        return self if count is None or count >= len(self) else Rows(self.partitions, self._pick(count, seed, 3))

    def hold_out(self, fraction: float, seed: int) -> tuple["Rows", "Rows"]:
        """Splits off a share of the rows for evaluation, and returns the rest and those."""
        count = min(max(round(fraction * len(self)), 1), MAX_HELD_OUT, len(self) - 1) if fraction else 0
        held = self._pick(count, seed, 4)
        rest = Rows(self.partitions, self.only, np.union1d(self.without, held))
        return rest, Rows(self.partitions, held)

    def numbers(self) -> np.ndarray:
        """Returns the rows' numbers, in file order."""
        return np.concatenate([self._members(part) + self.bounds[part] for part in range(len(self.partitions))])

    def chat_numbers(self) -> np.ndarray:
        """Returns a number for each row, which the rows of one chat share. Only our caches know of such rows."""
        continues = []
        for partition in self.partitions:
            path = getattr(partition, "path", None)
            is_stored = path and path.with_suffix(".chats.npy").exists()
            continues.append(
                np.load(path.with_suffix(".chats.npy")) if path and is_stored else np.zeros(len(partition), bool)
            )
        return np.cumsum(~np.concatenate(continues))[self.numbers()]

    def copies(self) -> list[Row]:
        """Returns all the rows as a list in memory."""
        wanted = [part for part, count in enumerate(self.counts) if count]
        return [row for part in wanted for row in self.partitions[part].few_rows(self._members(part))]

    def hashes(self) -> Iterator[np.ndarray]:
        """Yields the `row_hash` of each partition's rows. Our caches store them."""
        for part in np.flatnonzero(self.counts).tolist():
            partition, members = self.partitions[part], self._members(part)
            if (path := getattr(partition, "path", None)) and path.with_suffix(".hashes.npy").exists():
                yield np.load(path.with_suffix(".hashes.npy"))[members]
            else:
                yield np.array([row_hash(partition.row(index).input_ids) for index in members.tolist()], np.uint64)

    def sizes(self) -> Sizes:
        """Counts the rows' lengths and trained tokens without reading their tokens."""
        sizes = Sizes()
        for part in np.flatnonzero(self.counts).tolist():
            lengths, trained = (column[self._members(part)] for column in self.partitions[part].sizes())
            values, counts = np.unique(lengths, return_counts=True)
            sizes.lengths.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
            sizes.trained_tokens += int(trained.sum())
        return sizes


def row_hash(input_ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(input_ids, dtype=np.int32).data)


def trained_tokens(rows: Iterable[Row]) -> int:
    return sum(row.trained_tokens for row in rows)
