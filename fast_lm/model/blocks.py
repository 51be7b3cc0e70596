"""Leaner stand-ins for two parts of a Llama-style block. A module is replaced only if a probe shows it equal."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from common.heap import release_holes
from fast_lm.model.linear import through_each
from fast_lm.ops.gated import SwiGLU, is_silu
from fast_lm.ops.recompute import in_tiles, recompute

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class RMSNorm(nn.Module):
    """RMSNorm as one fused kernel on CUDA, which keeps no fp32 copy of its input."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = stock.weight, stock.variance_epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if weight.dtype != x.dtype:
            weight = weight.to(x.dtype)
        if not torch.is_autocast_enabled(x.device.type):
            return F.rms_norm(x, weight.shape, weight, self.eps)
        with torch.autocast(x.device.type, enabled=False):  # CUDA's would widen the input and the output
            return F.rms_norm(x, weight.shape, weight, self.eps)


class GatedMLP(nn.Module):
    """A gated MLP that keeps two of its four wide tensors for backward, and recomputes the cheap other two."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = stock.gate_proj, stock.up_proj, stock.down_proj
        self.act_fn = stock.act_fn
        self.recomputes = True
        self.tiles = 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.tiles > 1:
            return in_tiles(lambda tile: self._finish(*through_each(tile, self.gate_proj, self.up_proj)), self.tiles, x)
        gate, up = through_each(x, self.gate_proj, self.up_proj)
        if not self.recomputes or not (gate.requires_grad or up.requires_grad):
            return self._finish(gate, up)
        release_holes(x)
        return recompute(self._finish, gate, up, remembers=True)

    def _finish(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if is_silu(self.act_fn) and gate.dtype == up.dtype:
            return self.down_proj(SwiGLU.apply(gate.flatten(0, -2), up.flatten(0, -2), None).view_as(gate))
        return self.down_proj(self.act_fn(gate) * up)


@torch.no_grad()
def _computes_alike(stock: nn.Module, make_lean: Callable[[nn.Module], nn.Module], width: int, **parts: Any) -> bool:
    """Runs a copy of `stock` and its stand-in on random input. The copy gets `parts` in place of its own weights."""
    if len(inspect.signature(stock.forward).parameters) > 1:  # such as a norm's gate
        return False
    probe = copy.copy(stock)
    probe._parameters, probe._modules = {}, dict(stock._modules)
    for name, part in parts.items():
        setattr(probe, name, part)
    # From near epsilon to large, where a clamp would show.
    x = torch.randn(1, 4, width) * torch.tensor([1e-3, 1, 30, 1e3])[:, None]
    try:
        return all(
            torch.allclose(probe.train(mode).forward(x), make_lean(probe)(x), 1e-4, 1e-5) for mode in (False, True)
        )
    except (AttributeError, TypeError, RuntimeError):  # it takes other arguments or other shapes
        return False


def make_blocks_lean(model: nn.Module, checkpointing: bool) -> None:
    """Replaces each norm and MLP that computes what its stand-in does."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        for name, module in list(model.named_modules()):
            parts = {*module._parameters, *module._buffers, *module._modules}
            if parts == {"weight"} == module._parameters.keys() and hasattr(module, "variance_epsilon"):
                width = module.get_parameter("weight").shape[-1]
                if _computes_alike(module, RMSNorm, width, weight=nn.Parameter(torch.randn(width))):
                    model.set_submodule(name, RMSNorm(module))
            elif parts == {*PROJECTIONS, "act_fn"}:
                if _computes_alike(module, GatedMLP, 8, **{key: nn.Linear(8, 8) for key in PROJECTIONS}):
                    model.set_submodule(name, lean := GatedMLP(module))
                    lean.recomputes = not checkpointing  # which recomputes the whole block
