"""Routed experts, quantised or not, with LoRA applied to the routed rows and never to the full weights."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fast_lm.model.family import expert_layout, has_plain_experts
from fast_lm.model.hooks import is_hooked
from fast_lm.model.linear import Lora, factor_names, in_compute_dtype, packed_parameter
from fast_lm.ops import fallbacks
from fast_lm.ops.function import Function
from fast_lm.ops.gated import SwiGLU, is_silu
from fast_lm.ops.grouped import GroupedLowRank, Route, grouped_matmul, grouped_outer, large, packed_matmul
from fast_lm.ops.host import values_of
from fast_lm.ops.kernels import generation_of
from fast_lm.ops.layouts import BLOCK
from fast_lm.ops.published import PublishedCodec
from fast_lm.ops.quantized import Codec, Quantization
from fast_lm.ops.recompute import in_tiles, is_remembering, once, remembered

# Weights dequantised at a time. A GPU wants few, large grouped matmuls; a CPU wants one expert, still in its cache.
CHUNK_ELEMENTS = {"cuda": 2**29, "cpu": 1}
MOST_PACKED_ROWS = 256  # of an average expert, for the kernel that decodes as it multiplies


class _BaseProduct(Function):
    """Multiplies rows by the experts' matrices `name`, and adds the second half of their LoRA (see `GroupedLowRank`).
    It reads the matrices again in backward, so no dequantised or gathered copy outlives a matmul."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, blank: Tensor | None, low: Tensor | None, call: tuple[Any, ...]
    ) -> Tensor:
        experts, name, ends, bounds = ctx.call = call
        # Recomputation has just decoded the first matrices when backward needs them. It never reaches the second.
        keeps = is_remembering() and name in experts.codecs and name != "down_proj" and not bounds
        decoded = experts.matrices(name, rows.dtype) if keeps and not experts.decodes_in_product(name, rows) else None
        ctx.save_for_backward(rows if weight.requires_grad else None, decoded)
        ctx.weight_dtype = weight.dtype
        y = _BaseProduct.multiply(rows, call, decoded, transpose=False)
        return y if low is None else grouped_matmul(low, getattr(experts, factor_names(name)[1]), ends, 1.0, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (rows, decoded), (experts, _, ends, _), needed = ctx.saved_tensors, ctx.call, ctx.needs_input_grad
        grad_rows = _BaseProduct.multiply(grad, ctx.call, decoded, transpose=True) if needed[0] else None
        factors = (rows, grad) if experts.layout.transposed else (grad, rows)
        grad_weight = large(grouped_outer, grad)(*factors, ends, ctx.weight_dtype) if needed[1] else None
        return grad_rows, grad_weight, grad if needed[2] else None, None, None

    @staticmethod
    def multiply(rows: Tensor, call: tuple[Any, ...], decoded: Tensor | None, transpose: bool) -> Tensor:
        experts, name, ends, bounds = call
        if experts.decodes_in_product(name, rows) and not bounds:
            return packed_matmul(rows, values_of(getattr(experts, name)), ends, experts.codecs[name], transpose)
        product = large(grouped_matmul, rows)
        if not bounds or name not in experts.codecs:
            matrices = experts.matrices(name, rows.dtype) if decoded is None else decoded
            return product(rows, matrices.mT if transpose else matrices, ends, 1.0, None)
        result, chunk = rows.new_empty(len(rows), experts.shapes[name][transpose]), experts.chunk(rows.device)
        for first in range(0, len(ends), chunk):
            start, stop = bounds[first], bounds[min(first + chunk, len(ends))]
            if start == stop:
                continue
            matrices = experts.matrices(name, rows.dtype, slice(first, first + chunk))
            matrices = matrices.mT if transpose else matrices
            if len(matrices) == 1:
                torch.mm(rows[start:stop], matrices[0].T, out=result[start:stop])
            else:
                result[start:stop] = product(rows[start:stop], matrices, ends[first : first + chunk] - start, 1.0, None)
            del matrices  # or two chunks would live at once
        return result


def _sort(top_k_index: Tensor, experts: int) -> tuple[Tensor, ...]:
    """Returns each routed row's slot and its token, each token's rows, and where each expert's rows end."""
    sorted_experts, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_experts, torch.arange(experts, device=order.device), right=True, out_int32=True)
    slots = order[:, None]
    return slots, slots // top_k_index.shape[1], order.argsort().view(top_k_index.shape), ends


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
        self.packable: set[str] = set()
        for name in layout.matrices:
            first, second = getattr(stock, name).shape[1:]
            self.shapes[name] = (second, first) if layout.transposed else (first, second)
            self.set_codec(name, Codec(quantization, self.shapes[name]) if quantization else None)
            if layout.biased:
                setattr(self, f"{name}_bias", self._empty(self.shapes[name][0]))
        self.lora: Lora | None = None
        self.is_swiglu = has_plain_experts(stock) and is_silu(getattr(stock, "act_fn", None))
        self.tiles = 1
        # Brings sorted rows to `compute` and back. Expert parallelism puts its exchange between ranks here.
        self.dispatch: Callable[..., Tensor] = Experts.compute

    def _empty(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(len(self.owned), *shape, device="meta"))

    def set_codec(self, name: str, codec: Codec | PublishedCodec | None) -> None:
        """Makes a matrix an empty parameter in this codec; without one, of floats in the stock module's layout."""
        self.packable.discard(name)
        if isinstance(codec, Codec) and codec.quantization.bits == 4 and not any(size % BLOCK for size in codec.shape):
            self.packable.add(name)
        if codec:
            self.codecs[name] = codec
            setattr(self, name, packed_parameter(len(self.owned), codec.size))
        else:
            self.codecs.pop(name, None)
            setattr(self, name, self._empty(*self.shapes[name][:: -1 if self.layout.transposed else 1]))

    def add_lora(self, lora: Lora) -> None:
        self.lora = lora
        for name, (out_features, in_features) in self.shapes.items():
            down, up = factor_names(name)
            setattr(self, down, self._empty(lora.rank, in_features))
            setattr(self, up, self._empty(out_features, lora.rank))

    def chunk(self, device: torch.device) -> int:
        return max(1, CHUNK_ELEMENTS[device.type] // math.prod(self.shapes[self.layout.matrices[0]]))

    def decodes_in_product(self, name: str, rows: Tensor) -> bool:
        """Whether to take the kernel that decodes as it multiplies. It decodes anew for each tile of rows."""
        has_few_rows = rows.shape[0] <= MOST_PACKED_ROWS * len(self.owned)
        return name in self.packable and has_few_rows and generation_of(rows) >= 8

    def matrices(self, name: str, dtype: torch.dtype, which: slice = slice(None)) -> Tensor:
        """Returns these experts' matrices as [experts, out, in] floats."""
        stack = values_of(getattr(self, name)).detach()[which]
        if name in self.codecs:
            return self.codecs[name].unpack(stack, dtype)
        return (stack.mT if self.layout.transposed else stack).to(dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        inputs = [x.flatten(0, -2) for x in (hidden_states, top_k_index, top_k_weights)]
        is_tiled = self.tiles > 1
        if is_tiled and self._has_hook_inside():
            fallbacks.note("Experts with a hook inside them run on all tokens at once, whatever --mlp_tiles says.")
            is_tiled = False
        result = in_tiles(self._route, self.tiles, *inputs) if is_tiled else self._route(*inputs)
        return result.view_as(hidden_states)

    def _has_hook_inside(self) -> bool:
        return any(map(is_hooked, self.children()))

    def _route(self, states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        slot_of_row, token_of_row, rows_of_token, ends = remembered(_sort, top_k_index, self.num_experts)
        rows = Route.apply(in_compute_dtype(states), token_of_row, rows_of_token, True)
        weights = Route.apply(top_k_weights.reshape(-1, 1), slot_of_row, rows_of_token.view(-1, 1), True)
        if self.dispatch is Experts.compute and rows.is_cuda and rows.shape[0] > 1:
            rows = self._compute(rows, weights if self.is_swiglu else weights.to(rows.dtype), ends)
        else:
            rows = self.dispatch(self, rows, weights.to(rows.dtype), ends.diff(prepend=ends.new_zeros(1)).long())
        return Route.apply(rows, token_of_row, rows_of_token, False).to(states.dtype)

    @staticmethod
    def reorder(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        """Returns rows[order]. Backward is one gather, for which nothing has to be saved or recomputed."""
        return Route.apply(rows, order[:, None], inverse[:, None], True)

    def compute(self, rows: Tensor, weights: Tensor, counts: Tensor, listed: list[int] | None = None) -> Tensor:
        """Runs the owned experts on `rows`, which are sorted by expert: `counts` for each, with routing `weights`.
        A caller that has the counts on the host gives them as `listed` too, which spares a wait."""
        if not len(rows):  # the grouped kernels refuse empty input, but this rank must stay in the graph
            return self.compute(
                F.pad(rows, (0, 0, 0, 1)), F.pad(weights, (0, 0, 0, 1)), F.pad(counts[1:], (1, 0), value=1)
            )[:0]
        if len(rows) == 1:  # it counts as contiguous with any stride, which those kernels refuse too
            rows = rows.flatten()[None]
        places = None
        if rows.device.type == "cpu" and rows.dtype != torch.float32:
            # In half precision a CPU builds and keeps a kernel for every new shape, so shapes are rounded up.
            padding = -counts % 32
            places = torch.arange(len(rows)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
            counts, listed = counts + padding, None
            rows, weights = (
                x.new_zeros(int(counts.sum()), x.shape[1]).index_copy_(0, places, x) for x in (rows, weights)
            )
        rows = self._compute(rows, weights, counts.cumsum(0, dtype=torch.int32), listed)
        return rows if places is None else rows.index_select(0, places)

    def _compute(self, rows: Tensor, weights: Tensor, ends: Tensor, counts: list[int] | None = None) -> Tensor:
        bounds = None
        if self.codecs and self.chunk(rows.device) < len(self.owned):  # then the host has to know where chunks end
            bounds = [0, *(itertools.accumulate(counts) if counts else once(ends.tolist))]
        layout, (first, down) = self.layout, self.layout.matrices
        if layout.biased or layout.post_norm:
            expert_of_row = torch.searchsorted(ends, torch.arange(len(rows), device=ends.device), right=True)

        def project(name: str, x: Tensor, bias_weights: Tensor | None = None) -> Tensor:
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
        elif self.is_swiglu and not self._has_hook_inside():
            # Weighted before the down projection, so that backward needs no copy of its output.
            rows = project(down, SwiGLU.apply(project(first, rows), None, weights))
        else:
            rows = project(
                down, layout.activation(project(first, rows)).to(rows.dtype) * weights.to(rows.dtype), weights
            )
        return rows

    def _project(self, name: str, rows: Tensor, ends: Tensor, bounds: list[int] | None) -> Tensor:
        blank = low = None
        if self.lora:
            dropped = F.dropout(rows, self.lora.dropout) if self.lora.dropout and self.training else rows
            down, up = (getattr(self, factor) for factor in factor_names(name))
            same, blank, low = GroupedLowRank.apply(dropped, down, up, ends, self.lora.scale)
            rows = same if dropped is rows and rows.requires_grad else rows
        return _BaseProduct.apply(rows, getattr(self, name), blank, low, (self, name, ends, bounds))
