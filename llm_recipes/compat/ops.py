"""Operations that earlier releases had."""

from torch import Tensor


class LowRankUpdate:
    """x -> (x, scale * x @ down.T @ up)."""

    @staticmethod
    def apply(x: Tensor, down: Tensor, up: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        return x, scale * (x @ down.T) @ up
