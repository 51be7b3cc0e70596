"""Keeps held-out rows apart from training: equal rows, and all rows of one chat, fall on one side."""

from collections.abc import Iterable

import numpy as np

from common import ranks
from common.checks import Finding
from common.console import say
from common.data.rows import MAX_HELD_OUT, Row, Rows, row_hash
from common.flags import Flags


def split_off(rows: Rows, flags: Flags) -> tuple[Rows, Rows]:
    """Returns the rows to train on, and about --eval_fraction of them to hold out. Call it on every rank."""
    rest, drawn = rows.hold_out(flags.eval_fraction, flags.seed)
    if not len(drawn) or flags.found.record.get("holds_out_by_position"):
        return rest, drawn
    numbers = rows.numbers()
    held = numbers[ranks.on_main(lambda: _choose(rows, numbers.searchsorted(drawn.numbers()), flags.seed))]
    if not len(held):
        say("Nothing is held out, since all rows are equal or belong to the same chats.")
    return Rows(rows.partitions, rows.only, np.union1d(rows.without, held)), Rows(rows.partitions, held)


def _choose(rows: Rows, drawn: np.ndarray, seed: int) -> np.ndarray:
    """Returns the places of about as many rows as were `drawn`, each with all that are linked to it. A set of linked
    rows that would take much of the data stays in training."""
    links = [_Equals(np.concatenate(list(rows.hashes()))), _Equals(rows.chat_numbers())]
    largest = max(len(drawn), min(len(rows) // 4, MAX_HELD_OUT))
    is_seen = np.zeros(len(rows), dtype=bool)
    held: list[int] = []
    for first in np.concatenate([drawn, np.random.default_rng([seed, 7]).permutation(len(rows))]):
        if len(held) >= len(drawn):
            break
        if is_seen[first]:
            continue
        is_seen[first] = True
        linked = [int(first)]
        for place in linked:  # it grows
            for link in links:
                found = link.take(place)
                linked += found[~is_seen[found]].tolist()
                is_seen[found] = True
        if len(linked) <= largest and len(held) + len(linked) < len(rows):
            held += linked
    return np.sort(np.array(held, dtype=np.int64))


class _Equals:
    """Finds the places that have the same key."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        self.order = np.argsort(keys, kind="stable")
        self.taken: set[int] = set()

    def take(self, place: int) -> np.ndarray:
        """Returns the places with this one's key; each key's only once."""
        key = self.keys[place]
        if key in self.taken:
            return self.order[:0]
        self.taken.add(key)
        start = self.keys.searchsorted(key, "left", self.order)
        return self.order[start : self.keys.searchsorted(key, "right", self.order)]


def trained_hashes(train: list[Rows], held_out: Iterable[Row]) -> set[int]:
    """Returns the `row_hash` of each held-out row that is also a training row."""
    wanted = np.array([row_hash(row.input_ids) for row in held_out], dtype=np.uint64)
    found: set[int] = set()
    if len(wanted):
        for rows in train:
            for hashes in rows.hashes():
                found.update(wanted[np.isin(wanted, hashes)].tolist())
    return found


def without_trained(
    held_out: Rows | list[Row], train: list[Rows], flags: Flags
) -> tuple[Rows | list[Row], list[Finding]]:
    """Leaves out the held-out rows that are also trained on, and says how many. If that is all of them, it keeps them
    and returns the failed check. Call it on every rank."""
    if flags.found.record.get("holds_out_by_position"):
        return held_out, []
    trained = ranks.on_main(lambda: trained_hashes(train, held_out))
    if not trained:
        return held_out, []
    is_trained = np.array([row_hash(row.input_ids) in trained for row in held_out])
    first = next(row.origin for row in held_out if row_hash(row.input_ids) in trained)
    if is_trained.all():
        message = (
            f"All {len(held_out):,} held-out rows are also trained on (first: {first}), so their loss would say "
            "nothing. Give other --eval_data, or remove that flag."
        )
        return held_out, [Finding("held_out_leak", message)]
    say(f"Left out {is_trained.sum():,} of {len(held_out):,} held-out rows, which are trained on (first: {first}).")
    if isinstance(held_out, Rows):
        return Rows(held_out.partitions, held_out.numbers()[~is_trained]), []
    return [row for row, is_leak in zip(held_out, is_trained, strict=True) if not is_leak], []
