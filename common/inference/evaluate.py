"""The loss on held-out rows."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

from common import ranks
from common.console import Progress
from common.data.batches import Batch, Limits, make_micro_batches
from common.data.rows import Row, Rows, trained_tokens


def evaluation_batches(rows: Rows | list[Row], micro_batch_size: int | Limits) -> Iterator[Batch]:
    """Yields each row once over all ranks. A batch's `loss_weight` is 1 / the trained tokens of all the rows."""
    weight, remaining = 1 / trained_tokens(rows), iter(rows)
    size = micro_batch_size if isinstance(micro_batch_size, int) else micro_batch_size.rows
    with Progress("evaluating", len(rows), "rows") as progress:
        while chunk := list(itertools.islice(remaining, 4 * size * ranks.world_size())):
            for batch in make_micro_batches(chunk, micro_batch_size):
                batch.loss_weight = weight if batch.loss_weight else 0.0
                yield batch
            progress.advance(len(chunk))


@torch.no_grad()
def held_out_loss(model: nn.Module, rows: Rows | list[Row], micro_batch_size: int | Limits) -> float:
    """Returns the mean loss of the rows' trained tokens. Call it on every rank."""
    model.eval()
    loss = torch.zeros((), dtype=torch.float64, device=ranks.device())
    for batch in evaluation_batches(rows, micro_batch_size):
        loss += model(batch).sum() * batch.loss_weight
    model.train()
    return ranks.all_reduce_sum(loss).item()
