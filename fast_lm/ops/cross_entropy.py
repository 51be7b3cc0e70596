"""Cross-entropy, or a recipe's own loss, from hidden states, in chunks: a batch's logits never exist."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from common.errors import UserError
from fast_lm.ops.function import Function
from fast_lm.ops.kernels import Kernel

CHUNK_LOGITS = {"cuda": 2**26, "cpu": 2**24}


class LogitRule(Protocol):
    """What a model does to its logits after the output layer."""

    out_features: int
    logit_scale: float
    softcap: float | None

    def final_logits(self, logits: torch.Tensor) -> torch.Tensor: ...


@Kernel
def softmax_losses(
    logits: torch.Tensor, targets: torch.Tensor, head: LogitRule, weights: torch.Tensor | None, with_gradient: bool
) -> Any:
    """Returns each row's loss, and its weight x the gradient of the scaled logits. It may overwrite the logits."""
    final, wanted = head.final_logits(logits), targets[:, None]
    slope = 1 - (final / head.softcap) ** 2 if head.softcap and with_gradient else None
    torch.log_softmax(final, -1, out=final)
    losses = -final.gather(1, wanted)
    if not with_gradient:
        return losses[:, 0], None
    final.exp_().scatter_(1, wanted, torch.expm1(-losses))
    for factor in (slope, weights):
        final = final if factor is None else final.mul_(factor)
    return losses[:, 0], logits.copy_(final)


# A chunk's fp32 logits [tokens, vocabulary], its targets, and any reference's logits -> each token's loss, perhaps with
# a dict of each token's metrics.
LossFunction = Callable[..., torch.Tensor | tuple[torch.Tensor, dict[str, torch.Tensor]]]
PARTS = 8  # autograd holds several copies of what it differentiates, so it gets a part of a chunk at a time


class OwnLoss:
    """Takes the place of cross-entropy in `TokenLosses`. `reference` gives another model's logits of some tokens."""

    logit_scale = 1.0  # autograd sees the head's own

    def __init__(
        self, head: LogitRule, function: LossFunction, reference: Callable[[slice], torch.Tensor] | None
    ) -> None:
        self.head, self.out_features, self.function, self.reference = head, head.out_features, function, reference
        self.metrics: dict[str, list[torch.Tensor]] = defaultdict(list)

    def __call__(
        self, rows: slice, logits: torch.Tensor, targets: torch.Tensor, weights: Any, with_gradient: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each row's loss, and overwrites the logits with its weight x its gradient."""
        size = max(1, CHUNK_LOGITS[logits.device.type] // self.out_features // PARTS)
        losses, others = (
            torch.empty(len(logits), device=logits.device),
            [self.reference(rows)] if self.reference else [],
        )
        for part in (slice(start, start + size) for start in range(0, len(logits), size)):
            with torch.set_grad_enabled(with_gradient), torch.autocast(logits.device.type, enabled=False):
                raw = logits[part].detach().requires_grad_(with_gradient)
                result = self.function(self.head.final_logits(raw), targets[part], *(x[part].float() for x in others))
            loss, metrics = result if isinstance(result, tuple) else (result, {})
            if any(values.shape != (len(raw),) for values in (loss, *metrics.values())):
                raise UserError('A loss function must return one value for each token, as reduction="none" does.')
            losses[part] = loss.detach()
            for name, values in metrics.items():
                self.metrics[name].append(values.detach().float().sum())
            if with_gradient:
                upstream = torch.ones_like(loss) if weights is None else weights[part, 0].to(loss.dtype)
                logits[part] = torch.autograd.grad(loss, raw, upstream)[0]
        return losses, logits


def _chunks(
    head: LogitRule | OwnLoss,
    targets: torch.Tensor,
    factors: Any,
    with_gradient: bool,
    weights: torch.Tensor | None = None,
) -> Iterator[Any]:
    """Yields (rows, losses, weights x d losses / d logits, matrices). The logits are the sum of input @ matrix.T over
    `factors`."""
    inputs = factors[::2]
    matrices = [matrix.to(inputs[0].dtype) for matrix in factors[1::2]]
    size = max(1, CHUNK_LOGITS[targets.device.type] // head.out_features // 32) * 32
    scratch = inputs[0].new_empty(min(size, len(targets)), head.out_features)
    for start in range(0, len(targets), size):
        rows = slice(start, start + size)
        logits = torch.mm(inputs[0][rows], matrices[0].T, out=scratch[: len(targets) - start])
        for x, matrix in zip(inputs[1:], matrices[1:], strict=True):
            logits.addmm_(x[rows], matrix.T)
        row_weights = None if weights is None else weights[rows]
        if isinstance(head, OwnLoss):
            yield rows, *head(rows, logits, targets[rows], row_weights, with_gradient), matrices
        else:
            yield rows, *softmax_losses(logits, targets[rows], head, row_weights, with_gradient), matrices


class TokenLosses(Function):
    """Gives each token's loss. A frozen head gets its input's gradient in the same pass; a trained one computes its
    logits again in backward."""

    @staticmethod
    def forward(
        ctx: Any, head: LogitRule | OwnLoss, targets: torch.Tensor, training: bool, *factors: torch.Tensor
    ) -> torch.Tensor:
        hidden = factors[0]
        ctx.head, ctx.count = head, len(factors)
        ctx.one_pass = training and not any(ctx.needs_input_grad[4:])
        losses = torch.empty(len(targets), device=targets.device)
        directions = torch.empty_like(hidden) if ctx.one_pass else hidden
        for rows, chunk_losses, gradient, matrices in _chunks(head, targets, factors, ctx.one_pass):
            losses[rows] = chunk_losses
            if ctx.one_pass:
                directions[rows] = gradient @ matrices[0]
        ctx.save_for_backward(*([directions] if ctx.one_pass else [targets, *factors]))
        return losses

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        grad = grad[:, None] * ctx.head.logit_scale
        if ctx.one_pass:
            return None, None, None, ctx.saved_tensors[0] * grad, *[None] * (ctx.count - 1)
        targets, *factors = ctx.saved_tensors
        needed = ctx.needs_input_grad[3:]
        grads: list[Any] = [
            torch.zeros_like(factor, dtype=torch.float32) if need else None
            for factor, need in zip(factors, needed, strict=True)
        ]
        for rows, _, gradient, matrices in _chunks(ctx.head, targets, factors, True, grad.contiguous()):
            for index, matrix in zip(range(0, len(factors), 2), matrices, strict=True):
                if needed[index]:
                    grads[index][rows] = gradient @ matrix
                if needed[index + 1] and gradient.dtype == torch.float32:
                    grads[index + 1].addmm_(gradient.T, factors[index][rows])
                elif needed[index + 1]:
                    grads[index + 1] += gradient.T @ factors[index][rows]
        return None, None, None, *grads
