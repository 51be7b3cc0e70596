"""Routed experts, quantised or not, with LoRA applied to the routed rows and never to the full weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from common.model.linear import Lora, in_compute_dtype, is_partitioned, packed_parameter
from common.ops.grouped import Route, grouped_product
from common.ops.quantized import Codec, Quantization

MATRICES = ("gate_up_proj", "down_proj")
# Weights dequantised at a time. A GPU wants few, large grouped products; a CPU wants one expert, still in its cache.
CHUNK_ELEMENTS = {"cuda": 2**28, "cpu": 1}
SUPPORTED_LAYOUT = {
    "has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True,
    "has_post_expert_norm": False,
}  # fmt: skip


def is_stock_experts(name: str, module: nn.Module) -> bool:
    if isinstance(module, Experts):
        return False
    stacked = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return hasattr(module, "has_gate") or (stacked and "expert" in (name + type(module).__name__).lower())


def unsupported_layout(module: Any) -> list[str]:
    """The ways in which transformers' experts module differs from what `Experts` computes."""
    problems = [
        f"{key}={getattr(module, key, '?')}"
        for key, value in SUPPORTED_LAYOUT.items()
        if getattr(module, key, None) != value
    ]
    if not problems and module._apply_gate.__name__ != "_default_apply_gate":
        problems.append("an activation of its own")
    if not problems and {name for name, _ in module.named_parameters()} != set(MATRICES):
        problems.append("further weights")
    return problems


class _QuantizedProduct(torch.autograd.Function):
    """Adds the base product to `update`, dequantising a bounded chunk of experts at a time, and again in backward."""

    @staticmethod
    def forward(ctx: Any, update: torch.Tensor, rows: torch.Tensor, experts: Any, name: str, groups: Any) -> Any:
        ctx.call = experts, name, groups
        ctx.mark_dirty(update)
        return _QuantizedProduct.accumulate(update, rows, experts, name, groups, transpose=False)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        experts, name, groups = ctx.call
        grad_rows = grad.new_zeros(len(grad), experts.shapes[name][1])
        _QuantizedProduct.accumulate(grad_rows, grad, experts, name, groups, transpose=True)
        return grad, grad_rows, None, None, None

    @staticmethod
    def accumulate(
        total: torch.Tensor, rows: torch.Tensor, experts: Any, name: str, groups: Any, transpose: bool
    ) -> Any:
        ends, bounds = groups
        chunk = experts.chunk(rows.device)
        for first in range(0, len(ends), chunk):
            start, stop = (bounds[first], bounds[min(first + chunk, len(ends))]) if bounds else (0, len(rows))
            if start == stop:
                continue
            matrices = experts.codecs[name].unpack(getattr(experts, name)[first : first + chunk], rows.dtype)
            matrices = matrices.transpose(1, 2) if transpose else matrices
            if len(matrices) == 1:
                total[start:stop].addmm_(rows[start:stop], matrices[0].T)
            else:
                total[start:stop] += grouped_product(rows[start:stop], matrices, ends[first : first + chunk] - start)
        return total


class Experts(nn.Module):
    """Takes the place of transformers' experts module. This rank holds the experts `owned`."""

    def __init__(self, stock: Any, quantization: Quantization | None = None, share: tuple[int, int] = (0, 1)) -> None:
        super().__init__()
        self.num_experts, self.act_fn = len(stock.down_proj), stock.act_fn
        index, shares = share
        self.owned = range(index * self.num_experts // shares, (index + 1) * self.num_experts // shares)
        self.shapes = {name: tuple(getattr(stock, name).shape[1:]) for name in MATRICES}
        self.codecs = {name: Codec(quantization, shape) for name, shape in self.shapes.items()} if quantization else {}
        for name, shape in self.shapes.items():
            floats = nn.Parameter(torch.empty(len(self.owned), *shape, device="meta"))
            setattr(self, name, packed_parameter(len(self.owned), self.codecs[name].size) if quantization else floats)
        self.lora: Lora | None = None
        # Brings sorted rows to `compute` and back. Expert parallelism puts its exchange between ranks here.
        self.dispatch: Callable[..., torch.Tensor] = Experts.compute

    def add_lora(self, lora: Lora) -> None:
        self.lora = lora
        for name, (out_features, in_features) in self.shapes.items():
            for letter, shape in (("A", (lora.rank, in_features)), ("B", (out_features, lora.rank))):
                setattr(
                    self, f"{name}_lora_{letter}", nn.Parameter(torch.empty(len(self.owned), *shape, device="meta"))
                )

    def chunk(self, device: torch.device) -> int:
        return max(1, CHUNK_ELEMENTS[device.type] // math.prod(self.shapes["gate_up_proj"]))

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        sorted_experts, order = top_k_index.flatten().sort(stable=True)
        edges = torch.searchsorted(sorted_experts, torch.arange(self.num_experts + 1, device=order.device))
        route = order // top_k_index.shape[1], order.argsort().view(top_k_index.shape)
        rows = Route.apply(in_compute_dtype(hidden_states), *route, True)
        weights = top_k_weights.reshape(-1, 1).index_select(0, order).to(rows.dtype)
        rows = self.dispatch(self, rows, weights, edges.diff())
        return Route.apply(rows, *route, False).to(hidden_states.dtype)

    def compute(self, rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """`rows` are sorted by expert, `counts` of them for each owned expert, with their routing `weights`."""
        if not len(rows):  # the grouped kernels refuse empty input, but this rank must stay in the graph
            return self.compute(
                F.pad(rows, (0, 0, 0, 1)), F.pad(weights, (0, 0, 0, 1)), F.pad(counts[1:], (1, 0), value=1)
            )[:0]
        places = None
        if rows.device.type == "cpu" and rows.dtype != torch.float32:
            # In half precision a CPU builds and keeps a kernel for every new shape, so shapes are rounded up.
            padding = -counts % 32
            places = torch.arange(len(rows)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
            counts = counts + padding
            rows, weights = (
                x.new_zeros(int(counts.sum()), x.shape[1]).index_copy_(0, places, x) for x in (rows, weights)
            )
        ends = counts.cumsum(0, dtype=torch.int32)
        # The one wait for the device, and only when the experts do not fit in one chunk.
        bounds = [0, *ends.tolist()] if self.codecs and self.chunk(rows.device) < len(ends) else None
        gate, up = self._project("gate_up_proj", rows, ends, bounds).chunk(2, dim=-1)
        # Weighted before the down projection, so that backward needs no copy of that projection's output.
        rows = self._project("down_proj", self.act_fn(gate) * up * weights, ends, bounds)
        return rows if places is None else rows.index_select(0, places)

    def _project(self, name: str, rows: torch.Tensor, ends: torch.Tensor, bounds: list[int] | None) -> torch.Tensor:
        if self.lora:
            down, up = (getattr(self, f"{name}_lora_{letter}").to(rows.dtype) for letter in "AB")
            low = grouped_product(F.dropout(rows, self.lora.dropout, self.training), down, ends) * self.lora.scale
            update = grouped_product(low, up, ends).contiguous()
        else:
            update = rows.new_zeros(len(rows), self.shapes[name][0])
        if self.codecs:
            return _QuantizedProduct.apply(update, rows, self, name, (ends, bounds))

        def product(rows: torch.Tensor) -> torch.Tensor:
            return grouped_product(rows, getattr(self, name).to(rows.dtype), ends)

        if is_partitioned(getattr(self, name)):  # backward reads the weight again, and stops short of the product
            return update + checkpoint(product, rows, use_reentrant=False, determinism_check="none")
        return update + product(rows)


def expert_ranges(model: nn.Module) -> dict[str, tuple[range, int]]:
    """For each tensor that is stacked by expert: the experts that this rank owns, and how many there are in all."""
    return {
        f"{path}.{name}": (module.owned, module.num_experts)
        for path, module in model.named_modules()
        if isinstance(module, Experts)
        for name, _ in module.named_parameters()
    }


def routers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that score the experts."""
    found: dict[str, nn.Module] = {}
    for path, block in model.named_modules():
        children = dict(block.named_children())
        if any(isinstance(child, Experts) or is_stock_experts(name, child) for name, child in children.items()):
            found |= {f"{path}.{name}": children[name] for name in ("gate", "router") if name in children}
    return found
