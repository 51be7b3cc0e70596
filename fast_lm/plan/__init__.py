"""The memory plan, and the flags and micro-batches that make a run fit."""
