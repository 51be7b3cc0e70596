"""Routers: what the stock ones return, and a frozen top-k softmax as one operation that is never recomputed."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from fast_lm.ops.function import Function
from fast_lm.ops.recompute import remembered, save, saved


def logits_and_choices(outputs: Any, family: str) -> tuple[Tensor, Tensor]:
    """Picks the fp32 logits and the chosen experts' numbers from a router's outputs."""
    choices = [x for x in outputs if not x.is_floating_point()] if isinstance(outputs, tuple) else []
    if not choices or not outputs[0].is_floating_point():
        raise UserError(f"A {family} router does not return its logits and its choices. Remove --router_aux_loss_coef.")
    first = outputs[0].float()
    # Gemma 4's returns probabilities in their place. `where` spares a wait for the device.
    are_probabilities = (first >= 0).all() & ((first.sum(-1) - 1).abs() < 0.05).all()
    return torch.where(are_probabilities, first.clamp(min=1e-30).log(), first), choices[0]


def _scores(states: Tensor, weight: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    logits = states.new_empty(states.shape[0], weight.shape[0], dtype=torch.float32)
    logits.addmm_(states.float(), weight.T, beta=0)  # in place, which autocast leaves alone
    best, chosen = logits.topk(top_k, dim=-1)
    return logits, best.softmax(-1), chosen


class _TopKSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
        logits, shares, chosen = remembered(_scores, states, weight, top_k)
        ctx.dtype = states.dtype
        ctx.set_materialize_grads(False)
        save(ctx, [], (weight, shares, chosen))
        return logits.detach(), shares.detach(), chosen

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor | None, grad_shares: Tensor | None, _: None) -> Any:
        weight, shares, chosen = saved(ctx)
        grad: Any = 0 if grad_logits is None else grad_logits @ weight
        if grad_shares is not None:  # only the chosen experts' logits have a part in the shares
            grad_best = torch._softmax_backward_data(grad_shares, shares, -1, shares.dtype)
            through_shares = F.embedding_bag(chosen, weight, mode="sum", per_sample_weights=grad_best)
            grad = through_shares if grad_logits is None else grad + through_shares
        return grad.to(ctx.dtype), None, None


def route(router: Any, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logits, and the chosen experts' shares and numbers."""
    return _TopKSoftmax.apply(states.flatten(0, -2), router.weight.float(), router.top_k)


@torch.no_grad()
def is_top_k_softmax(router: nn.Module) -> bool:
    """Whether a router computes what `route` does, judging by a copy with random weights."""
    if router.state_dict().keys() != {"weight"} or not hasattr(router, "top_k"):
        return False
    probe, generator = copy.copy(router), torch.Generator().manual_seed(0)
    weight = torch.randn(router.state_dict()["weight"].shape, generator=generator)
    probe._parameters, probe._buffers = {}, {"weight": weight / weight.shape[1] ** 0.5}
    states = torch.randn(16, weight.shape[1], generator=generator)
    try:
        with torch.random.fork_rng([]):
            pairs = list(zip(type(router).forward(probe.train(), states), route(probe, states), strict=True))
        return all(own.shape == ours.shape and torch.allclose(own, ours, atol=1e-5) for own, ours in pairs)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # it takes or returns other things
        return False
