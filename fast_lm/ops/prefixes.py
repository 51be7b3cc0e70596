"""Rows that begin alike, with a system prompt say, have the same states there. A micro-batch computes them once."""

import itertools
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F

from common.data.batches import Batch

LEAST_SAVING = 1 / 16  # of the tokens; less would not pay for the copies around attention


@dataclass
class SharedPrefixes:
    """Which tokens of a micro-batch are computed, and which take their state from those."""

    distinct: torch.Tensor  # the tokens that are computed, as places in the rows laid end to end
    sources: torch.Tensor  # for every token, which of those has its state

    def spread(self, states: torch.Tensor) -> torch.Tensor:
        """Turns [distinct tokens, ...] into whole rows. As an embedding, its gradient sums in a fixed order."""
        return F.embedding(self.sources, states.flatten(1)).unflatten(1, states.shape[1:])

    def collect(self, states: torch.Tensor, count: int) -> torch.Tensor:
        """Undoes `spread`, and pads the result to `count` tokens."""
        states = states.index_select(0, self.distinct)
        return F.pad(states, (0, 0) * (states.dim() - 1) + (0, count - len(states))) if count > len(states) else states


def find_shared_prefixes(rows: list[np.ndarray], device: torch.device) -> SharedPrefixes | None:
    """Finds the tokens that repeat another row's prefix. Returns None if they are too few to pay."""
    edges = np.cumsum([0, *map(len, rows)])
    first_alike = np.arange(edges[-1])
    # In sorted order, no earlier row shares more with a row than the one just before it.
    for before, row in itertools.pairwise(sorted(range(len(rows)), key=lambda index: rows[index].tobytes())):
        shortest = min(len(rows[before]), len(rows[row]))
        alike = np.logical_and.accumulate(rows[before][:shortest] == rows[row][:shortest]).sum()
        first_alike[edges[row] : edges[row] + alike] = first_alike[edges[before] : edges[before] + alike]
    distinct, sources = np.unique(first_alike, return_inverse=True)
    if len(distinct) > (1 - LEAST_SAVING) * len(first_alike):
        return None
    return SharedPrefixes(*(torch.from_numpy(x).to(device, non_blocking=True) for x in (distinct, sources)))


FOUND: WeakKeyDictionary[Batch, SharedPrefixes | None] = WeakKeyDictionary()


def shared_prefixes_of(batch: Batch) -> SharedPrefixes | None:
    """Returns `find_shared_prefixes` of a micro-batch, which is computed once."""
    if batch not in FOUND:
        FOUND[batch] = find_shared_prefixes([row.input_ids for row in batch.rows], batch.input_ids.device)
    return FOUND[batch]
