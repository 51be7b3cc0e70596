"""Leaner stand-ins for two parts of a Llama-style block. A module is replaced only if its code is Llama's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from common.heap import release_holes


class RMSNorm(nn.Module):
    """One fused kernel on CUDA, which keeps no fp32 copy of its input."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = stock.weight, stock.variance_epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):  # CUDA's would widen the input and the output
            return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.eps)


class GatedMLP(nn.Module):
    """Keeps two of its four wide tensors for backward. The others are recomputed, which needs no large product."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = stock.gate_proj, stock.up_proj, stock.down_proj
        self.act_fn = stock.act_fn

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if not gate.requires_grad and not up.requires_grad:
            return self._finish(gate, up)
        release_holes(x)
        # No comparison of shapes: ZeRO-3 empties a weight after its use.
        return checkpoint(self._finish, gate, up, use_reentrant=False, determinism_check="none")

    def _finish(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.act_fn(gate) * up)


def _computes_like(module: nn.Module, stock: Any) -> bool:
    ours, theirs = getattr(module.forward, "__code__", None), stock.forward.__code__
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))


def make_blocks_lean(model: nn.Module, checkpointing: bool) -> None:
    for name, module in list(model.named_modules()):
        if _computes_like(module, LlamaRMSNorm):
            model.set_submodule(name, RMSNorm(module))
        elif _computes_like(module, LlamaMLP) and not checkpointing:  # which keeps none of the four
            model.set_submodule(name, GatedMLP(module))
