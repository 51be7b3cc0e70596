"""A step's rows -> this rank's micro-batches, balanced by tokens and laid end to end without padding."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from common import ranks
from common.data.rows import IGNORE, Row, Rows, trained_tokens
from common.ops.attention import RowBounds
from common.ops.prefixes import find_shared_prefixes

DUMMY_ROW = Row.of(np.zeros(2), np.zeros(2), "dummy")


class Batch:
    """One micro-batch: rows end to end, on the device. `loss_weight` is what one trained token counts for, which is 1 /
    the trained tokens of the whole step, or 0 in a dummy batch."""

    def __init__(self, rows: list[Row], weight: float, device: torch.device) -> None:
        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True)

        self.rows, self.loss_weight = rows, weight
        self.bounds = RowBounds([len(row) for row in rows], device)
        labels = np.concatenate([row.labels for row in rows])
        trained = np.flatnonzero(labels != IGNORE)  # never a row's first token, so no label crosses a boundary
        self.input_ids = tensor(np.concatenate([row.input_ids for row in rows]))
        self.position_ids = tensor(np.concatenate([np.arange(len(row)) for row in rows]))
        self.label_positions = tensor(trained)  # where the trained tokens stand in input_ids
        self.targets = tensor(labels[trained])
        self.shared = find_shared_prefixes([row.input_ids for row in rows], device)


def _balance(rows: list[Row], bins: int, capacity: int) -> list[list[Row]]:
    """Spreads rows over bins of `capacity` rows: longest first, each into the emptiest bin with room."""
    contents: list[list[Row]] = [[] for _ in range(bins)]
    with_room = [(0, index) for index in range(bins)]
    for row in sorted(rows, key=len, reverse=True):
        tokens, index = heapq.heappop(with_room)
        contents[index].append(row)
        if len(contents[index]) < capacity:
            heapq.heappush(with_room, (tokens + len(row), index))
    return contents


def _split(rows: list[Row], world_size: int, count: int, micro_batch_size: int) -> list[list[list[Row]]]:
    """Returns `count` micro-batches for each rank."""
    return [_balance(own, count, micro_batch_size) for own in _balance(rows, world_size, count * micro_batch_size)]


def make_micro_batches(rows: list[Row], micro_batch_size: int, count: int | None = None) -> Iterator[Batch]:
    """Yields this rank's micro-batches. Every rank gets the same `count`, with dummy batches where the rows run out."""
    count = count or math.ceil(len(rows) / (ranks.world_size() * micro_batch_size))
    weight = 1 / trained_tokens(rows)
    for members in _split(rows, ranks.world_size(), count, micro_batch_size)[ranks.rank()]:
        yield Batch(members or [DUMMY_ROW], weight if members else 0.0, ranks.device())


@dataclass
class BatchSampler:
    """Chooses each step's rows, from nothing but the data, the seed and the global batch size. Steps count from 1."""

    data: Rows
    seed: int
    global_batch_size: int
    micro_batch_size: int
    num_epochs: float
    max_steps: int | None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data) / self.global_batch_size)

    @property
    def steps(self) -> int:
        return self.max_steps or max(1, math.ceil(round(self.num_epochs * self.steps_per_epoch, 6)))

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that each rank runs in a step."""
        return math.ceil(min(self.global_batch_size, len(self.data)) / (ranks.world_size() * self.micro_batch_size))

    def rows(self, step: int) -> list[Row]:
        """Returns the step's rows, over all ranks."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        start = place * self.global_batch_size
        return self.data.shuffled(self.seed, epoch, start, start + self.global_batch_size)

    def batches(self, step: int) -> list[Batch]:
        """Returns this rank's micro-batches of the step."""
        return list(make_micro_batches(self.rows(step), self.micro_batch_size, self.micro_batches))

    def max_tokens(self, world_size: int) -> int:
        """The tokens of the run's largest micro-batch. It reads every step's rows, so it is for short runs."""
        count = math.ceil(min(self.global_batch_size, len(self.data)) / (world_size * self.micro_batch_size))
        steps = (_split(self.rows(step + 1), world_size, count, self.micro_batch_size) for step in range(self.steps))
        return max(sum(map(len, members)) for by_rank in steps for own in by_rank for members in own)
