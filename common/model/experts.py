"""Routed experts, quantised or not, with LoRA applied to the routed rows and never to the full weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from common.model.family import expert_layout
from common.model.linear import Lora, in_compute_dtype, is_partitioned, packed_parameter
from common.ops.grouped import Route, grouped_product
from common.ops.published import PublishedCodec
from common.ops.quantized import Codec, Quantization

# Weights dequantised at a time. A GPU wants few, large grouped products; a CPU wants one expert, still in its cache.
CHUNK_ELEMENTS = {"cuda": 2**28, "cpu": 1}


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
        layout = expert_layout(stock)
        assert layout, f"{type(stock).__name__} has an unknown layout"
        self.layout, self.num_experts = layout, len(stock.down_proj)
        index, shares = share
        self.owned = range(index * self.num_experts // shares, (index + 1) * self.num_experts // shares)
        for name, child in stock.named_children():  # the activation, and any norm
            self.add_module(name, child)
        self.shapes: dict[str, tuple[int, int]] = {}  # [out, in], however they are stored
        self.codecs: dict[str, Codec | PublishedCodec] = {}
        for name in layout.matrices:
            first, second = getattr(stock, name).shape[1:]
            self.shapes[name] = (second, first) if layout.transposed else (first, second)
            self.set_codec(name, Codec(quantization, self.shapes[name]) if quantization else None)
            if layout.biased:
                setattr(self, f"{name}_bias", self._empty(self.shapes[name][0]))
        self.lora: Lora | None = None
        # Brings sorted rows to `compute` and back. Expert parallelism puts its exchange between ranks here.
        self.dispatch: Callable[..., torch.Tensor] = Experts.compute

    def _empty(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(len(self.owned), *shape, device="meta"))

    def set_codec(self, name: str, codec: Codec | PublishedCodec | None) -> None:
        """Makes a matrix an empty parameter in this codec; without one, of floats in the stock module's layout."""
        if codec:
            self.codecs[name] = codec
            setattr(self, name, packed_parameter(len(self.owned), codec.size))
        else:
            self.codecs.pop(name, None)
            setattr(self, name, self._empty(*self.shapes[name][:: -1 if self.layout.transposed else 1]))

    def add_lora(self, lora: Lora) -> None:
        self.lora = lora
        for name, (out_features, in_features) in self.shapes.items():
            setattr(self, f"{name}_lora_A", self._empty(lora.rank, in_features))
            setattr(self, f"{name}_lora_B", self._empty(out_features, lora.rank))

    def chunk(self, device: torch.device) -> int:
        return max(1, CHUNK_ELEMENTS[device.type] // math.prod(self.shapes[self.layout.matrices[0]]))

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        top_k_index = top_k_index.flatten(0, -2)
        sorted_experts, order = top_k_index.flatten().sort(stable=True)
        edges = torch.searchsorted(sorted_experts, torch.arange(self.num_experts + 1, device=order.device))
        route = order // top_k_index.shape[1], order.argsort().view(top_k_index.shape)
        rows = Route.apply(in_compute_dtype(hidden_states).flatten(0, -2), *route, True)
        weights = top_k_weights.reshape(-1, 1).index_select(0, order).to(rows.dtype)
        rows = self.dispatch(self, rows, weights, edges.diff())
        return Route.apply(rows, *route, False).to(hidden_states.dtype).view_as(hidden_states)

    def compute(self, rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Runs the owned experts on `rows`, which are sorted by expert: `counts` for each, with routing `weights`."""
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
        layout, (first, down) = self.layout, self.layout.matrices
        if layout.biased or layout.post_norm:
            expert_of_row = torch.searchsorted(ends, torch.arange(len(rows), device=ends.device), right=True)

        def project(name: str, x: torch.Tensor, bias_weights: torch.Tensor | None = None) -> torch.Tensor:
            y = self._project(name, x, ends, bounds)
            if not layout.biased:
                return y
            bias = F.embedding(expert_of_row, getattr(self, f"{name}_bias").to(y.dtype))
            return y + bias if bias_weights is None else y.addcmul(bias, bias_weights)

        if layout.scales_input:
            rows = project(down, layout.activation(project(first, rows * weights)))
        elif layout.post_norm:
            rows = project(down, layout.activation(project(first, rows)))
            rows = layout.post_norm(rows, expert_of_row + self.owned.start).to(rows.dtype) * weights
        else:  # weighted before the down projection, so that backward needs no copy of that projection's output
            rows = project(down, layout.activation(project(first, rows)).to(rows.dtype) * weights, weights)
        return rows if places is None else rows.index_select(0, places)

    def _project(self, name: str, rows: torch.Tensor, ends: torch.Tensor, bounds: list[int] | None) -> torch.Tensor:
        if self.lora:
            down, up = (getattr(self, f"{name}_lora_{letter}").to(rows.dtype) for letter in "AB")
            low = grouped_product(F.dropout(rows, self.lora.dropout, self.training), down, ends) * self.lora.scale
            update = grouped_product(low, up, ends).contiguous()
        else:
            update = rows.new_zeros(len(rows), self.shapes[name][0])
        if name in self.codecs:
            return _QuantizedProduct.apply(update, rows, self, name, (ends, bounds))

        def product(rows: torch.Tensor) -> torch.Tensor:
            matrices = getattr(self, name).to(rows.dtype)
            return grouped_product(rows, matrices.mT if self.layout.transposed else matrices, ends)

        if is_partitioned(getattr(self, name)):  # backward reads the weight again, and stops short of the product
            return update + checkpoint(product, rows, use_reentrant=False, determinism_check="none")
        return update + product(rows)


def expert_ranges(model: nn.Module) -> dict[str, tuple[range, int]]:
    """Maps each tensor that is stacked by expert to the experts that this rank owns, and their number in all."""
    return {
        f"{path}.{name}": (module.owned, module.num_experts)
        for path, module in model.named_modules()
        if isinstance(module, Experts)
        for name, _ in module.named_parameters(recurse=False)
    }
