"""Saving a run's weights and optimiser, and restoring them on any engine and number of ranks."""

from common.checkpoint.resume import Checkpoint
from common.checkpoint.state import LossScale, TorchState, trained_parameters

__all__ = ["Checkpoint", "LossScale", "TorchState", "trained_parameters"]
