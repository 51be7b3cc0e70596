"""Products and row moves for tokens that are sorted by expert."""

from typing import Any

import torch
import torch.nn.functional as F


def grouped_product(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies rows, sorted by expert, by their expert's [out, in] matrix. `ends` has each expert's last row + 1."""
    out_features, in_features = matrices.shape[1:]
    if in_features % 8 or out_features % 8:
        matrices = F.pad(matrices, (0, -in_features % 8, 0, -out_features % 8))
        return grouped_product(F.pad(rows, (0, -in_features % 8)), matrices, ends)[:, :out_features]
    matrices = (matrices.clone() if matrices.data_ptr() % 16 else matrices).transpose(1, 2)
    if matrices.requires_grad:  # CUDA's output starts uninitialised, and an idle expert has no product to write there
        idle = ends.diff(prepend=ends.new_zeros(1)) == 0
        matrices.register_hook(lambda grad: grad.masked_fill(idle[:, None, None], 0))
    return F.grouped_mm(rows.contiguous(), matrices, offs=ends)


class Route(torch.autograd.Function):
    """Copies tokens to their slots, or sums slots into their tokens. Each is the other's gradient, and neither needs
    the atomic additions that make CUDA results vary from run to run."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, token_of_row: torch.Tensor, rows_of_token: torch.Tensor, spread: bool
    ) -> Any:
        ctx.route = token_of_row, rows_of_token, not spread
        return x.index_select(0, token_of_row) if spread else F.embedding_bag(rows_of_token, x, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return Route.apply(grad.contiguous(), *ctx.route), None, None, None
