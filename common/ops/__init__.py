"""Functions of tensors only: attention, quantised matrices, grouped products and the chunked loss."""

from common.ops.attention import RowBounds, attend
from common.ops.cross_entropy import CHUNK_LOGITS

__all__ = ["CHUNK_LOGITS", "RowBounds", "attend"]
