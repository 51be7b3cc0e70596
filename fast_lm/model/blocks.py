"""Leaner versions of two parts of a Llama-style block. A module gets one only if a probe shows it equal.

The module stays the same object and only changes its class, so it keeps any hooks and attributes that a recipe gave it.
"""

import copy
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fast_lm.model.hooks import is_hooked
from fast_lm.model.linear import through_each
from fast_lm.ops import fallbacks
from fast_lm.ops.gated import SwiGLU, is_silu
from fast_lm.ops.heap import release_holes
from fast_lm.ops.recompute import in_tiles, recompute

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class RMSNorm(nn.Module):
    """RMSNorm as one fused kernel on CUDA, which keeps no fp32 copy of its input."""

    weight: torch.Tensor
    variance_epsilon: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if weight.dtype != x.dtype:
            weight = weight.to(x.dtype)
        if not torch.is_autocast_enabled(x.device.type):
            return F.rms_norm(x, weight.shape, weight, self.variance_epsilon)
        with torch.autocast(x.device.type, enabled=False):  # CUDA's would widen the input and the output
            return F.rms_norm(x, weight.shape, weight, self.variance_epsilon)


class GatedMLP(nn.Module):
    """A gated MLP that keeps two of its four wide tensors for backward, and recomputes the cheap other two."""

    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: nn.Module
    recomputes = True
    tiles = 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.tiles > 1 and any(map(is_hooked, self.children())):
            fallbacks.note("An MLP with a hook inside it runs on all tokens at once, whatever --mlp_tiles says.")
        elif self.tiles > 1:
            return in_tiles(lambda tile: self._finish(*through_each(tile, self.gate_proj, self.up_proj)), self.tiles, x)
        gate, up = through_each(x, self.gate_proj, self.up_proj)
        has_gradient = gate.requires_grad or up.requires_grad
        if not (self.recomputes and has_gradient) or is_hooked(self.act_fn) or is_hooked(self.down_proj):
            return self._finish(gate, up)
        release_holes(x)
        return recompute(self._finish, gate, up, remembers=True)

    def _finish(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if is_silu(self.act_fn) and gate.dtype == up.dtype and not is_hooked(self.act_fn):
            return self.down_proj(SwiGLU.apply(gate.flatten(0, -2), up.flatten(0, -2), None).view_as(gate))
        return self.down_proj(self.act_fn(gate) * up)


@torch.no_grad()
def _computes_alike(stock: nn.Module, lean: type[nn.Module], width: int, **parts: Any) -> bool:
    """Runs a copy of `stock` as it is and as a `lean` one, on random input, with `parts` for its own weights."""
    if "forward" in vars(stock) or not type(stock).__module__.startswith("transformers"):  # a recipe's own
        return False
    if len(inspect.signature(stock.forward).parameters) > 1:  # such as a norm's gate
        return False
    probe = copy.copy(stock)
    probe._parameters, probe._modules = {}, dict(stock._modules)
    for name, part in parts.items():
        setattr(probe, name, part)
    if "act_fn" in probe._modules:
        probe.act_fn = copy.copy(stock.act_fn)
        vars(probe.act_fn).update(_forward_hooks={}, _forward_pre_hooks={})
    twin = copy.copy(probe)
    twin.__class__ = lean
    # From near epsilon to large, where a clamp would show.
    x = torch.randn(1, 4, width) * torch.tensor([1e-3, 1, 30, 1e3])[:, None]
    try:
        return all(torch.allclose(probe.train(mode).forward(x), twin.forward(x), 1e-4, 1e-5) for mode in (False, True))
    except (AttributeError, TypeError, RuntimeError):  # it takes other arguments or other shapes
        return False


def make_blocks_lean(model: nn.Module, checkpointing: bool) -> None:
    """Gives each norm and MLP its lean class, if that computes the same."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        for module in model.modules():
            parts = {*module._parameters, *module._buffers, *module._modules}
            if parts == {"weight"} == module._parameters.keys() and hasattr(module, "variance_epsilon"):
                width = module.get_parameter("weight").shape[-1]
                if _computes_alike(module, RMSNorm, width, weight=nn.Parameter(torch.randn(width))):
                    module.__class__ = RMSNorm
            elif parts == {*PROJECTIONS, "act_fn"}:
                if _computes_alike(module, GatedMLP, 8, **{key: nn.Linear(8, 8) for key in PROJECTIONS}):
                    module.__class__ = GatedMLP
                    vars(module)["recomputes"] = not checkpointing  # which recomputes the whole block
