"""A step's rows -> this rank's micro-batches, balanced by tokens and laid end to end without padding."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from common import ranks
from common.data.rows import IGNORE, Row, Rows, row_hash, trained_tokens
from common.errors import UserError

DUMMY_ROW = Row.of(np.zeros(2), np.zeros(2), "dummy")
MAX_SCANNED_ROWS = 200_000


class RowBounds:
    """Where rows begin and end: `lengths` on the host and `cu_seqlens` on the device, so that neither waits."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        self.cu_seqlens = cu_seqlens.to(device, non_blocking=True)


class Batch:
    """One micro-batch: rows end to end, on the device. `loss_weight` is what one trained token counts for, which is 1 /
    the trained tokens of the whole step; `row_weight` is 1 / its rows, where a group is one. A dummy batch has 0."""

    def __init__(self, rows: list[Row], weight: float, device: torch.device) -> None:
        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True)

        self.columns = {  # one value for each row, where a group is one
            name: torch.tensor([(row.columns or {})[name] for row in rows]).to(device, non_blocking=True)
            for name in rows[0].columns or ()
        }
        rows = [member for row in rows for member in row.members()]
        self.rows = rows
        self.loss_weight = weight
        self.row_weight = 0.0
        self.sp_size = 1  # the ranks that share it; on all but the first, it has the weights of a dummy batch
        self.metrics: dict[str, torch.Tensor] = {}
        self.bounds = RowBounds([len(row) for row in rows], device)
        labels = np.concatenate([row.labels for row in rows])
        trained = np.flatnonzero(labels != IGNORE)  # never a row's first token, so no label crosses a boundary
        self.input_ids = tensor(np.concatenate([row.input_ids for row in rows]))
        self.position_ids = tensor(np.concatenate([np.arange(len(row)) for row in rows]))
        self.label_positions = tensor(trained)  # where the trained tokens stand in input_ids
        self.targets = tensor(labels[trained])

    def row_sums(self, token_values: torch.Tensor) -> torch.Tensor:
        """Sums a value of each trained token over each sequence. A group's members stand side by side."""
        return torch.stack([part.sum() for part in token_values.split([row.trained_tokens for row in self.rows])])

    def log(self, **parts: torch.Tensor) -> None:
        """Notes this micro-batch's part of each metric. The parts are summed over the step, or the held-out rows."""
        self.metrics |= {name: part.detach().double() for name, part in parts.items()}


def sum_metrics(by_batch: list[dict[str, torch.Tensor]]) -> dict[str, float]:
    """Returns the sums of what the micro-batches of all ranks have logged. Call it on every rank."""
    names = sorted({name for metrics in by_batch for name in metrics})
    own = {name: float(sum(metrics[name] for metrics in by_batch if name in metrics)) for name in names}
    by_rank = ranks.all_gather(own)
    return {name: sum(sums.get(name, 0) for sums in by_rank) for sums in by_rank for name in sums}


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


@dataclass(frozen=True)
class Limits:
    """What one micro-batch may hold. A row of more than `tokens` runs alone."""

    rows: int
    tokens: int | None = None
    padded: bool = False  # then every row counts as long as the longest
    sp_size: int = 1  # neighbouring ranks that share each micro-batch

    def tokens_of(self, rows: list[Row]) -> int:
        return len(rows) * max(map(len, rows), default=0) if self.padded else sum(map(len, rows))

    def split(self, rows: list[Row], world_size: int, at_least: int = 1) -> list[list[list[Row]]]:
        """Returns each rank's micro-batches: equally many, and as few as the limits allow."""
        if self.sp_size > 1:
            by_group = replace(self, sp_size=1).split(rows, world_size // self.sp_size, at_least)
            return [own for own in by_group for _ in range(self.sp_size)]
        count = max(at_least, math.ceil(len(rows) / (world_size * self.rows)))
        if not self.tokens:
            return _split(rows, world_size, count, self.rows)
        fewest = math.ceil(sum(min(len(row), self.tokens) for row in rows) / (world_size * self.tokens))
        count = max(fewest, math.ceil(len(rows) / (world_size * self.rows)))
        while True:
            by_rank = _split(rows, world_size, count, self.rows)
            if all(len(members) < 2 or self.tokens_of(members) <= self.tokens for own in by_rank for members in own):
                return [own + [[]] * (at_least - count) for own in by_rank]
            count += 1


def _dummy_like(row: Row) -> Row:
    return replace(Row.group([DUMMY_ROW] * len(row.members())), columns=row.columns)


def make_micro_batches(rows: list[Row], limits: Limits, count: int | None = None) -> Iterator[Batch]:
    """Yields this rank's micro-batches, at least `count`. Every rank gets equally many, with dummy batches where the
    rows run out."""
    weight = 1 / trained_tokens(rows)
    for members in limits.split(rows, ranks.world_size(), count or 1)[ranks.rank()]:
        counts = bool(members) and ranks.rank() % limits.sp_size == 0
        batch = Batch(members or [_dummy_like(rows[0])], weight * counts, ranks.device())
        batch.row_weight = counts / len(rows)
        batch.sp_size = limits.sp_size
        yield batch


@dataclass
class BatchSampler:
    """Chooses each step's rows, from nothing but the data, the seed and the global batch size. Steps count from 1."""

    data: Rows
    seed: int
    global_batch_size: int
    micro_batch_size: int
    num_epochs: float
    max_steps: int | None
    micro_batch_tokens: int | None = None
    is_padded: Callable[[], bool] = bool
    fixed_count: int | None = None  # see `fix_count`
    sp_size: int = 1
    is_counted: bool = False  # whether the engine updates after a fixed number of micro-batches

    @property
    def limits(self) -> Limits:
        return Limits(self.micro_batch_size, self.micro_batch_tokens, self.is_padded(), self.sp_size)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data) / self.global_batch_size)

    @property
    def steps(self) -> int:
        return self.max_steps or max(1, math.ceil(round(self.num_epochs * self.steps_per_epoch, 6)))

    @property
    def micro_batches(self) -> int:
        """The micro-batches that each rank runs in a step. A token budget adds more, unless the count is fixed."""
        return self.fixed_count or self._count_by_rows(ranks.world_size())

    def _count_by_rows(self, world_size: int) -> int:
        groups = max(1, world_size // self.sp_size)  # a dry run has fewer ranks than it plans for
        return math.ceil(min(self.global_batch_size, len(self.data)) / (groups * self.micro_batch_size))

    def fix_count(self, lengths: Counter[int], world_size: int) -> None:
        """Gives every step as many micro-batches as its token budget ever needs, for an engine that counts them.
        `lengths` counts the rows of each length."""
        self.is_counted = True
        if not self.micro_batch_tokens or not lengths:
            return
        limits = self.limits
        if self.steps * self.global_batch_size <= MAX_SCANNED_ROWS:
            self.is_padded = lambda: limits.padded
            self.fixed_count = max(len(limits.split(self.rows(step + 1), world_size)[0]) for step in range(self.steps))
            return
        # Too many steps to read, so the longest rows are taken to meet.
        descending = Counter(dict(sorted(lengths.items(), reverse=True))).elements()
        longest = list(itertools.islice(descending, self.micro_batch_size))
        totals = itertools.accumulate([longest[0]] * len(longest) if limits.padded else longest)
        self.micro_batch_size = max(1, sum(total <= self.micro_batch_tokens for total in totals))
        self.micro_batch_tokens = None

    def rows(self, step: int) -> list[Row]:
        """Returns the step's rows, over all ranks."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        start = place * self.global_batch_size
        return self.data.shuffled(self.seed, epoch, start, start + self.global_batch_size)

    def batches(self, step: int) -> list[Batch]:
        """Returns this rank's micro-batches of the step."""
        return list(make_micro_batches(self.rows(step), self.limits, self.micro_batches))

    def batches_of(self, rows: list[Row]) -> list[Batch]:
        """Returns this rank's micro-batches of a step with these rows, which must be the same on all ranks. Without
        any rows, that is a dummy batch."""
        if self.is_counted:
            raise UserError("This engine counts micro-batches, so it cannot train on rows made in a step. Remove it.")
        if not rows:
            dummy = Batch([DUMMY_ROW], 0.0, ranks.device())
            dummy.columns = defaultdict(lambda: torch.zeros(1, device=ranks.device()))
            return [dummy]
        if len(set(ranks.all_gather(tuple(row_hash(row.input_ids) for row in rows)))) > 1:
            raise UserError("The ranks gave batches_of different rows. Give each rank all of the step's rows.")
        return list(make_micro_batches(rows, self.limits))

    def own_rows(self, step: int) -> list[Row]:
        """Returns this rank's rows of the step."""
        own = self.limits.split(self.rows(step), ranks.world_size(), self.micro_batches)[ranks.rank()]
        return [row for members in own for row in members]

    def max_tokens(self, world_size: int) -> int:
        """The tokens of the run's largest micro-batch. It reads every step's rows, so it is for short runs."""
        limits, count = self.limits, self._count_by_rows(world_size)
        steps = (limits.split(self.rows(step + 1), world_size, count) for step in range(self.steps))
        return max(limits.tokens_of(members) for by_rank in steps for own in by_rank for members in own)
