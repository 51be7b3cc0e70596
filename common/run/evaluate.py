"""The loss on held-out rows."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from common import ranks
from common.console import Progress
from common.data.batches import Batch, Limits, make_micro_batches, sum_metrics
from common.data.rows import Row, Rows, trained_tokens


def evaluation_batches(rows: Rows | list[Row], limits: Limits) -> Iterator[Batch]:
    """Yields each row once over all ranks. A batch's `loss_weight` is 1 / the trained tokens of all the rows."""
    weight, remaining = 1 / trained_tokens(rows), iter(rows)
    with Progress("evaluating", len(rows), "rows") as progress:
        while chunk := list(itertools.islice(remaining, 4 * limits.rows * ranks.world_size())):
            for batch in make_micro_batches(chunk, limits):
                if batch.loss_weight:
                    batch.loss_weight, batch.row_weight = weight, 1 / len(rows)
                yield batch
            progress.advance(len(chunk))


@torch.no_grad()
def held_out_metrics(
    model: nn.Module, rows: Rows | list[Row], limits: Limits, loss_of: Callable[[Batch], torch.Tensor] | None = None
) -> dict[str, float]:
    """Returns `eval/loss`, and all that the batches have logged. `loss_of` gives a micro-batch's part of the loss; by
    default that is the mean over the trained tokens. Call it on every rank."""
    model.eval()
    logged = []
    for batch in evaluation_batches(rows, limits):
        batch.log(loss=loss_of(batch) if loss_of else model(batch).sum() * batch.loss_weight)
        if batch.loss_weight:
            logged.append(batch.metrics)
    model.train()
    getattr(model, "reshard", lambda: None)()  # without a backward pass, FSDP leaves copies in place of some weights
    return {f"eval/{name}": value for name, value in sum_metrics(logged).items()}
