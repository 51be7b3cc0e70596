"""Several sets of rows as one, drawn by weight."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from common.console import say
from common.data.rows import Row, Rows, Sizes
from common.errors import UserError

DRAWS_IN_BLOCK = 4096


class Mixture:
    """Draws rows from several corpora by weight. Each corpus is read in its own shuffled passes, and an epoch has as
    many rows as the corpora have together."""

    def __init__(self, corpora: list[Rows], weights: list[float]) -> None:
        self.corpora, self.shares = corpora, np.array(weights) / sum(weights)
        self._draws = functools.lru_cache(maxsize=2)(self._draw)
        self._drawn_before: dict[int, list[np.ndarray]] = defaultdict(lambda: [np.zeros(len(corpora), dtype=np.int64)])

    def __len__(self) -> int:
        return sum(map(len, self.corpora))

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain(*self.corpora)

    def _draw(self, seed: int, block: int) -> np.ndarray:
        return np.random.default_rng([seed, block, 5]).choice(len(self.corpora), DRAWS_IN_BLOCK, p=self.shares)

    def shuffled(self, seed: int, epoch: int, start: int, stop: int) -> list[Row]:
        """Returns the rows at places start..stop of an epoch."""
        rows, before = [], self._drawn_before[seed]
        for place in range(epoch * len(self) + start, epoch * len(self) + min(stop, len(self))):
            block, offset = divmod(place, DRAWS_IN_BLOCK)
            while len(before) <= block:
                before.append(before[-1] + np.bincount(self._draws(seed, len(before) - 1), minlength=len(self.corpora)))
            draws = self._draws(seed, block)
            corpus = int(draws[offset])
            passes, index = divmod(
                int(before[block][corpus] + (draws[:offset] == corpus).sum()), len(self.corpora[corpus])
            )
            rows += self.corpora[corpus].shuffled(seed, passes, index, index + 1)
        return rows

    def show(self, names: list[str]) -> Sizes:
        """Prints each corpus's size and share, and returns the sizes of all."""
        sizes = Sizes()
        say(f"{'corpus':<28} {'rows':>10} {'tokens':>14} {'weight':>8} {'passes an epoch':>16}")
        for name, rows, share in zip(names, self.corpora, self.shares, strict=True):
            own = rows.sizes()
            sizes = Sizes(sizes.lengths + own.lengths, sizes.trained_tokens + own.trained_tokens)
            say(f"{name:<28} {len(rows):>10,} {own.tokens:>14,} {share:>8.1%} {share * len(self) / len(rows):>16.2f}")
        return sizes


class ExactMixture(Mixture):
    """A mixture in which each epoch holds each corpus's share to within a row, in a shuffled order."""

    def __init__(self, corpora: list[Rows], weights: list[float]) -> None:
        super().__init__(corpora, weights)
        self._edges = np.round(np.cumsum([0, *self.shares]) * len(self), 6)
        self._orders = functools.lru_cache(maxsize=2)(self._order)

    def _counts(self, epoch: int) -> np.ndarray:
        # An offset that moves from epoch to epoch gives a share of less than a row its turn.
        return np.diff(np.floor(self._edges + (0.5 + epoch * 0.618034) % 1)).astype(np.int64)

    def _order(self, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the corpus at each place of an epoch, and how many of its rows were drawn before."""
        counts, before = (
            self._counts(epoch),
            sum(map(self._counts, range(epoch)), np.zeros(len(self.corpora), np.int64)),
        )
        corpora = np.random.default_rng([seed, epoch, 6]).permutation(np.repeat(np.arange(len(counts)), counts))
        drawn = np.zeros_like(corpora)
        for corpus, count in enumerate(counts):
            drawn[corpora == corpus] = before[corpus] + np.arange(count)
        return corpora, drawn

    def shuffled(self, seed: int, epoch: int, start: int, stop: int) -> list[Row]:
        rows = []
        for corpus, drawn in zip(*(part[start:stop].tolist() for part in self._orders(seed, epoch)), strict=True):
            passes, index = divmod(drawn, len(self.corpora[corpus]))
            rows += self.corpora[corpus].shuffled(seed, passes, index, index + 1)
        return rows


def parse_weights(text: str, count: int) -> list[float]:
    """Returns the numbers of --mix_weights."""
    try:
        weights = [float(word) for word in text.split(",")]
    except ValueError:
        weights = []
    if len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"--mix_weights is {text}; it needs {count} numbers above 0, one for each of --mix, as in 3,1.")
    return weights
