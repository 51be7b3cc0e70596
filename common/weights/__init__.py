"""A model's files on disk: where they are, and their tensors in every format that we read."""

from common.weights.hub import model_fingerprint
from common.weights.skeleton import stock_skeleton

__all__ = ["model_fingerprint", "stock_skeleton"]
