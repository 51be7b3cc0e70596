"""Matmuls and row moves for tokens that are sorted by expert."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fast_lm.ops import fallbacks
from fast_lm.ops.function import Function
from fast_lm.ops.kernels import Kernel, generation_of
from fast_lm.ops.quantized import Codec
from fast_lm.ops.recompute import remembered, save, saved


def grouped_product(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies rows, sorted by expert, by their expert's [out, in] matrix. `ends` has each expert's last row + 1."""
    out_features, in_features = matrices.shape[1:]
    if in_features % 8 or out_features % 8:
        matrices = F.pad(matrices, (0, -in_features % 8, 0, -out_features % 8))
        return grouped_product(F.pad(rows, (0, -in_features % 8)), matrices, ends)[:, :out_features]
    matrices = (matrices.clone() if matrices.storage_offset() * matrices.element_size() % 16 else matrices).transpose(
        1, 2
    )
    if matrices.requires_grad:  # CUDA's output starts uninitialised, and an idle expert has no matmul to write there
        idle = ends.diff(prepend=ends.new_zeros(1)) == 0
        matrices.register_hook(lambda grad: grad.masked_fill(idle[:, None, None], 0))
    return F.grouped_mm(rows.contiguous(), matrices, offs=ends)


def has_grouped_kernel(x: Tensor) -> bool:
    """Whether torch's `grouped_mm` is one kernel here. Elsewhere it waits for the device and loops on the host."""
    return x.dtype == torch.bfloat16 and generation_of(x) in (9, 10)


@Kernel
def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor, scale: float, into: Tensor | None) -> Tensor:
    """Returns scale x `grouped_product`, added in place to `into` if it is given. The matrices may be fp32 masters."""
    product = grouped_product(rows.detach(), matrices.detach().to(rows.dtype), ends)
    if into is not None:
        return into.add_(product, alpha=scale)
    return product.contiguous() if scale == 1 else product * scale


@Kernel
def packed_matmul(rows: Tensor, packed: Tensor, ends: Tensor, codec: Codec, transpose: bool) -> Tensor:
    """Multiplies rows by their experts' 4-bit matrices, whose sides are multiples of 64. The kernel decodes them as it
    goes, which pays where an expert has few rows."""
    matrices = codec.unpack(packed, rows.dtype)
    return large(grouped_matmul, rows)(rows, matrices.mT if transpose else matrices, ends, 1.0, None)


def large(kernel: Kernel, rows: Tensor) -> Callable[..., Tensor]:
    """Large matmuls go to torch's own grouped kernel where it has one, and to its loop on a GPU before Ampere, on
    which ours has no tensor cores."""
    if 0 < generation_of(rows) < 8:
        fallbacks.note("This GPU has no fast grouped matmul, so the host loops over the experts.")
    return kernel.twin if has_grouped_kernel(rows) or 0 < generation_of(rows) < 8 else kernel


@Kernel
def grouped_outer(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns left.T @ right over each expert's rows, which is the gradient of its matrix."""
    a, b = (F.pad(x, (0, -x.shape[1] % 8)) if x.shape[1] % 8 else x.contiguous() for x in (left, right))
    outer = F.grouped_mm(a.T, b, offs=ends)[:, : left.shape[1], : right.shape[1]]
    idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # CUDA writes nothing there
    return outer.masked_fill_(idle[:, None, None], 0).to(dtype)


@Kernel
def sum_rows(indices: Tensor, x: Tensor) -> Tensor:
    """Returns, for each row of `indices`, the sum of those rows of `x`."""
    return x.index_select(0, indices[:, 0]) if indices.shape[1] == 1 else F.embedding_bag(indices, x, mode="sum")


def _first_experts(elements: int, ends: Tensor, rows: int, row_size: int, matrix_size: int) -> tuple[int, int, Tensor]:
    """Returns the experts, the rows and the `ends` of a trial, in which each expert has the mean rows, or fewer."""
    each = max(1, min(rows // len(ends), elements // row_size))
    count = min(len(ends), rows, max(1, elements // (each * row_size + matrix_size)))
    return count, count * each, torch.arange(1, count + 1, dtype=ends.dtype, device=ends.device) * each


def _sample_matmul(elements: int, rows: Tensor, matrices: Tensor, ends: Tensor, scale: float, into: Any) -> Any:
    count, end, ends = _first_experts(elements, ends, len(rows), sum(matrices.shape[1:]), matrices[0].numel())
    return rows[:end], matrices[:count], ends, scale, None if into is None else into[:end]


def _sample_packed(elements: int, rows: Tensor, packed: Tensor, ends: Tensor, codec: Codec, transpose: bool) -> Any:
    count, end, ends = _first_experts(elements, ends, len(rows), sum(codec.shape), math.prod(codec.shape))
    return rows[:end], packed[:count], ends, codec, transpose


def _sample_outer(elements: int, left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Any:
    widths = left.shape[1], right.shape[1]
    _, end, ends = _first_experts(elements, ends, len(left), sum(widths), math.prod(widths))
    return left[:end], right[:end], ends, dtype


def _sample_sum(elements: int, indices: Tensor, x: Tensor) -> Any:
    x = x[: max(1, elements // x.shape[1] // 2)]
    return indices[: len(x)] % len(x), x


grouped_matmul.sample = _sample_matmul
packed_matmul.sample = _sample_packed
packed_matmul.is_timed_in_full = True  # with the real routing, and so the real half-empty tiles
grouped_outer.sample = _sample_outer
sum_rows.sample = _sample_sum


class GroupedLowRank(Function):
    """The first half of each expert's LoRA: x -> (x, a blank for the update, scale * x @ A.T).

    The base matmul adds the second half to its own result, and hands its gradient to the blank. So neither the update
    nor a second gradient of x is ever written, and recomputation stops before the base matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, ends: Tensor, scale: float) -> Any:
        kept = remembered(grouped_matmul, x, down, ends, scale, None)
        low = kept.detach()
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(low)
        save(ctx, [x], (kept, down, up, ends))
        return x, x.new_empty_strided((x.shape[0], up.shape[1]), (0, 0)), low

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor | None, grad: Tensor, _: None) -> Any:
        x, low, down, up, ends = saved(ctx)
        grad_low = grouped_matmul(grad, up.mT, ends, ctx.scale, None)
        if ctx.needs_input_grad[0]:
            grad_x = grouped_matmul(grad_low, down.mT, ends, 1.0, grad_x)
        return (
            grad_x,
            grouped_outer(grad_low, x, ends, down.dtype),
            grouped_outer(grad, low, ends, up.dtype),
            None,
            None,
        )


class Route(Function):
    """Copies tokens to their slots, or sums slots into their tokens. Each is the other's gradient, and neither needs
    the atomic additions that make CUDA results vary from run to run. `token_of_row` is [slots, 1]."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, token_of_row: torch.Tensor, rows_of_token: torch.Tensor, spread: bool
    ) -> Any:
        ctx.route = token_of_row, rows_of_token, not spread
        return sum_rows(token_of_row if spread else rows_of_token, x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        token_of_row, rows_of_token, spread = ctx.route
        return sum_rows(token_of_row if spread else rows_of_token, grad), None, None, None
